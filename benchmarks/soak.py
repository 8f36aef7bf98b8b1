"""20,000 steps over a fixed set of keys, with saves: memory and step time should stay flat."""

import statistics
import sys

import keras
import numpy as np
import tensorflow as tf

import dynamic_embedding as de
from benchmarks import measure, models, workloads

WORKLOAD = workloads.Workload(tables=1, batch=256, ids_per_example=8, dim=32)
KEYS = 100_000
EPOCHS, STEPS = 20, 1000


def main(folder: str) -> None:
    model, times, memory = models.ours(WORKLOAD), measure.StepTimes(), []
    manager = de.train.CheckpointManager(de.train.Checkpoint(model=model), folder, max_to_keep=2)
    ids = np.random.default_rng(de.rank()).integers(
        0, KEYS, (STEPS, WORKLOAD.batch, WORKLOAD.ids_per_example)
    )
    data = tf.data.Dataset.from_tensor_slices(({"t0": ids}, (ids[..., :1] % 2).astype("float32")))

    def save(*_: object) -> None:
        manager.save()
        memory.append(measure.memory())

    callbacks = [times, keras.callbacks.LambdaCallback(on_epoch_end=save)]
    model.fit(data, epochs=EPOCHS, verbose=0, shuffle=False, callbacks=callbacks)
    measure.report(memory=memory, step_ms=[statistics.median(epoch) for epoch in times.epochs])


if __name__ == "__main__":
    main(*sys.argv[1:])
