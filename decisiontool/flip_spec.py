"""Parses flip rates as users give them: one rate for both directions, one for each, or `auto`."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from decisiontool.errors import InputError

AUTO = "auto"

FlipSpec: TypeAlias = float | str | Sequence[float]
"""One rate, two rates or `auto`. The first of two is the rate at which wrong actions are logged as
right. Two rates may also be text, such as "0.3,0.02"."""


def parse_flip_pair(spec: Any) -> tuple[float, float]:
    """Return the rate for each direction, without checking its range. Raises ValueError."""
    if isinstance(spec, str):
        spec = spec.split(",")
    parts = list(spec) if isinstance(spec, list | tuple) else [spec]
    if len(parts) not in (1, 2) or any(isinstance(part, bool) for part in parts):
        raise ValueError(spec)
    try:
        return float(parts[0]), float(parts[-1])
    except TypeError:
        raise ValueError(spec) from None


def compact_flip_pair(pair: tuple[float, float]) -> float | list[float]:
    """Return one rate if the two are equal, and otherwise a list of both."""
    return pair[0] if pair[0] == pair[1] else list(pair)


def validate_flip_spec(spec: Any) -> FlipSpec:
    """Check the rates, and return them in the form that is stored. Raises ValueError."""
    if spec == AUTO:
        return AUTO
    try:
        pair = parse_flip_pair(spec)
    except ValueError:
        raise ValueError("must be auto, a rate such as 0.1, or two such as 0.3,0.02") from None
    if not (min(pair) >= 0 and sum(pair) < 1):
        limit = "under 0.5" if pair[0] == pair[1] or math.isnan(sum(pair)) else "sum to under 1"
        raise ValueError(f"must be at least 0 and {limit}, at which outcomes say nothing")
    return compact_flip_pair(pair)


def parse_flip_flag(spec: FlipSpec | None) -> FlipSpec | None:
    try:
        return None if spec is None else validate_flip_spec(spec)
    except ValueError as error:
        raise InputError(f"--flip-rate is {spec}, but {error}.") from None
