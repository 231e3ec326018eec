"""Finds the lowest threshold whose error rate is shown to be within a limit.

This is Learn then Test (Angelopoulos et al., 2021) with Wiens' fallback procedure. From the most
confident answer down, each threshold gets an exact binomial test. A scan stops at its first
failure, so it needs no correction for the number of thresholds, but one early error would end it.
So the allowed chance of failure, `delta`, is shared among a few starting ranks, which depend only
on the number of rows. A scan that reaches the next start adds its share to that start's.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stats.metrics import group_ties
from decisiontool.stats.scores import Floats, Ints

# Where scans start, as shares of the rows, and each one's share of the chance of failure.
_STARTS = ((0.05, 0.3), (0.2, 0.3), (0.5, 0.3), (1.0, 0.1))
_MIN_MULTIPLE = 4
_MAX_GROWTH = 1000


@dataclass(frozen=True)
class RiskCurve:
    """The risk at each distinct confidence, from the highest down. Every array is [thresholds]."""

    thresholds: Floats
    kept: Floats
    risk: Floats
    size: Floats
    """The effective sample size behind each risk."""

    @classmethod
    def from_errors(
        cls, confidence: Floats, wrong: Floats, weight: Floats, unit: Ints
    ) -> "RiskCurve":
        """Build the curve from [rows] arrays, in which rows of one `unit` aren't independent.

        `wrong` is 0 or 1 for each row, or an estimate of that.
        """
        order, starts = group_ties(confidence)
        ends = np.append(starts[1:], len(order)) - 1
        w, errors = weight[order], (weight * wrong)[order]
        total = w.cumsum()[ends]
        risk = errors.cumsum()[ends] / total
        thresholds, kept = confidence[order][ends], ends.astype(np.float64) + 1
        if np.isin(wrong, (0, 1)).all() and np.ptp(weight) == 0 and np.bincount(unit).max() == 1:
            return cls(thresholds, kept, risk, kept)
        pairs = ((errors, errors), (errors, w), (w, w))
        ee, ew, ww = (_sum_unit_products(a, b, unit[order])[ends] for a, b in pairs)
        variance, risk = (ee - 2 * risk * ew + risk**2 * ww) / total**2, risk.clip(0, 1)
        by_rows, by_units = total**2 / (w**2).cumsum()[ends], total**2 / ww
        with np.errstate(divide="ignore", invalid="ignore"):
            by_spread = np.where(risk * (1 - risk) > 0, risk * (1 - risk) / variance, by_units)
        size = np.fmin(by_rows, np.where(by_spread > 0, by_spread, by_rows))
        return cls(thresholds, kept, risk, size)

    def scale_size(self, times: float) -> "RiskCurve":
        """Return the curve that `times` as many rows with the same risks would give."""
        return replace(self, kept=self.kept * times, size=self.size * times)

    def upper_bound(self, confidence: float) -> Floats:
        """Return the one-sided Clopper-Pearson bound on each risk."""
        from scipy.special import betaincinv

        errors = self.risk * self.size
        right = np.maximum(self.size - errors, 1e-12)
        return np.asarray(betaincinv(errors + 1, right, confidence), dtype=np.float64)

    def p_values(self, limit: float) -> Floats:
        """Return the binomial probability of at most this many errors if the risk were `limit`."""
        from scipy.special import betainc  # Slow to import.

        errors = self.risk * self.size
        right = np.maximum(self.size - errors, 1e-12)
        return np.asarray(betainc(right, errors + 1, 1 - limit), dtype=np.float64)


def _sum_unit_products(first: Floats, second: Floats, unit: Ints) -> Floats:
    """Return, after each row, the sum over units of the product of their two running totals."""
    order = np.argsort(unit, kind="stable")
    starts = np.searchsorted(unit[order], unit[order])

    def before(values: Floats) -> Floats:
        running, unsorted = values[order].cumsum() - values[order], np.empty_like(values)
        unsorted[order] = running - running[starts]
        return unsorted

    return np.cumsum(first * second + first * before(second) + second * before(first))


def min_rows_needed(limit: float, delta: float) -> int:
    """Return how many error-free rows show a risk below `limit`, at significance `delta`."""
    return math.ceil(math.log(delta) / math.log1p(-limit) - 1e-9)


def _plan_scans(rows: int, limit: float, delta: float) -> list[tuple[float, float]]:
    """Return each scan's starting rank and share of `delta`.

    No scan starts at a rank where even an error-free sample would be too small to pass.
    """
    if rows < _MIN_MULTIPLE * min_rows_needed(limit, delta):  # So few rows can't afford to share.
        return [(min_rows_needed(limit, delta), delta)]
    shares = [(start * rows, share * delta) for start, share in _STARTS]
    return [(min(max(rank, min_rows_needed(limit, share)), rows), share) for rank, share in shares]


def find_threshold(
    curves: list[RiskCurve], limit: float, delta: float, floor: float = 0
) -> float | None:
    """Return the lowest qualifying threshold that is at least `floor`, or None.

    Several `curves` are different estimates on the same rows, and all of them must pass.
    """
    first = curves[0]
    p = np.max([curve.p_values(limit) for curve in curves], axis=0)
    p[first.thresholds < floor] = 1
    starts = _plan_scans(round(first.kept[-1]), limit, delta)
    indices = np.searchsorted(first.kept, np.array([rank for rank, _ in starts]) - 1e-6).tolist()
    best, level = None, 0.0
    for start, end, (_, share) in zip(indices, [*indices[1:], len(p)], starts, strict=True):
        level += share
        failed = np.flatnonzero(p[start:end] > level * (1 + 1e-9))
        reached = start + int(failed[0]) if len(failed) else end
        best = reached - 1 if reached > start else best
        level = 0.0 if len(failed) else level
    return None if best is None else float(first.thresholds[best])


def count_extra_rows_needed(
    curves: list[RiskCurve], limit: float, delta: float, floor: float = 0
) -> int | None:
    """Return how many more rows like these would let a threshold qualify, or None if none would."""
    rows = int(curves[0].kept[-1])
    total = max(rows + 1, min_rows_needed(limit, delta))
    while total <= _MAX_GROWTH * max(rows, min_rows_needed(limit, delta)):
        scaled = [curve.scale_size(total / rows) for curve in curves]
        if find_threshold(scaled, limit, delta, floor) is not None:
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
