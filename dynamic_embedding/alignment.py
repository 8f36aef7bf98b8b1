"""Lets ranks with different numbers of batches finish together."""

import collections
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from dynamic_embedding import job, optimizer, roll_call

MODES = ("shortest", "pad")
# Batches read ahead, so that the ranks need to confer only once in so many steps.
_LOOKAHEAD = 32
_MOST_COUNTED = 1000
_PURPOSE = "align their datasets"
_datasets = itertools.count()


def align(dataset: tf.data.Dataset, mode: str = "shortest") -> tf.data.Dataset:
    """Returns `dataset` with the same number of batches on every rank. Every rank calls it.

    Make it the last step of the input pipeline, after `batch` and `prefetch`.

    Args:
        dataset: This rank's batches. Its length need not be known.
        mode: `"shortest"` ends each pass with the shortest rank, and warns of what that leaves
            out. `"pad"` leaves out nothing: ranks that have finished get empty batches. It is for
            `evaluate` and `predict` only.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}.")
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"align takes a tf.data.Dataset of batches, not {type(dataset).__name__}.")
    group = job.replica()
    roll_call.require_same(group, _PURPOSE, "their mode", mode)
    lengths = roll_call.gather(group, _PURPOSE, int(dataset.cardinality()))
    if group.size == 1 or (tf.data.UNKNOWN_CARDINALITY not in lengths and len(set(lengths)) == 1):
        return dataset
    if mode == "shortest" and min(lengths) >= 0:
        _report(group, min(lengths), lengths[group.rank] - min(lengths))
        return dataset.take(min(lengths))

    # Horovod cannot name an eager call, and this one may run beside a step's.
    name = f"lengths of dataset {next(_datasets)}"
    confer = tf.function(lambda count: group.concatenate(count, name, _PURPOSE), autograph=False)
    spec = dataset.element_spec
    if mode == "pad":
        spec = tf.nest.map_structure(_any_batch_size, spec)
    batches = functools.partial(_batches, dataset, mode, group, confer)
    # Reading ahead in the background would leave a collective pending when a pass is cut short.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    return tf.data.Dataset.from_generator(batches, output_signature=spec).with_options(options)


def _batches(
    dataset: tf.data.Dataset, mode: str, group: job.Group, confer: Callable
) -> Iterator[Any]:
    source = iter(dataset)
    ahead = collections.deque(itertools.islice(source, _LOOKAHEAD))
    done, last, steps_before = 0, None, optimizer.steps_taken()
    while True:
        counts = confer(tf.constant([len(ahead)])).numpy()
        agreed = counts.min() if mode == "shortest" else counts.max()
        for place in range(agreed):
            if place >= counts.min() and optimizer.steps_taken().items() - steps_before.items():
                raise ValueError(
                    "de.data.align(mode='pad') is for evaluate and predict. In training, its empty "
                    "batches would dilute gradients and turn batch statistics into NaN."
                )
            if ahead:
                last = ahead.popleft()
                ahead.extend(itertools.islice(source, 1))
                yield last
            else:
                yield tf.nest.map_structure(_empty, _spec_of(last, dataset.element_spec))
        done += agreed
        if agreed < _LOOKAHEAD:
            break
    _report(group, done, len(ahead) + sum(1 for _ in itertools.islice(source, _MOST_COUNTED)))


def _report(group: job.Group, kept: int, left: int) -> None:
    if left:
        warnings.warn(
            f"de.data.align ends each pass after {kept:,} batches, with the shortest rank. That "
            f"leaves out {'at least ' * (left >= _MOST_COUNTED)}{left:,} on rank {job.rank()}.",
            stacklevel=3,
        )


def _spec_of(batch: Any, declared: Any) -> Any:
    return declared if batch is None else tf.nest.map_structure(tf.type_spec_from_value, batch)


def _any_batch_size(spec: tf.TypeSpec) -> tf.TypeSpec:
    if not spec.shape.rank:
        raise ValueError(f"align(mode='pad') needs batches, but the dataset has a {spec}.")
    shape = [None, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def _empty(spec: tf.TypeSpec) -> Any:
    zeros = tf.zeros([0, *(1 if size is None else size for size in spec.shape[1:])], spec.dtype)
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.sparse.from_dense(zeros)
    if not isinstance(spec, tf.RaggedTensorSpec):
        return zeros
    values = tf.zeros([0, *zeros.shape[spec.ragged_rank + 1 :]], spec.dtype)
    splits = [tf.zeros([1], spec.row_splits_dtype)] * spec.ragged_rank
    return tf.RaggedTensor.from_nested_row_splits(values, splits)
