"""Lets the stock `tf.train.CheckpointManager` drive our checkpoint, through its private `_write`.

That manager prunes by deleting `<path>.index`, in a callback. The folders whose index it deleted
are removed afterwards.
"""

import inspect
import json
from collections.abc import Callable
from typing import Any

from dynamic_embedding import job, roll_call
from dynamic_embedding.checkpoint import files, folders
from dynamic_embedding.checkpoint.saving import PURPOSE


class StockManagerShim:
    _save_as: Callable[..., Any]

    def _write(self, file_prefix: str, options: Any = None) -> str:
        path, group = files.normalize(file_prefix), job.world()
        prefix = path.rpartition("-")[0]
        roll_call.on_first_rank(group, PURPOSE, lambda: folders.tidy_numbered(prefix))
        self._save_as(path, writer="stock_manager")
        roll_call.on_first_rank(group, PURPOSE, lambda: _note_indexed(prefix))
        roll_call.on_every_rank(group, PURPOSE, lambda: run_callbacks(options, file_prefix))
        roll_call.on_first_rank(group, PURPOSE, lambda: _sweep(prefix))
        return file_prefix


def run_callbacks(options: Any, path: str) -> None:
    """Calls the write callbacks of a `tf.train.CheckpointOptions`."""
    for callback in getattr(options, "experimental_write_callbacks", None) or []:
        callback(*[path][: len(inspect.signature(callback).parameters)])


def _noted(prefix: str) -> list[int]:
    return json.loads(files.read(f"{prefix}.pruning")) if files.exists(f"{prefix}.pruning") else []


def _note_indexed(prefix: str) -> None:
    """Records what may be pruned, so that a crash while pruning leaves nothing for good."""
    numbers = {*_noted(prefix), *folders.numbered(prefix, ".index")}
    files.replace(f"{prefix}.pruning", json.dumps(sorted(numbers)).encode())


def _sweep(prefix: str) -> None:
    for path in (f"{prefix}-{number}" for number in _noted(prefix)):
        if folders.is_checkpoint(path) and not files.exists(f"{path}.index"):
            folders.delete(path)
    files.remove(f"{prefix}.pruning")
