"""An export's hashed rows, against a dict; and the ways to make them smaller."""

import itertools
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dynamic_embedding as de
from dynamic_embedding.checkpoint.export import rows
from dynamic_embedding.tables import frozen
from tests.checkpoint.export.test_export import IDS, WithFunction, served
from tests.support.models import EDGE_KEYS, Layer, head, mix64, owner, table

save_model = de.keras.models.save_model
INT64 = st.integers(-(2**63), 2**63 - 1)
PATTERNS = st.builds(
    lambda start, step, count: (start + step * np.arange(count)).tolist(),
    st.integers(-(2**62), 2**62),
    st.sampled_from([1, 2**20, 2**32, 2**50, 10**12]),
    st.integers(0, 3000),
)


def export_keys(keys, path, **options):
    """Each key's row is its place among `keys`, and the default is -1."""
    layer = Layer(1, name="t", default_value=-1)
    layer.params.upsert(np.array(keys, np.int64), np.arange(len(keys))[:, None])

    @tf.function(input_signature=[IDS], autograph=False)
    def find(ids):
        return dict(zip(("rows", "found"), layer.params.lookup(ids, True), strict=True))

    save_model(layer, path, signatures=find, **options)


def assert_holds(path, keys, others=()):
    places = {key: place for place, key in enumerate(keys)}
    asked = [*keys, *others, *EDGE_KEYS, *(key ^ 1 for key in keys)]
    exported = tf.saved_model.load(path)
    answer = exported.signatures["serving_default"](tf.constant(asked, tf.int64))
    assert answer["rows"].numpy().ravel().tolist() == [places.get(key, -1) for key in asked]
    assert answer["found"].numpy().tolist() == [key in places for key in asked]


@settings(max_examples=15)
@given(st.lists(INT64, unique=True, max_size=200) | PATTERNS, st.lists(INT64))
@example([], [7])
@example([0], [7])
@example([7], [0])
def test_an_export_answers_as_a_dict(tmp_path_factory, keys, others):
    export_keys(keys, path := tmp_path_factory.mktemp("export"))
    assert_holds(path, keys, others)


