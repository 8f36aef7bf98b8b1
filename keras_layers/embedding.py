"""Layers of one table."""

from typing import Any

import keras
import tensorflow as tf

from dynamic_embedding.config import FeatureConfig, TableConfig
from dynamic_embedding.keras_layers.table_layer import Input, TableLayer
from dynamic_embedding.lookup import Traffic
from dynamic_embedding.table import DEFAULT_NAME, Variable


class _SingleTable(TableLayer):
    @property
    def params(self) -> Variable:
        """The layer's table."""
        return self._shadows[0].table

    def _input(self, ids: Any) -> Input:
        table = self.params.name
        if isinstance(ids, tf.SparseTensor) or getattr(ids, "sparse", False):
            raise ValueError(f"Table '{table}' got sparse ids, which EmbeddingCollection takes.")
        return Input(f"Table '{table}'", table, FeatureConfig(table), ids)

    def call(self, ids: Any, training: bool | None = None) -> Any:
        """Returns rows `[..., embedding_size]` for ids `[...]`; ragged ids give ragged rows."""
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(self.call(ids.flat_values, training))
        return self._look_up([self._input(ids)], training)[0]

    def compute_output_spec(self, ids: Any, training: bool | None = None) -> keras.KerasTensor:
        return self._output_spec(self._input(ids), ragged=ids.ragged)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape, self.params.dim)

    def get_config(self) -> dict[str, Any]:
        own = {**self.params.config.get_config(), "with_unique": self._traffic.with_unique}
        return {**super().get_config(), **own}


@keras.saving.register_keras_serializable(package="dynamic_embedding")
class Embedding(_SingleTable):
    """One table, whole in this process. On several ranks it can only be used frozen.

    Args:
        embedding_size, key_dtype, initializer, default_value: See `de.TableConfig`.
        name: The table's identity in checkpoints.
        with_unique: Whether an id that repeats in a batch is read once.
    """

    def __init__(
        self,
        embedding_size: int,
        key_dtype: Any = "int64",
        *,
        initializer: Any = None,
        default_value: Any = None,
        name: str | None = None,
        with_unique: bool = True,
        **kwargs: Any,
    ) -> None:
        config = TableConfig(
            embedding_size,
            key_dtype=key_dtype,
            initializer=initializer,
            default_value=default_value,
        )
        table = Variable(config=config, name=name or DEFAULT_NAME, sharded=False)
        super().__init__([table], Traffic(with_unique), name=table.name, **kwargs)


@keras.saving.register_keras_serializable(package="dynamic_embedding")
class HvdAllToAllEmbedding(_SingleTable):
    """One table, sharded over the ranks. Every rank must call it, each with its own ids.

    Args:
        embedding_size, key_dtype, initializer, default_value: See `de.TableConfig`.
        name: The table's identity in checkpoints.
        with_unique: Whether an id that repeats in a batch is sent once.
        with_secondary_unique: Whether an owner reads a key once when several ranks ask for it.
        wire_dtype: `"bfloat16"` halves the rows and gradients that travel, and rounds them.
    """

    def __init__(
        self,
        embedding_size: int,
        key_dtype: Any = "int64",
        *,
        initializer: Any = None,
        default_value: Any = None,
        name: str | None = None,
        with_unique: bool = True,
        with_secondary_unique: bool = True,
        wire_dtype: str = "float32",
        **kwargs: Any,
    ) -> None:
        config = TableConfig(
            embedding_size,
            key_dtype=key_dtype,
            initializer=initializer,
            default_value=default_value,
        )
        table = Variable(config=config, name=name or DEFAULT_NAME)
        traffic = Traffic(with_unique, with_secondary_unique, wire_dtype)
        super().__init__([table], traffic, name=table.name, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **vars(self._traffic)}
