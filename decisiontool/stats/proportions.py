"""A share of a sample, with its 95% Wilson interval."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from decisiontool_runtime.arrays import Floats, Ints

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


def bound_share(values: Floats, unit: Ints, weight: Floats | None = None) -> Share:
    """Return the share of ones among the known values, with an interval for all the rows.

    A value is 1, 0, or NaN if it is unknown. The interval holds whatever the unknown values are.
    Rows that share a `unit` count as one row of evidence. `weight` says how many rows each stands
    for in the interval.
    """
    known = ~np.isnan(values)
    if not (of := int(known.sum())):
        return estimate_share(0, 0)
    weight = np.ones(len(values)) if weight is None else weight
    count, size = int(values[known].sum()), count_effective_units(unit, weight)
    low, _ = wilson_interval(float(np.average(values == 1, weights=weight)), size)
    _, high = wilson_interval(float(np.average(values != 0, weights=weight)), size)
    return Share(count, of, count / of, min(low, count / of), max(high, count / of))


def count_effective_units(unit: Ints, weight: Floats | None = None) -> float:
    """Return Kish's effective number of units, which is lower if their total weights differ."""
    sizes = np.bincount(unit, weight)
    return float(sizes.sum() ** 2 / (sizes @ sizes))


def wilson_interval(value: float, size: float) -> tuple[float, float]:
    """Return the 95% interval of a share. `size` may be a fractional effective sample size."""
    centre = (value * size + Z_95**2 / 2) / (size + Z_95**2)
    half = Z_95 * math.sqrt(max(size * value * (1 - value), 0) + Z_95**2 / 4) / (size + Z_95**2)
    return (centre - half if value > 0 else 0.0), (centre + half if value < 1 else 1.0)
