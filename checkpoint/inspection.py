"""Describes and checks checkpoints without a model."""

import datetime
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from dynamic_embedding.checkpoint import (
    arrays,
    dense,
    files,
    folders,
    listing,
    manifest,
    objects,
    parts,
)
from dynamic_embedding.checkpoint.progress import QUIET_SECONDS
from dynamic_embedding.errors import CheckpointError


def find(path: str) -> list[str]:
    """Returns `path` if it is a checkpoint, and otherwise those inside it, oldest first."""
    path = files.normalize(path)
    if folders.is_checkpoint(path):
        return [path]
    inside = [files.join(path, entry) for entry in files.list_folder(path)]
    inside = [child for child in inside if folders.is_checkpoint(child)]
    prefixes = dict.fromkeys(child.rpartition("-")[0] for child in inside)
    numbered = [
        entry.path for prefix in prefixes if prefix for entry in listing.checkpoints(prefix)
    ]
    if not inside:
        raise CheckpointError(f"{path}: there is no checkpoint here.")
    return [*(child for child in inside if child not in numbered), *numbered]


def summarize(path: str) -> dict[str, Any]:
    contents = manifest.read(path)
    saved_at = datetime.datetime.fromtimestamp(contents.saved_at // 10**6, datetime.UTC)
    return {
        "path": path,
        "saved_at": saved_at.isoformat(),
        "ranks": contents.ranks,
        "bytes": sum(file.bytes for file in contents.files()),
        "tables": [_summarize_table(table) for table in contents.tables],
        "dense": [
            {"name": d.names[0], "kind": d.kind, "variables": len(d.tensors), "bytes": d.file.bytes}
            for d in contents.dense
        ],
        "objects": contents.object_names,
    }


def _summarize_table(table: manifest.Table) -> dict[str, Any]:
    rows = [part.rows for part in table.parts]
    return {
        "name": table.name,
        "key_dtype": table.key_dtype,
        "rows": table.rows,
        "width": table.dim,
        "columns": [column.name for column in table.columns],
        "bytes": sum(file.bytes for part in table.parts for file in part.files.values()),
        "part_rows": rows,
        # The largest part over the mean: 1 is even.
        "balance": round(max(rows) * len(rows) / table.rows, 3) if table.rows else 1.0,
    }


def render(summary: dict[str, Any]) -> str:
    size = lambda count: tqdm.format_sizeof(count, "B")  # noqa: E731
    cells = [["table", "keys", "rows", "width", "size", "parts", "largest/mean", "columns"]] + [
        [
            *(t["name"], t["key_dtype"], f"{t['rows']:,}", str(t["width"]), size(t["bytes"])),
            *(str(len(t["part_rows"])), f"{t['balance']:.2f}", ", ".join(t["columns"])),
        ]
        for t in summary["tables"]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        [
            f"{summary['path']}: {size(summary['bytes'])}, saved {summary['saved_at']} by "
            f"{summary['ranks']} rank{'s' * (summary['ranks'] > 1)}",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells),
            *(
                f"{d['name']} ({d['kind']}): {d['variables']} dense variables, {size(d['bytes'])}"
                for d in summary["dense"]
            ),
            *(f"{name}: saved by TensorFlow" for name in summary["objects"]),
        ]
    )


def problems(path: str) -> Iterator[str]:
    """Reads every file of a checkpoint, and yields what is wrong with each."""
    try:
        contents = manifest.read(path)
    except CheckpointError as error:
        yield str(error)
        return
    subjects = {
        file.path: parts.subject(table, number)
        for table in contents.tables
        for number, part in enumerate(table.parts)
        for file in part.files.values()
    } | {
        file.path: f"the file with {dense.subject(group)}"
        for group in contents.dense
        for file in (group.file, *group.local_files)
    }
    for file in tqdm(list(contents.files()), path, unit=" files", delay=QUIET_SECONDS):
        try:
            arrays.verify(path, file, subjects.get(file.path, objects.SUBJECT))
        except (CheckpointError, OSError) as error:
            yield str(error)
