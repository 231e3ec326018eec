"""How often outcomes are logged wrongly, from the log alone.

An action that is surely wrong is logged as right at the rate `false_right`, and one that is surely
right is logged as wrong at the rate `false_wrong`. So the two rates are the floor and the ceiling
of a logistic curve from a head's log-odds to the outcome:

    P(logged right) = false_right + (1 - false_right - false_wrong) sigmoid(z)

z is linear in the head's log-odds for the action and in the log of its propensity. That and the
intercept allow for a logger that knows something which the head doesn't.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.empirical_likelihood import MAX_IMPORTANCE, standard_error
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates, Observations
from decisiontool.stats.proportions import Z_95
from decisiontool.stats.scores import Flags, Floats, Logits, log_softmax

MAX_FLIP_RATE = 0.49
"""At 0.5, outcomes say nothing."""

MAX_ESTIMATION_ROWS = 20_000
"""Beyond this many, the error of a rate is the model's and no longer the sample's."""

# Half the chi-squared quantile at 99.9%. Finding flips that aren't there hides a head's errors.
_CONVINCING = 5.4
_LARGEST_LOG_ODDS = 30.0
_RIDGE = 0.01
_KNOTS = 20


@dataclass(frozen=True)
class FlipEvidence:
    """One head's logits for rows that it didn't learn from."""

    logits: Logits
    observed: Observations
    propensity: Floats
    """NaN where unknown."""

    def take(self, rows: Flags) -> "FlipEvidence":
        return FlipEvidence(self.logits[rows], self.observed.take(rows), self.propensity[rows])


@dataclass(frozen=True)
class FlipRateEstimate:
    false_right: Estimate
    false_wrong: Estimate
    detected: bool
    """Whether flips explain the outcomes clearly better than a head's own blunders can."""
    n: int

    @property
    def flip_rates(self) -> FlipRates:
        if not self.detected:
            return NO_FLIPS
        return FlipRates(self.false_right.value, self.false_wrong.value)


@dataclass(frozen=True)
class _FlipCurveFit:
    loss: float
    point: Floats
    """The two rates and the share of blunders, and then the coefficients of z."""


class _FlipCurve:
    def __init__(self, witnesses: Sequence[FlipEvidence], *, informed: bool = True) -> None:
        """Unless the logger is `informed`, z leaves its propensities out."""
        from scipy.linalg import block_diag  # Slow to import.

        used = np.array([True, True, informed, informed])
        self.features = block_diag(*(_features(each) * used for each in witnesses))
        self.outcome = np.concatenate([each.observed.outcome for each in witnesses])
        self.by_chance = np.concatenate([1 / np.isfinite(w.logits).sum(axis=1) for w in witnesses])
        weight = np.concatenate([each.observed.weight for each in witnesses])
        # They sum to the number of equal rows that would say as much.
        self.weight = weight * weight.sum() / (weight @ weight)
        self._start = np.array([0.1, 0.1, 0.0, *[2.0, 0.0, 0.0, 0.0] * len(witnesses)])
        self._slopes = [(0.0, None), *[(None, None)] * 3] * len(witnesses)

    def right(self, point: Floats) -> Floats:
        chances: Floats = (1 + np.tanh(self.features @ point[3:] / 2)) / 2
        return chances

    def _loss(self, point: Floats) -> tuple[float, Floats]:
        (floor, gap, blunders), right = point[:3], self.right(point)
        gain = 1 - floor - gap - blunders
        logged = np.clip(floor + blunders * self.by_chance + gain * right, 1e-9, 1 - 1e-9)
        seen = np.where(self.outcome == 1, logged, logged - 1)
        pull = -self.weight / seen
        gradient = [
            *(pull @ (1 - right), -pull @ right, pull @ (self.by_chance - right)),
            *(gain * (pull * right * (1 - right)) @ self.features + _RIDGE * point[3:]),
        ]
        loss = _RIDGE * (point[3:] @ point[3:]) / 2 - self.weight @ np.log(np.abs(seen))
        return float(loss), np.array(gradient)

    def fit(
        self,
        rates: Sequence[float | None],
        *,
        most: float = MAX_FLIP_RATE,
        blunders: bool = False,
        near: _FlipCurveFit | None = None,
    ) -> _FlipCurveFit:
        """A rate that is None is fitted too."""
        from scipy.optimize import minimize

        bounds = [(0.0, most) if rate is None else (rate, rate) for rate in rates]
        bounds.append((0.0, 0.99 * blunders))
        start = (self._start if near is None else near.point).copy()
        start[2] = 0.05
        start[:3] = np.clip(start[:3], *np.transpose(bounds))
        # The rates are far steeper than the coefficients, which would stall the search.
        scale = np.where(np.arange(len(start)) < 3, 0.05, 1.0) / np.sqrt(self.weight.sum()) * 10

        def scaled(point: Floats) -> tuple[float, Floats]:
            loss, gradient = self._loss(point * scale)
            return loss, gradient * scale

        limits = [(low / scale[0], high / scale[0]) for low, high in bounds]
        found = minimize(scaled, start / scale, jac=True, bounds=[*limits, *self._slopes])
        return _FlipCurveFit(float(found.fun), found.x * scale)


def is_explored(propensity: Floats) -> Flags:
    """Whether each action was drawn at random. A propensity is NaN where it is unknown."""
    return propensity < 1


