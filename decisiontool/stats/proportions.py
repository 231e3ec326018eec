"""A share of a sample, with its 95% Wilson interval."""

import math
from dataclasses import dataclass
from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)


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
    return Share(count, of, count / of, *wilson(count / of, of))


def wilson(value: float, size: float) -> tuple[float, float]:
    centre = (value * size + Z**2 / 2) / (size + Z**2)
    half = Z * math.sqrt(max(size * value * (1 - value), 0) + Z**2 / 4) / (size + Z**2)
    return (centre - half if value > 0 else 0.0), (centre + half if value < 1 else 1.0)
