"""Tables of 16 bits, outside the step. `optimizers/test_rounding.py` has the step."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import dynamic_embedding as de
from dynamic_embedding.cli.commands import main
from tests.support.models import (
    FIT,
    Layer,
    assert_same,
    batches,
    regression,
    rows_of,
    snapshot,
    table,
    trained,
)

narrow = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
TOO_LARGE = {"bfloat16": 3.4e38, "float16": 65520.0}


def nearest(values, dtype):
    return np.asarray(values, "float32").astype(tf.as_dtype(dtype).as_numpy_dtype).astype("float32")


def as_stored(state, dtype):
    def kept(name, values):
        is_narrow = " weights " in name or (" adam." in name and dtype == "bfloat16")
        return nearest(values, dtype) if is_narrow else values

    return {name: kept(name, values) for name, values in state.items()}


@narrow
def test_every_value_stays_and_any_other_goes_to_the_nearest(dtype):
    every = np.arange(2**16, dtype="uint16").view(tf.as_dtype(dtype).as_numpy_dtype).astype("f4")
    finite = np.unique(every[np.isfinite(every)]).astype("float64")
    ties = ((finite[1:] + finite[:-1]) / 2).astype("float32")
    values = np.concatenate([every, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    rows = np.resize(values, (len(values) // 19 + 1, 19))
    held = de.Variable(dim=19, value_dtype=dtype)
    held.upsert(np.arange(len(rows)), rows)
    np.testing.assert_array_equal(held.lookup(np.arange(len(rows))), nearest(rows, dtype))


@narrow
def test_values_out_of_range_are_refused_wherever_they_come_from(dtype, tmp_path):
    large, problem = -TOO_LARGE[dtype], f"'users' stores {dtype}, which cannot hold"
    wide, held = Layer(2, name="users"), Layer(2, name="users", value_dtype=dtype)
    wide.params.upsert([1, 2], [[np.nan, 0], [large, 0]])
    held.params.upsert([7], [[1, 2]])
    np.savez(tmp_path / "vectors.npz", ids=[1], vectors=np.array([[large, 0]], "float32"))
    with pytest.raises(tf.errors.InvalidArgumentError, match=problem):
        held.params.upsert(*wide.params.export())
    with pytest.raises(de.train.CheckpointError, match=problem):
        de.train.Checkpoint(held).read(de.train.Checkpoint(wide).write(tmp_path / "wide"))
    with pytest.raises(ValueError, match=problem):
        de.train.load_vectors(held, tmp_path / "vectors.npz")
    for initializer in (large, keras.initializers.RandomNormal(stddev=-large / 3)):
        with pytest.raises(ValueError, match=problem):
            Layer(2, name="users", value_dtype=dtype, initializer=initializer)
    with pytest.raises(ValueError, match=problem):
        Layer(2, name="users", value_dtype=dtype, default_value=[0, large])
    assert_same(rows_of(held.params), {7: [1, 2]})


@narrow
@pytest.mark.parametrize("option", ["default_value", "initializer"])
def test_an_unseen_id_reads_the_same_from_the_table_and_its_export(dtype, option, tmp_path):
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, Layer(1, name="users", value_dtype=dtype, **{option: 0.1})(ids))
    de.keras.models.save_model(model, tmp_path / "export", table_dtype=dtype)
    exported = tf.saved_model.load(tmp_path / "export")
    for call in (model, exported.serve):
        np.testing.assert_array_equal(call(np.array([5])), nearest([[0.1]], dtype))


def test_a_type_that_is_given_in_the_wrong_place_is_sent_to_the_right_one():
    with pytest.raises(ValueError, match="give the table a value_dtype"):
        Layer(2, dtype="bfloat16")
    with pytest.raises(ValueError, match=r"value_dtype is an option of each table.*TableConfig"):
        de.keras.layers.EmbeddingCollection(
            {"t": de.TableConfig(2)}, {"f": "t"}, value_dtype="bfloat16"
        )
    with pytest.raises(ValueError, match="value_dtype cannot be 16"):
        Layer(2, value_dtype=16)


@pytest.mark.parametrize("given", ["int8", "float64", "bf16", tf.int32, object()])
def test_other_types_are_refused(given):
    with pytest.raises(ValueError, match="Use one of float32, bfloat16, float16"):
        de.TableConfig(2, value_dtype=given)


def test_every_spelling_takes_the_type():
    layers = de.keras.layers
    collection = layers.EmbeddingCollection(
        {"t": de.TableConfig(2, value_dtype="float16")}, {"f": "t"}
    )
    made = [
        Layer(2, tf.int64, tf.half),
        layers.BasicEmbedding(2, value_dtype=np.float16),
        layers.SquashedEmbedding(2, value_dtype="float16"),
        layers.FieldWiseEmbedding(2, 3, tf.identity, value_dtype=tf.float16),
        de.get_variable("halves", tf.int64, tf.float16, 2),
        collection.tables["t"],
        type(collection).from_config(collection.get_config()).tables["t"],
    ]
    for params in (layer.params for layer in made):
        params.upsert([1], tf.constant([[0.1, 1]], tf.float64))
        assert params.value_dtype == tf.float16
        np.testing.assert_array_equal(params.lookup(1), nearest([0.1, 1], "float16"), strict=True)
    assert de.get_variable("halves", value_dtype="float16", dim=2) is made[4]
    with pytest.raises(ValueError, match="exists with other options"):
        de.get_variable("halves", dim=2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By type: a checkpoint of a trained model, and what the model held."""
    folder = tmp_path_factory.mktemp("saved")
    models = {t: trained(dim=32, value_dtype=t) for t in ("float32", "bfloat16", "float16")}
    for dtype, model in models.items():
        de.train.Checkpoint(model).write(folder / dtype)
    return {dtype: (folder / dtype, snapshot(model)) for dtype, model in models.items()}


