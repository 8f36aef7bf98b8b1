"""The same step on FBGEMM's table-batched embedding for CPUs, in PyTorch.

Its tables are static: ids are row numbers, and all rows exist from the start. Row-wise Adagrad is
its fused optimizer on CPUs. So this is a yardstick for the kernels, not a peer.
"""

import json
import statistics
import sys
import time

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from benchmarks import workloads

STEPS, UNTIMED = 63, 3


def main(name: str) -> None:
    workload = workloads.WORKLOADS[name]
    ids, lengths, labels = workloads.draw(workload, STEPS, rank=0)
    spec = (
        workloads.KEYS // workload.tables + 1,
        workload.dim,
        tbe.EmbeddingLocation.HOST,
        tbe.ComputeDevice.CPU,
    )
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [spec] * workload.tables, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.001
    )
    indices = torch.from_numpy(np.concatenate(ids, axis=1))
    # Ids that are not pooled are bags of one.
    lengths = lengths if workload.pooled else np.ones(indices.shape[1], np.int64)
    offsets = torch.from_numpy(np.concatenate([[0], np.cumsum(lengths)]))
    head = torch.nn.Linear(len(lengths) * workload.dim // workload.batch, 1)
    optimizer, times = torch.optim.Adam(head.parameters(), 0.001), []
    for step in [*range(STEPS)] * 2:
        start = time.perf_counter()
        optimizer.zero_grad()
        rows = tables(indices[step], offsets).reshape(workload.batch, -1)
        torch.nn.functional.mse_loss(head(rows), torch.from_numpy(labels[step])).backward()
        optimizer.step()
        times.append(1000 * (time.perf_counter() - start))
    print(f"RESULT {json.dumps({'warm': statistics.mean(times[STEPS + UNTIMED :])})}")


if __name__ == "__main__":
    main(*sys.argv[1:])
