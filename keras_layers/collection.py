"""Many tables and features behind one exchange."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from dynamic_embedding.keras_layers.table_layer import Input, TableLayer
from dynamic_embedding.keras_layers.variable import Variable
from dynamic_embedding.lookup import features as feature_forms
from dynamic_embedding.lookup.lookup import Traffic
from dynamic_embedding.tables.config import FeatureConfig, TableConfig
from dynamic_embedding.tables.shadow import Shadow
from dynamic_embedding.tables.table import Table

_TABLE_OPTIONS = {field.name for field in dataclasses.fields(TableConfig)} - {"trainable"}


@keras.saving.register_keras_serializable(package="dynamic_embedding")
class EmbeddingCollection(TableLayer):
    """Sharded tables whose features are looked up together: a dict of ids in, a dict of rows out.

    Ids may be dense, ragged or sparse. A feature with a combiner gives one row for each bag along
    the last axis. One without gives a row for each id, padded to a dense tensor, with a Keras mask
    if it is ragged or sparse or has a padding id. A call may give only some of the features, or
    all of them with other inputs, which are ignored.

    Args:
        tables: Each table's name and its `de.TableConfig`.
        features: Each input's name, and its table's name or a `de.FeatureConfig`.
        with_unique: Whether an id that repeats in a batch is sent once.
        with_secondary_unique: Whether an owner reads a key once when several ranks ask for it.
        wire_dtype: `"bfloat16"` halves the rows and gradients that travel, and rounds them.
        **kwargs: The arguments of `keras.Layer`, such as `name` and `trainable`.
    """

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, str | FeatureConfig],
        *,
        with_unique: bool = True,
        with_secondary_unique: bool = True,
        wire_dtype: str = "float32",
        **kwargs: Any,
    ) -> None:
        if misplaced := sorted(kwargs.keys() & _TABLE_OPTIONS):
            raise ValueError(
                f"{misplaced[0]} is an option of each table. Pass it to de.TableConfig, and not "
                "to the EmbeddingCollection."
            )
        configs = _check(tables, features)
        traffic = Traffic(with_unique, with_secondary_unique, wire_dtype)
        shadows = [
            Shadow(Table(config=tables[name], name=name), wire_dtype) for name in sorted(tables)
        ]
        super().__init__(shadows, traffic, **kwargs)
        self._params = [Variable._part_of(self, shadow) for shadow in shadows]
        for table in self._params:
            table.trainable = self.trainable and table.config.trainable
        self._features = types.MappingProxyType(configs)
        self.supports_masking = True

    @property
    def tables(self) -> Mapping[str, Variable]:
        """The layer's tables by name."""
        return types.MappingProxyType({table.name: table for table in self._params})

    def call(
        self, inputs: Any, weights: Any = None, training: bool | None = None
    ) -> dict[str, Any]:
        """`weights` maps the names of pooled features to one weight for each of their ids."""
        given = self._inputs(inputs, weights)
        outputs = dict(zip([g.name for g in given], self._look_up(given, training), strict=True))
        return {name: outputs[name] for name in self._asked(inputs)}

    def _plain_output_spec(self, inputs: Any, weights: Any = None, training: Any = None) -> Any:
        specs = {}
        for given in self._inputs(inputs, weights):
            # Pooling takes away the last axis, and a ragged one may be left.
            ragged = given.ids.ragged and bool(given.config.combiner) and given.ids.ndim > 2
            specs[given.name] = self._output_spec(given, ragged)
        return {name: specs[name] for name in self._asked(inputs)}

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> dict[str, Any] | None:
        if not isinstance(inputs, Mapping):  # Those of a subclass, which its `call` translates.
            return None
        return {name: _mask(inputs[name], config) for name, config in self._asked(inputs).items()}

    def _asked(self, inputs: Mapping[str, Any]) -> dict[str, FeatureConfig]:
        return {name: config for name, config in self._features.items() if name in inputs}

    def _inputs(self, inputs: Any, weights: Any) -> list[Input]:
        weights = {} if weights is None else weights
        if not isinstance(inputs, Mapping) or not isinstance(weights, Mapping):
            raise ValueError(f"Ids and weights must be dicts by feature: {list(self._features)}.")
        asked = self._asked(inputs)
        # Beside a missing feature, an input that is none is probably its name misspelled.
        is_choice = asked and len(asked) == len(inputs)
        for name in asked if is_choice else self._features:
            if inputs.get(name) is None:
                raise ValueError(
                    f"Feature '{name}' is missing from the inputs: {list(inputs)}. To look up only "
                    "some features, pass those and nothing else."
                )
        for name in weights:
            if name not in asked:
                kind = "among the inputs" if name in self._features else "a feature"
                raise ValueError(f"There are weights for '{name}', which is not {kind}.")
        # Sorted, because the ranks' dicts may be in different orders.
        return [
            Input(f"Feature '{name}'", name, config, inputs[name], weights.get(name))
            for name, config in sorted(asked.items())
        ]

    def get_config(self) -> dict[str, Any]:
        # Lists, because Keras gives some dict keys, such as "class_name", a meaning of their own.
        own: dict[str, Any] = {
            "tables": [
                [name, table.config.get_config() | {"trainable": table.trainable}]
                for name, table in self.tables.items()
            ],
            "features": [[name, dict(vars(config))] for name, config in self._features.items()],
        }
        unlike = [name for name, table in self.tables.items() if table.trainable != self.trainable]
        if unlike:
            own["trainable_unlike_layer"] = unlike
        return {**super().get_config(), **own, **vars(self._traffic)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "EmbeddingCollection":
        tables = {name: TableConfig(**options) for name, options in config["tables"]}
        features = {name: FeatureConfig(**options) for name, options in config["features"]}
        options = {**config, "tables": tables, "features": features}
        unlike = options.pop("trainable_unlike_layer", [])
        layer = cls(**options)
        for name in unlike:
            layer.tables[name].trainable = not layer.trainable
        return layer


def _check(tables: Any, features: Any) -> dict[str, FeatureConfig]:
    if not (isinstance(tables, Mapping) and isinstance(features, Mapping) and features):
        raise ValueError("EmbeddingCollection needs a dict of tables and a dict of features.")
    for name, table in tables.items():
        if not isinstance(table, TableConfig):
            raise ValueError(f"Table '{name}' needs a de.TableConfig, not {table!r}.")
    configs = {}
    for name, given in features.items():
        config = FeatureConfig(given) if isinstance(given, str) else given
        configs[name] = config
        if not isinstance(config, FeatureConfig):
            raise ValueError(f"Feature '{name}' needs a table's name or a de.FeatureConfig.")
        if config.table not in tables:
            raise ValueError(
                f"Feature '{name}' names the table '{config.table}', "
                f"which is not among {list(tables)}."
            )
        config.check_padding(f"Feature '{name}'", tables[config.table].key_dtype)
    return configs


def _mask(ids: Any, config: FeatureConfig) -> Any:
    has_gaps = isinstance(ids, tf.RaggedTensor | tf.SparseTensor) or (
        isinstance(ids, keras.KerasTensor) and (ids.ragged or ids.sparse)
    )
    if config.combiner or not (has_gaps or config.padding_id is not None):
        return None
    if isinstance(ids, keras.KerasTensor):
        return keras.KerasTensor(ids.shape, "bool")
    return feature_forms.mask(ids, config.padding_id)