def unmix(hashed):
    """The key with this hash."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        hashed ^= hashed >> shift ^ hashed >> 2 * shift
        hashed = hashed * pow(factor, -1, 2**64) % 2**64
    return (hashed + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize(("count", "groups"), [(2, 1), (3, 1), (4, 2)])
@pytest.mark.parametrize("size", [0, 1, 3000])
def test_each_rank_writes_its_rows_in_pieces(ranks, tmp_path, count, groups, size):
    each = count // groups
    borders = [unmix((rank << 64) // each + side) for rank in range(1, each) for side in (-1, 0, 1)]
    assert {owner(key, each) for key in borders} == set(range(each)) and mix64(unmix(5)) == 5
    keys = [*borders, *EDGE_KEYS, *range(2, 3000)][:size]

    def work():
        with mock.patch.object(rows, "PIECE_BYTES", 4000):
            export_keys(keys, tmp_path / "export")

    ranks(count, groups).run(work)
    assert_holds(tmp_path / "export", keys, borders)
    pieces = list(tmp_path.glob("export/variables/*.data-*"))
    assert len(pieces) >= 1 + max(each, size * 12 // 4000)


WASTEFUL_SALT = 5 << 32  # It puts 500 consecutive keys into a fifth of their 125 buckets.


@pytest.mark.parametrize("first", [0, WASTEFUL_SALT])
def test_a_salt_that_crowds_the_keys_is_replaced(tmp_path, first):
    with mock.patch.object(rows.secrets, "randbits", side_effect=[first, 0x5851F42D4C957F2D]):
        export_keys(list(range(500)), tmp_path)
    assert_holds(tmp_path, list(range(500)))
    shapes = dict(tf.train.list_variables(str(tmp_path / "variables/variables")))
    assert max(shape[0] for shape in shapes.values() if shape) < 520


def test_keys_that_every_salt_crowds_are_exported_all_the_same(tmp_path):
    with mock.patch.object(rows.secrets, "randbits", return_value=WASTEFUL_SALT):
        export_keys(list(range(500)), tmp_path)
    assert_holds(tmp_path, list(range(500)))


def test_a_table_beyond_what_an_export_can_index_is_refused(tmp_path):
    with mock.patch.object(frozen, "MOST_SLOTS", 50), pytest.raises(ValueError, match="can index"):
        export_keys(list(range(50)), tmp_path / "export")
    assert not list(tmp_path.iterdir())


def stored_bytes(path):
    return sum(file.stat().st_size for file in path.glob("variables/*"))


@pytest.mark.parametrize(
    ("dtype", "error", "share"),
    [
        ("float32", 0, 1.05),
        ("float16", 2**-11, 0.55),
        ("bfloat16", 2**-8, 0.55),
        (np.int8, 1 / 254, 0.36),
    ],
)
def test_narrow_rows_are_close_and_small(ranks, tmp_path, dtype, error, share):
    values = np.random.default_rng(0).normal(size=(2000, 64)).astype("float32")
    values[:3] *= [[0], [1e-3], [1e3]]

    def work():
        features = {"one": "t", "bag": de.FeatureConfig("t", combiner="sum")}
        layer = de.keras.layers.EmbeddingCollection({"t": de.TableConfig(64)}, features)
        layer.tables["t"].upsert(np.arange(2000), values)
        specs = {"one": IDS, "bag": tf.TensorSpec([None, 2], "int64")}
        save_model(layer, tmp_path / "e", input_signature=[specs], table_dtype=dtype)

    ranks(2).run(work)
    answer = served(tmp_path / "e", {"one": np.arange(2001), "bag": np.array([[5, 6]])})
    one = answer["one"].numpy()
    assert one.dtype == np.float32 and not one[-1].any()
    assert np.all(np.abs(one[:-1] - values) <= 1.001 * error * np.abs(values).max(1, keepdims=True))
    np.testing.assert_allclose(answer["bag"][0], one[5] + one[6], atol=1e-6)
    assert stored_bytes(tmp_path / "e") < share * 2000 * (8 + 256)


def test_int8_rows_of_a_table_that_is_rounded_in_several_parts_stay_with_their_ids(tmp_path):
    levels = np.random.default_rng(0).integers(-127, 128, (2500, 512))
    levels[:, 0] = 127
    values = (levels * 2.0 ** (np.arange(2500) % 7)[:, None]).astype("float32")
    (layer := Layer(512, name="t")).params.upsert(np.arange(2500), values)
    save_model(layer, tmp_path, input_signature=[IDS], table_dtype="int8")
    np.testing.assert_allclose(served(tmp_path, np.arange(2500)), values, rtol=1e-6)


def test_values_that_float16_cannot_hold_and_bad_options_are_refused(tmp_path):
    (layer := Layer(1, name="t")).params.upsert([1], [[1e6]])
    for options, message in [
        ({"table_dtype": "float16"}, "too large for float16"),
        ({"table_dtype": "int4"}, "table_dtype must be one of"),
        ({"min_count": 2}, "'t' keeps no counts.*evict="),
        ({"min_count": 0}, "min_count must be a positive integer"),
        ({"assets_extra": {"../x": __file__}}, "names inside that folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_model(layer, tmp_path / "export", input_signature=[IDS], **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [1, 2])
def test_min_count_leaves_out_the_ids_seen_in_fewer_steps(ranks, tmp_path, count):
    def work():
        layer = Layer(1, initializer=1.0, default_value=0, evict="lfu")
        model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        model.compile(de.DynamicEmbeddingOptimizer(keras.optimizers.SGD(0.0)), "mse")
        for end in range(1, 7):  # Id k is in 6 - k steps.
            model.train_on_batch(np.arange(6) % end, np.ones(6))
        layer.params.upsert([7], [[7]])  # Nothing says that it is rare.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            save_model(model, tmp_path / "e", min_count=3)
        return sum("keeps 1 of this rank's rows" in str(w.message) for w in caught)

    assert sum(ranks(count).run(work)) == 1
    assert served(tmp_path / "e", np.arange(8)).numpy().ravel().tolist() == [1, 1, 1, 1, 0, 0, 0, 7]


def test_an_export_holds_only_the_tables_that_it_reads(tmp_path):
    ids, users, items = keras.Input((), dtype="int64"), Layer(8, name="u"), Layer(8, name="i")
    model = keras.Model(ids, head()(users(ids) * items(ids)))
    users.params.upsert([1], np.ones([1, 8]))
    items.params.upsert(np.arange(5000), np.full([5000, 8], np.nan))
    save_model(model, tmp_path, signatures=tf.function(lambda x: users(x), input_signature=[IDS]))
    assert stored_bytes(tmp_path) < 10_000
    exported = tf.saved_model.load(tmp_path)
    assert exported.functions["serving_default"]([1]).numpy().sum() == 8


def test_a_function_that_keeps_the_trace_of_another_dtype_is_refused(tmp_path):
    model = WithFunction()
    model(np.array([1]))
    table(model).upsert([1], np.ones([1, 4]))
    save_model(model, tmp_path, input_signature=[IDS])
    with pytest.raises(ValueError, match="still reads table .* as float32"):
        save_model(model, tmp_path, input_signature=[IDS], table_dtype="int8")
    np.testing.assert_allclose(served(tmp_path, [1]), model(np.array([1])), atol=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
def test_pooled_features_equal_the_models(tmp_path, weighted):
    kinds = itertools.product(("sum", "mean", "sqrtn"), (None, 3))
    features = {f"{c}{p}": de.FeatureConfig("t", combiner=c, padding_id=p) for c, p in kinds}
    layer = de.keras.layers.EmbeddingCollection({"t": de.TableConfig(2, default_value=5)}, features)
    layer.tables["t"].upsert(np.arange(6), np.arange(12).reshape(6, 2))

    def pool(ids):
        weights = dict.fromkeys(features, tf.cast(ids, "float32") + 0.5) if weighted else None
        return layer(dict.fromkeys(features, ids), weights)

    spec = tf.RaggedTensorSpec([None, None], "int64")
    save_model(layer, tmp_path, signatures=tf.function(pool, [spec], autograph=False))
    exported = tf.saved_model.load(tmp_path)
    for bags in ([[], [1, 3, 1], [3], [], [9, 2], []], [[]], [[4]]):
        ids = tf.ragged.constant(bags, "int64", ragged_rank=1)
        answer = exported.signatures["serving_default"](
            ids_values=ids.values, ids_row_splits=ids.row_splits
        )
        for name, wanted in pool(ids).items():
            np.testing.assert_allclose(answer[name], wanted, atol=1e-5, err_msg=name)


def test_ragged_and_sparse_inputs_have_readable_names(tmp_path):
    inputs = [
        keras.Input((), dtype="int64", name="user"),
        keras.Input((None,), dtype="int64", ragged=True, name="history"),
        keras.Input((None,), dtype="int64", sparse=True, name="tags"),
    ]
    features = {x.name: de.FeatureConfig("t", combiner="sum") for x in inputs}
    layer = de.keras.layers.EmbeddingCollection({"t": de.TableConfig(1)}, features)
    save_model(keras.Model(inputs, layer({x.name: x for x in inputs})), tmp_path)
    exported = tf.saved_model.load(tmp_path)
    assert sorted(exported.signatures["serving_default"].structured_input_signature[1]) == [
        *("history_row_splits", "history_values"),
        *("tags_dense_shape", "tags_indices", "tags_values", "user"),
    ]


def test_extra_assets_arrive_with_the_version_and_replace_their_namesakes(tmp_path):
    def export(**texts):
        for name, text in texts.items():
            (tmp_path / name).write_text(text)
        export_keys([1], tmp_path / "1", assets_extra={name: tmp_path / name for name in texts})
        return {file.name: file.read_text() for file in tmp_path.glob("1/assets.extra/*")}

    assert export(warmup="old", notes="kept") == {"warmup": "old", "notes": "kept"}
    assert export(warmup="new") == {"warmup": "new", "notes": "kept"}
