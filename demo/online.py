"""Streams MovieLens in time order through bounded tables, while a second process serves.

The server predicts each window of ratings before the trainer sees it: once with a model that
follows the trainer's deltas, and once with one that stays as it was after the warm-up.
"""

import argparse
import multiprocessing
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import keras
import movielens
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

import dynamic_embedding as de

BATCH = 50
SIZE = 8  # A row is a vector of this size, then a bias.
_server: dict[str, de.train.CheckpointManager] = {}  # Filled in the serving process.


def build(options: argparse.Namespace, mean: float) -> keras.Model:
    ids = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "movie")}
    start = keras.initializers.RandomNormal(stddev=0.02)
    tables = {
        "user": de.TableConfig(SIZE + 1, initializer=start, max_rows=options.users),
        "movie": de.TableConfig(
            SIZE + 1, initializer=start, max_rows=options.movies, admit_after=2
        ),
    }
    rows = de.keras.layers.EmbeddingCollection(tables, {n: n for n in ids}, name="tables")(ids)
    user, movie = rows["user"], rows["movie"]
    affinity = keras.ops.sum(user[:, :-1] * movie[:, :-1], axis=1)
    return keras.Model(ids, mean + user[:, -1] + movie[:, -1] + affinity)


def manager_of(model: keras.Model, folder: Path) -> de.train.CheckpointManager:
    return de.train.CheckpointManager(de.train.Checkpoint(model=model), folder, max_to_keep=1)


def start_server(options: argparse.Namespace, mean: float, folder: Path) -> None:
    for name in ("refreshed", "frozen"):
        _server[name] = manager_of(build(options, mean), folder)
        _server[name].refresh()


def serve(ids: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    _server["refreshed"].refresh()
    return {name: each.checkpoint.model.predict_on_batch(ids) for name, each in _server.items()}


def pieces(ratings: pd.DataFrame, size: int) -> list[pd.DataFrame]:
    return [ratings[start : start + size] for start in range(0, len(ratings), size)]


def learn(model: keras.Model, ratings: pd.DataFrame) -> None:
    for batch in pieces(ratings, BATCH):
        model.train_on_batch(movielens.ids_of(batch), batch.rating.to_numpy(np.float32))


def plot(squared_errors: pd.DataFrame, path: Path) -> None:
    span = max(len(squared_errors) // 10, 1)
    axes = (figure := Figure(figsize=(7, 3.6), layout="constrained")).subplots()
    for name, errors in squared_errors.items():
        axes.plot(errors.rolling(span).mean() ** 0.5, label=f"{name} server")
    axes.set(xlabel="ratings so far", ylabel=f"RMSE of the last {span:,} predictions")
    axes.set_title("Upcoming MovieLens ratings (data: GroupLens)")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = movielens.options(__doc__, has_split=False)
    parser.add_argument("--users", type=int, default=200, help="the most users that have a row")
    parser.add_argument("--movies", type=int, default=3000, help="the most movies that have a row")
    parser.add_argument("--window", type=int, default=200, help="ratings between two deltas")
    options = parser.parse_args()
    if options.window < 1 or de.size() > 1:
        sys.exit("Run this demo with plain python, and with a window of at least 1.")
    ratings = movielens.load(options.ratings).sort_values("time", kind="stable", ignore_index=True)
    warm_up, stream = ratings[: len(ratings) // 5], ratings[len(ratings) // 5 :]
    mean, folder = float(warm_up.rating.mean()), options.output / "online/checkpoints"
    shutil.rmtree(folder, ignore_errors=True)  # An earlier run's have seen the ratings to come.

    model = build(options, mean)
    adagrad = keras.optimizers.Adagrad(0.2, initial_accumulator_value=0.01)
    model.compile(de.DynamicEmbeddingOptimizer(adagrad), "mse")
    learn(model, warm_up)
    (manager := manager_of(model, folder)).save()

    answers, fresh = [], multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, start_server, (options, mean, folder)) as server:
        for window in tqdm(pieces(stream, options.window), unit="delta"):
            answers.append(
                pd.DataFrame(server.submit(serve, movielens.ids_of(window)).result(), window.index)
            )
            learn(model, window)
            manager.save(delta=True)

    squared_errors = pd.concat(answers).sub(stream.rating, axis=0) ** 2
    for name, errors in squared_errors.items():
        print(f"RMSE {errors.mean() ** 0.5:.4f} on upcoming ratings for the {name} server")
    for name, table in model.get_layer("tables").tables.items():
        print(f"{int(table.size()):,} rows for {ratings[name].nunique():,} {name}s")
    plot(squared_errors, path := options.output / "online/error.png")
    print(f"Plot: {path}")


if __name__ == "__main__":
    main()
