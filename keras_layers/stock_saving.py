"""Carries tables in `.keras` and `.weights.h5` files."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dynamic_embedding.errors import CheckpointError
from dynamic_embedding.storage import WEIGHTS, Storage, chunk_rows
from dynamic_embedding.table import Variable

FORMAT_VERSION = 1


def save_tables(tables: Sequence[Variable], store: Any) -> None:
    """Puts whole tables, with optimizer state, into a layer's part of a Keras file."""
    described = []
    for place, table in enumerate(tables):
        if table.group.size > 1:
            raise CheckpointError(
                f"Table '{table.name}' is spread over {table.group.size} ranks, so a Keras file "
                "would hold only this rank's rows. Use de.train.Checkpoint on every rank."
            )
        count, chunks = table.storage.scan()
        keys = np.empty(count, np.int64)
        columns = {n: np.empty([count, w], np.float32) for n, w in table.storage.widths.items()}
        start = 0
        for chunk in chunks:
            rows = slice(start, start := start + len(chunk.keys))
            keys[rows] = chunk.keys
            for name, values in chunk.columns.items():
                columns[name][rows] = values
        store[f"{place}.keys"] = keys
        for name, values in columns.items():
            store[f"{place}.{name}"] = values
        described.append({**_identity(table), "seed": table.storage.initial.seed})
    header = json.dumps({"version": FORMAT_VERSION, "tables": described})
    store["header"] = np.frombuffer(header.encode(), np.uint8)


def load_tables(tables: Sequence[Variable], store: Mapping[str, Any]) -> None:
    stored = set(store.keys())
    if "header" not in stored:
        raise CheckpointError(f"The file holds no rows for table '{tables[0].name}'.")
    header = json.loads(np.asarray(store["header"]).tobytes())
    if header["version"] > FORMAT_VERSION:
        raise CheckpointError(f"A newer release wrote the rows of table '{tables[0].name}'.")
    saved = {entry["name"]: (place, entry) for place, entry in enumerate(header["tables"])}
    found = {
        name: {k: v for k, v in entry.items() if k != "seed"} for name, (_, entry) in saved.items()
    }
    if found != {table.name: _identity(table) for table in tables}:
        raise CheckpointError(
            f"The file holds the tables {list(found.values())}, but the layer has "
            f"{[_identity(table) for table in tables]}."
        )
    staged: list[Storage] = []
    for table in tables:
        place, entry = saved[table.name]
        staged.append(table.storage.blank(entry["seed"]))
        names = [n for n in table.storage.widths if n == WEIGHTS or f"{place}.{n}" in stored]
        keys, columns = store[f"{place}.keys"], {n: store[f"{place}.{n}"] for n in names}
        step = chunk_rows(list(table.storage.widths.values()))
        for start in range(0, len(keys), step):
            rows = slice(start, start + step)
            staged[-1].load(keys[rows], {name: values[rows] for name, values in columns.items()})
    for table, loaded in zip(tables, staged, strict=True):
        table.storage.swap(loaded)


def _identity(table: Variable) -> dict[str, Any]:
    return {"name": table.name, "dim": table.dim, "key_dtype": table.key_dtype}
