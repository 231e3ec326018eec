"""Empirical-likelihood limits for the mean of importance-weighted scores.

A normal or bootstrap interval uses only the observed rows, so it is misled when a rare kind of row
with a huge weight wasn't drawn. These limits range over every distribution that the rows don't rule
out and whose weights average 1, including distributions that put mass on the worst possible row
(Karampatziakis, Langford and Mineiro, 2020).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decisiontool.stats.proportions import Z_95
from decisiontool_runtime.arrays import Flags, Floats, Ints

MAX_IMPORTANCE = 1e9
"""The largest importance weight. It stands for infinity where the logger may never take an option.
"""

# Half the chi-squared quantile at 99%.
_IMPLAUSIBLE = 3.32


def is_explored(propensity: Floats) -> Flags:
    """Whether each action was drawn at random. An unknown propensity, NaN, counts as not."""
    return propensity < 1


def effective_sample_size(weights: Floats) -> float:
    """Return (sum of weights)^2 / (sum of their squares), or 0 if every weight is 0."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def inverse_propensity(propensity: Floats) -> Floats:
    return 1 / np.maximum(propensity, 1 / MAX_IMPORTANCE)


def standard_error(scores: Floats, weight: Floats, record: Ints) -> float:
    """Return the standard error of the weighted mean, clustered by record. Arrays are [rows]."""
    share = weight / weight.sum()
    by_record = np.bincount(record, share * (scores - share @ scores))
    return float(np.sqrt(by_record @ by_record))


@dataclass(frozen=True)
class ImportanceSample:
    """Rows with their importance weights. Every array is [fields]."""

    importance: Floats
    max_importance: float
    """The largest importance weight that any row could have had."""
    weight: Floats
    record: Ints
    z: float = Z_95
    """The normal quantile of the intervals' level."""

    @cached_property
    def share(self) -> Floats:
        return np.asarray(self.weight / self.weight.sum())

    def effective_size(self, scores: Floats) -> float:
        """Return how many independent rows of equal weight would estimate this mean as well."""
        residuals = scores - self.share @ scores
        by_weight = 1 / (self.share @ self.share)
        variance = standard_error(scores, self.weight, self.record) ** 2
        records = np.bincount(self.record, self.share)
        if variance > 1e-20:
            return float(min(by_weight, self.share @ residuals**2 / variance))
        return float(min(by_weight, 1 / (records @ records)))

    @cached_property
    def constraint_cost(self) -> float:
        """The log-likelihood per row that is lost by requiring the weights to average 1."""
        from scipy.optimize import minimize_scalar  # Slow to import.

        def loss(tilt: float) -> float:
            return -float(self.share @ np.log1p(tilt * (self.importance - 1)))

        if self.max_importance <= 1:
            return 0.0
        inside = 1 - 1e-9
        bounds = (-inside / (self.max_importance - 1), inside)
        result = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-10})
        return max(0.0, -float(result.fun))

    @property
    def lacks_support(self) -> bool:
        """Whether the weights show that the logger could never take some of the head's answers."""
        size = self.effective_size(self.importance)
        return bool(self.share @ self.importance < 1 and size * self.constraint_cost > _IMPLAUSIBLE)

    def lower_bound(self, scores: Floats, worst: tuple[float, float]) -> float:
        """Return the lower end of an interval for the mean score.

        `worst` holds the lowest possible score at an importance weight of 0, and at the largest.
        """
        from scipy.optimize import minimize

        fraction = self.importance / self.max_importance
        excess = np.maximum(scores - worst[0] * (1 - fraction) - worst[1] * fraction, 0)
        mixes = np.stack([1 - fraction, self.importance])
        costs = np.array([1 - 1 / self.max_importance, 1.0])
        floor = worst[0] * costs[0] + worst[1] / self.max_importance
        size = self.effective_size(scores)
        slack = -self.constraint_cost - self.z**2 / 2 / size

        # This is the dual problem. Any point gives a valid limit, so an early stop only widens it.
        def loss(logs: Floats) -> tuple[float, Floats]:
            point = np.exp(logs)
            terms = excess + point @ mixes
            mean = np.exp(self.share @ np.log(terms) + slack)
            return costs @ point - mean, point * (costs - mean * (mixes @ (self.share / terms)))

        start = np.log(1e-3 + np.sqrt(size * (self.share @ (scores - self.share @ scores) ** 2)))
        result = minimize(
            loss,
            np.full(2, start),
            jac=True,
            bounds=[(-25, 15)] * 2,
            options={"ftol": 1e-13, "gtol": 1e-9},
        )
        return float(floor - result.fun)

    def upper_bound(self, scores: Floats, best: tuple[float, float]) -> float:
        return -self.lower_bound(-scores, (-best[0], -best[1]))
