"""Whether the outcomes of a log's youngest rows are a skewed sample of those still to come."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_SURELY = 3.0
"""Standard errors."""

_LEAST_BACKLOG, _LEAST_SKEW = 0.05, 0.02


class AgeGroupCounts(NamedTuple):
    right: int
    wrong: int
    pending: int


class DelaySkew(NamedTuple):
    steps: int
    """How many of the youngest steps are still filling in."""
    young: float
    """The share that is right among their outcomes, and then among the older ones."""
    old: float


def detect_skew(steps: Sequence[AgeGroupCounts]) -> DelaySkew | None:
    """From rows by age, youngest first.

    Both must hold: the young are pending more often than the old, and what has arrived of them is
    right at another rate. Either alone is harmless lateness, or a change in the router.
    """
    for filling in range(len(steps) - 1, 0, -1):
        last, old = steps[filling - 1], _sum(steps[filling:])
        if _excess(last.pending, sum(last), old.pending, sum(old)) < _LEAST_BACKLOG:
            continue
        young = _sum(steps[:filling])
        answered = young.right + young.wrong, old.right + old.wrong
        if abs(_excess(young.right, answered[0], old.right, answered[1])) >= _LEAST_SKEW:
            return DelaySkew(filling, young.right / answered[0], old.right / answered[1])
    return None


def _sum(steps: Sequence[AgeGroupCounts]) -> AgeGroupCounts:
    return AgeGroupCounts(*map(sum, zip(*steps, strict=True)))


def _excess(count: int, size: int, other_count: int, other_size: int) -> float:
    """The first share less the second, or 0 if chance could explain it."""
    if not (size and other_size):
        return 0.0
    gap, pooled = (
        count / size - other_count / other_size,
        (count + other_count) / (size + other_size),
    )
    error = math.sqrt(pooled * (1 - pooled) * (1 / size + 1 / other_size))
    return gap if abs(gap) > _SURELY * error else 0.0
