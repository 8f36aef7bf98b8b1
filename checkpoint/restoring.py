"""A restore, as its steps: match, read everything aside, agree, and only then change the model."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping

import numpy as np

from dynamic_embedding import roll_call
from dynamic_embedding.checkpoint import dense, files, folders, manifest, objects, parts
from dynamic_embedding.checkpoint.progress import rows_bar
from dynamic_embedding.checkpoint.state import State, VariableList, require_eager
from dynamic_embedding.errors import CheckpointError, DamagedCheckpointError
from dynamic_embedding.job import Group
from dynamic_embedding.storage import Storage
from dynamic_embedding.table import Variable

PURPOSE = "restore a checkpoint"
_WITHOUT_STATE = "To leave optimizer state behind, pass optimizer_state=False."


@dataclasses.dataclass(frozen=True)
class Choice:
    """What to restore; see `Checkpoint.restore`."""

    tables: Iterable[str] | Mapping[str, str] | None = None
    dense: bool = True
    optimizer_state: bool = True


def restore(
    group: Group, path: str, state: State, choice: Choice
) -> tuple[manifest.Manifest, list[str]]:
    """Returns the checkpoint's manifest, and what it holds that was not restored."""
    require_eager(PURPOSE)
    roll_call.require_same(group, PURPOSE, "their path", path)
    job = _Restore(group, path, state, choice)
    if len(set(roll_call.on_every_rank(group, PURPOSE, job.open))) > 1:
        raise CheckpointError(f"The ranks see different checkpoints at {path}.")
    if choice.optimizer_state:
        state.build_optimizers()
    roll_call.on_every_rank(group, PURPOSE, job.match_variables)
    job.check_totals(roll_call.on_every_rank(group, PURPOSE, job.stage))
    if choice.dense and state.others:
        with objects.restoring(state.others) as load:
            roll_call.on_every_rank(
                group, PURPOSE, lambda: load(objects.choose(path, job.saved, state.others, group))
            )
    job.commit()
    return job.saved, job.unused()


