"""Finds the lowest threshold whose error rate is shown to be within a limit.

This is Learn then Test (Angelopoulos et al., 2021) with Wiens' fallback procedure. From the most
confident answer down, each threshold is tested. A scan stops at its first failure, so it needs no
correction for the number of thresholds, but one early error would end it. So the allowed chance of
failure, `delta`, is shared among a few starting ranks, which depend on no outcome. A scan that
reaches the next start adds its share to that start's.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from decisiontool.stats.inference.risk_curve import RiskCurve
from decisiontool_runtime.arrays import Floats

# Where scans start, as shares of the rows, and each one's share of the chance of failure.
_STARTS = ((0.05, 0.3), (0.2, 0.3), (0.5, 0.3), (1.0, 0.1))
# The same for a sample, as shares of the rows down to the threshold that is likeliest to pass.
_SAMPLE_STARTS = ((0.3, 0.15), (0.6, 0.15), (1.0, 0.7))
_MIN_MULTIPLE = 4
_MAX_GROWTH = 1000
_GRID_POINTS = 50
_NEWTON_STEPS, _RIDGE = 8, 0.01

FIRST_TEST_SHARE = 0.7
"""The share of the chance of failure that the first of a series of fits may use."""

_ZETA_LESS_ONE = 1.6124  # The sum of n ** -1.5 from n = 2 on.


class _ScanStart(NamedTuple):
    position: int
    share: float


_FindFailure: TypeAlias = Callable[[int, int, float], int]
"""Takes two positions and a level, and returns the first position between them that fails."""


def min_rows_needed(limit: float, delta: float) -> int:
    """Return how many error-free rows show a risk below `limit`, at significance `delta`."""
    return math.ceil(math.log(delta) / math.log1p(-limit) - 1e-9)


def spend_delta(delta: float, earlier_tests: int, rows: float, limit: float) -> float:
    """Return the part of `delta` that one of a series of fits may use. The parts sum to `delta`.

    As an exception, a first fit on very few rows gets all of `delta`, since it could pass with no
    less.
    """
    if earlier_tests:
        return delta * (1 - FIRST_TEST_SHARE) / (_ZETA_LESS_ONE * math.pow(earlier_tests + 1, 1.5))
    return delta if _is_small(rows, limit, delta) else delta * FIRST_TEST_SHARE


def _is_small(rows: float, limit: float, delta: float) -> bool:
    return rows < _MIN_MULTIPLE * min_rows_needed(limit, delta)


def _plan_scans(curve: RiskCurve, limit: float, delta: float) -> list[_ScanStart]:
    """Plan the scans. None starts where even an error-free sample would be too small to pass."""
    small = _is_small(curve.capacity[-1], limit, delta)  # So few rows can't afford to share.
    starts = []
    for part, share in ((0.0, 1.0),) if small else _STARTS:
        by_rank = np.searchsorted(curve.kept, part * curve.kept[-1] - 1e-6)
        by_size = np.searchsorted(curve.capacity, min_rows_needed(limit, share * delta) - 1e-6)
        starts.append(_ScanStart(min(int(max(by_rank, by_size)), len(curve.kept) - 1), share))
    return starts


def _plan_sample_scans(forecast: RiskCurve, limit: float) -> list[_ScanStart]:
    """Plan the scans of a small sample, which has the power to pass at only a few thresholds."""
    best = forecast.kept[_smooth_risks(forecast).p_values(limit).argmin()]
    ranks = np.searchsorted(forecast.kept, [part * best for part, _ in _SAMPLE_STARTS]).tolist()
    return [_ScanStart(i, share) for i, (_, share) in zip(ranks, _SAMPLE_STARTS, strict=True)]


def _smooth_risks(forecast: RiskCurve) -> RiskCurve:
    """Replace the risks by those of a logistic regression of the errors on their ranks.

    A forecast includes the errors that the log has settled. A scan that started where those happen
    to be fewest would pass by luck about three times as often.
    """
    from scipy.special import expit  # Slow to import.

    rows = np.diff(forecast.kept, prepend=0)
    errors = np.diff(forecast.risk * forecast.kept, prepend=0).clip(0, rows)
    features = np.stack([np.ones(len(rows)), forecast.kept / forecast.kept[-1] - 0.5])
    weights = np.zeros(2)
    for _ in range(_NEWTON_STEPS):
        chance = expit(weights @ features)
        hessian = (features * rows * chance * (1 - chance)) @ features.T + _RIDGE * np.eye(2)
        weights += np.linalg.solve(hessian, features @ (errors - rows * chance) - _RIDGE * weights)
    risk = (rows * expit(weights @ features)).cumsum() / forecast.kept
    return replace(forecast, risk=risk, errors=risk * forecast.size)


def _scan(
    thresholds: Floats, starts: list[_ScanStart], find_failure: _FindFailure, delta: float
) -> float | None:
    best, level = None, 0.0
    ends = [*(start.position for start in starts[1:]), len(thresholds)]
    for (start, share), end in zip(starts, ends, strict=True):
        level += share * delta
        reached = find_failure(start, end, level)
        best = float(thresholds[reached - 1]) if reached > start else best
        level = 0.0 if reached < end else level
    return best


def find_threshold(
    curve: RiskCurve, limit: float, delta: float, forecast: RiskCurve | None = None
) -> float | None:
    """Return the lowest qualifying threshold, or None.

    For a curve from a sample, `forecast` is the curve that such a sample is expected to give.
    """
    p = curve.p_values(limit)

    def find_failure(start: int, end: int, level: float) -> int:
        failed = np.flatnonzero(p[start:end] > level * (1 + 1e-9))
        return start + int(failed[0]) if len(failed) else end

    starts = _plan_sample_scans(forecast, limit) if forecast else _plan_scans(curve, limit, delta)
    return _scan(curve.thresholds, starts, find_failure, delta)


def find_threshold_on_grid(
    curve: RiskCurve, bound: Callable[[float, float], float], limit: float, delta: float
) -> float | None:
    """Do what `find_threshold` does with a bound that is too slow to compute at every threshold.

    `bound` takes a threshold and a level, and returns an upper bound on the risk. `curve` is used
    only for its thresholds and sizes.
    """
    starts = _plan_scans(curve, limit, delta)
    ranks = np.linspace(0, curve.kept[-1], _GRID_POINTS + 1)[1:]
    grid = np.union1d(np.searchsorted(curve.kept, ranks), [start.position for start in starts])
    thresholds = curve.thresholds[grid]

    def find_failure(start: int, end: int, level: float) -> int:
        return next((i for i in range(start, end) if bound(thresholds[i], level) > limit), end)

    starts = [_ScanStart(int(np.searchsorted(grid, i)), share) for i, share in starts]
    return _scan(thresholds, starts, find_failure, delta)


def list_passing_shares(passes: Callable[[float, float], bool], delta: float) -> list[float]:
    """Scan a grid of shares of the rows, most confident first, and list those that qualify.

    `passes` takes a share and a level. Its risk needn't rise with the share.
    """
    shares, passed = np.arange(1, _GRID_POINTS + 1) / _GRID_POINTS, list[float]()

    def find_failure(start: int, end: int, level: float) -> int:
        reached = next((i for i in range(start, end) if not passes(shares[i], level)), end)
        passed.extend(shares[start:reached].tolist())
        return reached

    starts = [_ScanStart(int(np.searchsorted(shares, part)), share) for part, share in _STARTS]
    _scan(shares, starts, find_failure, delta)
    return passed


def count_extra_rows_needed(curve: RiskCurve, limit: float, delta: float) -> int | None:
    """Return how many more rows like these would let a threshold qualify, or None if none would."""
    rows = int(curve.kept[-1])
    total = max(rows + 1, min_rows_needed(limit, delta))
    if curve.risk.min() >= limit:
        return None
    while total <= _MAX_GROWTH * max(rows, min_rows_needed(limit, delta)):
        if find_threshold(curve.scale_size(total / rows), limit, delta) is not None:
            return total - rows
        total = math.ceil(total * 1.05)
    return None


def conformal_cutoff(chances: Floats, weight: Floats, miss: float) -> float | None:
    """Return the probability that the right option reaches in all but a share `miss` of new cases.

    `chances` are the probabilities of the right options. The result is None if they are too few.
    """
    order = np.argsort(chances, kind="stable")
    rows = float(weight.sum())
    allowed = math.floor(miss * (rows + 1) + 1e-9)
    index = int(np.searchsorted(weight[order].cumsum(), allowed - 1e-9))
    return float(chances[order][min(index, len(order) - 1)]) if allowed else None
