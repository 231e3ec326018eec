"""Upper confidence bounds on the mean of bounded scores, at every confidence threshold.

The bound is Gaffke's (2005): add one imaginary row with the worst possible score, and take a
quantile of the Bayesian bootstrap. That distribution is replaced here by the beta distribution with
the same mean and variance. For independent errors of 0 or 1, the result is exactly Clopper-Pearson.
"""

from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stats.metrics import group_ties
from decisiontool_runtime.arrays import Floats, Ints


@dataclass(frozen=True)
class RiskCurve:
    """The risk at each distinct confidence, from the highest down. Every array is [thresholds]."""

    thresholds: Floats
    kept: Floats
    risk: Floats
    errors: Floats
    size: Floats
    """With `errors`, the binomial sample that carries as much evidence as the rows do."""
    capacity: Floats
    """What `size` would be if there were no errors. It doesn't depend on any outcome."""

    @classmethod
    def from_errors(
        cls,
        confidence: Floats,
        wrong: Floats,
        weight: Floats,
        unit: Ints,
        ceiling: Floats | None = None,
        extra_variance: Floats | None = None,
    ) -> "RiskCurve":
        """Build the curve from [rows] arrays, in which rows of one `unit` aren't independent.

        `wrong` is 0 or 1 for each row, or an unbiased estimate of that. `ceiling` is the highest
        value that each estimate could have taken, and `extra_variance` is added to its variance.
        """
        order, starts = group_ties(confidence)
        ends = np.append(starts[1:], len(order)) - 1
        w, errors, units = weight[order], (weight * wrong)[order], unit[order]
        total, mass = w.cumsum()[ends], measure_typical_unit(weight, unit)
        risk = (errors.cumsum()[ends] / total).clip(0, 1)
        worst = 1.0 if ceiling is None else np.maximum.accumulate(ceiling[order])[ends].clip(1)
        mean = np.minimum((risk * total + mass * worst) / (total + mass), 1)

        pairs = ((errors, errors), (errors, w), (w, w))
        sums = [[(a * b).cumsum()[ends] for a, b in pairs]]
        if np.bincount(units).max() > 1:
            sums.append([sum_unit_products(a, b, units)[ends] for a, b in pairs])
        squares = np.max([ee - 2 * mean * ew + mean**2 * ww for ee, ew, ww in sums], axis=0)
        squares += (mass * (worst - mean)) ** 2
        if extra_variance is not None:
            squares += (w**2 * extra_variance[order]).cumsum()[ends]
        variance = np.maximum(squares / ((total + mass) * (total + 2 * mass)), 1e-300)
        strength = mean * (1 - mean) / variance - 1
        usable = (mean < 1 - 1e-12) & (strength > 0)
        return cls(
            thresholds=confidence[order][ends],
            kept=ends.astype(np.float64) + 1,
            risk=risk,
            errors=np.where(usable, mean * strength - 1, 1),
            size=np.where(usable, strength - 1, 1),
            capacity=np.maximum.accumulate(total / (mass * worst)),
        )

    def scale_size(self, times: float) -> "RiskCurve":
        """Return the curve that `times` as many rows with the same risks would give."""
        return replace(
            self,
            kept=self.kept * times,
            errors=self.errors.clip(0) * times,
            size=self.size * times,
            capacity=self.capacity * times,
        )

    def upper_bound(self, confidence: float) -> Floats:
        from scipy.special import betaincinv  # Slow to import.

        right = np.maximum(self.size - self.errors, 1e-12)
        return np.asarray(betaincinv(self.errors + 1, right, confidence), dtype=np.float64)

    def p_values(self, limit: float) -> Floats:
        """Return the chance of so few errors at each threshold, if its risk were `limit`."""
        from scipy.special import betainc

        right = np.maximum(self.size - self.errors, 1e-12)
        return np.asarray(betainc(right, self.errors + 1, 1 - limit), dtype=np.float64)


def measure_typical_unit(weight: Floats, unit: Ints) -> float:
    """Return the total weight of the unit that the median row belongs to."""
    masses = np.sort(np.bincount(unit, weight))
    return float(masses[np.searchsorted(masses.cumsum(), masses.sum() / 2)])


def sum_unit_products(first: Floats, second: Floats, unit: Ints) -> Floats:
    """Return, after each row, the sum over units of the product of their two running totals."""
    order = np.argsort(unit, kind="stable")
    starts = np.searchsorted(unit[order], unit[order])

    def before(values: Floats) -> Floats:
        running, unsorted = values[order].cumsum() - values[order], np.empty_like(values)
        unsorted[order] = running - running[starts]
        return unsorted

    return np.cumsum(first * second + first * before(second) + second * before(first))
