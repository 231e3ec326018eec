"""How well probabilities explain logged outcomes, and the temperature that explains them best.

With q the probability of the logged action, an outcome is right with probability q. Where outcomes
are flipped at known rates, it is `false_right + (1 - false_right - false_wrong) q`.
"""

from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from decisiontool.stats.scores import Flags, Floats, Ints, Logits, log_softmax

TEMPERATURE_BOUNDS = (0.05, 20.0)

Numbers = TypeVar("Numbers", bound=Any)
"""A float, an array or a tensor."""

_PARTS = 5


@dataclass(frozen=True)
class FlipRates:
    """The rates at which outcomes are logged wrongly."""

    false_right: float = 0.0
    """A wrong action logged as right."""
    false_wrong: float = 0.0

    @property
    def gain(self) -> float:
        return 1 - self.false_right - self.false_wrong

    @property
    def is_clean(self) -> bool:
        return not (self.false_right or self.false_wrong)

    def apply(self, right: Numbers) -> Numbers:
        """From the chance of being right, the chance of being logged as right."""
        return cast(Numbers, self.false_right + self.gain * right)

    def debias(self, outcome: Numbers) -> Numbers:
        """A value whose mean, over the flips, is the true outcome."""
        return cast(Numbers, (outcome - self.false_right) / self.gain)

    def correct_backward(self, confidence: Floats) -> Floats:
        """Backward correction. It magnifies any error in `confidence` by 1 / gain."""
        return np.clip(self.debias(confidence), 0, 1)


NO_FLIPS = FlipRates()


@dataclass(frozen=True)
class Observations:
    """Each of shape [fields]. An action is the index of an option; an outcome is 1 or 0."""

    action: Ints
    outcome: Floats
    weight: Floats
    separate: Flags | None = None
    """Where each option has its own chance of success, and its logit is its log-odds."""
    target: Floats | None = None
    """[fields, K]: soft labels. They take the place of the action and its outcome."""

    def take(self, rows: Ints | Flags) -> "Observations":
        taken: dict[str, Any] = {k: v[rows] for k, v in vars(self).items() if v is not None}
        return Observations(**taken)


def log_likelihoods(
    logits: Logits, observed: Observations, channel: FlipRates = NO_FLIPS
) -> Floats:
    """r log q + (1 - r) log(1 - q) for each field."""
    if observed.target is not None:
        target = observed.target[:, : logits.shape[1]]
        return np.asarray((target * np.where(target > 0, log_softmax(logits), 0)).sum(axis=1))
    probabilities = np.exp(log_softmax(logits))
    chosen = np.arange(logits.shape[1]) == observed.action[:, None]
    # 1 - q is summed from the other options, as a subtraction loses it where q is near 1.
    agreeing = np.where(chosen == (observed.outcome[:, None] == 1), probabilities, 0).sum(axis=1)
    if observed.separate is not None:
        signed = logits[chosen] * (2 * observed.outcome - 1)
        agreeing = np.where(observed.separate, np.exp(-np.logaddexp(0, -signed)), agreeing)
    return _through(channel, agreeing, observed)


def log_likelihood(logits: Logits, observed: Observations, channel: FlipRates = NO_FLIPS) -> float:
    return float(np.average(log_likelihoods(logits, observed, channel), weights=observed.weight))


def confidence_log_likelihood(
    confidence: Floats, observed: Observations, channel: FlipRates
) -> float:
    """The same mean for rows whose action was the top option, from its confidence alone."""
    agreeing = np.where(observed.outcome == 1, confidence, 1 - confidence)
    return float(np.average(_through(channel, agreeing, observed), weights=observed.weight))


def _through(channel: FlipRates, agreeing: Floats, observed: Observations) -> Floats:
    """`agreeing` is the chance that the true outcome is the one logged."""
    flipped = np.where(observed.outcome == 1, channel.false_right, channel.false_wrong)
    # The floor only keeps an underflow finite; a higher one would forgive confident errors.
    logs: Floats = np.log(np.maximum(flipped + channel.gain * agreeing, np.finfo(np.float64).tiny))
    return logs


@dataclass(frozen=True)
class TemperatureFit:
    value: float
    at_bound: bool
    """The outcomes set no limit, as when every confident answer was right."""


def fit_temperature(
    logits: Logits, observed: Observations, channel: FlipRates = NO_FLIPS
) -> TemperatureFit:
    """The T within TEMPERATURE_BOUNDS at which logits / T best explain the outcomes."""
    from scipy.optimize import minimize_scalar  # Slow to import, and seldom needed.

    exact = logits.astype(np.float64)

    def loss(log_temperature: float) -> float:
        return -log_likelihood(exact / np.exp(log_temperature), observed, channel)

    # The likelihood of failures isn't concave in T, so a grid finds the right peak first.
    grid = np.linspace(np.log(TEMPERATURE_BOUNDS[0]), np.log(TEMPERATURE_BOUNDS[1]), 25)
    losses = np.array([loss(point) for point in grid])
    if np.ptp(losses) < 1e-12:
        return TemperatureFit(1.0, at_bound=False)
    best = int(losses.argmin())
    around = (grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)])
    found = minimize_scalar(loss, bounds=around, method="bounded", options={"xatol": 1e-9})
    for bound, at_edge in zip(TEMPERATURE_BOUNDS, losses[[0, -1]], strict=True):
        if at_edge <= found.fun + 1e-12:
            return TemperatureFit(bound, at_bound=True)
    return TemperatureFit(float(np.exp(found.x)), at_bound=False)


def fit_platt_scaling(
    scores: Logits, observed: Observations, least_slope: float
) -> tuple[float, float]:
    """The slope, up to 1, and the intercept that turn scores into the outcomes' log-odds."""
    from scipy.optimize import minimize

    def loss(line: Floats) -> float:
        signed = (line[0] * scores + line[1]) * (2 * observed.outcome - 1)
        return float(np.average(np.logaddexp(0, -signed), weights=observed.weight))

    found = minimize(loss, np.array([least_slope, 0.0]), bounds=[(least_slope, 1), (-12, 12)])
    return float(found.x[0]), float(found.x[1])


def cross_fit_temperature(
    logits: Logits, observed: Observations, record: Ints, channel: FlipRates
) -> Floats:
    """Each row's logits, at the temperature that the other records' outcomes favour.

    A weak prior keeps the temperature near 1 where those are few.
    """
    exact, part = logits.astype(np.float64), record % _PARTS
    grid = np.linspace(np.log(TEMPERATURE_BOUNDS[0]), np.log(TEMPERATURE_BOUNDS[1]), 31)
    weight = observed.weight / observed.weight.mean()
    by_part = np.stack(
        [
            np.bincount(
                part, weight * log_likelihoods(exact / np.exp(t), observed, channel), _PARTS
            )
            for t in grid
        ]
    )
    others = by_part.sum(axis=1, keepdims=True) - by_part - grid[:, None] ** 2 / 2
    peaks = np.array([_peak(grid, scores) for scores in others.T])
    scaled: Floats = exact / np.exp(peaks[part])[:, None]
    return scaled


def _peak(grid: Floats, scores: Floats) -> float:
    """That of the parabola through the best point and its neighbours."""
    best = int(scores.argmax())
    if best in (0, len(grid) - 1):
        return float(grid[best])
    before, at, after = scores[best - 1 : best + 2]
    return float(
        grid[best] + (grid[1] - grid[0]) * (before - after) / (before - 2 * at + after) / 2
    )
