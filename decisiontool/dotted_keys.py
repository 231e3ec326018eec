"""Flattens nested tables into dotted keys, such as `train.epochs`."""

from collections.abc import Iterator, Mapping
from typing import Any


def flatten_keys(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every entry that is not itself a table."""
    for key, value in tables.items():
        if isinstance(value, dict):
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
