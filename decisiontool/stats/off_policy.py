"""How often a head's top option is right, from a log of another policy's outcomes.

docs/concepts/evaluation.md explains the estimates, and docs/results.md measures them.
"""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.empirical_likelihood import MAX_IMPORTANCE, ImportanceSample, standard_error
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.proportions import Z_95, wilson_interval
from decisiontool.stats.scores import Floats

IntervalEnds: TypeAlias = tuple[float, float]

UNDEFINED = Estimate(math.nan, None, None)

# The overlap of two 95% intervals covered only 93.5% of simulated logs, so each is 96.5%.
_Z_OF_TWO = 2.11

_SURELY = 3.3
"""Standard errors, at which a fair log fails a check once in a thousand times."""


@dataclass(frozen=True)
class PolicyOverlap:
    effective_n: float
    """(sum of weights)^2 / sum of their squares, over the rows that took the head's answer."""
    agreeing: int
    falls_short: bool
    """Whether the weights show that the logger had no chance of some of the head's answers."""


def measure_overlap(replay: OffPolicyRows) -> PolicyOverlap:
    weights = (
        np.where(np.isnan(replay.propensity), replay.agrees, replay.importance) * replay.weight
    )
    size = weights.sum() ** 2 / (weights @ weights) if weights.any() else 0.0
    explored = replay.take(replay.explored)
    short = len(explored) > 0 and _sample(explored).lacks_support
    return PolicyOverlap(float(size), int(replay.agrees.sum()), short)


def estimate_all(
    replay: OffPolicyRows, noise: FlipRateEstimate | None = None
) -> dict[str, Estimate]:
    """`noise` is the estimate behind the replay's channel, whose doubt widens the intervals."""
    found = {"accuracy": estimate_accuracy(replay), **_classical(replay)}
    gap = _scaled(_versus_logger(replay, found["accuracy"].value), noise)
    return {name: _widened(each, noise) for name, each in found.items()} | {"versus_logger": gap}


def _classical(replay: OffPolicyRows) -> dict[str, Estimate]:
    """The four textbook estimates. All but the direct one use only rows with a propensity."""
    found = {"dm": _normal(replay, replay.top_prior)} | dict.fromkeys(
        ("ips", "snips", "dr"), UNDEFINED
    )
    rows, undo = replay.take(~np.isnan(replay.propensity)), replay.flip_rates.debias
    if not len(rows):
        return found
    sample, rewards = _sample(rows, unexplored=True), rows.importance * undo(rows.outcome)
    found["ips"] = _normal(rows, rewards)
    if rows.agrees.any():
        value = rows.mean(rewards) / rows.mean(rows.importance)
        found["snips"] = _around(value, _true_scale(rows, _by_weights(rows, sample)))
    value = undo(rows.mean(rows.doubly_robust()))
    found["dr"] = _around(value, _true_scale(rows, _by_model(rows, sample)))
    return found


def accuracy_bounds(replay: OffPolicyRows) -> IntervalEnds:
    """The accuracy on these very rows, if every open one is wrong and if every one is right."""
    return replay.mean(replay.known == 1), replay.mean(replay.known != 0)


def estimate_accuracy(
    replay: OffPolicyRows, scores: Floats | None = None, noise: FlipRateEstimate | None = None
) -> Estimate:
    """The recommended estimate. Give `scores` where `replay` is part of a larger one."""
    low = high = 0.0
    for explored in (True, False):
        if (rows := replay.explored == explored).any():
            part = replay.take(rows)
            ends = _explored_limits(part) if explored else _unexplored_limits(part)
            low, high = low + replay.mean(rows) * ends[0], high + replay.mean(rows) * ends[1]
    sure = _sure_limits(replay)
    low, high = sorted((max(low, sure[0]), min(high, sure[1])))
    value = np.clip(replay.mean(replay.scores() if scores is None else scores), low, high)
    found = _around(np.clip(value, *accuracy_bounds(replay)), (low, high))
    return _widened(found, noise)


