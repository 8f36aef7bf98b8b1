"""The time and the traffic of a step."""

import statistics
import tempfile
from collections.abc import Iterable
from typing import Any

from benchmarks import chart
from benchmarks.runner import MB, Runner, table
from benchmarks.workloads import WORKLOADS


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
    chart.draw_steps(figures, run.options.output / "steps.png")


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