@pytest.mark.parametrize("now", ["float32", "bfloat16", "float16"])
def test_a_checkpoint_of_any_type_restores(saved, now):
    model = regression(dim=32, value_dtype=now)
    for path, state in saved.values():
        de.train.Checkpoint(model).read(path)
        assert_same(snapshot(model), as_stored(state, now))


@pytest.mark.parametrize(
    ("dtype", "forms"), [("bfloat16", ["<u2"] * 3), ("float16", ["<f2", "<f4", "<f4"])]
)
def test_files_hold_the_tables_own_types(saved, dtype, forms, tmp_path):
    path, state = saved[dtype]
    (record,) = json.loads((path / "manifest.json").read_text())["tables"]
    files = {name: np.load(path / f["path"]) for name, f in record["parts"][0]["files"].items()}
    assert [files[column["name"]].dtype.str for column in record["columns"]] == forms
    expected = [state[f"users weights {key}"] for key in files["keys"]]
    weights = files["weights"].view(tf.as_dtype(dtype).as_numpy_dtype).astype("float32")
    np.testing.assert_array_equal(weights, expected)
    assert main(["verify", str(path)]) == main(["dump", str(path), str(tmp_path / "t.npz")]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "t.npz")["vectors"], expected)


@narrow
def test_deltas_follow_eviction_into_servers_of_any_type(dtype, tmp_path):
    def manager(value_dtype):
        model = regression(value_dtype=value_dtype, max_rows=12, admit_after=2)
        return model, de.train.CheckpointManager(de.train.Checkpoint(model), tmp_path, None)

    def is_delta(path):
        return json.loads((tmp_path / path / "manifest.json").read_text())["parent"] is not None

    (model, writer), servers = manager(dtype), [manager(dtype), manager("float32")]
    for seed in range(3):
        model.fit(batches(2, seed), **FIT)
        assert is_delta(writer.save(delta=True)) == (seed > 0)
        for served, reader in servers:
            reader.refresh()
            assert_same(snapshot(served), snapshot(model))
    assert table(model).storage.status().evicted > 0
    # A chain has one type, so a trainer of another starts a new one.
    wide, successor = manager("float32")
    successor.restore_or_initialize()
    wide.fit(batches(1), **FIT)
    assert not is_delta(successor.save(delta=True))
    servers[0][1].refresh()
    assert_same(snapshot(servers[0][0]), as_stored(snapshot(wide), dtype))


@narrow
def test_keras_files_keep_the_type_and_load_into_another(dtype, tmp_path):
    model = trained(value_dtype=dtype)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    loaded, wide = keras.saving.load_model(tmp_path / "model.keras"), regression(None)
    wide.load_weights(tmp_path / "model.weights.h5")
    assert table(loaded).config.value_dtype == dtype
    assert_same(snapshot(loaded), snapshot(model))
    assert_same(rows_of(table(wide)), rows_of(table(model)))


@narrow
def test_search_and_an_export_of_the_same_type_see_the_stored_rows(dtype, tmp_path):
    rng = np.random.default_rng(0)
    rows, queries = rng.normal(size=(300, 8)), rng.normal(size=(5, 8)).astype("float32")
    items = Layer(8, name="items", value_dtype=dtype)
    items.params.upsert(np.arange(300), rows)
    query = keras.Input((8,))
    scores, ids = de.keras.layers.TopK(items, 4)(query)
    model = keras.Model(query, {"scores": scores, "ids": ids, "rows": items(ids)})
    de.keras.models.save_model(model, tmp_path / "export", table_dtype=dtype)
    exact = queries @ nearest(rows, dtype).T
    best = np.argsort(-exact)[:, :4]
    exported = tf.saved_model.load(tmp_path / "export")
    for found in (model(queries), exported.serve(queries)):
        np.testing.assert_array_equal(found["ids"], best)
        np.testing.assert_array_equal(found["rows"], nearest(rows, dtype)[best])
        np.testing.assert_allclose(found["scores"], np.take_along_axis(exact, best, 1), atol=1e-5)


def test_a_row_takes_half_the_bytes():
    def counted(dtype):
        model = regression(dim=32, value_dtype=dtype)
        model.optimizer.build(model.trainable_weights)
        table(model).upsert(np.arange(1000), np.ones((1000, 32)))
        return table(model).storage.status().bytes / 1000

    wide = counted("float32")
    assert (wide - counted("bfloat16"), wide - counted("float16")) == pytest.approx((192, 64))
