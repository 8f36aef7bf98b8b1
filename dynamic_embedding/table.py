"""An embedding table, as its user sees it."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from dynamic_embedding import frozen, job
from dynamic_embedding.config import TableConfig
from dynamic_embedding.initializers import initial_rows, row_of
from dynamic_embedding.keys import as_tensor, to_keys
from dynamic_embedding.native import ops
from dynamic_embedding.storage import Storage

DEFAULT_NAME = "unnamed_table"


class Variable:
    """A table from ids to float32 rows that grows as it is trained.

    Layers make their own tables. The methods here see this rank's shard and never communicate.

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
        self.name = name
        self.config = config
        self.sharded = sharded
        self.group = job.world() if sharded else job.ALONE
        initial = initial_rows(name, config.initializer, self.dim)
        default = initial.mean if config.default_value is None else config.default_value
        default_row = row_of(name, "default_value", default, self.dim)
        self.storage = Storage(name, initial, default_row, self.group)
        self.frozen = frozen.FrozenRows(default_row)

    @property
    def dim(self) -> int:
        return self.config.embedding_size

    @property
    def key_dtype(self) -> str:
        return self.config.key_dtype

    def size(self) -> tf.Tensor:
        """Returns the number of rows on this rank."""
        return self.storage.size()

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns this rank's keys `[n]` and rows `[n, dim]`. String ids come as their hashes."""
        keys, rows = ops.dynamic_embedding_export(self.storage.handle)
        return tf.ensure_shape(keys, [None]), tf.ensure_shape(rows, [None, self.dim])

    def lookup(self, keys: Any) -> tf.Tensor:
        """Returns rows `[..., dim]`, with `default_value` for keys that have none on this rank."""
        keys = self._keys(keys)
        if frozen.is_active():
            return self.frozen.lookup(keys)
        rows = ops.dynamic_embedding_read(self.storage.handle, tf.reshape(keys, [-1]))
        rows = tf.reshape(rows, tf.concat([tf.shape(keys), [self.dim]], 0))
        return tf.ensure_shape(rows, keys.shape.concatenate([self.dim]))

    def upsert(self, keys: Any, values: Any) -> None:
        """Sets the rows `[..., dim]` of the keys that this rank owns, and ignores the others.

        Every rank passes the same arguments. Of repeated keys the last counts. A row that was
        there keeps its optimizer state.
        """
        keys = self._keys(keys)
        rows = tf.cast(tf.convert_to_tensor(values, dtype_hint=tf.float32), tf.float32)
        wanted = keys.shape.concatenate([self.dim])
        if not rows.shape.is_compatible_with(wanted):
            raise ValueError(
                f"Table '{self.name}' needs values of shape {wanted} here, not {rows.shape}."
            )
        keys, rows = tf.reshape(keys, [-1]), tf.reshape(rows, [-1, tf.shape(rows)[-1]])
        ops.dynamic_embedding_upsert(
            self.storage.handle, keys, rows, rank=self.group.rank, ranks=self.group.size
        )

    def remove(self, keys: Any) -> None:
        """Drops the rows of `keys`, with their optimizer state. Keys with no row are ignored."""
        ops.dynamic_embedding_remove(self.storage.handle, tf.reshape(self._keys(keys), [-1]))

    def clear(self) -> None:
        """Drops all rows on this rank."""
        ops.dynamic_embedding_clear(self.storage.handle)

    def _keys(self, ids: Any) -> tf.Tensor:
        ids = as_tensor(ids, self.key_dtype)
        # A table of strings also takes the hashes that `export` returns.
        key_dtype = "int64" if ids.dtype == tf.int64 else self.key_dtype
        return to_keys(ids, key_dtype, f"Table '{self.name}'")

    def __repr__(self) -> str:
        return f"<de.Variable '{self.name}' dim={self.dim} key_dtype={self.key_dtype}>"


def by_name(tables: Iterable[Variable]) -> dict[str, Variable]:
    """Returns the distinct `tables` by name, and refuses two with one name."""
    named: dict[str, Variable] = {}
    for table in tables:
        if named.setdefault(table.name, table) is not table:
            raise ValueError(
                f"Two tables are named '{table.name}', and a table's name is its identity. Give "
                "each layer its own name=, or call one layer twice to share its table."
            )
    return named
