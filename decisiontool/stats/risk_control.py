"""The lowest threshold whose error rate is shown to be within a limit.

This is Learn then Test (Angelopoulos et al., 2021) with Wiens' fallback procedure. From the most
confident answer down, each threshold gets an exact binomial test. A scan stops at its first
failure, so it pays nothing for the number of thresholds; but one early error would stop it for
good. So the allowed chance of failure is shared among a few starting ranks, which depend on the
number of rows alone, and a scan that reaches the next start adds its share to that one's.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stats.scores import Floats, Ints

# Where scans start, as shares of the rows, and each one's share of the chance of failure.
_STARTS = ((0.05, 0.3), (0.2, 0.3), (0.5, 0.3), (1.0, 0.1))
_FEW = 4
_MOST_GROWTH = 1000


@dataclass(frozen=True)
class RiskCurve:
    """One entry for each distinct confidence, from the highest down."""

    thresholds: Floats
    kept: Floats
    risk: Floats
    size: Floats
    """How many independent, equal rows would say as much about that risk."""

    @classmethod
    def from_errors(
        cls, confidence: Floats, wrong: Floats, weight: Floats, unit: Ints
    ) -> "RiskCurve":
        """`wrong` is 0 or 1, or an estimate of it. Rows of one `unit` aren't independent."""
        order = np.argsort(-confidence, kind="stable")
        ends = np.flatnonzero(np.diff(confidence[order], append=-np.inf))
        w, errors = weight[order], (weight * wrong)[order]
        total = w.cumsum()[ends]
        risk = errors.cumsum()[ends] / total
        thresholds, kept = confidence[order][ends], ends.astype(np.float64) + 1
        if np.isin(wrong, (0, 1)).all() and np.ptp(weight) == 0 and np.bincount(unit).max() == 1:
            return cls(thresholds, kept, risk, kept)
        pairs = ((errors, errors), (errors, w), (w, w))
        ee, ew, ww = (_by_unit(a, b, unit[order])[ends] for a, b in pairs)
        variance, risk = (ee - 2 * risk * ew + risk**2 * ww) / total**2, risk.clip(0, 1)
        by_rows, by_units = total**2 / (w**2).cumsum()[ends], total**2 / ww
        with np.errstate(divide="ignore", invalid="ignore"):
            by_spread = np.where(risk * (1 - risk) > 0, risk * (1 - risk) / variance, by_units)
        size = np.fmin(by_rows, np.where(by_spread > 0, by_spread, by_rows))
        return cls(thresholds, kept, risk, size)

    def grown(self, times: float) -> "RiskCurve":
        return replace(self, kept=self.kept * times, size=self.size * times)

    def upper_bound(self, confidence: float) -> Floats:
        """Clopper and Pearson's one-sided bound on each risk."""
        from scipy.special import betaincinv

        errors = self.risk * self.size
        right = np.maximum(self.size - errors, 1e-12)
        return np.asarray(betaincinv(errors + 1, right, confidence), dtype=np.float64)

    def p_values(self, limit: float) -> Floats:
        """The chance of so few errors, were the risk `limit`: the binomial distribution."""
        from scipy.special import betainc  # Slow to import.

        errors = self.risk * self.size
        right = np.maximum(self.size - errors, 1e-12)
        return np.asarray(betainc(right, errors + 1, 1 - limit), dtype=np.float64)


def _by_unit(first: Floats, second: Floats, unit: Ints) -> Floats:
    """After each row, the sum over units of the product of their two running totals."""
    order = np.argsort(unit, kind="stable")
    starts = np.searchsorted(unit[order], unit[order])

    def before(values: Floats) -> Floats:
        running, own = values[order].cumsum() - values[order], np.empty_like(values)
        own[order] = running - running[starts]
        return own

    return np.cumsum(first * second + first * before(second) + second * before(first))


def min_rows_needed(limit: float, chance: float) -> int:
    """The error-free rows that show a risk below `limit`, but for that `chance` of being wrong."""
    return math.ceil(math.log(chance) / math.log1p(-limit) - 1e-9)


def _starts(rows: int, limit: float, chance: float) -> list[tuple[float, float]]:
    """Ranks with their chances. No scan starts where even no error would be too few."""
    if rows < _FEW * min_rows_needed(limit, chance):  # Sharing would cost more than it saves.
        return [(min_rows_needed(limit, chance), chance)]
    ranks = [max(place * rows, min_rows_needed(limit, share * chance)) for place, share in _STARTS]
    return [(min(r, rows), share * chance) for r, (_, share) in zip(ranks, _STARTS, strict=True)]


def find_threshold(
    curves: list[RiskCurve], limit: float, chance: float, floor: float = 0
) -> float | None:
    """None if none qualifies. Several `curves` are estimates on the same rows, and all must pass.

    No threshold below `floor` is considered.
    """
    first = curves[0]
    p = np.max([each.p_values(limit) for each in curves], axis=0)
    p[first.thresholds < floor] = 1
    starts = _starts(round(first.kept[-1]), limit, chance)
    places = np.searchsorted(first.kept, np.array([rank for rank, _ in starts]) - 1e-6).tolist()
    best, level = None, 0.0
    for start, end, (_, share) in zip(places, [*places[1:], len(p)], starts, strict=True):
        level += share
        failed = np.flatnonzero(p[start:end] > level * (1 + 1e-9))
        reached = start + int(failed[0]) if len(failed) else end
        best = reached - 1 if reached > start else best
        level = 0.0 if len(failed) else level
    return None if best is None else float(first.thresholds[best])


def count_extra_rows_needed(
    curves: list[RiskCurve], limit: float, chance: float, floor: float = 0
) -> int | None:
    """How many more rows like these would let a threshold qualify. None if no number would."""
    rows = int(curves[0].kept[-1])
    total = max(rows + 1, min_rows_needed(limit, chance))
    while total <= _MOST_GROWTH * max(rows, min_rows_needed(limit, chance)):
        if (
            find_threshold([each.grown(total / rows) for each in curves], limit, chance, floor)
            is not None
        ):
            return total - rows
        total = math.ceil(total * 1.05)
    return None


def conformal_cutoff(chances: Floats, weight: Floats, miss: float) -> float | None:
    """The probability that the right option reaches in all but a share `miss` of new cases.

    `chances` are those that right options were given. None if they are too few to say.
    """
    order = np.argsort(chances, kind="stable")
    rows = float(weight.sum())
    allowed = math.floor(miss * (rows + 1) + 1e-9)
    place = int(np.searchsorted(weight[order].cumsum(), allowed - 1e-9))
    return float(chances[order][min(place, len(order) - 1)]) if allowed else None
