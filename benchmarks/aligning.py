"""What `de.data.align` adds to a warm step, where the ranks do not know their datasets' lengths."""

import statistics

import dynamic_embedding as de
from benchmarks import measure, models, step, workloads

STEPS = 67
ROUNDS = 12


def main() -> None:
    workload = workloads.WORKLOADS["one table"]
    model = models.ours(workload)
    plain = step.batches(workload, STEPS).filter(lambda *_: True)
    datasets = {"plain": plain, "aligned": de.data.align(plain)}
    model.fit(plain, verbose=0, shuffle=False)
    means: dict[str, list[float]] = {name: [] for name in datasets}
    for _ in range(ROUNDS):  # In turn, so that a drift in the machine's speed hits both.
        for name, dataset in datasets.items():
            model.fit(dataset, verbose=0, shuffle=False, callbacks=[times := measure.StepTimes()])
            means[name].append(statistics.mean(times.epochs[0][step.UNTIMED :]))
    ratios = [a / p for a, p in zip(means["aligned"], means["plain"], strict=True)]
    measure.report(step_ms=statistics.median(means["plain"]), ratio=statistics.median(ratios))


if __name__ == "__main__":
    main()
