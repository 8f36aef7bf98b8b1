"""Lays one table out for an export. Each rank hashes and writes its own rows."""

import dataclasses
import math
import secrets
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dynamic_embedding.checkpoint.export.bundle import Slice
from dynamic_embedding.checkpoint.format import strings
from dynamic_embedding.checkpoint.store.manifest import ID_BYTES, ID_LENGTHS
from dynamic_embedding.distributed import roll_call
from dynamic_embedding.distributed.group import Group
from dynamic_embedding.errors import CheckpointError
from dynamic_embedding.native import ops
from dynamic_embedding.tables import frozen
from dynamic_embedding.tables.storage import USAGE
from dynamic_embedding.tables.table import Table

PURPOSE = "export the model"
PIECE_BYTES = 32 << 20
_QUANTIZED_VALUES = 1 << 19
_KEYS_IN_A_BUCKET = 4
_PYTHON_STRING_BYTES = 64
_SALTS = 32  # Usually the first one serves.
_SLOTS_FOR_A_KEY = 1.03  # Ids that spread at random need 1.01.


@dataclasses.dataclass(frozen=True)
class Options:
    """See `save_model`."""

    table_dtype: str
    min_count: int | None

    def __post_init__(self) -> None:
        if self.table_dtype not in frozen.TABLE_DTYPES:
            raise ValueError(
                f"table_dtype must be one of {frozen.TABLE_DTYPES}, not {self.table_dtype!r}."
            )


class Layout(NamedTuple):
    """A table's hash, with this rank's `entries` and its `keys` from `first_slot` on.

    Attributes:
        id_bytes: If the export holds the table's strings: where this rank's begin, and how long all
            ranks' are.
    """

    salt: int
    buckets: int
    slots: int
    first_slot: int
    entries: Any
    keys: Any
    id_bytes: tuple[int, int] | None = None


def count_pieces(table: Table, options: Options) -> int:
    """How many pieces this rank writes. It also refuses what cannot be exported so."""
    if options.min_count is not None:
        if USAGE not in table.storage.columns():
            raise CheckpointError(
                f"Cannot export with min_count=: table '{table.name}' keeps no counts. Train it "
                'with evict="lfu", which counts and, without max_rows, evicts nothing.'
            )
        if uncounted := int(ops.dynamic_embedding_uncounted(table.storage.handle)):
            warnings.warn(
                f"min_count= keeps {uncounted:,} of this rank's rows of table '{table.name}' that "
                "have no counts, because they were loaded or set and not trained since.",
                stacklevel=2,
            )
    if table.copy != 0:
        return 0
    row_bytes = 8 + 4 * table.dim + _PYTHON_STRING_BYTES * table.config.store_ids
    return 1 + (int(table.size()) * row_bytes + table.storage.id_bytes()) // PIECE_BYTES


def lay_out(world: Group, table: Table, options: Options) -> Layout:
    """Every rank calls it. Those that hold another copy of the table than the first add no keys."""
    own: dict[str, Any] = {}

    def list_keys() -> int:
        own["keys"] = _keys(table, options.min_count)
        return len(own["keys"])

    counts = roll_call.on_every_rank(world, PURPOSE, list_keys)
    # An odd number, so that ids whose last bits are alike still spread over all buckets.
    buckets = max(counts) // _KEYS_IN_A_BUCKET | 1
    for attempt in range(_SALTS):
        # At random, so that no choice of ids can defeat every attempt.
        salt = roll_call.on_first_rank(world, PURPOSE, lambda: secrets.randbits(63) | 1)
        # Some salts crowd consecutive ids into few buckets, which then need many spare slots.
        # Only the last attempts settle for a larger export.
        most_slots = _SLOTS_FOR_A_KEY * sum(counts) if attempt < _SALTS // 2 else math.inf
        layout = _try_salt(world, table, own["keys"], salt, buckets, most_slots)
        if layout is not None:
            return layout
    raise CheckpointError(f"Cannot export: no hash was found for the ids of table '{table.name}'.")


def with_ids(world: Group, table: Table, layout: Layout, count: int) -> Layout:
    """Every rank calls it."""

    def measure() -> int:
        ids = (table.storage.ids_of(keys) for _, keys in _split(layout, count))
        return sum(int(tf.strings.length(some).numpy().sum(dtype=np.int64)) for some in ids)

    sizes = roll_call.on_every_rank(world, PURPOSE, measure)
    # The first byte is the head's, since a tensor with no slice at all could not be restored.
    return layout._replace(id_bytes=(1 + sum(sizes[: world.rank]), 1 + sum(sizes)))


def pieces(table: Table, layout: Layout, count: int, options: Options) -> Iterator[dict[str, Any]]:
    """Yields this rank's slices of the table's variables, in `count` pieces."""
    next_byte, all_bytes = layout.id_bytes or (0, 0)
    for number, (first_slot, keys) in enumerate(_split(layout, count)):
        piece = _slices(table, layout, keys, first_slot, options)
        if number == 0:
            first, total = layout.buckets * table.group.rank, layout.buckets * table.group.size
            piece["entries"] = Slice(layout.entries, first, total)
        if layout.id_bytes:
            packed = strings.pack(table.storage.ids_of(keys).numpy())
            ends = next_byte + np.cumsum(packed[ID_LENGTHS], dtype=np.int64)
            piece["id_ends"] = Slice(tf.constant(ends), first_slot, layout.slots)
            piece["id_bytes"] = Slice(tf.constant(packed[ID_BYTES]), next_byte, all_bytes)
            next_byte += len(packed[ID_BYTES])
        yield piece


