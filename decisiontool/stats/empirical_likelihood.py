"""Empirical-likelihood limits for the mean of importance-weighted scores.

A normal or bootstrap interval knows only the rows in hand. What misleads it is a kind of row that
is rare, has a huge weight, and wasn't drawn. So these limits range over every distribution that
the rows don't rule out, including those that put mass on the worst row possible, as long as the
weights average 1 (Karampatziakis, Langford and Mineiro, 2020).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decisiontool.stats.proportions import Z_95
from decisiontool.stats.scores import Floats, Ints

MAX_IMPORTANCE = 1e9
"""The largest weight, where the logger may never take an option."""

# Half the chi-squared quantile at 99%.
_IMPLAUSIBLE = 3.32


def standard_error(scores: Floats, weight: Floats, record: Ints) -> float:
    """Of the weighted mean, with each record's rows taken together."""
    share = weight / weight.sum()
    together = np.bincount(record, share * (scores - share @ scores))
    return float(np.sqrt(together @ together))


@dataclass(frozen=True)
class ImportanceSample:
    """Rows with their importance weights, each of shape [fields]."""

    importance: Floats
    max_importance: float
    """The largest importance weight that any row could have had."""
    weight: Floats
    record: Ints
    z: float = Z_95
    """The normal quantile of the intervals' level."""

    @cached_property
    def share(self) -> Floats:
        result: Floats = self.weight / self.weight.sum()
        return result

    def effective_size(self, scores: Floats) -> float:
        """How many independent rows of equal weight would say as much about this mean."""
        residuals = scores - self.share @ scores
        by_weight = 1 / (self.share @ self.share)
        spread = standard_error(scores, self.weight, self.record) ** 2
        records = np.bincount(self.record, self.share)
        by_record = (
            self.share @ residuals**2 / spread if spread > 1e-20 else 1 / (records @ records)
        )
        return float(min(by_weight, by_record))

    @cached_property
    def strain(self) -> float:
        """The log-likelihood that a row must give up, for the weights to average 1."""
        from scipy.optimize import minimize_scalar  # Slow to import.

        def loss(tilt: float) -> float:
            return -float(self.share @ np.log1p(tilt * (self.importance - 1)))

        if self.max_importance <= 1:
            return 0.0
        inside = 1 - 1e-9
        bounds = (-inside / (self.max_importance - 1), inside)
        found = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-10})
        return max(0.0, -float(found.fun))

    @property
    def lacks_support(self) -> bool:
        """Whether the weights show that some rows had no chance of the head's answer."""
        size = self.effective_size(self.importance)
        return bool(self.share @ self.importance < 1 and size * self.strain > _IMPLAUSIBLE)

    def lower_bound(self, scores: Floats, worst: tuple[float, float]) -> float:
        """The lower end of an interval for the mean score.

        `worst` is the least score possible at an importance weight of 0, and at the largest.
        """
        from scipy.optimize import minimize

        far = self.importance / self.max_importance
        room = np.maximum(scores - worst[0] * (1 - far) - worst[1] * far, 0)
        mixes = np.stack([1 - far, self.importance])
        costs = np.array([1 - 1 / self.max_importance, 1.0])
        floor = worst[0] * costs[0] + worst[1] / self.max_importance
        size = self.effective_size(scores)
        slack = -self.strain - self.z**2 / 2 / size

        # The dual problem. Any point gives a valid limit, so stopping early only widens it.
        def loss(logs: Floats) -> tuple[float, Floats]:
            point = np.exp(logs)
            terms = room + point @ mixes
            mean = np.exp(self.share @ np.log(terms) + slack)
            return costs @ point - mean, point * (costs - mean * (mixes @ (self.share / terms)))

        start = np.log(1e-3 + np.sqrt(size * (self.share @ (scores - self.share @ scores) ** 2)))
        found = minimize(
            loss,
            np.full(2, start),
            jac=True,
            bounds=[(-25, 15)] * 2,
            options={"ftol": 1e-13, "gtol": 1e-9},
        )
        return float(floor - found.fun)

    def upper_bound(self, scores: Floats, best: tuple[float, float]) -> float:
        return -self.lower_bound(-scores, (-best[0], -best[1]))
