"""Detects whether the outcomes that arrive first are a skewed sample of those still to come."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_MIN_Z = 3.0
"""The number of standard errors at which a gap counts as real."""

_MIN_BACKLOG, _MIN_SKEW = 0.05, 0.02


class AgeGroupCounts(NamedTuple):
    right: int
    wrong: int
    pending: int


class DelaySkew(NamedTuple):
    steps: int
    """How many of the youngest age groups are still receiving outcomes."""
    young: float
    """The share of right outcomes in those groups. `old` is the share in the older groups."""
    old: float


def detect_skew(steps: Sequence[AgeGroupCounts]) -> DelaySkew | None:
    """Return the skew in counts by age group, youngest first, or None if there is none.

    Young rows must be pending more often than old ones, and their outcomes must be right at a
    different rate. The first alone is harmless lateness, and the second alone a change in the
    router.
    """
    for filling in range(len(steps) - 1, 0, -1):
        last, old = steps[filling - 1], _sum(steps[filling:])
        if _significant_gap(last.pending, sum(last), old.pending, sum(old)) < _MIN_BACKLOG:
            continue
        young = _sum(steps[:filling])
        answered = young.right + young.wrong, old.right + old.wrong
        if abs(_significant_gap(young.right, answered[0], old.right, answered[1])) >= _MIN_SKEW:
            return DelaySkew(filling, young.right / answered[0], old.right / answered[1])
    return None


def _sum(steps: Sequence[AgeGroupCounts]) -> AgeGroupCounts:
    return AgeGroupCounts(*map(sum, zip(*steps, strict=True)))


def _significant_gap(count: int, size: int, other_count: int, other_size: int) -> float:
    """Return the first share minus the second, or 0 if chance could explain the gap."""
    if not (size and other_size):
        return 0.0
    gap = count / size - other_count / other_size
    pooled = (count + other_count) / (size + other_size)
    error = math.sqrt(pooled * (1 - pooled) * (1 / size + 1 / other_size))
    return gap if abs(gap) > _MIN_Z * error else 0.0
