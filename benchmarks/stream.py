"""Streams 100 million ids of the one-table workload through a table with the options given."""

import json
import statistics
import sys

import tensorflow as tf

from benchmarks import measure, models, workloads

WORKLOAD = workloads.WORKLOADS["one table"]
PARTS, STEPS = 20, 47


def part(number: int) -> tf.data.Dataset:
    (ids,), _, labels = workloads.draw(WORKLOAD, STEPS, number)
    ids = workloads.scramble(ids).reshape(STEPS, WORKLOAD.batch, -1)
    return tf.data.Dataset.from_tensor_slices(({"t0": ids}, labels))


def main(options: str) -> None:
    model, times = models.ours(WORKLOAD, **json.loads(options)), measure.StepTimes()
    memory, rows = [], []
    for number in range(PARTS):
        model.fit(part(number), verbose=0, shuffle=False, callbacks=[times])
        memory.append(measure.memory())
        rows.append(int(model.get_layer("table").params.size()))
    # A part's first step makes its iterator, and the very first ones trace the graph.
    step_ms = [statistics.mean(epoch[3:]) for epoch in times.epochs]
    measure.report(memory=memory, rows=rows, step_ms=step_ms)


if __name__ == "__main__":
    main(*sys.argv[1:])
