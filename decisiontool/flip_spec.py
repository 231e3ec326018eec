"""Flip rates as people give them: one rate for both directions, one for each, or `auto`."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from decisiontool.errors import InputError

AUTO = "auto"

FlipSpec: TypeAlias = float | str | Sequence[float]
"""Of two rates, the first is that of wrong actions logged as right. Text may be "0.3,0.02"."""


def parse_flip_pair(given: Any) -> tuple[float, float]:
    """The two rates, whatever their size. Raises ValueError."""
    if isinstance(given, str):
        given = given.split(",")
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if len(parts) not in (1, 2) or not all(type(p) is not bool for p in parts):
        raise ValueError(given)
    try:
        return float(parts[0]), float(parts[-1])
    except TypeError:
        raise ValueError(given) from None


def compact_flip_pair(pair: tuple[float, float]) -> float | list[float]:
    return pair[0] if pair[0] == pair[1] else list(pair)


def validate_flip_spec(given: Any) -> FlipSpec:
    """In its one stored form. Raises ValueError."""
    if given == AUTO:
        return AUTO
    try:
        pair = parse_flip_pair(given)
    except ValueError:
        raise ValueError("must be auto, a rate such as 0.1, or two such as 0.3,0.02") from None
    if not (min(pair) >= 0 and sum(pair) < 1):
        limit = "under 0.5" if pair[0] == pair[1] or math.isnan(sum(pair)) else "sum to under 1"
        raise ValueError(f"must be at least 0 and {limit}, at which outcomes say nothing")
    return compact_flip_pair(pair)


def parse_flip_flag(given: FlipSpec | None) -> FlipSpec | None:
    try:
        return None if given is None else validate_flip_spec(given)
    except ValueError as error:
        raise InputError(f"--flip-rate is {given}, but {error}.") from None
