"""Runs the benchmarks, each measurement in a fresh process, and prints them as Markdown."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import chart
from benchmarks.workloads import WORKLOADS

MB = 1e6


class Runner:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.environments = {"tfra": options.peer, "fbgemm": options.fbgemm}

    def __call__(
        self, module: str, *arguments: object, ranks: int = 1, library: str = "ours"
    ) -> Any:
        tools = (self.environments.get(library) or Path(sys.prefix)).absolute() / "bin"
        launcher = [tools / "horovodrun", "--gloo", "-np", ranks] if ranks > 1 else []
        command = [*launcher, tools / "python", "-m", f"benchmarks.{module}", *arguments]
        print(f"{module} {' '.join(map(str, arguments))}, {ranks} rank(s)", file=sys.stderr)
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode or not (result := re.search("RESULT (.*)", done.stdout)):
            sys.exit(f"It failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
        return json.loads(result[1])


def table(header: str, rows: Iterable[Sequence[object]]) -> None:
    columns = header.split(" | ")
    lines = [columns, ["---"] * len(columns), *rows]
    print("\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), flush=True)


def steps(run: Runner) -> None:
    figures: dict[tuple[str, int], dict[str, dict[str, float]]] = {}
    for name in WORKLOADS:
        for ranks in (1, 2):
            # In turn, so that a drift in the machine's speed hits both libraries.
            libraries = [*["tfra", "ours"] * run.options.rounds, "no table"]
            libraries += ["fbgemm"] * (ranks == 1 and run.options.fbgemm is not None)
            results: dict[str, list[Any]] = {library: [] for library in libraries}
            for library in libraries:
                call = ("fbgemm", name) if library == "fbgemm" else ("step", library, name)
                results[library].append(run(*call, ranks=ranks, library=library))
            figures[name, ranks] = {
                library: {
                    p: statistics.median(r[p] for r in runs)
                    for p in ("growing", "warm")
                    if p in runs[0]
                }
                for library, runs in results.items()
            }

    def row(case: dict[str, dict[str, float]]) -> Iterable[str]:
        for phase in ("warm", "growing"):
            ours, tfra = case["ours"][phase], case["tfra"][phase]
            yield from (f"{ours:.1f}", f"{tfra:.0f}", f"**{tfra / ours:.1f}x**")
        yield from (f"{case[o]['warm']:.1f}" if o in case else "" for o in ("no table", "fbgemm"))

    table(
        "workload | ranks | warm, ms | TFRA | speed-up | growing, ms | TFRA | speed-up | "
        "no table | FBGEMM",
        ([*key, *row(case)] for key, case in figures.items()),
    )
    chart.draw(figures, run.options.output / "steps.png")


def memory(run: Runner) -> None:
    cases = [
        ("ours", 1_200_000),
        ("ours", 2_400_000),
        ("ours", 20_000_000),
        ("tfra", 1_200_000),
        ("tfra", 2_400_000),
    ]
    results = [(library, run("growth", library, rows, library=library)) for library, rows in cases]
    table(
        "library | rows | bytes a row | peak / final | median step, ms | slowest / median",
        (
            [
                *(library, f"{r['rows']:,}", f"{r['bytes_per_row']:.0f}", f"{r['peak_ratio']:.2f}"),
                *(f"{r['median_ms']:.0f}", f"{r['slowest_ms'] / r['median_ms']:.1f}"),
            ]
            for library, r in results
        ),
    )


def saving(run: Runner) -> None:
    checkpoints, exports = [], []
    for library, rows in [("ours", 2_000_000), ("tfra", 2_000_000), ("ours", 20_000_000)]:
        with tempfile.TemporaryDirectory(dir=run.options.output) as folder:
            phases = ["save", "restore", *["export", "load"] * (library == "ours")]
            r = {
                phase: run("saving", phase, library, rows, folder, library=library)
                for phase in phases
            }
        save, restore = r["save"], r["restore"]
        checkpoints.append(
            [
                *(library, f"{rows:,}", f"{save['bytes'] / MB:,.0f}", f"{save['seconds']:.2f}"),
                *(f"{save['seconds'] / save['numpy_seconds']:.2f}", f"{save['extra'] / MB:.0f}"),
                *(f"{restore['seconds']:.2f}", f"{restore['extra'] / MB:.0f}"),
                f"{restore['bytes_per_row']:.0f}",
            ]
        )
        if load := r.get("load"):
            exports.append(
                [
                    *(f"{rows:,}", f"{load['payload'] / MB:,.0f}", f"{r['export']['seconds']:.1f}"),
                    *(f"{r['export']['extra'] / load['payload']:.2f}", f"{load['seconds']:.1f}"),
                    *(f"{load['resident_ratio']:.2f}", f"{load['peak_ratio']:.2f}"),
                ]
            )
    table(
        "library | rows | MB | save, s | save / NumPy | extra MB | restore, s | extra MB | "
        "kept, B/row",
        checkpoints,
    )
    table(
        "rows | keys and weights, MB | export, s | extra / size | load, s | "
        "resident / size | peak / size",
        exports,
    )


def aligning(run: Runner) -> None:
    result = run("aligning", ranks=2)
    table(
        "step, ms | with align / without", [[f"{result['step_ms']:.1f}", f"{result['ratio']:.3f}"]]
    )


def wire(run: Runner) -> None:
    results = {ranks: run("wire", ranks=ranks) for ranks in (2, 3, 4)}
    table(
        "ranks | distinct keys | formula, MB | measured, MB",
        (
            [n, f"{r['distinct']:,.0f}", f"{r['formula'] / MB:.2f}", f"{r['measured'] / MB:.2f}"]
            for n, r in results.items()
        ),
    )


def soak(run: Runner) -> None:
    with tempfile.TemporaryDirectory(dir=run.options.output) as folder:
        result = run("soak", folder, ranks=2)
    table(
        "after step | resident MB | median step, ms",
        (
            [f"{n},000", f"{result['memory'][n - 1] / MB:.0f}", f"{result['step_ms'][n - 1]:.1f}"]
            for n in (2, 5, 10, 15, 20)
        ),
    )


SUITES: dict[str, Callable[[Runner], None]] = {
    s.__name__: s for s in (steps, memory, saving, aligning, wire, soak)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--peer", type=Path, required=True, help="the environment with TFRA")
    parser.add_argument("--fbgemm", type=Path, help="an environment with fbgemm-gpu-cpu")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each step benchmark")
    parser.add_argument("--output", type=Path, default=Path("output/benchmarks"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    options.output.mkdir(parents=True, exist_ok=True)
    print(f"{os.cpu_count()} cores")
    for name in options.suites or SUITES:
        SUITES[name](Runner(options))


if __name__ == "__main__":
    main()
