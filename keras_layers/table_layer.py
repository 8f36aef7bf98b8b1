"""What all layers with tables share: their weights, their lookup, and Keras's ways of saving."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from dynamic_embedding import private_apis
from dynamic_embedding.checkpoint.contents import agreement, preprocessing
from dynamic_embedding.distributed import job, roll_call
from dynamic_embedding.keras_layers import stock_saving
from dynamic_embedding.keras_layers.callbacks import stock
from dynamic_embedding.lookup import features, lookup
from dynamic_embedding.lookup.lookup import Lookup, Traffic
from dynamic_embedding.optimizers.rules import check_for_rows
from dynamic_embedding.tables import frozen
from dynamic_embedding.tables.config import FeatureConfig, TableConfig
from dynamic_embedding.tables.guards import CheckpointGuard, ExportGuard
from dynamic_embedding.tables.keys import check_dtype
from dynamic_embedding.tables.shadow import Shadow
from dynamic_embedding.tables.table import Table
from dynamic_embedding.tracing import as_written

_FIXED_OPTIONS = {
    field.name for options in (TableConfig, Traffic) for field in dataclasses.fields(options)
} - {"trainable"} | {"padding_id", "mask_zero", "embeddings_regularizer"}


@dataclasses.dataclass(frozen=True)
class Input:
    """One input of a call. `subject`, such as "Feature 'genres'", begins its errors."""

    subject: str
    name: str
    config: FeatureConfig
    ids: Any
    weights: Any = None

    @classmethod
    def of_table(
        cls,
        table: str,
        ids: Any,
        weights: Any = None,
        combiner: str | None = None,
        padding_id: int | str | None = None,
    ) -> "Input":
        """The input of a layer that has one table and no features."""
        config = FeatureConfig(table, combiner=combiner, padding_id=padding_id)
        return cls(f"Table '{table}'", table, config, ids, weights)


class TableLayer(keras.Layer):
    """A layer that looks ids up in the tables that `shadows` stand for."""

    def __init__(self, shadows: Sequence[Shadow], traffic: Traffic, **kwargs: Any) -> None:
        # Keras must not cast ids or weights to the compute dtype.
        super().__init__(**{**kwargs, "autocast": False})
        first_name = shadows[0].table.name
        if self.variable_dtype != "float32":
            raise ValueError(
                f"Table '{first_name}' computes in float32, so its dtype policy cannot be "
                f"'{self.dtype_policy.name}'. Use float32 or mixed_bfloat16. To store rows in 16 "
                "bits, give the table a value_dtype."
            )
        for table in (shadow.table for shadow in shadows):
            if table.config.optimizer is not None:
                check_for_rows(table.config.optimizer, f"table '{table.name}'")
        self.supports_jit = False
        self._traffic = traffic
        self._stamps = [shadow.stamp for shadow in shadows]
        # Keras thaws only the weights that were trainable when the layer got them.
        for shadow in shadows:
            shadow.trainable = True
        self._shadows = list(shadows)
        for shadow in shadows:
            shadow.trainable = self.trainable
        self._checkpoint_guard = CheckpointGuard(first_name)
        self._export_guard = ExportGuard(first_name)
        self._number = 0  # Until the ranks have agreed on the layer.
        self.built = True

    def __setattr__(self, name: str, value: Any) -> None:
        # A user's subclass may keep its own attributes of these names.
        if name in _FIXED_OPTIONS and _is_ours(type(self)):
            raise AttributeError(
                f"{name} is fixed when a table is made. Make a new one with {name}=..., and "
                "restore a checkpoint into it."
            )
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        # Keras saves every layer that it finds here, and these hold this layer's own tables.
        return [name for name in super().__dir__() if name not in ("params", "_params")]

    @property
    def metrics(self) -> list[keras.Metric]:
        # This is all that a `fit` asks of a layer before its first step, if the step is traced.
        stock.check(self._shadows)
        return super().metrics

    def _tables(self) -> dict[str, Table]:
        return {shadow.table.name: shadow.table for shadow in self._shadows}

    @as_written
    def _look_up(
        self,
        inputs: Sequence[Input],
        training: Any,
        on_plan: Callable[[lookup.Plan], None] | None = None,
    ) -> list[Any]:
        self._check_ranks_agree()
        model = private_apis.outermost_caller(self)
        # TensorFlow does not see a layer that its model holds in a list or a dict.
        if not hasattr(model, "_checkpoint_guard"):
            model._checkpoint_guard = self._checkpoint_guard
        # Keras does not tell a layer that it is training if the model's `call` does not ask.
        if training is None:
            training = private_apis.is_recording_gradients()
        training = bool(training)
        if not (frozen.is_active() or private_apis.is_inferring_shapes()):
            self._check_model(model, training)

        shadows = {shadow.table.name: shadow for shadow in self._shadows}
        used = list(dict.fromkeys(given.config.table for given in inputs))
        prepared = [self._prepare(given, used.index(given.config.table)) for given in inputs]
        request = Lookup(
            [shadows[name] for name in used], prepared, self._traffic, training, self._number
        )
        return [tf.cast(output, self.compute_dtype) for output in lookup.run(request, on_plan)]

    def _check_model(self, model: keras.Layer, training: bool) -> None:
        """The lookup is the first that the library sees of a model, and of how it is run."""
        tables = self._tables()
        stock.check(self._shadows)
        if private_apis.is_compiling_with_xla():
            raise ValueError(
                f"Table '{next(iter(tables))}' cannot run under XLA. Pass jit_compile=False to "
                "compile: with a GPU, Keras turns XLA on if it sees no table, as when the tables "
                "are made in build."
            )
        if isinstance(model, keras.Model) and model.compiled and model.jit_compile:
            model.jit_compile = False  # As `compile` would have decided, had it seen this layer.
            preprocessing.retrace(model)
        if not tf.executing_eagerly():
            for table in tables.values():
                table.is_traced = True
        is_collective = next(iter(tables.values())).sharded
        if training and is_collective and model is not self:
            agreement.check_before_training(model)

    def _prepare(self, given: Input, table_place: int) -> features.Feature:
        key_dtype = self._tables()[given.config.table].key_dtype
        ids = _placeholder_ids(given.ids, key_dtype)
        return features.prepare(
            given.subject, given.name, given.config, table_place, key_dtype, ids, given.weights
        )

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """A user's subclass may give the output another shape."""
        kind = type(self)
        if _is_ours(kind.compute_output_spec):
            if not _is_ours(kind.compute_output_shape, "keras."):
                return keras.Layer.compute_output_spec(self, *args, **kwargs)
            if not _is_ours(kind.call):
                return keras.Operation.compute_output_spec(self, *args, **kwargs)  # It traces.
        return self._plain_output_spec(*args, **kwargs)

    def _plain_output_spec(self, ids: Any, *args: Any, **kwargs: Any) -> Any:
        """What the library's own `call` returns."""
        (table,) = self._tables()
        return self._output_spec(Input.of_table(table, ids))

    def _output_spec(self, given: Input, ragged: bool = False) -> keras.KerasTensor:
        table = self._tables()[given.config.table]
        check_dtype(given.ids.dtype, table.key_dtype, given.subject)
        shape = tuple(given.ids.shape)
        leading = shape[:-1] if given.config.combiner and len(shape) > 1 else shape
        return keras.KerasTensor((*leading, table.dim), self.compute_dtype, ragged=ragged)

    def _check_ranks_agree(self) -> None:
        if self._number or frozen.is_active() or private_apis.is_inferring_shapes():
            return
        tables = self._tables().values()
        options = [
            {"name": t.name, **_plain_options(t), "initializer": _summary(t)} for t in tables
        ]
        group = next(iter(tables)).group
        trainable = [shadow.trainable for shadow in self._shadows]
        described = [*options, self._traffic.wire_dtype, {"trainable": trainable}]
        roll_call.require_same(group, "use a new layer", "their tables", described)
        self._number = job.current().next_number("layer") if group.size > 1 else 1

    def save_own_variables(self, store: Any) -> None:
        stock_saving.save_tables(list(self._tables().values()), store)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        stock_saving.load_tables(list(self._tables().values()), store)


def _is_ours(definition: Any, *other_packages: str) -> bool:
    return bool(definition.__module__.startswith(("dynamic_embedding.", *other_packages)))


def _plain_options(table: Table) -> dict[str, Any]:
    """A user's schedule may have no config. The ranks compare their optimizers as they train."""
    return dataclasses.replace(table.config, optimizer=None, trainable=True).get_config()


def _summary(table: Table) -> str:
    initial = table.storage.initial
    means = sorted(set(initial.mean))
    return f"{initial.distribution}({means}, {initial.spread}, seed {initial.seed})"


def _placeholder_ids(ids: Any, key_dtype: str) -> Any:
    """Keras rebuilds a subclassed model from shapes alone, on float32 placeholders."""
    if private_apis.is_inferring_shapes() and isinstance(ids, tf.Tensor) and ids.dtype.is_floating:
        # A tf.function inside the model might keep this trace and run it later.
        with tf.control_dependencies([tf.Assert(False, ["A table cannot take float ids."])]):
            return tf.identity(tf.zeros_like(ids, key_dtype))
    return ids
