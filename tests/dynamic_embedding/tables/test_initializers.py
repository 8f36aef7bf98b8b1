import hashlib

import keras
import numpy as np
import pytest
import tensorflow as tf

from dynamic_embedding.tables.initializers import table_seed
from tests.support.models import Layer

INIT = keras.initializers


def initial(keys, dim=16, name="t", **options):
    return Layer(dim, name=name, **options)(np.asarray(keys), training=True).numpy()


@pytest.mark.parametrize(
    "initializer",
    [
        INIT.RandomUniform(-1, 3, seed=1),
        INIT.RandomNormal(1, 2, seed=1),
        INIT.TruncatedNormal(-1, 2, seed=1),
        INIT.GlorotUniform(seed=1),
        INIT.HeNormal(seed=1),
        INIT.VarianceScaling(3, "fan_out", "untruncated_normal", seed=1),
    ],
    ids=lambda initializer: type(initializer).__name__,
)
def test_rows_have_the_distribution_of_keras(initializer):
    ours = initial(np.arange(512), 512, initializer=initializer)
    theirs = initializer((512, 512)).numpy()
    levels = [0.002, 0.02, 0.2, 0.5, 0.8, 0.98, 0.998]
    difference = np.quantile(ours, levels) - np.quantile(theirs, levels)
    assert np.abs(difference).max() < 0.05 * theirs.std()
    for neighbours in (ours, ours.T):
        assert abs(np.corrcoef(neighbours[1:].ravel(), neighbours[:-1].ravel())[0, 1]) < 0.01


@pytest.mark.parametrize(
    ("initializer", "row"),
    [("zeros", [0, 0]), ("ones", [1, 1]), (0.5, [0.5, 0.5]), (INIT.Constant([1, 2]), [1, 2])],
)
def test_constant_rows(initializer, row):
    assert initial([5, -9], 2, initializer=initializer).tolist() == [row, row]


def test_a_row_depends_on_the_name_the_seed_and_the_key_alone():
    row = initial([7])[0]
    np.testing.assert_array_equal(initial([3, 7, 7])[1:], [row, row])
    assert not np.allclose(initial([7], name="other")[0], row)
    assert not np.allclose(initial([7], initializer=INIT.RandomNormal(seed=1))[0], row)


def test_seeds_and_rows_are_pinned():
    assert (table_seed("users", None), table_seed("users", 1)) == (
        -5213634645935795768,
        -3369805781961098760,
    )
    rows = [
        initial([-7], 2, "users", initializer=kind)[0].tolist()
        for kind in ("uniform", "normal", "truncated_normal")
    ]
    assert rows == [
        [-0.043949972838163376, -0.0296343844383955],
        [-0.07752937078475952, -0.04143162816762924],
        [-0.07008659094572067, -0.03909444808959961],
    ]


@pytest.mark.parametrize(
    ("kind", "digest"), [("normal", "8083eb2b234d6581"), ("truncated_normal", "157e83a5fece16fb")]
)
def test_rows_with_values_in_the_tails_are_pinned(kind, digest):
    rows = initial(np.arange(50_000), 19, "users", initializer=kind)
    assert hashlib.sha256(rows.tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("given", "twin"),
    [
        (tf.random_normal_initializer(1, 2, seed=3), INIT.RandomNormal(1, 2, seed=3)),
        (tf.random_uniform_initializer(-1, 3), INIT.RandomUniform(-1, 3)),
        (tf.compat.v1.random_uniform_initializer(), INIT.RandomUniform(0, 1)),
        (tf.compat.v1.truncated_normal_initializer(), INIT.TruncatedNormal(0, 1)),
        (tf.compat.v1.glorot_uniform_initializer(), INIT.GlorotUniform()),
        (tf.compat.v1.variance_scaling_initializer(2.0), INIT.HeNormal()),
        (tf.zeros_initializer, "zeros"),
        (tf.ones_initializer(), "ones"),
        (tf.constant_initializer([1, 2]), INIT.Constant([1, 2])),
        (tf.constant(-1), -1.0),
        (np.array([[1, 2]]), INIT.Constant([1, 2])),
        ([0.5], 0.5),
    ],
)
def test_tensorflows_initializers_and_constants_act_as_those_of_keras(given, twin):
    layer = Layer.from_config(Layer(2, name="t", initializer=given).get_config())
    rows = layer(np.arange(3), training=True)
    np.testing.assert_array_equal(rows, initial(np.arange(3), 2, initializer=twin))
