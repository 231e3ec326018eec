"""A share of a sample, with its 95% Wilson interval."""

import math
from dataclasses import dataclass
from statistics import NormalDist

Z_95 = NormalDist().inv_cdf(0.975)
Z_999 = 3.3
"""The number of standard errors at which a fair log fails a check once in a thousand times."""


@dataclass(frozen=True)
class Share:
    count: int
    of: int
    value: float | None
    """None, as are `low` and `high`, for an empty sample."""
    low: float | None
    high: float | None


def estimate_share(count: int, of: int) -> Share:
    if not of:
        return Share(0, 0, None, None, None)
    return Share(count, of, count / of, *wilson_interval(count / of, of))


def wilson_interval(value: float, size: float) -> tuple[float, float]:
    """Return the 95% interval of a share. `size` may be a fractional effective sample size."""
    centre = (value * size + Z_95**2 / 2) / (size + Z_95**2)
    half = Z_95 * math.sqrt(max(size * value * (1 - value), 0) + Z_95**2 / 4) / (size + Z_95**2)
    return (centre - half if value > 0 else 0.0), (centre + half if value < 1 else 1.0)