class _Restore:
    saved: manifest.Manifest

    def __init__(self, group: Group, path: str, state: State, choice: Choice) -> None:
        self.group, self.path, self.state, self.choice = group, path, state, choice
        self.tables: list[tuple[manifest.Table, Variable]] = []
        self.lists: list[tuple[manifest.Dense, VariableList]] = []
        self.staged: list[Storage] = []
        self.values: list[list[np.ndarray]] = []

    def _refuse(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {problem}")

    def open(self) -> str:
        self.state.require_built()
        if not folders.is_checkpoint(self.path):
            raise self._not_a_checkpoint()
        self.saved = manifest.read(self.path)
        self._match_tables()
        return self.saved.id

    def _not_a_checkpoint(self) -> CheckpointError:
        if folders.is_tensorflow_checkpoint(self.path):
            return self._refuse("this is a checkpoint of tf.train.Checkpoint, which has no tables.")
        inside = [
            e
            for e in files.list_folder(self.path)
            if folders.is_checkpoint(files.join(self.path, e))
        ]
        hint = f" Name one of those inside it, such as {inside[-1]}." if inside else ""
        return DamagedCheckpointError(f"{self.path}: there is no checkpoint here.{hint}")

    def _match_tables(self) -> None:
        live, saved = self.state.tables(), {table.name: table for table in self.saved.tables}
        wanted = self.choice.tables
        if wanted is None:
            if extra := [name for name in saved if name not in live]:
                raise self._refuse(
                    f"table '{extra[0]}' is not in the model, which has {list(live)}. To choose "
                    "or rename tables, pass tables=."
                )
            wanted = list(live)
        names = [wanted] if isinstance(wanted, str) else wanted
        for ours, theirs in (
            names if isinstance(names, Mapping) else {n: n for n in names}
        ).items():
            if ours not in live:
                raise self._refuse(f"tables= names '{ours}', but the model has {list(live)}.")
            if theirs not in saved:
                raise self._refuse(
                    f"table '{theirs}' is not in the checkpoint, which has {list(saved)}. To "
                    "choose or rename tables, pass tables=."
                )
            was, now = saved[theirs], live[ours]
            if (was.dim, was.key_dtype) != (now.dim, now.key_dtype):
                raise self._refuse(
                    f"table '{theirs}' was saved with width {was.dim} and key type "
                    f"{was.key_dtype}, but the model's has width {now.dim} and key type "
                    f"{now.key_dtype}."
                )
            self.tables.append((was, now))

    def match_variables(self) -> None:
        choice, optimizers = self.choice, self.state.optimizers.values()
        # A compiled model that has taken no step loses nothing if only weights were saved.
        optional = not self.state.named_optimizers and not any(
            int(o.iterations) for o in optimizers
        )
        for was, now in self.tables if choice.optimizer_state and optimizers else []:
            theirs, ours = [c.name for c in was.columns[1:]], [c.name for c in now.storage.state]
            if theirs and ours and theirs != ours:
                raise self._refuse(
                    f"table '{was.name}' was saved with the optimizer state {theirs}, but its "
                    f"optimizer needs {ours}. {_WITHOUT_STATE}"
                )
        for live in self.state.variable_lists(choice.optimizer_state) if choice.dense else []:
            same_kind = [saved for saved in self.saved.dense if saved.kind == live.kind]
            match = next((s for s in same_kind if set(s.names) & set(live.names)), None)
            if (
                match is None
                and live.kind == "optimizer"
                and len(same_kind) == len(set(map(id, optimizers))) == 1
            ):
                match = same_kind[0]
            held = [saved.names[0] for saved in same_kind]
            problem = dense.mismatch(match, live) if match else f"the checkpoint has only {held}"
            if match and not problem:
                self.lists.append((match, live))
            elif live.kind == "random":
                warnings.warn(f"{self.path}: dropout starts afresh, as {problem}.", stacklevel=2)
            elif match or live.kind == "weights" or not optional:
                advice = (
                    _WITHOUT_STATE
                    if live.kind == "optimizer"
                    else "For tables alone, pass dense=False."
                )
                raise self._refuse(f"cannot restore {dense.subject(live)}: {problem}. {advice}")

    def stage(self) -> list[int]:
        self.values = [dense.read(self.path, saved, self.group) for saved, _ in self.lists]
        rows = sum(
            was.parts[n].rows for was, now in self.tables for n in parts.overlapping(was, now)
        )
        with rows_bar(self.group, f"Restoring {self.path}", rows) as bar:
            for was, now in self.tables:
                self.staged.append(
                    parts.stage(self.path, was, now, self.choice.optimizer_state, bar)
                )
        return [int(staged.size()) for staged in self.staged]

    def check_totals(self, sizes_by_rank: list[list[int]]) -> None:
        for (was, now), sizes in zip(self.tables, zip(*sizes_by_rank, strict=True), strict=True):
            if (found := sum(sizes) if now.sharded else min(sizes)) != was.rows:
                raise DamagedCheckpointError(
                    f"{self.path}: table '{was.name}' has {was.rows:,} rows, but only {found:,} "
                    "are in the part that their keys belong to."
                )

    def commit(self) -> None:
        for (_, table), staged in zip(self.tables, self.staged, strict=True):
            table.storage.swap(staged)
        for (_, live), values in zip(self.lists, self.values, strict=True):
            for variable, value in zip(live.variables, values, strict=True):
                variable.assign(value)
        self.staged.clear()

    def unused(self) -> list[str]:
        used = {id(saved) for saved, _ in [*self.tables, *self.lists]}
        others = self.state.others if self.choice.dense else {}
        return [
            *(f"table '{table.name}'" for table in self.saved.tables if id(table) not in used),
            *(dense.subject(saved) for saved in self.saved.dense if id(saved) not in used),
            *(f"'{name}'" for name in self.saved.object_names if name not in others),
        ]
