"""Counts the bytes that cross the loopback interface in a step, beside the formula in the docs."""

from pathlib import Path

import numpy as np

import dynamic_embedding as de
from benchmarks import measure, models, step, workloads

STEPS = 20


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def main() -> None:
    workload, ranks = workloads.WORKLOADS["one table"], de.size()
    model, dataset = models.ours(workload), step.batches(workload, STEPS)
    model.fit(dataset, verbose=0, shuffle=False)
    before = loopback_bytes()
    model.fit(dataset, verbose=0, shuffle=False)
    measured = (loopback_bytes() - before) / STEPS / ranks
    distinct = np.mean([len(np.unique(ids["t0"])) for ids, _ in dataset])
    dense = model.layers[-1].count_params()
    formula = (ranks - 1) / ranks * (distinct * (16 + 8 * workload.dim) + 8 * dense)
    formula += 24 * (ranks - 1) * (4 + workload.tables)
    measure.report(distinct=distinct, formula=formula, measured=measured)


if __name__ == "__main__":
    main()
