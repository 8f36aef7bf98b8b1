"""Bounded tables and deltas."""

import json
import tempfile

import numpy as np

from benchmarks.runner import MB, Runner, table

TABLES = {
    "unbounded": {},
    "`lru`": {"max_rows": 1_000_000},
    "`lfu`": {"max_rows": 1_000_000, "evict": "lfu"},
    "`lru`, `admit_after=2`": {"max_rows": 1_000_000, "admit_after": 2},
}


def bounded(run: Runner) -> None:
    runs = {name: [] for name in TABLES}
    for name in [*TABLES] * run.options.rounds:
        runs[name].append(run("stream", json.dumps(TABLES[name])))
    # From the third part on, every budget is full.
    ms = {name: np.median([np.mean(r["step_ms"][2:]) for r in some]) for name, some in runs.items()}
    table(
        "table | rows | MB after 15M ids | 50M | 100M | step, ms | / unbounded | slowest step, ms",
        (
            [
                *(name, f"{some[0]['rows'][-1]:,}"),
                *(f"{some[0]['memory'][part] / MB:,.0f}" for part in (2, 9, 19)),
                *(f"{ms[name]:.1f}", f"{ms[name] / ms['unbounded']:.2f}"),
                f"{np.median([r['slowest_ms'] for r in some]):.0f}",
            ]
            for name, some in runs.items()
        ),
    )


def deltas(run: Runner) -> None:
    with tempfile.TemporaryDirectory(dir=run.options.output) as folder:
        result = run("delta", 2_000_000, folder)
    full, delta = (np.array(result[kind]) / [MB, 1e-3, 1e-3] for kind in ("full", "delta"))
    table(
        "save | MB | save, ms | refresh, ms",
        [
            ["full", *(f"{value:,.0f}" for value in full)],
            ["delta", *(f"{value:,.0f}" for value in delta)],
            ["delta / full", *(f"{value:.1%}" for value in delta / full)],
        ],
    )
