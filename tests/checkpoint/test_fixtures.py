"""Files of every released format still open, whole. Never rewrite a fixture: add one.

To write one: horovodrun -np 2 python -m tests.checkpoint.test_fixtures FOLDER, then the same with
plain python for the Keras file.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import dynamic_embedding as de
from tests.keras_layers.test_collection import ranking_data, ranking_model
from tests.support.models import FIT, assert_same, joined, snapshot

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
    write(Path(sys.argv[1]))
