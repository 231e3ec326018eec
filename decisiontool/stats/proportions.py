"""A share of a sample, with its 95% Wilson interval."""

import math
from dataclasses import dataclass
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Share:
    count: int
    of: int
    value: float | None
    """None, like its ends, for an empty sample."""
    low: float | None
    high: float | None


def share(count: int, of: int) -> Share:
    if not of:
        return Share(0, 0, None, None, None)
    centre = (count + _Z**2 / 2) / (of + _Z**2)
    half = _Z * math.sqrt(count * (of - count) / of + _Z**2 / 4) / (of + _Z**2)
    low, high = (centre - half if count else 0.0), (centre + half if count < of else 1.0)
    return Share(count, of, count / of, low, high)
