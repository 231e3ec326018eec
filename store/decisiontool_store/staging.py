"""Converts columns of Python values to NumPy arrays that DuckDB scans without loss.

Arrow would be simpler, but its conversion imports pandas: 0.3 s and 65 MB in every process that
writes. DuckDB's own scan of NumPy arrays reads NaN as NULL, and guesses the type of an array of
objects from a sample, so numbers are typed here and a query restores their NaN and NULL.
"""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

Arrays: TypeAlias = dict[str, NDArray[Any]]


def convert_columns(columns: Mapping[str, Sequence[Any]]) -> tuple[Arrays, str]:
    """Return arrays to register, and the SELECT list that reads the columns back from them.

    A column holds None and one kind of value: text, times, booleans, numbers, lists of text or
    lists of floats. The list ends with `ordinal`, which is each row's index.
    """
    arrays: Arrays = {}
    selected = [f"{_add_column(arrays, name, v)} AS {name}" for name, v in columns.items()]
    (size,) = set(map(len, arrays.values()))
    return arrays | {"ordinal": np.arange(size)}, ", ".join([*selected, "ordinal"])


def _add_column(arrays: Arrays, name: str, values: Sequence[Any]) -> str:
    """Add the arrays that hold one column, and return the SQL expression of the column."""
    first = next((value for value in values if value is not None), None)
    if isinstance(first, Number | np.bool_):
        return _add_numbers(arrays, name, values)
    expression = name
    if isinstance(first, list | tuple | np.ndarray):
        item = next((value[0] for value in values if value is not None and len(value)), "")
        if isinstance(item, str):
            values = [None if value is None else to_json(value).decode() for value in values]
            expression = f"""from_json({name}, '["TEXT"]')"""
        else:
            values = [None if value is None else _to_floats(value) for value in values]
            expression = f"list_transform({name}, lambda x: coalesce(x, 'NaN'))"
    arrays[name] = np.fromiter(values, object, len(values))
    return expression


def _add_numbers(arrays: Arrays, name: str, values: Sequence[Any]) -> str:
    numbers = np.ascontiguousarray(values)
    expression = "{}"
    if numbers.dtype == object:
        arrays[f"{name}_is_null"] = is_null = np.array([value is None for value in values])
        numbers = np.array(np.where(is_null, False, numbers).tolist())
        expression = f"if({name}_is_null, NULL, {{}})"
    arrays[name] = numbers
    return expression.format(f"coalesce({name}, 'NaN')" if numbers.dtype.kind == "f" else name)


def _to_floats(values: Any) -> NDArray[Any]:
    # A float32 array isn't copied, since an evaluation may have a million of them.
    is_float32 = isinstance(values, np.ndarray) and values.dtype == np.float32
    return values if is_float32 else np.asarray(values, np.float64)
