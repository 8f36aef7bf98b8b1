"""Files of every released format still open, whole. Never rewrite a fixture: add one.

To write one: horovodrun -np 2 python -m tests.checkpoint.test_fixtures FOLDER, then the same with
plain python for the Keras file. For those of a bounded table's deltas and of replica groups, add
the word `deltas` or `groups`, on 2 ranks.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import dynamic_embedding as de
from tests.keras_layers.test_collection import ranking_data, ranking_model
from tests.support.models import FIT, assert_same, batches, joined, regression, snapshot

FIXTURES = sorted(Path(__file__).with_name("fixtures").iterdir())


def expected(folder):
    return joined(np.load(file) for file in folder.glob("expected-*.npz"))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_checkpoint(ranks, folder, count):
    def restore():
        checkpoint = de.train.Checkpoint(model=ranking_model(), step=tf.Variable(0))
        checkpoint.restore(folder / "checkpoint").assert_consumed()
        return snapshot(checkpoint.model) | {"step": checkpoint.step.numpy()}

    assert_same(joined(ranks(count).run(restore)), expected(folder) | {"step": 7})


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_keras_file_and_export(folder):
    model, exported = (
        keras.models.load_model(folder / "model.keras"),
        tf.saved_model.load(folder / "export"),
    )
    assert_same(snapshot(model), expected(folder))
    features, _ = next(iter(ranking_data(seed=1)))
    np.testing.assert_allclose(exported.serve(features), model(features), atol=1e-6)


def bounded():
    return regression(admit_after=2, max_rows=12, evict="lfu")


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_deltas_of_a_bounded_table(ranks, folder, count):
    def restore():
        de.train.Checkpoint(model=(model := bounded())).restore(folder / "deltas/ckpt-3")
        return snapshot(model)

    assert_same(joined(ranks(count).run(restore)), expected(folder / "deltas"))


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_groups_between_two_rounds(ranks, folder):
    def restore():
        checkpoint = de.train.Checkpoint(model=(model := regression()))
        checkpoint.restore(folder / "groups/ckpt").assert_consumed()
        return snapshot(model)

    for group, states in enumerate(np.split(np.array(ranks(4, groups=2).run(restore)), 2)):
        assert_same(joined(states), dict(np.load(folder / f"groups/expected-{group}.npz")))


def write_deltas(folder):
    manager = de.train.CheckpointManager(de.train.Checkpoint(model=(model := bounded())), folder)
    for seed in range(3):
        model.fit(batches(2, seed), **FIT)
        manager.save(delta=True)
    np.savez_compressed(folder / f"expected-{de.rank()}.npz", **snapshot(model))


def write_groups(folder):
    def save(*_):
        de.train.Checkpoint(model=model).write(folder / "ckpt")
        np.savez_compressed(folder / f"expected-{de.rank()}.npz", **snapshot(model))

    de.init(groups=2)
    model, sync = regression(), de.keras.callbacks.GroupSync(de.sync.Scaffold(every=2))
    callbacks = [sync, keras.callbacks.LambdaCallback(on_epoch_end=save)]
    model.fit(batches(3, keys=12), callbacks=callbacks, **FIT)


def write(folder):
    checkpoint = de.train.Checkpoint(model=(model := ranking_model()), step=tf.Variable(7))
    if de.size() == 1:
        checkpoint.restore(folder / "checkpoint")
        model.save(folder / "model.keras")
        return
    model.fit(ranking_data(), **FIT)
    checkpoint.write(folder / "checkpoint")
    de.keras.models.save_model(model, folder / "export")
    np.savez_compressed(folder / f"expected-{de.rank()}.npz", **snapshot(model))


if __name__ == "__main__":
    writers = {"deltas": write_deltas, "groups": write_groups}
    writers.get(sys.argv[-1], write)(Path(*sys.argv[1:]))
