import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

import dynamic_embedding as de
from tests.support.models import FIT, Layer, assert_same, head, joined, rows_of, snapshot

Collection = de.keras.layers.EmbeddingCollection
PAD = -1
START = np.random.default_rng(0).normal(size=(12, 5)).astype("float32")


def one_feature(**options):
    layer = Collection({"t": de.TableConfig(5)}, {"f": de.FeatureConfig("t", **options)})
    layer.tables["t"].upsert(np.arange(12), START)
    return layer


def random_bags(seed):
    """Ragged ids and weights; the second bag and the last are empty."""
    rng = np.random.default_rng(seed)
    lengths = [rng.integers(1, 6), 0, *rng.integers(0, 6, 4), 0]
    ids, weights = rng.integers(0, 12, sum(lengths)), rng.uniform(0.5, 2, sum(lengths))
    return [tf.RaggedTensor.from_row_lengths(v, lengths) for v in (ids, weights.astype("float32"))]


def in_form(ragged, form, filler):
    if form == "dense":
        return ragged.to_tensor(filler)
    if form == "ragged":
        return ragged
    sparse = ragged.to_sparse()  # Listed backwards, as nothing promises an order.
    return tf.SparseTensor(sparse.indices[::-1], sparse.values[::-1], sparse.dense_shape)


