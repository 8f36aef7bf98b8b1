"""Rows of 16 bits, beside those of float32."""

from benchmarks.runner import Runner, table
from benchmarks.workloads import WORKLOADS

NARROW = ("bfloat16", "float16")


def precision(run: Runner) -> None:
    steps = {name: run("precision", name, 4 * run.options.rounds) for name in WORKLOADS}
    table(
        "workload | float32, warm ms | bfloat16 / float32 | float16 / float32",
        (
            [name, f"{r['step_ms']:.1f}", *(f"{r['ratios'][dtype]:.2f}" for dtype in NARROW)]
            for name, r in steps.items()
        ),
    )
    cases = [*((dtype, 2_400_000) for dtype in ("float32", *NARROW)), ("bfloat16", 20_000_000)]
    sizes = [(dtype, run("growth", "ours", rows, dtype)) for dtype, rows in cases]
    table(
        "value_dtype | rows | bytes a row",
        ([dtype, f"{r['rows']:,}", f"{r['bytes_per_row']:.0f}"] for dtype, r in sizes),
    )
