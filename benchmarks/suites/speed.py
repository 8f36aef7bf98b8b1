"""The time and the traffic of a step."""

import statistics
import tempfile
from collections.abc import Iterable
from typing import Any

from benchmarks import chart, link
from benchmarks.runner import MB, Runner, table
from benchmarks.workloads import WORKLOADS


def steps(run: Runner) -> None:
    figures: dict[tuple[str, int], dict[str, dict[str, float]]] = {}
    for name in WORKLOADS:
        for ranks in (1, 2):
            # In turn, so that a drift in the machine's speed hits both libraries.
            libraries = ["tfra", "ours", "no table"] * run.options.rounds
            if ranks == 1 and run.options.fbgemm is not None and not WORKLOADS[name].hidden:
                libraries += ["row-wise", "fbgemm"] * run.options.rounds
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
        for other in ("no table", "row-wise", "fbgemm"):
            yield f"{case[other]['warm']:.1f}" if other in case else ""

    table(
        "workload | ranks | warm, ms | TFRA | speed-up | growing, ms | TFRA | speed-up | "
        "no table | row-wise Adagrad | FBGEMM",
        ([*key, *row(case)] for key, case in figures.items()),
    )
    chart.draw_steps(figures, run.options.output / "steps.png")


def layers(run: Runner) -> None:
    lines = []
    for name in ("many tables", "ranking"):
        rounds = [
            [run("step", kind, name, ranks=2)["warm"] for kind in ("ours", "apart")]
            for _ in range(run.options.rounds)
        ]
        together, apart = map(statistics.median, zip(*rounds, strict=True))
        lines.append([name, f"{together:.1f}", f"{apart:.1f}", f"{apart / together:.2f}"])
    table("workload | one collection, ms | a layer for each table | ratio", lines)


def round_trips(run: Runner) -> None:
    """What a step gains for each millisecond of delay is the number of its round trips."""
    table(
        "ranks | small step, ms",
        ([n, f"{run('step', 'ours', 'small', ranks=n)['warm']:.1f}"] for n in (1, 2, 4, 8)),
    )
    if not link.is_possible():
        print("\nThe slow link is left out: it needs root, iproute2 and /dev/net/tun.")
        return
    steps: dict[str, list[float]] = {"ratings": [], "small": []}
    for milliseconds in (0, 10):
        with link.delayed(milliseconds / 2000) as cable:
            first, last = run("replicas", "synchronous", "{}", 100, ranks=4, link=cable)["points"]
            steps["ratings"].append(1000 * (last["seconds"] - first["seconds"]) / 50)
            steps["small"].append(run("step", "ours", "small", ranks=4, link=cable)["warm"])
    table(
        "model | step with no delay, ms | with a round trip of 10 ms | round trips",
        ([name, f"{a:.0f}", f"{b:.0f}", f"{(b - a) / 10:.1f}"] for name, (a, b) in steps.items()),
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
