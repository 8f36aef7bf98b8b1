"""The native table behind a `Variable`, with the whole-batch ops that saving and training need."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dynamic_embedding.initializers import InitialRows
from dynamic_embedding.job import Group
from dynamic_embedding.native import ops

WEIGHTS = "weights"
_CHUNK_BYTES = 4 << 20


class StateColumn(NamedTuple):
    """Optimizer state that is kept for each row, and the value that it starts from."""

    name: str
    width: int
    fill: float = 0.0


class Chunk(NamedTuple):
    keys: np.ndarray
    columns: dict[str, np.ndarray]
    non_finite: int


def chunk_rows(widths: Sequence[int]) -> int:
    """How many rows of columns with these widths to move at a time."""
    return max(1, _CHUNK_BYTES // (8 + 4 * sum(widths)))


class Storage:
    """This rank's rows of one table. Nothing here communicates."""

    def __init__(
        self, name: str, initial: InitialRows, default_row: Sequence[float], group: Group
    ) -> None:
        self.name = name
        self.initial = initial
        self.default_row = default_row
        self.group = group
        self.state: tuple[StateColumn, ...] = ()
        self.trainer = 0
        with tf.init_scope(), tf.device("CPU:0"):
            self.handle = ops.dynamic_embedding_create(
                table_name=name, default_row=default_row, **dataclasses.asdict(initial)
            )

    @property
    def widths(self) -> dict[str, int]:
        """The columns' widths by name, weights first."""
        return {WEIGHTS: len(self.default_row)} | {c.name: c.width for c in self.state}

    def size(self) -> tf.Tensor:
        return tf.ensure_shape(ops.dynamic_embedding_status(self.handle).rows, [])

    def digest(self) -> tf.Tensor:
        """A hash of the keys and weights, whatever their order."""
        return tf.ensure_shape(ops.dynamic_embedding_digest(self.handle), [])

    def reset_state(self, state: Sequence[StateColumn], trainer: int) -> None:
        """Gives every row fresh optimizer state, for the optimizer numbered `trainer`."""
        with tf.init_scope():
            widths, fills = [c.width for c in state], [c.fill for c in state]
            ops.dynamic_embedding_reset_state(self.handle, widths, fills, trainer)
        self.state, self.trainer = tuple(state), trainer

    def scan(self, with_state: bool = True) -> tuple[int, Iterator[Chunk]]:
        """Returns the number of rows, and the rows in chunks. A write in between is an error."""
        rows, version = map(int, ops.dynamic_embedding_status(self.handle))
        names = list(self.widths) if with_state else [WEIGHTS]
        widths = [self.widths[name] for name in names]
        step = chunk_rows(widths)

        def chunks() -> Iterator[Chunk]:
            for start in range(0, rows, step):
                keys, columns, non_finite = ops.dynamic_embedding_scan(
                    self.handle, version, start, min(step, rows - start), widths, len(widths)
                )
                arrays = [np.asarray(memoryview(column)) for column in columns]  # No copy.
                yield Chunk(keys.numpy(), dict(zip(names, arrays, strict=True)), int(non_finite))

        return rows, chunks()

    def blank(self, seed: int) -> "Storage":
        """Returns an empty table with these columns, to be filled and then swapped in."""
        initial = dataclasses.replace(self.initial, seed=seed)
        blank = Storage(self.name, initial, self.default_row, self.group)
        blank.reset_state(self.state, self.trainer)
        return blank

    def load(self, keys: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        """Adds the rows that this rank owns. State that `columns` lacks starts afresh."""
        values = [columns.get(name, np.empty(0, np.float32)) for name in self.widths]
        ops.dynamic_embedding_load(
            self.handle, keys, values, rank=self.group.rank, ranks=self.group.size
        )

    def swap(self, other: "Storage") -> None:
        """Trades rows with a table from `blank`. A concurrent lookup sees one or the other."""
        ops.dynamic_embedding_swap(self.handle, other.handle)
        self.initial, other.initial = other.initial, self.initial
