"""Nested tables as dotted keys."""

from collections.abc import Iterator, Mapping
from typing import Any


def flatten_keys(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for key, value in tables.items():
        if isinstance(value, dict):
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
