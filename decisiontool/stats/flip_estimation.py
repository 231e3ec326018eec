"""Estimates how often outcomes are logged wrongly, from the log alone.

An action that is surely wrong is logged as right at the rate `false_right`, and one that is surely
right is logged as wrong at the rate `false_wrong`. So the two rates set the floor and the ceiling
of a logistic curve from a head's log-odds to the outcome:

    P(logged right) = false_right + (1 - false_right - false_wrong) sigmoid(z)

z is linear in the head's log-odds for the action and in the log of the action's propensity. The
propensity and the intercept allow for a logger that knows something which the head doesn't.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.empirical_likelihood import inverse_propensity, is_explored, standard_error
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates, Observations
from decisiontool.stats.proportions import Z_95
from decisiontool_runtime.arrays import Floats, Ints, Logits, RowArrays, log_softmax

MAX_FLIP_RATE = 0.49
"""The highest rate that is considered, since outcomes carry no information at 0.5."""

MAX_ESTIMATION_ROWS = 20_000
"""With more rows than this, the error of a rate comes from the model and not from sampling."""

# The gain in log-likelihood that justifies a richer model: half the chi-squared quantile at 99.9%.
# The level is strict, because assuming flips that aren't there hides a head's errors.
_MIN_GAIN = 5.4
_MAX_LOG_ODDS = 30.0
_RIDGE = 0.01
_KNOTS = 20


@dataclass(frozen=True)
class FlipEvidence(RowArrays):
    """One head's logits for rows that it wasn't trained on, with the rows' outcomes."""

    logits: Logits
    observed: Observations
    propensity: Floats
    """The logger's probability of each action, or NaN where it is unknown."""

    @property
    def sizes(self) -> Ints:
        """The number of options in each row."""
        return np.asarray(np.isfinite(self.logits).sum(axis=1))


@dataclass(frozen=True)
class FlipRateEstimate:
    false_right: Estimate
    false_wrong: Estimate
    detected: bool
    """Whether flips explain the outcomes clearly better than the head's confident errors can."""
    n: int

    @property
    def flip_rates(self) -> FlipRates:
        rates = FlipRates(self.false_right.value, self.false_wrong.value)
        return rates if self.detected else NO_FLIPS


@dataclass(frozen=True)
class _FlipCurveFit:
    loss: float
    point: Floats
    """The two rates and the share of blunders, and then the coefficients of z."""


