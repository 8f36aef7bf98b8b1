"""One embedding table. Users reach it through `de.Variable`."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any, Protocol

import keras
import tensorflow as tf

from dynamic_embedding.distributed import job
from dynamic_embedding.distributed.group import ALONE
from dynamic_embedding.native import ops
from dynamic_embedding.tables import frozen, limits, precision
from dynamic_embedding.tables.config import TableConfig
from dynamic_embedding.tables.initializers import initial_rows, row_of
from dynamic_embedding.tables.keys import as_tensor, to_keys
from dynamic_embedding.tables.storage import Storage

DEFAULT_NAME = "unnamed_table"


class EditObserver(Protocol):
    """Something that keeps state for a table's rows, and so must know of edits outside a step."""

    def upserted(self, keys: tf.Tensor) -> None: ...

    def removed(self, keys: tf.Tensor) -> None: ...

    def cleared(self) -> None: ...


class Table:
    """A table from ids to rows of floats that grows as it is trained.

    Layers make their own tables. The methods here see this rank's shard and never communicate;
    `de.Variable` describes each.

    Args:
        config: The table's options.
        name: Its identity in checkpoints.
        sharded: Whether each rank holds a part of it, or every rank the whole.
    """

    def __init__(
        self, *, config: TableConfig, name: str = DEFAULT_NAME, sharded: bool = True
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"A table's name must be a non-empty string, not {name!r}.")
        if isinstance(config.optimizer, str):
            config = dataclasses.replace(config, optimizer=keras.optimizers.get(config.optimizer))
        self.name = name
        self.config = config
        self.sharded = sharded
        self.group = job.current().group if sharded else ALONE
        if config.store_ids and sharded and self.group.size < job.size():
            raise ValueError(
                f"Table '{name}' cannot have store_ids=True in a job with replica groups, whose "
                "rounds carry only hashes. Use one group, or leave store_ids out."
            )
        initial = initial_rows(name, config.initializer, self.dim)
        precision.check_range(name, config.value_dtype, initial.bound)
        default = initial.mean if config.default_value is None else config.default_value
        default_row = row_of(name, "default_value", default, self.dim)
        default_row = precision.as_stored(name, config.value_dtype, default_row)
        own_limits = limits.limits_of(name, config, self.group)
        self.storage = Storage(name, initial, default_row, self.group, own_limits)
        self.observer: EditObserver | None = None
        self.is_traced = False  # Whether a graph that may still run looks it up.
        self.frozen = frozen.FrozenRows(self.dim, self.group.size, config.store_ids)
        if sharded:
            job.current().tables.add(self)

    @property
    def dim(self) -> int:
        return self.config.embedding_size

    @property
    def key_dtype(self) -> str:
        return self.config.key_dtype

    @property
    def copy(self) -> int:
        """Which of the job's copies of the table this rank holds, in whole or in part, from 0."""
        return self.group.first // self.group.size if self.sharded else job.rank()

    def size(self) -> tf.Tensor:
        return self.storage.size()

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        keys, rows, strings = ops.dynamic_embedding_export(self.storage.handle)
        ids = strings if self.config.store_ids else keys
        return tf.ensure_shape(ids, [None]), tf.ensure_shape(rows, [None, self.dim])

    def lookup(self, keys: Any, return_exists: bool = False) -> Any:
        keys = self.keys_of(keys)
        if frozen.is_active():
            rows, found = self.frozen.find(keys)
        else:
            rows, found = self.storage.read(tf.reshape(keys, [-1]))
            rows = tf.reshape(rows, tf.concat([tf.shape(keys), [self.dim]], 0))
            rows = tf.ensure_shape(rows, keys.shape.concatenate([self.dim]))
        return (rows, tf.reshape(found, tf.shape(keys))) if return_exists else rows

    def upsert(self, keys: Any, values: Any) -> None:
        ids = as_tensor(keys, self.key_dtype)
        keys = self.keys_of(ids)
        if self.config.store_ids and ids.dtype != tf.string:
            raise ValueError(f"Table '{self.name}' has store_ids=True, so upsert needs strings.")
        rows = tf.cast(tf.convert_to_tensor(values, dtype_hint=tf.float32), tf.float32)
        wanted = keys.shape.concatenate([self.dim])
        if not rows.shape.is_compatible_with(wanted):
            raise ValueError(
                f"Table '{self.name}' needs values of shape {wanted} here, not {rows.shape}."
            )
        keys = tf.reshape(keys, [-1])
        rows = tf.reshape(rows, [-1, tf.shape(rows)[-1]])
        self.storage.upsert(keys, rows, ids=tf.reshape(ids, [-1]))
        if self.observer is not None:
            self.observer.upserted(keys)

    def remove(self, keys: Any) -> None:
        keys = tf.reshape(self.keys_of(keys), [-1])
        self.storage.remove(keys)
        if self.observer is not None:
            self.observer.removed(keys)

    def clear(self) -> None:
        ops.dynamic_embedding_clear(self.storage.handle)
        if self.observer is not None:
            self.observer.cleared()

    def restrict(self, num_reserved: Any, *, trigger: Any = None) -> None:
        if self.storage.limits.evict == "none":
            raise ValueError(
                f"Table '{self.name}' does not record how its rows are used, so it cannot choose "
                'among them. Make it with evict="lru" or evict="lfu".'
            )
        kept = limits.share(_int64(num_reserved), self.group)
        if trigger is not None:
            due = self.size() > limits.share(_int64(trigger), self.group)
            kept = tf.where(due, kept, self.size())
        self._warn_of_uncounted(kept)
        ops.dynamic_embedding_restrict(self.storage.handle, kept)

    def _warn_of_uncounted(self, kept: tf.Tensor) -> None:
        """Rows with no counts cannot be ranked, so it matters which of them leave."""
        problem = (
            f"Table '{self.name}' has rows that were loaded, set, or saved without evict=, and not "
            "trained since. They have no counts, so restrict cannot tell the popular ones among "
            "them. Train for a while first."
        )

        def is_blind() -> tf.Tensor:
            return ops.dynamic_embedding_uncounted(self.storage.handle) > 0

        evicts = self.size() > kept
        if tf.executing_eagerly():
            if evicts and is_blind():
                warnings.warn(problem, stacklevel=5)
        else:
            must_warn = tf.cond(evicts, is_blind, lambda: False)
            tf.cond(must_warn, lambda: tf.print(f"Warning: {problem}"), tf.no_op)

    def keys_of(self, ids: Any) -> tf.Tensor:
        """Returns the int64 key of each id."""
        ids = as_tensor(ids, self.key_dtype)
        # A table of strings also takes the hashes that `export` returns.
        key_dtype = "int64" if ids.dtype == tf.int64 else self.key_dtype
        return to_keys(ids, key_dtype, f"Table '{self.name}'")

    def __repr__(self) -> str:
        return f"<Table '{self.name}' dim={self.dim} key_dtype={self.key_dtype}>"


def _int64(count: Any) -> tf.Tensor:
    count = as_tensor(count, "int64")
    if not count.dtype.is_integer:
        raise ValueError(f"A number of rows must be an integer, not a {count.dtype.name}.")
    return tf.cast(count, tf.int64)


def by_name(tables: Iterable[Table]) -> dict[str, Table]:
    """Returns the distinct `tables` by name, and refuses two with one name."""
    named: dict[str, Table] = {}
    for table in tables:
        if named.setdefault(table.name, table) is not table:
            raise ValueError(
                f"Two tables are named '{table.name}', and a table's name is its identity. Give "
                "each layer its own name=, or call one layer twice to share its table."
            )
    return named