def _versus_logger(replay: OffPolicyRows, estimate: float) -> Estimate:
    """The head's accuracy less the logger's, paired on the same rows."""
    gain, logger = replay.flip_rates.gain, replay.flip_rates.debias(replay.outcome)
    low = high = 0.0
    if replay.explored.any():
        part = replay.take(replay.explored)
        sample, share = _sample(part), replay.mean(replay.explored)
        gaps, far = (part.importance - 1) * part.outcome, sample.max_importance - 1
        low += share * sample.lower_bound(gaps, (-1, 0)) / gain
        high += share * sample.upper_bound(gaps, (0, far)) / gain
    if not replay.explored.all():
        part, share = replay.take(~replay.explored), replay.mean(~replay.explored)
        # Where the head agrees with the logger there is no difference, whatever was logged.
        logged = logger[~replay.explored]
        worst, best = (np.where(part.agrees, 0, _filled(part, end) - logged) for end in (0, 1))
        low += share * _limits(part, worst)[0]
        high += share * _limits(part, best)[1]
    same = ~replay.explored & replay.agrees
    gaps = np.where(same, 0, accuracy_scores(replay, estimate) - logger)
    if not np.isnan(replay.known).any():
        low, high = _limits(replay, gaps)
    return _around(float(np.clip(replay.mean(gaps), -1, 1)), (max(low, -1), min(high, 1)))


def accuracy_scores(replay: OffPolicyRows, estimate: float) -> Floats:
    """`Replay.scores`, shifted so that their mean is the recommended `estimate`."""
    scores = replay.scores()
    return scores + (estimate - replay.mean(scores))


def estimate_difference(first: OffPolicyRows, second: OffPolicyRows) -> Estimate:
    """The first head's accuracy less the second's. Only rows where they differ can tell."""
    differ = first.top != second.top
    share = first.mean(differ)
    if not share:
        return Estimate(0.0, 0.0, 0.0)
    ours, theirs = (estimate_accuracy(each.take(differ)) for each in (first, second))
    (our_down, our_up), (their_down, their_up) = _reach(ours), _reach(theirs)
    gap = ours.value - theirs.value
    # Summed, since one head's being right on such a row makes the other wrong.
    low, high = max(gap - our_down - their_up, -1), min(gap + our_up + their_down, 1)
    return _around(
        estimate_accuracy(first).value - estimate_accuracy(second).value,
        (share * low, share * high),
    )


def is_one_right_plausible(logged: LoggedArrays) -> bool:
    """Outcomes weighted by 1 / propensity average the number of options that are right."""
    rows = logged.propensity < 1
    if not rows.any():
        return True
    weight, inverse = (
        logged.observed.weight[rows],
        1 / np.maximum(logged.propensity[rows], 1 / MAX_IMPORTANCE),
    )
    counts = logged.observed.outcome[rows] * inverse
    mean = np.average(counts, weights=weight)
    reach = _SURELY * standard_error(counts, weight, logged.record[rows])
    # A few rows of the largest weight may be missing by chance.
    unseen = 2 * _SURELY * np.quantile(inverse, 0.995) / (weight.sum() ** 2 / (weight @ weight))
    return bool(mean - reach - unseen <= 1 <= mean + reach + unseen)


def _sample(rows: OffPolicyRows, *, unexplored: bool = False) -> ImportanceSample:
    sample = ImportanceSample(
        rows.importance, max(rows.max_importance, 2.0), rows.weight, rows.record
    )
    # A logger that was sure of another action shows that the head's had no chance.
    if sample.lacks_support or (unexplored and (~rows.explored & ~rows.agrees).any()):
        return ImportanceSample(rows.importance, MAX_IMPORTANCE, rows.weight, rows.record)
    return sample


def _by_weights(rows: OffPolicyRows, sample: ImportanceSample) -> IntervalEnds:
    scores = rows.importance * rows.outcome
    return sample.lower_bound(scores, (0, 0)), sample.upper_bound(
        scores, (0, sample.max_importance)
    )