class _FlipCurve:
    """The module's logistic curve, with shared rates and separate coefficients for each head."""

    def __init__(self, evidence: Sequence[FlipEvidence], *, informed: bool = True) -> None:
        """With `informed=False`, z leaves out the logger's propensities."""
        from scipy.linalg import block_diag  # Slow to import.

        used = np.array([True, True, informed, informed])
        self.features = block_diag(*(_features(part) * used for part in evidence))
        self.outcome = np.concatenate([part.observed.outcome for part in evidence])
        self.by_chance = np.concatenate([1 / part.sizes for part in evidence])
        weight = np.concatenate([part.observed.weight for part in evidence])
        # The weights are scaled to sum to the effective sample size.
        self.weight = weight * weight.sum() / (weight @ weight)
        self._start = np.array([0.1, 0.1, 0.0, *[2.0, 0.0, 0.0, 0.0] * len(evidence)])
        self._slopes = [(0.0, None), *[(None, None)] * 3] * len(evidence)

    def right(self, point: Floats) -> Floats:
        """Return each row's probability that its action was truly right."""
        chances: Floats = (1 + np.tanh(self.features @ point[3:] / 2)) / 2
        return chances

    def _loss(self, point: Floats) -> tuple[float, Floats]:
        (floor, gap, blunders), right = point[:3], self.right(point)
        gain = 1 - floor - gap - blunders
        logged = np.clip(floor + blunders * self.by_chance + gain * right, 1e-9, 1 - 1e-9)
        seen = np.where(self.outcome == 1, logged, logged - 1)
        grad = -self.weight / seen
        by_rates = [grad @ (1 - right), -grad @ right, grad @ (self.by_chance - right)]
        by_slopes = gain * (grad * right * (1 - right)) @ self.features + _RIDGE * point[3:]
        loss = _RIDGE * (point[3:] @ point[3:]) / 2 - self.weight @ np.log(np.abs(seen))
        return float(loss), np.concatenate([by_rates, by_slopes])

    def fit(
        self,
        rates: Sequence[float | None],
        *,
        max_rate: float = MAX_FLIP_RATE,
        blunders: bool = False,
        near: _FlipCurveFit | None = None,
    ) -> _FlipCurveFit:
        """Fit the curve with the two `rates` held fixed, except for any that is None."""
        from scipy.optimize import minimize

        bounds = [(0.0, max_rate) if rate is None else (rate, rate) for rate in rates]
        bounds.append((0.0, 0.99 * blunders))
        start = (self._start if near is None else near.point).copy()
        start[2] = 0.05
        start[:3] = np.clip(start[:3], *np.transpose(bounds))
        # The loss is far steeper in the rates than in the coefficients, which would stall the
        # search without this scaling.
        scale = np.where(np.arange(len(start)) < 3, 0.05, 1.0) / np.sqrt(self.weight.sum()) * 10

        def scaled(point: Floats) -> tuple[float, Floats]:
            loss, gradient = self._loss(point * scale)
            return loss, gradient * scale

        limits = [(low / scale[0], high / scale[0]) for low, high in bounds]
        result = minimize(scaled, start / scale, jac=True, bounds=[*limits, *self._slopes])
        return _FlipCurveFit(float(result.fun), result.x * scale)


def estimate_flip_rates(evidence: Sequence[FlipEvidence]) -> FlipRateEstimate | None:
    """Estimate both rates by maximum likelihood, with profile-likelihood intervals.

    Only explored rows are used, and the result is None if there are none. Where a logger always
    picks the same option for a case, its blind spots and its private knowledge both look exactly
    like flips.

    A head that sometimes blunders, so that the right option is then any of the K, looks like flips
    with false_wrong = (K - 1) false_right. A weak head, or a better-informed logger, looks like
    false_right alone. Flips count as detected only if none of these explains the outcomes.
    """
    explored = (part.take(is_explored(part.propensity)) for part in evidence)
    evidence = [part for part in explored if len(part.propensity)]
    if not evidence:
        return None
    curve = _FlipCurve(evidence)
    no_flips = curve.fit([0.0, 0.0], blunders=True)
    fits = [curve.fit([None, None], near=near) for near in (None, no_flips)]
    best = min(fits, key=lambda fit: fit.loss)
    weak_head = curve.fit([None, 0.0], max_rate=_max_clean_floor(evidence), near=best)
    detected = min(no_flips.loss, weak_head.loss) - best.loss > _MIN_GAIN
    # Propensities make the estimate less precise, so they stay only if they improve the fit.
    uninformed = _FlipCurve(evidence, informed=False)
    if (simpler := uninformed.fit([None, None])).loss - best.loss < _MIN_GAIN:
        curve, best = uninformed, simpler
    detected &= bool(best.point[:2].max() < MAX_FLIP_RATE - 1e-6)
    detected &= not _is_mean_clean(evidence, FlipRates(*best.point[:2]))

    def interval(which: int) -> Estimate:
        def excess(rate: float) -> float:
            rates = [rate if index == which else None for index in range(2)]
            return curve.fit(rates, near=best).loss - best.loss - Z_95**2 / 2

        value = float(best.point[which])
        low = _find_root(excess, value, 0.0) if detected else 0.0
        return Estimate(value, low, _find_root(excess, value, MAX_FLIP_RATE))

    return FlipRateEstimate(interval(0), interval(1), detected, len(curve.outcome))


