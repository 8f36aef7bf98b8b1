"""The types that a table can store its values in, and their form in files.

Ops take and give float32, which holds every value of the others exactly.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from dynamic_embedding.arguments import dtype_name

# NumPy has no bfloat16, so a file has it as the upper 16 bits of a float32.
FileDtype = Literal["<f4", "<u2", "<f2", "<i8"]
FILE_DTYPES: dict[str, FileDtype] = {"float32": "<f4", "bfloat16": "<u2", "float16": "<f2"}
_LEAST_INFINITE = {"bfloat16": 2.0**128 - 2.0**119, "float16": 65520.0}


def value_dtype_of(given: Any) -> str:
    """Returns the name of the type that a user gave as `value_dtype`."""
    try:
        name = "float32" if given is None else tf.as_dtype(given).name
    except TypeError:
        name = None
    if name not in FILE_DTYPES:
        shown = dtype_name(given)  # TensorFlow would take a number for one of its types' codes.
        raise ValueError(f"value_dtype cannot be {shown}. Use one of {', '.join(FILE_DTYPES)}.")
    return name


def state_dtype(value_dtype: str) -> str:
    """The type of a table's optimizer state, as `Table::ResetState` chooses it."""
    return "bfloat16" if value_dtype == "bfloat16" else "float32"


def to_file(values: np.ndarray, dtype: str) -> np.ndarray:
    """Returns a table's values `[n, width]` in the file's `dtype`, which can hold them exactly."""
    if dtype == FILE_DTYPES["bfloat16"]:
        return np.ascontiguousarray(values.view(dtype)[:, 1::2])
    return values.astype(dtype) if dtype == FILE_DTYPES["float16"] else values


def from_file(values: np.ndarray) -> np.ndarray:
    """Returns a column of 16 bits as float32, and any other as it is."""
    if values.dtype == FILE_DTYPES["bfloat16"]:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32) if values.dtype == FILE_DTYPES["float16"] else values


def as_stored(table: str, value_dtype: str, row: Sequence[float]) -> tuple[float, ...]:
    """Returns `row` as it would read from the table: each value rounded to the nearest."""
    check_range(table, value_dtype, row)
    narrow = np.asarray(row, np.float32).astype(tf.as_dtype(value_dtype).as_numpy_dtype)
    return tuple(narrow.astype(np.float32).tolist())


def check_range(
    table: str, value_dtype: str, weights: Any, error: type[ValueError] = ValueError
) -> None:
    """Refuses finite weights that the table would store as infinite."""
    limit = _LEAST_INFINITE.get(value_dtype)
    if limit is None or -limit < np.min(weights, initial=0) <= np.max(weights, initial=0) < limit:
        return
    sizes = np.abs(weights)
    if (largest := sizes.max(initial=0, where=np.isfinite(sizes))) >= limit:
        raise error(
            f"Table '{table}' stores {value_dtype}, which cannot hold {largest:g}. Use "
            'value_dtype="float32".'
        )