def _split(layout: Layout, count: int) -> Iterator[tuple[int, tf.Tensor]]:
    """Yields the first slot and the keys of each piece."""
    size = len(layout.keys)
    for number in range(count):
        start, end = size * number // count, size * (number + 1) // count
        yield layout.first_slot + start, layout.keys[start:end]


def head(table: Table, layout: Layout, options: Options) -> dict[str, Any]:
    """The values that are no rank's own: the hash's settings, and the slot of the default row."""
    default = tf.constant([table.storage.default_row])
    values = {"keys": tf.zeros([1], tf.int64), **_stored(table, default, options.table_dtype)}
    ids = {}
    if layout.id_bytes:
        values["id_ends"] = tf.ones([1], tf.int64)
        ids["id_bytes"] = Slice(tf.zeros([1], tf.uint8), 0, layout.id_bytes[1])
    return {
        **ids,
        "salt": tf.constant(layout.salt, tf.int64),
        "buckets": tf.constant(layout.buckets, tf.int64),
        **{name: Slice(value, frozen.DEFAULT_SLOT, layout.slots) for name, value in values.items()},
    }


def _keys(table: Table, min_count: int | None) -> tf.Tensor:
    if table.copy != 0:
        return tf.zeros([0], tf.int64)
    count, chunks = table.storage.scan(with_state=False)
    keys = np.empty(count, np.int64)
    end = 0
    for chunk in chunks:
        if chunk.non_finite:
            refuse_non_finite(f"table '{table.name}'")
        kept = chunk.keys
        if min_count is not None:
            counts = chunk.columns[USAGE][:, 0]
            kept = kept[(counts >= min_count) | (counts == 0)]
        keys[end : end + len(kept)] = kept
        end += len(kept)
    return tf.constant(keys[:end])


def _try_salt(
    world: Group, table: Table, keys: tf.Tensor, salt: int, buckets: int, most_slots: float
) -> Layout | None:
    sizes = roll_call.on_every_rank(
        world, PURPOSE, lambda: int(ops.dynamic_embedding_count_slots(keys, salt, buckets))
    )
    if min(sizes) < 0 or sum(sizes) > most_slots:
        return None
    first_slot, slots = 1 + sum(sizes[: world.rank]), 1 + sum(sizes)
    if slots > frozen.MOST_SLOTS:
        raise CheckpointError(
            f"Cannot export: table '{table.name}' needs {slots:,} places, and an export can index "
            f"{frozen.MOST_SLOTS:,}. Leave rare ids out with min_count=."
        )
    built = []

    def build() -> bool:
        built.extend(ops.dynamic_embedding_build_hash(keys, salt, buckets, first_slot))
        return bool(built.pop())

    if not all(roll_call.on_every_rank(world, PURPOSE, build)):
        return None
    return Layout(salt, buckets, slots, first_slot, *built)


def _slices(
    table: Table, layout: Layout, keys: tf.Tensor, start: int, options: Options
) -> dict[str, Any]:
    rows, _ = table.storage.read(keys)
    values = {"keys": keys, **_stored(table, rows, options.table_dtype)}
    return {name: Slice(value, start, layout.slots) for name, value in values.items()}


def _quantized(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns int8 levels `[n, dim]` and the scales `[n, 1]` that make them `rows` again."""
    scales = tf.reduce_max(tf.abs(rows), axis=1, keepdims=True) / 127
    return tf.saturate_cast(tf.round(tf.math.divide_no_nan(rows, scales)), tf.int8), scales


def _stored(table: Table, rows: tf.Tensor, table_dtype: str) -> dict[str, tf.Tensor]:
    if table_dtype == "float32":
        return {"rows": rows}
    if table_dtype == "int8":
        # Each op makes a copy, and the C library keeps large ones, so a few rows go at a time.
        count = max(_QUANTIZED_VALUES // table.dim, 1)
        parts = [_quantized(rows[at : at + count]) for at in range(0, max(len(rows), 1), count)]
        levels, scales = zip(*parts, strict=True)
        return {"rows": tf.concat(levels, 0), "scales": tf.concat(scales, 0)}
    narrow = tf.cast(rows, table_dtype)
    if not tf.reduce_all(tf.math.is_finite(narrow)):
        raise CheckpointError(
            f"Cannot export: table '{table.name}' has a row or a default_value that is too large "
            f"for {table_dtype}. Use another table_dtype."
        )
    return {"rows": tf.bitcast(narrow, tf.int16) if table_dtype == "float16" else narrow}


def refuse_non_finite(what: str) -> None:
    raise CheckpointError(f"Cannot export: there are NaN or infinite values in {what}.")