def estimate_flip_rates(witnesses: Sequence[FlipEvidence]) -> FlipRateEstimate | None:
    """Both rates by maximum likelihood, with profile-likelihood intervals.

    Only explored rows count, and with none the result is None. Where a logger always picks the same
    option for a case, its blind spots and its private knowledge both look exactly like flips.

    A head that sometimes blunders, so that the right option is then any of the K, looks just like
    flips with false_wrong = (K - 1) false_right. A weak head, or a knowing logger, looks like
    false_right alone. Only what none of these can explain counts as detected.
    """
    witnesses = [
        each.take(rows) for each in witnesses if (rows := is_explored(each.propensity)).any()
    ]
    if not witnesses:
        return None
    curve = _FlipCurve(witnesses)
    innocent = curve.fit([0.0, 0.0], blunders=True)
    best = min((curve.fit([None, None], near=near) for near in (None, innocent)), key=_loss_of)
    lenient = curve.fit([None, 0.0], most=_innocent_floor(witnesses), near=best)
    detected = min(innocent.loss, lenient.loss) - best.loss > _CONVINCING
    # Propensities blur the estimate, so they stay only if they explain something.
    plain = _FlipCurve(witnesses, informed=False)
    if (simpler := plain.fit([None, None])).loss - best.loss < _CONVINCING:
        curve, best = plain, simpler
    detected &= bool(best.point[:2].max() < MAX_FLIP_RATE - 1e-6)
    detected &= not _counts_as_clean(witnesses, FlipRates(*best.point[:2]))

    def interval(which: int) -> Estimate:
        def excess(rate: float) -> float:
            rates = [rate if place == which else None for place in range(2)]
            return curve.fit(rates, near=best).loss - best.loss - Z_95**2 / 2

        value = float(best.point[which])
        low = _crossing(excess, value, 0.0) if detected else 0.0
        return Estimate(value, low, _crossing(excess, value, MAX_FLIP_RATE))

    return FlipRateEstimate(interval(0), interval(1), detected, len(curve.outcome))


def flip_posterior(witnesses: Sequence[FlipEvidence], channel: FlipRates) -> tuple[Floats, Floats]:
    """For each row of the witnesses in turn: the chance that its outcome was logged wrongly, and
    how likely the opposite outcome was beforehand."""
    curve = _FlipCurve(witnesses)
    right = curve.right(curve.fit([channel.false_right, channel.false_wrong]).point)
    as_right = curve.outcome == 1
    opposite = np.where(as_right, 1 - right, right)
    flipped = opposite * np.where(as_right, channel.false_right, channel.false_wrong)
    kept = (1 - opposite) * (1 - np.where(as_right, channel.false_wrong, channel.false_right))
    return flipped / np.maximum(flipped + kept, np.finfo(np.float64).tiny), opposite


def _innocent_floor(witnesses: Sequence[FlipEvidence]) -> float:
    """How often a clean log might confirm actions that the head is sure are wrong."""
    floors = []
    for each in witnesses:
        # Where a head knows nothing, its least likely option is right by chance. Its errors say
        # how much of the log that can be, and twice that leaves room for luck.
        chance = float(np.mean(1 / np.isfinite(each.logits).sum(axis=1)))
        on_top = each.observed.outcome[each.observed.action == each.logits.argmax(axis=1)]
        errors = 1 - on_top.mean() if len(on_top) else 1.0
        floors.append(chance * min(1.0, 2 * errors / (1 - chance)))
    return min(max(floors), MAX_FLIP_RATE)


def _counts_as_clean(witnesses: Sequence[FlipEvidence], channel: FlipRates) -> bool:
    """A check that needs no head: outcomes over their propensities average 1 in a clean log, and
    (1 - false_wrong) + (K - 1) false_right in a flipped one."""
    propensity = np.concatenate([each.propensity for each in witnesses])
    if len(propensity) < 2:
        return False
    outcome = np.concatenate([each.observed.outcome for each in witnesses])
    weight = np.concatenate([each.observed.weight for each in witnesses])
    sizes = np.concatenate([np.isfinite(each.logits).sum(axis=1) for each in witnesses])
    counts = outcome / np.maximum(propensity, 1 / MAX_IMPORTANCE)
    seen = np.average(counts, weights=weight)
    flipped = channel.gain + channel.false_right * np.average(sizes, weights=weight)
    error = standard_error(counts, weight, np.arange(len(counts)))
    return bool(abs(seen - flipped) > max(abs(seen - 1), error))


def _loss_of(fit: _FlipCurveFit) -> float:
    return fit.loss


def _crossing(excess: Callable[[float], float], inside: float, bound: float) -> float:
    from scipy.optimize import brentq

    if inside == bound or excess(bound) <= 0:
        return bound
    return float(brentq(excess, inside, bound, xtol=2e-4))


def _features(witness: FlipEvidence) -> Floats:
    """[fields, 4]: the head's log-odds, 1, whether the logger explored, and its log-propensity."""
    logs = log_softmax(witness.logits)
    chosen = np.arange(logs.shape[1]) == witness.observed.action[:, None]
    rest = np.logaddexp.reduce(np.where(chosen, -np.inf, logs), axis=1)
    log_odds = np.clip(logs[chosen] - rest, -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
    drawn = is_explored(witness.propensity)
    hints = (drawn.astype(np.float64), np.log(np.where(drawn, witness.propensity, 1)))
    columns = [(log_odds - log_odds.mean()) / max(log_odds.std(), 1e-6), np.ones(len(logs))]
    columns += [_beyond(hint, log_odds) / max(hint.std(), 1e-6) for hint in hints]
    return np.stack(columns, axis=1)


def _beyond(values: Floats, log_odds: Floats) -> Floats:
    """What the log-odds don't already say about the values.

    A head's own propensities level off at both ends, and left whole they could pose as the flips.
    """
    knots = np.unique(np.quantile(log_odds, np.linspace(0, 1, _KNOTS)))
    basis = np.stack([np.interp(log_odds, knots, unit) for unit in np.eye(len(knots))], axis=1)
    rest: Floats = values - basis @ np.linalg.lstsq(basis, values)[0]
    return rest
