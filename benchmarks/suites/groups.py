"""Replica groups: quality, traffic, drift, and time over a slow link."""

import json
from typing import Any

from benchmarks import chart, link
from benchmarks.runner import MB, Runner, table

# Each one's settings and steps, chosen with `--validate`.
RUNS: dict[str, tuple[dict[str, float], int]] = {
    "synchronous": ({}, 400),
    "LocalSGD": ({}, 900),
    "DiLoCo": ({"learning_rate": 1.0, "momentum": 0.3}, 700),
    "Scaffold": ({}, 700),
}
DELAY = 0.005


def train(run: Runner, name: str, *more: object, **options: Any) -> list[dict[str, float]]:
    settings, steps = RUNS[name]
    return run("replicas", name, json.dumps(settings), steps, *more, ranks=4, **options)["points"]


def groups(run: Runner) -> None:
    curves = {name: train(run, name) for name in RUNS}
    ends, drift = {name: points[-1] for name, points in curves.items()}, run("drift", ranks=4)
    table(
        "training | steps | test RMSE | collectives between groups | fewer | "
        "MB that a rank sends across | drift",
        (
            [
                *(name, end["steps"], f"{end['rmse']:.4f}", f"{end['collectives']:,.0f}"),
                f"{ends['synchronous']['collectives'] / end['collectives']:.0f}x",
                *(f"{end['bytes'] / MB:.1f}", f"{drift[name][-1]:.1e}" if name in drift else ""),
            ]
            for name, end in ends.items()
        ),
    )
    chart.draw_groups(curves, drift, run.options.output / "groups.png")


def slow_link(run: Runner) -> None:
    if not link.is_possible():
        print("\nThe slow link is left out: it needs root, iproute2 and /dev/net/tun.")
        return
    goal = train(run, "synchronous")[-1]["rmse"] + 0.01
    with link.delayed(DELAY) as cable:
        ends = {name: train(run, name, "--goal", goal, link=cable)[-1] for name in RUNS}
    table(
        f"training | steps to RMSE {goal:.4f} | seconds | speed-up | MB on the link",
        (
            [
                *(name, end["steps"], f"{end['seconds']:.1f}"),
                f"{ends['synchronous']['seconds'] / end['seconds']:.1f}x",
                f"{end['link_bytes'] / MB:.0f}",
            ]
            if end["rmse"] <= goal
            else [name, "not reached", "", "", ""]
            for name, end in ends.items()
        ),
    )
