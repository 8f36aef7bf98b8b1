"""What the measuring processes share. It runs in the peer's environment too."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

import tensorflow as tf

RANK = int(os.environ.get("HOROVOD_RANK", 0))


class StepTimes(tf.keras.callbacks.Callback):
    """Records the milliseconds from each step's end to the next, by epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.epochs: list[list[float]] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epochs.append([])
        self._last = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        now = time.perf_counter()
        self.epochs[-1].append(1000 * (now - self._last))
        self._last = now


def memory(field: str = "VmRSS") -> int:
    """Returns resident bytes, or with "VmHWM" their peak since `reset_peak`."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def report(**figures: Any) -> None:
    if RANK == 0:
        print(f"\nRESULT {json.dumps(figures)}", flush=True)