def pool_and_step(form, combiner, weighted, graph):
    layer = one_feature(combiner=combiner, padding_id=PAD)
    optimizer = de.DynamicEmbeddingOptimizer(keras.optimizers.SGD(1.0))
    ids, weights = random_bags(de.rank())

    def step(values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            given = {"f": in_form(weights.with_values(values), form, 9.0)} if weighted else None
            pooled = layer({"f": in_form(ids, form, PAD)}, weights=given, training=True)["f"]
            loss = tf.reduce_sum(tf.sin(pooled))
        by_rows, by_weights = tape.gradient(loss, [layer.trainable_weights, values])
        optimizer.apply(by_rows, layer.trainable_weights)
        return pooled, by_weights if by_weights is None else tf.convert_to_tensor(by_weights)

    return *(tf.function(step) if graph else step)(weights.values), rows_of(layer.tables["t"])


def stock_pooling(rank, combiner, weighted):
    ids, weights = random_bags(rank)
    rows, values = tf.constant(START), weights.values
    with tf.GradientTape() as tape:
        tape.watch([rows, values])
        given = weights.with_values(values).to_sparse() if weighted else None
        pooled = tf.nn.embedding_lookup_sparse(rows, ids.to_sparse(), given, combiner)
        loss = tf.reduce_sum(tf.sin(pooled))
    by_rows, by_weights = tape.gradient(loss, [rows, values])
    pooled = tf.pad(
        pooled, [[0, ids.nrows() - len(pooled)], [0, 0]]
    )  # It drops trailing empty bags.
    return pooled, by_weights, tf.convert_to_tensor(by_rows).numpy()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("form", ["dense", "ragged", "sparse"])
def test_pooling_matches_embedding_lookup_sparse(ranks, form, combiner, weighted, count):
    results = ranks(count).run(pool_and_step, form, combiner, weighted, graph=count == 2)
    expected = [stock_pooling(rank, combiner, weighted) for rank in range(count)]
    for (pooled, by_weights, _), (stock, stock_by_weights, _) in zip(
        results, expected, strict=True
    ):
        np.testing.assert_allclose(pooled, stock, atol=1e-5)
        assert not pooled[1].numpy().any()
        if weighted:
            np.testing.assert_allclose(by_weights, stock_by_weights, atol=1e-5)
    rows = START - np.mean([gradient for *_, gradient in expected], axis=0)
    assert_same(joined(result[2] for result in results), dict(enumerate(rows)), atol=1e-5)


@pytest.mark.parametrize("form", ["dense", "ragged", "sparse", "ragged with dense bags"])
def test_pooling_takes_the_last_axis_of_any_rank(form):
    ids = np.random.default_rng(0).integers(1, 12, (2, 3, 4))
    given = {
        "dense": ids,
        "ragged": tf.ragged.constant(ids.tolist()),
        "sparse": tf.sparse.from_dense(ids),
        "ragged with dense bags": tf.RaggedTensor.from_tensor(ids, ragged_rank=1),
    }[form]
    pooled = one_feature(combiner="mean")({"f": given})["f"]
    pooled = pooled.to_tensor() if isinstance(pooled, tf.RaggedTensor) else pooled
    np.testing.assert_allclose(pooled, START[ids].mean(2), atol=1e-6)


@pytest.mark.parametrize("form", ["dense", "ragged", "sparse"])
def test_a_sequence_comes_padded_with_a_mask_that_keras_uses(form):
    ids = tf.ragged.constant([[1, 2, 3], [4], [5, 6]], "int64")
    layer = one_feature(padding_id=PAD if form == "dense" else None)
    inputs = keras.Input((None,), dtype="int64", ragged=form == "ragged", sparse=form == "sparse")
    rows = layer({"f": inputs})["f"]
    model = keras.Model(inputs, [rows, keras.layers.GlobalAveragePooling1D()(rows)])
    padded, means = tf.function(model)(in_form(ids, form, PAD))
    np.testing.assert_array_equal(padded, tf.gather(START, ids).to_tensor())
    np.testing.assert_allclose(means, [START[bag].mean(0) for bag in ids.to_list()], atol=1e-6)


def ranking_model():
    inputs = {
        "movie": keras.Input((), dtype="int64", name="movie"),
        "history": keras.Input((None,), dtype="int64", name="history", ragged=True),
        "recency": keras.Input((None,), name="recency", ragged=True),
        "genres": keras.Input((3,), dtype="string", name="genres"),
    }
    layer = Collection(
        {"movies": de.TableConfig(6), "genres": de.TableConfig(3, key_dtype="string")},
        {
            "movie": "movies",
            "history": de.FeatureConfig("movies", combiner="sqrtn"),
            "genres": de.FeatureConfig("genres", combiner="mean", padding_id=""),
        },
    )
    rows = layer(inputs, weights={"history": inputs["recency"]})
    model = keras.Model(inputs, head()(keras.layers.Concatenate()(list(rows.values()))))
    sparse = de.keras.optimizers.RowWiseAdagrad(0.1)
    model.compile(de.DynamicEmbeddingOptimizer("sgd", sparse_optimizer=sparse), "mse")
    return model


def ranking_data(seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 5, 36)
    features = {
        "movie": rng.integers(0, 20, 36),
        "history": tf.RaggedTensor.from_row_lengths(rng.integers(0, 30, lengths.sum()), lengths),
        "recency": tf.RaggedTensor.from_row_lengths(rng.random(lengths.sum(), "float32"), lengths),
        "genres": rng.choice(["", "Drama", "Comédie", "Sci-Fi"], (36, 3)),
    }
    data = tf.data.Dataset.from_tensor_slices((features, rng.normal(size=36).astype("float32")))
    return data.shard(de.size(), de.rank()).ragged_batch(12 // de.size())


def test_shared_tables_strings_and_bags_train_save_and_export_on_any_ranks(ranks, tmp_path):
    def train(folder):
        model = ranking_model()
        model.fit(ranking_data(), epochs=2, **FIT)
        de.train.Checkpoint(model=model).write(folder / "ckpt")
        de.keras.models.save_model(model, folder / "export")
        return snapshot(model)

    state = joined(ranks(3).run(train, tmp_path))
    assert_same(state, train(tmp_path / "alone"), atol=1e-6)
    assert sum(name.startswith("genres weights") for name in state) == 3  # Padding has no row.

    model = ranking_model()
    de.train.Checkpoint(model=model).restore(tmp_path / "ckpt").assert_consumed()
    assert_same(snapshot(model), state)
    model.save(tmp_path / "m.keras")
    features, _ = next(iter(ranking_data(seed=1)))
    exported = tf.saved_model.load(tmp_path / "export")
    for other in (exported.serve, keras.models.load_model(tmp_path / "m.keras")):
        np.testing.assert_allclose(other(features), model(features), atol=1e-6)


def collectives_in_a_step(tables, separate):
    names = [f"t{i}" for i in range(tables)]
    inputs = {name: keras.Input((), dtype="int64", name=f"{name}_id") for name in names}
    if separate:
        rows = [Layer(2, name=name)(ids) for name, ids in inputs.items()]
    else:
        configs = {name: de.TableConfig(2 + i) for i, name in enumerate(names)}
        rows = list(Collection(configs, {name: name for name in names})(inputs).values())
    model = keras.Model(inputs, head()(keras.ops.concatenate(rows, -1)))
    model.compile(de.DynamicEmbeddingOptimizer("adam"), "mse")
    batch = ({name: tf.range(4, dtype="int64") for name in names}, tf.ones([4]))
    step = tf.function(model.train_step).get_concrete_function(batch)
    step(batch)
    graph = step.graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    kinds = ("HorovodAlltoall", "HorovodAllreduce", "HorovodAllgather", "HorovodBroadcast")
    return dict(collections.Counter(node.op for node in nodes if node.op in kinds))


@pytest.mark.parametrize(
    ("tables", "separate", "all_to_alls"), [(1, False, 3), (9, False, 3), (4, True, 2 * 4 + 1)]
)
def test_collectives_do_not_grow_with_the_tables(ranks, tables, separate, all_to_alls):
    expected = {"HorovodAlltoall": all_to_alls, "HorovodAllreduce": 1}
    assert ranks(2).run(collectives_in_a_step, tables, separate) == [expected] * 2


RAGGED = tf.ragged.constant([[1, 2], [3]])


@pytest.mark.parametrize(
    ("inputs", "weights", "message"),
    [
        ({"g": RAGGED}, None, "Feature 'f' is missing"),
        ({"f": tf.ones([2, 2])}, None, "Feature 'f' got float32 ids"),
        ({"f": tf.constant([["a"]])}, None, "Feature 'f' got string ids"),
        ({"f": RAGGED}, {"f": tf.ones([2, 2])}, "Feature 'f' needs one weight for each id"),
        ({"f": RAGGED}, {"f": tf.ragged.constant([[1.0], [2, 3]])}, "Feature 'f' needs one weight"),
        ({"f": np.ones((2, 3), int)}, {"f": np.ones((3, 2))}, "Feature 'f' needs one weight"),
        ({"f": RAGGED}, {"g": RAGGED}, "weights for 'g', which is not a feature"),
    ],
)
@pytest.mark.parametrize("graph", [False, True])
def test_bad_inputs_get_errors_that_name_the_feature(inputs, weights, message, graph):
    layer = one_feature(combiner="sum")
    call = lambda inputs, weights: layer(inputs, weights=weights)  # noqa: E731
    with pytest.raises(
        (ValueError, tf.errors.InvalidArgumentError), match=message.replace("'", r"\\?'")
    ):
        (tf.function(call) if graph else call)(inputs, weights)


def test_bad_configs_get_errors_that_name_the_feature():
    with pytest.raises(ValueError, match=r"Feature 'f' names the table 'u'.*\['t'\]"):
        Collection({"t": de.TableConfig(2)}, {"f": "u"})
    with pytest.raises(ValueError, match="Feature 'f' has the padding_id ''"):
        one_feature(padding_id="")
    with pytest.raises(ValueError, match="Feature 'f' got weights, which need a combiner"):
        one_feature()({"f": RAGGED}, weights={"f": RAGGED})
    with pytest.raises(ValueError, match="combiner must be one of"):
        de.FeatureConfig("t", combiner="max")
