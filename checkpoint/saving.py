"""A save, as its steps: agree, make a folder, write on every rank, commit on one."""

import contextlib
import dataclasses
import time
import warnings

import msgspec

from dynamic_embedding import replicas, roll_call
from dynamic_embedding.checkpoint import arrays, dense, files, folders, manifest, objects, parts
from dynamic_embedding.checkpoint.progress import rows_bar
from dynamic_embedding.checkpoint.state import State, require_eager
from dynamic_embedding.errors import CheckpointError
from dynamic_embedding.job import Group

PURPOSE = "save a checkpoint"


@dataclasses.dataclass(frozen=True)
class Details:
    """What the manifest says of a save, apart from its contents."""

    save_counter: int
    writer: manifest.Writer = "checkpoint"
    with_optimizers: bool = True
    not_before: int = 0  # Keeps `saved_at` rising when a clock is set back.


class _Written(msgspec.Struct):
    """One rank's files."""

    parts: dict[str, manifest.Part] = {}
    dense: list[manifest.File] = []
    local: dict[int, manifest.File] = {}
    objects: manifest.Objects | None = None
    non_finite: list[str] = []


def save(group: Group, path: str, state: State, details: Details) -> manifest.Manifest:
    require_eager(PURPOSE)
    roll_call.on_every_rank(group, PURPOSE, state.require_built)
    tables = [(name, table.dim) for name, table in state.tables().items()]
    roll_call.require_same(group, PURPOSE, "their path or tables", [path, tables])
    if details.with_optimizers:
        state.build_optimizers()
    state.require_aligned(group, PURPOSE)
    job = _Save(group, path, state, details)
    try:
        save_id = roll_call.on_first_rank(group, PURPOSE, lambda: folders.begin(path))
        reports = roll_call.on_every_rank(group, PURPOSE, lambda: job.write(save_id))
        written = msgspec.convert(reports, list[_Written], str_keys=True)
        contents = job.describe(save_id, written)
        roll_call.on_first_rank(group, PURPOSE, lambda: _commit(path, contents))
    except Exception:
        if group.rank == 0:
            with contextlib.suppress(OSError):
                folders.tidy(path)
        raise
    if bad := sorted({name for report in written for name in report.non_finite}):
        warnings.warn(
            f"{path} was saved, but there are NaN or infinite values in {', '.join(bad)}.",
            RuntimeWarning,
            stacklevel=4,
        )
    return contents


def _commit(path: str, contents: manifest.Manifest) -> None:
    for file in contents.files():
        try:
            arrays.check_size(path, file, "a file that another rank wrote")
        except CheckpointError as error:
            raise CheckpointError(f"{error} Do all ranks share this folder?") from None
    folders.commit(path, contents)


class _Save:
    def __init__(self, group: Group, path: str, state: State, details: Details) -> None:
        self.group, self.path, self.details = group, path, details
        self.tables = list(state.tables().values())
        self.others = state.others
        self.lists = state.variable_lists(details.with_optimizers)
        self.local_places = [replicas.differing(group, item.variables) for item in self.lists]

    def write(self, save_id: str) -> dict:
        rank, data, written = self.group.rank, manifest.data_folder(save_id), _Written()
        folders.require_shared(files.join(self.path, data))
        mine = [(n, t) for n, t in enumerate(self.tables) if t.sharded or rank == 0]
        with rows_bar(
            self.group, f"Saving {self.path}", sum(int(t.size()) for _, t in mine)
        ) as bar:
            for number, table in mine:
                written.parts[table.name], bad = parts.write(
                    self.path, f"{data}/table{number}", table, self.details.with_optimizers, bar
                )
                written.non_finite += [f"table '{table.name}'"] if bad else []
        for number, (item, places) in enumerate(zip(self.lists, self.local_places, strict=True)):
            if rank == 0:
                written.dense.append(
                    dense.write(self.path, f"{data}/dense{number}.npy", item.variables)
                )
                written.non_finite += (
                    dense.non_finite(item.variables) if item.kind == "weights" else []
                )
            if places:
                own = [item.variables[place] for place in places]
                written.local[number] = dense.write(
                    self.path, f"{data}/dense{number}-rank{rank}.npy", own
                )
        if self.others:
            written.objects = objects.write(self.path, f"{data}/objects-rank{rank}", self.others)
        return msgspec.to_builtins(written, str_keys=True)

    def describe(self, save_id: str, written: list[_Written]) -> manifest.Manifest:
        tables = [
            parts.describe(
                table,
                [report.parts[table.name] for report in written if table.name in report.parts],
                self.details.with_optimizers,
            )
            for table in self.tables
        ]
        lists = [
            manifest.Dense(
                item.kind,
                item.names,
                item.classes,
                dense.describe(item.variables),
                written[0].dense[number],
                self.local_places[number],
                [report.local[number] for report in written if number in report.local],
            )
            for number, item in enumerate(self.lists)
        ]
        return manifest.Manifest(
            id=save_id,
            saved_at=max(time.time_ns() // 1000, self.details.not_before),
            save_counter=self.details.save_counter,
            writer=self.details.writer,
            ranks=self.group.size,
            tables=tables,
            dense=lists,
            object_names=list(self.others),
            objects=[report.objects for report in written if report.objects],
        )
