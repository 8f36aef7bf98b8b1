"""Times full saves and deltas with 1% of the rows changed, and a server's refresh from each."""

import os
import sys
from pathlib import Path

import numpy as np

import dynamic_embedding as de
from benchmarks import measure, models, workloads
from benchmarks.saving import ROUNDS, WORKLOAD, timed, train


def main(rows: int, folder: Path) -> None:
    train(model := models.ours(WORKLOAD), rows)
    trainer = de.train.CheckpointManager(de.train.Checkpoint(model=model), folder)
    served = models.ours(WORKLOAD, compiled=False)
    server = de.train.CheckpointManager(de.train.Checkpoint(model=served), folder)
    rng, figures = np.random.default_rng(0), {"full": [], "delta": []}
    for kind in ["full", "delta"] * ROUNDS:
        ids = workloads.scramble(rng.choice(rows, [rows // 100, 1], replace=False))
        model.train_on_batch({"t0": ids}, np.ones([len(ids), 1]))
        os.sync()
        save, _ = timed(lambda kind=kind: trainer.save(delta=kind == "delta"))
        size = sum(file.stat().st_size for file in Path(trainer.latest_checkpoint).rglob("*.*"))
        refresh, _ = timed(server.refresh)
        np.testing.assert_array_equal(served({"t0": ids}), model({"t0": ids}))
        figures[kind].append([size, save, refresh])
    measure.report(**{kind: np.median(runs, axis=0).tolist() for kind, runs in figures.items()})


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
