from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import dynamic_embedding as de
from tests.support.models import (
    EDGE_KEYS,
    FIT,
    Layer,
    assert_same,
    batches,
    head,
    joined,
    regression,
    rows_of,
    snapshot,
    table,
    trained,
)


def sgd():
    return de.DynamicEmbeddingOptimizer(keras.optimizers.SGD(1.0))


def identity_layer(kind=Layer, **options):
    """A layer whose row for key k, from 0 to 99, is [k, -k]."""
    layer = kind(2, **options)
    layer.params.upsert(np.arange(100), np.arange(100)[:, None] * [1, -1])
    return layer


@pytest.mark.parametrize("kind", [Layer, de.keras.layers.Embedding])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0), (2, 3, 4)])
@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8", "uint64"])
def test_ids_of_any_shape_and_integer_type(kind, shape, dtype):
    ids = np.asarray(np.random.default_rng(0).integers(0, 100, shape), dtype)
    np.testing.assert_array_equal(identity_layer(kind)(ids), ids[..., None].astype(int) * [1, -1])


def test_ragged_ids_give_ragged_rows():
    layer, ids = identity_layer(), keras.Input((None,), dtype="int64", ragged=True)
    rows = keras.Model(ids, layer(ids))(tf.ragged.constant([[1, 2], [], [3]], "int64"))
    assert rows.to_list() == [[[1, -1], [2, -2]], [], [[3, -3]]]


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.parts = [Layer(4, name="users"), head()]

    def call(self, ids):
        return self.parts[1](self.parts[0](ids))


class BuiltLate(Subclassed):
    def __init__(self):
        keras.Model.__init__(self)

    def build(self, shape):
        self.parts = [Layer(4, name="users"), head()]


def sequential():
    return keras.Sequential([keras.Input((), dtype="int64"), Layer(4, name="users"), head()])


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("make", [sequential, Subclassed, BuiltLate])
def test_every_kind_of_model_trains_alike(ranks, make, count):
    def train():
        model = make()
        model.compile(de.DynamicEmbeddingOptimizer("adam"), "mse")
        model.fit(batches(), **FIT)
        return snapshot(model)

    assert_same(joined(ranks(count).run(train)), snapshot(trained()), atol=1e-6)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("style", ["eager", "function", "nested", "tape outside", "raw variables"])
def test_custom_loops_train_as_fit_does(ranks, style, count):
    def train():
        model = regression()
        forward = lambda ids: model(ids, training=True)  # noqa: E731
        forward = tf.function(forward) if style in ("nested", "tape outside") else forward
        variables = [v.value if style == "raw variables" else v for v in model.trainable_variables]

        def step(ids, labels):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((forward(ids)[:, 0] - labels) ** 2)
            model.optimizer.apply_gradients(
                zip(tape.gradient(loss, variables), variables, strict=True)
            )

        step = tf.function(step) if style in ("function", "nested") else step
        for batch in batches():
            step(*batch)
        return snapshot(model)

    assert_same(joined(ranks(count).run(train)), snapshot(trained()), atol=1e-6)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("style", ["eager", "function", "nested"])
def test_a_layer_called_twice_gives_each_gradient_to_its_own_ids(ranks, style, count):
    def train():
        layer, optimizer = Layer(1, initializer="zeros"), sgd()
        call = tf.function(lambda ids: layer(ids)) if style == "nested" else layer

        def step():  # It also leaves out training=True.
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(call(tf.constant([1, 2])) + 10 * call(tf.constant([2, 3])))
            optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

        (step if style == "eager" else tf.function(step))()
        return rows_of(layer.params)

    assert_same(joined(ranks(count).run(train)), {1: [-1], 2: [-11], 3: [-10]})


def test_two_unnamed_layers_are_refused():
    ids = keras.Input((), dtype="int64")
    with pytest.raises(ValueError, match=r"unnamed_table.*names should be unique"):
        keras.Model(ids, Layer(2)(ids) + Layer(2)(ids))
    model = Subclassed()
    model.parts = [Layer(4), keras.Sequential([keras.Input((4,)), head()])]
    model.other = Layer(4)
    model.compile(sgd(), "mse")
    with pytest.raises(ValueError, match="Two tables are named 'unnamed_table'.*its own name="):
        model.fit(batches(), **FIT)


