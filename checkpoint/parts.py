"""Streams a table's shards to and from their files, in bounded chunks."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from dynamic_embedding.checkpoint import arrays, manifest
from dynamic_embedding.checkpoint.manifest import KEYS, Column, Part
from dynamic_embedding.errors import DamagedCheckpointError
from dynamic_embedding.storage import WEIGHTS, Storage, chunk_rows
from dynamic_embedding.table import Variable


def describe(table: Variable, parts: list[Part], with_state: bool) -> manifest.Table:
    widths = table.storage.widths if with_state else {WEIGHTS: table.dim}
    seed = f"{table.storage.initial.seed % 2**64:016x}"
    columns = [Column(name, width) for name, width in widths.items()]
    return manifest.Table(table.name, table.key_dtype, table.dim, seed, columns, parts)  # type: ignore[arg-type]


def write(
    folder: str, prefix: str, table: Variable, with_state: bool, bar: tqdm
) -> tuple[Part, int]:
    """Writes this rank's shard. Returns its record and how many of its values are not finite."""
    rows, chunks = table.storage.scan(with_state)
    first, last = manifest.hash_range(table.group.rank, table.group.size)
    part, non_finite = Part(rows, f"{first:016x}", f"{last:016x}", {}), 0
    with contextlib.ExitStack() as stack:
        append = {}
        for name, (dtype, shape) in _layout(describe(table, [], with_state).columns, rows).items():
            path = f"{prefix}-part{table.group.rank}-{name}.npy"
            part.files[name], append[name] = stack.enter_context(
                arrays.writing(folder, path, dtype, shape)
            )
        for chunk in chunks:
            for name, values in {KEYS: chunk.keys, **chunk.columns}.items():
                append[name](values)
            non_finite += chunk.non_finite
            bar.update(len(chunk.keys))
    return part, non_finite


def read(
    folder: str, table: manifest.Table, number: int, names: Sequence[str]
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Yields the keys and the named columns of one part, and raises at the end if it is damaged."""
    part = table.parts[number]
    columns = [column for column in table.columns if column.name in names]
    step = chunk_rows([column.width for column in columns])
    streams = {
        name: arrays.read_rows(folder, part.files[name], subject(table, number), dtype, shape, step)
        for name, (dtype, shape) in _layout(columns, part.rows).items()
    }
    # Being strict also runs every stream to its end, where it checks its checksum.
    for keys, *values in zip(*streams.values(), strict=True):
        yield keys, dict(zip(list(streams)[1:], values, strict=True))


def overlapping(saved: manifest.Table, table: Variable) -> list[int]:
    """Returns the numbers of the parts that may hold rows of this rank."""
    mine = manifest.hash_range(table.group.rank, table.group.size)
    return [number for number, part in enumerate(saved.parts) if part.overlaps(*mine)]


def stage(
    folder: str, saved: manifest.Table, table: Variable, with_state: bool, bar: tqdm
) -> Storage:
    """Returns a new table that holds this rank's saved rows. `table` is not touched."""
    staged = table.storage.blank(int.from_bytes(bytes.fromhex(saved.seed), "big", signed=True))
    names = list(staged.widths) if with_state else [WEIGHTS]
    for number in overlapping(saved, table):
        chunks = read(folder, saved, number, names)
        for keys, columns in chunks:
            try:
                staged.load(keys, columns)
            except tf.errors.InvalidArgumentError as error:
                for _ in chunks:  # If a flipped bit made two keys equal, the checksum says so.
                    pass
                raise DamagedCheckpointError(
                    f"{folder}: {subject(saved, number)} cannot be loaded. {error.message}"
                ) from error
            bar.update(len(keys))
    return staged


def subject(table: manifest.Table, number: int) -> str:
    return f"part {number} of table '{table.name}'"


def _layout(columns: Sequence[Column], rows: int) -> dict[str, tuple[str, list[int]]]:
    return {KEYS: ("<i8", [rows])} | {c.name: ("<f4", [rows, c.width]) for c in columns}
