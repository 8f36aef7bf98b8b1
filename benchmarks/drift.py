"""Least squares on which two groups disagree, to show how far each strategy ends from the optimum.

A prediction is `row[id] . x + kernel . z`. The groups differ in the true weights and in the scale
of each input. Every step sees a rank's whole data, so drift is the only error that can remain.
"""

import keras
import numpy as np
import tensorflow as tf

import dynamic_embedding as de
from benchmarks import measure

KEYS, DIM, EXAMPLES, EVERY, ROUNDS = 8, 4, 512, 50, 20


def examples(group: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns ids, inputs `[x, z]` and labels."""
    rng, ids = np.random.default_rng(group), np.arange(EXAMPLES) // 2 % KEYS
    inputs = rng.normal(size=(EXAMPLES, 2 * DIM)) * np.tile(np.roll([2, 0.5], group), DIM)
    labels = design(ids, inputs) @ rng.normal(size=(KEYS + 1) * DIM)
    return ids, inputs.astype(np.float32), labels.astype(np.float32)


def design(ids: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    by_key = np.eye(KEYS)[ids][:, :, None] * inputs[:, None, :DIM]
    return np.hstack([by_key.reshape(len(ids), -1), inputs[:, DIM:]])


def distances(strategy: object, optimum: np.ndarray) -> list[float]:
    ids, inputs = keras.Input((), dtype="int64"), keras.Input((2 * DIM,))
    layer = de.keras.layers.HvdAllToAllEmbedding(DIM, initializer="zeros")
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    output = keras.ops.sum(layer(ids) * inputs[:, :DIM], axis=1) + dense(inputs[:, DIM:])[:, 0]
    model, found = keras.Model((ids, inputs), output), []
    model.compile(de.DynamicEmbeddingOptimizer(keras.optimizers.SGD(0.05)), "mse")

    def record(*_: object) -> None:
        weights = np.concatenate([np.ravel(layer(np.arange(KEYS))), np.ravel(dense.kernel)])
        found.append(float(np.linalg.norm(weights - optimum) / np.linalg.norm(optimum)))

    group, place = divmod(de.rank(), each := de.size() // 2)
    *features, labels = (array[place::each] for array in examples(group))
    data = tf.data.Dataset.from_tensors((tuple(features), labels)).repeat(EVERY)
    sync = de.keras.callbacks.GroupSync(strategy)
    callbacks = [sync, keras.callbacks.LambdaCallback(on_epoch_end=record)]
    model.fit(data, epochs=ROUNDS, shuffle=False, verbose=0, callbacks=callbacks)
    return found


def main() -> None:
    de.init(groups=2)
    ids, inputs, labels = map(np.concatenate, zip(examples(0), examples(1), strict=True))
    optimum = np.linalg.lstsq(design(ids, inputs), labels)[0]
    measure.report(**{n: distances(getattr(de.sync, n)(EVERY), optimum) for n in de.sync.__all__})


if __name__ == "__main__":
    main()