@pytest.mark.parametrize("count", [1, 2])
def test_reads_and_frozen_training_leave_the_table_unchanged(ranks, count):
    def work():
        model = trained()
        before, unseen = rows_of(table(model)), batches(seed=1, keys=500)
        model.evaluate(unseen, verbose=0)
        model.predict(unseen.map(lambda ids, _: ids), verbose=0)
        model(np.array([777]), training=True)
        model.get_layer("users").trainable = False
        model.compile(de.DynamicEmbeddingOptimizer("adam"), "mse")
        model.fit(unseen, **FIT)
        return before, rows_of(table(model))

    for before, after in ranks(count).run(work):
        assert before
        assert_same(after, before)


def test_a_layer_made_frozen_can_be_thawed():
    model = regression(None, trainable=False)
    assert len(model.trainable_weights) == 2
    model.get_layer("users").trainable = True
    model.compile(de.DynamicEmbeddingOptimizer("adam"), "mse")
    model.fit(batches(), **FIT)
    assert_same(snapshot(model), snapshot(trained()))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("default", "row"), [(None, [3, 3]), (-1, [-1, -1]), ([4, 5], [4, 5])])
def test_an_unseen_id_reads_the_default_row_wherever_it_stands(ranks, count, default, row):
    initializer = keras.initializers.RandomNormal(3.0)
    ids = np.array([*EDGE_KEYS, 0])
    for rows in ranks(count).run(
        lambda: Layer(2, initializer=initializer, default_value=default)(ids).numpy()
    ):
        assert rows.tolist() == [row] * len(ids)


def test_threads_that_predict_at_once_each_get_their_own_rows():
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, identity_layer()(ids))
    model.predict_on_batch(np.arange(500) % 100)

    def wrong_rows(thread):
        rng = np.random.default_rng(thread)
        asked = [rng.integers(0, 100, 500) for _ in range(40)]
        return sum(np.sum(model.predict_on_batch(keys)[:, 0] != keys) for keys in asked)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(wrong_rows, range(8))) == [0] * 8


def test_float_ids_are_refused():
    message = "Table 'users' got float32 ids.*dtype=\"int64\""
    with pytest.raises(ValueError, match=message):
        Layer(2, name="users")(keras.Input(()))
    with pytest.raises(ValueError, match=message):
        Subclassed()(np.ones(2, "float32"))
    with pytest.raises(ValueError, match=message):
        keras.Sequential([Layer(2, name="users")])(np.ones(2, "int64"))


@pytest.mark.parametrize("flow", ["cond", "map_fn"])
def test_gradients_through_control_flow_get_an_error_that_says_what_to_do(flow):
    layer, optimizer = Layer(2, name="users"), sgd()

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            if flow == "cond":
                rows = tf.cond(ids[0] > 0, lambda: layer(ids), lambda: tf.zeros([2, 2]))
            else:
                rows = tf.map_fn(layer, ids, fn_output_signature=tf.float32)
        optimizer.apply(tape.gradient(rows, layer.trainable_weights), layer.trainable_weights)

    with pytest.raises(ValueError, match="'users'.*Look the ids up outside"):
        step(tf.constant([1, 2]))


def test_a_gradient_that_has_lost_its_keys_is_refused():
    layer = Layer(2, name="users")
    with pytest.raises(ValueError, match="no longer a tf.IndexedSlices"):
        sgd().apply([tf.zeros([0, 2])], layer.trainable_weights)


@pytest.mark.parametrize("count", [1, 2])
def test_mixed_bfloat16_trains_close_to_float32(ranks, count):
    def train():
        keras.config.set_dtype_policy("mixed_bfloat16")
        try:
            model = trained(optimizer=keras.optimizers.SGD(0.1))
        finally:
            keras.config.set_dtype_policy("float32")
        return snapshot(model), model.get_layer("users")(np.array([1])).dtype

    states, dtypes = zip(*ranks(count).run(train), strict=True)
    assert set(dtypes) == {tf.bfloat16}
    assert_same(joined(states), snapshot(trained(optimizer=keras.optimizers.SGD(0.1))), atol=2e-3)


def test_jit_compile_is_turned_off():
    with pytest.warns(UserWarning, match="jit_compile"):
        model = trained(compile_options={"jit_compile": True})
    assert_same(snapshot(model), snapshot(trained()))


@pytest.mark.parametrize("kind", [Layer, de.keras.layers.Embedding])
def test_config_round_trips(kind):
    options = {"initializer": keras.initializers.HeNormal(3), "default_value": [1, 2], "name": "t"}
    layer = kind(2, tf.string, with_unique=False, **options)
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    assert type(copy) is kind and copy.get_config() == layer.get_config()
    for training in (False, True):
        ids = tf.constant(["a", "b"])
        np.testing.assert_array_equal(copy(ids, training=training), layer(ids, training=training))