def flip_posterior(evidence: Sequence[FlipEvidence], flips: FlipRates) -> tuple[Floats, Floats]:
    """Return each row's probability of a flipped outcome, and its prior for the opposite outcome.

    The rows of all the evidence are concatenated in order.
    """
    curve = _FlipCurve(evidence)
    right = curve.right(curve.fit([flips.false_right, flips.false_wrong]).point)
    as_right = curve.outcome == 1
    opposite = np.where(as_right, 1 - right, right)
    flipped = opposite * np.where(as_right, flips.false_right, flips.false_wrong)
    unflipped = (1 - opposite) * (1 - np.where(as_right, flips.false_wrong, flips.false_right))
    return flipped / np.maximum(flipped + unflipped, np.finfo(np.float64).tiny), opposite


def _max_clean_floor(evidence: Sequence[FlipEvidence]) -> float:
    """Return how often a clean log might confirm actions that the head is sure are wrong."""
    floors = []
    for part in evidence:
        # On a state that a head knows nothing about, its least likely option is right by chance.
        # Its error rate bounds the share of such states, and is doubled to allow for sampling.
        chance = float(np.mean(1 / part.sizes))
        on_top = part.observed.outcome[part.observed.action == part.logits.argmax(axis=1)]
        errors = 1 - on_top.mean() if len(on_top) else 1.0
        floors.append(chance * min(1.0, 2 * errors / (1 - chance)))
    return min(max(floors), MAX_FLIP_RATE)


def _is_mean_clean(evidence: Sequence[FlipEvidence], flips: FlipRates) -> bool:
    """Whether the mean of outcome / propensity is clearly nearer to a clean log's than to `flips`.

    The mean is 1 in a clean log, and (1 - false_wrong) + (K - 1) false_right in a flipped one. This
    check doesn't depend on any head.
    """
    ratios = [part.observed.outcome * inverse_propensity(part.propensity) for part in evidence]
    counts = np.concatenate(ratios)
    if len(counts) < 2:
        return False
    weight = np.concatenate([part.observed.weight for part in evidence])
    sizes = np.concatenate([part.sizes for part in evidence])
    seen = np.average(counts, weights=weight)
    flipped = flips.gain + flips.false_right * np.average(sizes, weights=weight)
    error = standard_error(counts, weight, np.arange(len(counts)))
    return bool(abs(seen - flipped) > max(abs(seen - 1), error))


def _find_root(excess: Callable[[float], float], inside: float, bound: float) -> float:
    """Return where `excess` crosses 0 between `inside` and `bound`, or `bound` if it doesn't."""
    from scipy.optimize import brentq

    if inside == bound or excess(bound) <= 0:
        return bound
    return float(brentq(excess, inside, bound, xtol=2e-4))


def _features(part: FlipEvidence) -> Floats:
    """Return [fields, 4]: the head's log-odds, 1, whether explored, and the log-propensity."""
    logs = log_softmax(part.logits)
    chosen = np.arange(logs.shape[1]) == part.observed.action[:, None]
    rest = np.logaddexp.reduce(np.where(chosen, -np.inf, logs), axis=1)
    log_odds = np.clip(logs[chosen] - rest, -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    drawn = is_explored(part.propensity)
    hints = (drawn.astype(np.float64), np.log(np.where(drawn, part.propensity, 1)))
    columns = [(log_odds - log_odds.mean()) / max(log_odds.std(), 1e-6), np.ones(len(logs))]
    columns += [_residual(hint, log_odds) / max(hint.std(), 1e-6) for hint in hints]
    return np.stack(columns, axis=1)


def _residual(values: Floats, log_odds: Floats) -> Floats:
    """Return the values minus their piecewise-linear fit to the log-odds.

    A head's own propensities level off at both ends, so unadjusted they could be mistaken for
    flips.
    """
    knots = np.unique(np.quantile(log_odds, np.linspace(0, 1, _KNOTS)))
    basis = np.stack([np.interp(log_odds, knots, unit) for unit in np.eye(len(knots))], axis=1)
    rest: Floats = values - basis @ np.linalg.lstsq(basis, values)[0]
    return rest
