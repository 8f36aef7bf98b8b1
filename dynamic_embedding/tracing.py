"""Keeps AutoGraph out of the library."""

from typing import TypeVar

import tensorflow as tf

F = TypeVar("F")


def as_written(function: F) -> F:
    """For what a user's `tf.function` may call. AutoGraph would rewrite it and all that it calls.

    The library has no Python control flow on tensors, and the rewrite is slow and breaks `:=`.
    """
    return tf.autograph.experimental.do_not_convert(function)