def _by_model(rows: OffPolicyRows, sample: ImportanceSample) -> IntervalEnds:
    scores = rows.doubly_robust()
    return sample.lower_bound(scores, (0, 1 - sample.max_importance)), sample.upper_bound(
        scores, (1, sample.max_importance)
    )


def _explored_limits(rows: OffPolicyRows) -> IntervalEnds:
    sample = replace(_sample(rows), z=_Z_OF_TWO)
    lows, highs = zip(_by_weights(rows, sample), _by_model(rows, sample), strict=True)
    return _true_scale(rows, (max(lows), min(highs)))


def _unexplored_limits(rows: OffPolicyRows) -> IntervalEnds:
    if rows.flip_rates.is_clean:
        return _sure_limits(rows)
    # The outcomes of agreeing rows still have the right mean, but only all together: corrections
    # come with logged failures, so using those in their place would bias it.
    logged = rows.flip_rates.debias(rows.outcome)
    worst, best = (np.where(rows.agrees, logged, _filled(rows, end)) for end in (0, 1))
    return _limits(rows, worst)[0], _limits(rows, best)[1]


def _sure_limits(rows: OffPolicyRows) -> IntervalEnds:
    """The bounds, with the luck of the sample added."""
    sample = ImportanceSample(np.ones(len(rows)), 1.0, rows.weight, rows.record)
    worst, best = _filled(rows, 0), _filled(rows, 1)
    low, _ = wilson_interval(rows.mean(worst), sample.effective_size(worst))
    _, high = wilson_interval(rows.mean(best), sample.effective_size(best))
    return low, high


def _filled(rows: OffPolicyRows, open_rows: float) -> Floats:
    return np.nan_to_num(rows.known, nan=open_rows)


def _true_scale(rows: OffPolicyRows, logged: IntervalEnds) -> IntervalEnds:
    low, high = rows.flip_rates.correct_backward(np.array(logged)).tolist()
    return low, high


def _limits(rows: OffPolicyRows, scores: Floats) -> IntervalEnds:
    """For scores of about unit size. The added term keeps a few equal ones from looking certain."""
    spread = Z_95 * standard_error(scores, rows.weight, rows.record)
    reach = math.hypot(spread, Z_95**2 / len(rows))
    return rows.mean(scores) - reach, rows.mean(scores) + reach


def _normal(rows: OffPolicyRows, scores: Floats) -> Estimate:
    value = rows.mean(scores)
    if len(np.unique(rows.record)) < 2:
        return Estimate(value, None, None)
    reach = Z_95 * standard_error(scores, rows.weight, rows.record)
    return Estimate(value, value - reach, value + reach)


def _around(value: float, limits: IntervalEnds) -> Estimate:
    return Estimate(float(value), float(min(*limits, value)), float(max(*limits, value)))


def _reach(estimate: Estimate) -> IntervalEnds:
    assert estimate.low is not None and estimate.high is not None
    return estimate.value - estimate.low, estimate.high - estimate.value


def _widened(found: Estimate, noise: FlipRateEstimate | None) -> Estimate:
    """With what the doubt about the two flip rates adds, taken as independent."""
    if noise is None or not noise.detected or found.low is None:
        return found
    value, gain = found.value, noise.flip_rates.gain
    own, floor, ceiling = _reach(found), _reach(noise.false_right), _reach(noise.false_wrong)
    down = math.hypot(own[0], (1 - value) * floor[1] / gain, value * ceiling[0] / gain)
    up = math.hypot(own[1], (1 - value) * floor[0] / gain, value * ceiling[1] / gain)
    return _around(value, (max(value - down, 0.0), min(value + up, 1.0)))


def _scaled(gap: Estimate, noise: FlipRateEstimate | None) -> Estimate:
    """The same for a difference, which the rates only scale."""
    if noise is None or not noise.detected:
        return gap
    rates = math.hypot(max(_reach(noise.false_right)), max(_reach(noise.false_wrong)))
    down, up = (math.hypot(side, gap.value * rates / noise.flip_rates.gain) for side in _reach(gap))
    return Estimate(gap.value, max(gap.value - down, -1.0), min(gap.value + up, 1.0))
