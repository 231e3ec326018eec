"""The likelihood of logged outcomes under a head's probabilities, and temperatures fitted to it.

With q the probability of the logged action, an outcome is right with probability q. Where outcomes
are flipped at known rates, it is `false_right + (1 - false_right - false_wrong) q`.
"""

from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from decisiontool_runtime.arrays import Flags, Floats, Ints, Logits, RowArrays, log_softmax, sigmoid

TEMPERATURE_BOUNDS = (0.05, 20.0)

Numbers = TypeVar("Numbers", bound=Any)
"""A float, an array or a tensor."""

_FOLDS = 5
_LOG_BOUNDS = np.log(TEMPERATURE_BOUNDS[0]), np.log(TEMPERATURE_BOUNDS[1])


@dataclass(frozen=True)
class FlipRates:
    """The rates at which outcomes are logged wrongly."""

    false_right: float = 0.0
    """How often a wrong action is logged as right. `false_wrong` is the reverse."""
    false_wrong: float = 0.0

    @property
    def gain(self) -> float:
        return 1 - self.false_right - self.false_wrong

    @property
    def is_clean(self) -> bool:
        return not (self.false_right or self.false_wrong)

    def apply(self, right: Numbers) -> Numbers:
        """Convert the chance of being right to the chance of being logged as right."""
        return cast(Numbers, self.false_right + self.gain * right)

    def debias(self, outcome: Numbers) -> Numbers:
        """Return a value whose expectation over the flips is the true outcome."""
        return cast(Numbers, (outcome - self.false_right) / self.gain)

    def correct_backward(self, confidence: Floats) -> Floats:
        """Debias a confidence and clip it to [0, 1]. This magnifies its error by 1 / gain."""
        return np.clip(self.debias(confidence), 0, 1)


NO_FLIPS = FlipRates()


@dataclass(frozen=True)
class Observations(RowArrays):
    """Logged actions, as option indices, and their outcomes, as 1 or 0. Arrays are [fields]."""

    action: Ints
    outcome: Floats
    weight: Floats
    separate: Flags | None = None
    """Whether each field's options succeed independently, so that each logit is a log-odds."""
    target: Floats | None = None
    """[fields, K]: soft labels. They take the place of the action and its outcome."""


def log_likelihoods(logits: Logits, observed: Observations, flips: FlipRates = NO_FLIPS) -> Floats:
    """Return r log q + (1 - r) log(1 - q) for each field, where r is the logged outcome."""
    if observed.target is not None:
        target = observed.target[:, : logits.shape[1]]
        return np.asarray((target * np.where(target > 0, log_softmax(logits), 0)).sum(axis=1))
    probabilities = np.exp(log_softmax(logits))
    chosen = np.arange(logits.shape[1]) == observed.action[:, None]
    # 1 - q is summed from the other options, as a subtraction loses it where q is near 1.
    agreeing = np.where(chosen == (observed.outcome[:, None] == 1), probabilities, 0).sum(axis=1)
    if observed.separate is not None:
        signed = logits[chosen] * (2 * observed.outcome - 1)
        agreeing = np.where(observed.separate, sigmoid(signed), agreeing)
    return _log_with_flips(flips, agreeing, observed)


def log_likelihood(logits: Logits, observed: Observations, flips: FlipRates = NO_FLIPS) -> float:
    return float(np.average(log_likelihoods(logits, observed, flips), weights=observed.weight))


def confidence_log_likelihood(
    confidence: Floats, observed: Observations, flips: FlipRates
) -> float:
    """Return the mean log-likelihood of rows whose action was the top option, from confidences."""
    agreeing = np.where(observed.outcome == 1, confidence, 1 - confidence)
    return float(np.average(_log_with_flips(flips, agreeing, observed), weights=observed.weight))


def _log_with_flips(flips: FlipRates, agreeing: Floats, observed: Observations) -> Floats:
    """Return each log-likelihood, from the chance `agreeing` that the truth is as logged."""
    flipped = np.where(observed.outcome == 1, flips.false_right, flips.false_wrong)
    # The floor only keeps an underflow finite; a higher one would forgive confident errors.
    logs: Floats = np.log(np.maximum(flipped + flips.gain * agreeing, np.finfo(np.float64).tiny))
    return logs


@dataclass(frozen=True)
class TemperatureFit:
    value: float
    at_bound: bool
    """Whether the fit stopped at a bound, as it does when every confident answer was right."""


def fit_temperature(
    logits: Logits, observed: Observations, flips: FlipRates = NO_FLIPS
) -> TemperatureFit:
    """Find the T within TEMPERATURE_BOUNDS at which logits / T best explain the outcomes."""
    from scipy.optimize import minimize_scalar  # Slow to import, and seldom needed.

    exact = logits.astype(np.float64)

    def loss(log_temperature: float) -> float:
        return -log_likelihood(exact / np.exp(log_temperature), observed, flips)

    # The likelihood of failures isn't concave in T, so a grid finds the right peak first.
    grid = np.linspace(*_LOG_BOUNDS, 25)
    losses = np.array([loss(point) for point in grid])
    if np.ptp(losses) < 1e-12:
        return TemperatureFit(1.0, at_bound=False)
    best = int(losses.argmin())
    around = (grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)])
    result = minimize_scalar(loss, bounds=around, method="bounded", options={"xatol": 1e-9})
    for bound, at_edge in zip(TEMPERATURE_BOUNDS, losses[[0, -1]], strict=True):
        if at_edge <= result.fun + 1e-12:
            return TemperatureFit(bound, at_bound=True)
    return TemperatureFit(float(np.exp(result.x)), at_bound=False)


def fit_platt_scaling(
    scores: Logits, observed: Observations, min_slope: float
) -> tuple[float, float]:
    """Fit the slope, at most 1, and the intercept that turn scores into the outcomes' log-odds."""
    from scipy.optimize import minimize

    def loss(line: Floats) -> float:
        signed = (line[0] * scores + line[1]) * (2 * observed.outcome - 1)
        return float(np.average(np.logaddexp(0, -signed), weights=observed.weight))

    result = minimize(loss, np.array([min_slope, 0.0]), bounds=[(min_slope, 1), (-12, 12)])
    return float(result.x[0]), float(result.x[1])


def cross_fit_temperature(
    logits: Logits, observed: Observations, record: Ints, flips: FlipRates
) -> Floats:
    """Return each row's logits, divided by a temperature fitted to the other folds of records.

    A weak prior keeps the temperature near 1 where the other folds have few outcomes.
    """
    exact, fold = logits.astype(np.float64), record % _FOLDS
    grid = np.linspace(*_LOG_BOUNDS, 31)
    weight = observed.weight / observed.weight.mean()
    logs = (log_likelihoods(exact / np.exp(t), observed, flips) for t in grid)
    by_fold = np.stack([np.bincount(fold, weight * log, _FOLDS) for log in logs])
    others = by_fold.sum(axis=1, keepdims=True) - by_fold - grid[:, None] ** 2 / 2
    peaks = np.array([_find_peak(grid, scores) for scores in others.T])
    scaled: Floats = exact / np.exp(peaks[fold])[:, None]
    return scaled


def _find_peak(grid: Floats, scores: Floats) -> float:
    """Return the vertex of the parabola through the best grid point and its two neighbours."""
    best = int(scores.argmax())
    if best in (0, len(grid) - 1):
        return float(grid[best])
    before, middle, after = scores[best - 1 : best + 2]
    shift = (grid[1] - grid[0]) * (before - after) / (before - 2 * middle + after) / 2
    return float(grid[best] + shift)
