"""Steps reuse their large buffers, but never one that the program still holds."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.models import Layer


@pytest.mark.parametrize("traced", [False, True])
def test_outputs_and_gradients_that_are_kept_do_not_change(traced):
    rng = np.random.default_rng(0)
    rows = rng.integers(-9, 9, (30_000, 32)).astype("float32")
    layer = Layer(32, name="users")
    layer.params.upsert(np.arange(len(rows)), rows)

    def step(ids):
        with tf.GradientTape(persistent=True) as tape:
            found = layer(ids, training=True)
            losses = [tf.nn.l2_loss(found), tf.reduce_sum(found)]
        return found, [tape.gradient(loss, layer.trainable_weights[0]) for loss in losses]

    run = tf.function(step, reduce_retracing=True) if traced else step
    batches = [rng.integers(0, len(rows), size) for size in (1000, 1010, 40_000, 1000, 40_100)]
    kept = [run(tf.constant(ids)) for ids in batches]
    for ids, (found, (of_squares, of_sum)) in zip(batches, kept, strict=True):
        uses = np.bincount(ids, minlength=len(rows))[:, None]
        np.testing.assert_array_equal(found, rows[ids])
        np.testing.assert_array_equal(of_squares.values, (uses * rows)[of_squares.indices])
        np.testing.assert_array_equal(of_sum.values, uses.repeat(32, 1)[of_sum.indices])
