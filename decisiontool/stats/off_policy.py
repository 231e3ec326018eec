"""Estimates how often a head's top option is right, from a log of another policy's outcomes.

docs/concepts/evaluation.md explains the estimates, and docs/results.md measures them.
"""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.empirical_likelihood import (
    MAX_IMPORTANCE,
    ImportanceSample,
    effective_sample_size,
    inverse_propensity,
    is_explored,
    standard_error,
)
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.proportions import Z_95, Z_999, wilson_interval
from decisiontool.stats.scores import Floats

IntervalEnds: TypeAlias = tuple[float, float]

UNDEFINED = Estimate(math.nan, None, None)

# The overlap of two 95% intervals covered only 93.5% of simulated logs, so each is 96.5%.
_Z_OF_TWO = 2.11


@dataclass(frozen=True)
class PolicyOverlap:
    effective_n: float
    """The effective sample size of the rows where the logger took the head's answer."""
    agreeing: int
    falls_short: bool
    """Whether the weights show that the logger could never take some of the head's answers."""


def measure_overlap(rows: OffPolicyRows) -> PolicyOverlap:
    importance = np.where(np.isnan(rows.propensity), rows.agrees, rows.importance)
    size = effective_sample_size(importance * rows.weight)
    explored = rows.take(rows.explored)
    short = len(explored) > 0 and _build_bounded_sample(explored).lacks_support
    return PolicyOverlap(size, int(rows.agrees.sum()), short)


def estimate_all(rows: OffPolicyRows, noise: FlipRateEstimate | None = None) -> dict[str, Estimate]:
    """Return the recommended accuracy, four classical estimates, and the lead over the logger.

    `noise` is the estimate that the rows' flip rates came from. Its error widens the intervals.
    """
    estimates = {"accuracy": estimate_accuracy(rows), **_estimate_classical(rows)}
    gap = _add_flip_error_to_gap(_versus_logger(rows, estimates["accuracy"].value), noise)
    widened = {name: _add_flip_error(estimate, noise) for name, estimate in estimates.items()}
    return widened | {"versus_logger": gap}


def _estimate_classical(rows: OffPolicyRows) -> dict[str, Estimate]:
    """Return the direct, IPS, SNIPS and DR estimates. The last three need propensities."""
    estimates = {"dm": _estimate_normal(rows, rows.top_prior)}
    estimates |= dict.fromkeys(("ips", "snips", "dr"), UNDEFINED)
    rows = rows.take(~np.isnan(rows.propensity))
    if not len(rows):
        return estimates
    sample = _build_sample(rows, unexplored=True)
    rewards = rows.importance * rows.flip_rates.debias(rows.outcome)
    estimates["ips"] = _estimate_normal(rows, rewards)
    if rows.agrees.any():
        value = rows.mean(rewards) / rows.mean(rows.importance)
        estimates["snips"] = _enclose(value, _correct_limits(rows, _ips_limits(rows, sample)))
    value = rows.flip_rates.debias(rows.mean(rows.doubly_robust()))
    estimates["dr"] = _enclose(value, _correct_limits(rows, _dr_limits(rows, sample)))
    return estimates


def accuracy_bounds(rows: OffPolicyRows) -> IntervalEnds:
    """Return the accuracy if every unsettled answer is wrong, and if every one is right."""
    return rows.mean(rows.known == 1), rows.mean(rows.known != 0)


def estimate_accuracy(
    rows: OffPolicyRows, scores: Floats | None = None, noise: FlipRateEstimate | None = None
) -> Estimate:
    """Return the recommended estimate of the accuracy.

    If `rows` is a subset of a log, pass its part of the whole log's `scores`. The interval combines
    empirical-likelihood limits for the explored rows with worst-case bounds for the rest.
    """
    low = high = 0.0
    for explored in (True, False):
        if (mask := rows.explored == explored).any():
            part = rows.take(mask)
            ends = _explored_limits(part) if explored else _unexplored_limits(part)
            low, high = low + rows.mean(mask) * ends[0], high + rows.mean(mask) * ends[1]
    bounds = _wilson_limits(rows)
    low, high = sorted((max(low, bounds[0]), min(high, bounds[1])))
    value = np.clip(rows.mean(rows.scores() if scores is None else scores), low, high)
    estimate = _enclose(np.clip(value, *accuracy_bounds(rows)), (low, high))
    return _add_flip_error(estimate, noise)


def _versus_logger(rows: OffPolicyRows, estimate: float) -> Estimate:
    """Estimate the head's accuracy minus the logger's, paired on the same rows."""
    gain, logger = rows.flip_rates.gain, rows.flip_rates.debias(rows.outcome)
    low = high = 0.0
    if rows.explored.any():
        part = rows.take(rows.explored)
        sample, share = _build_sample(part), rows.mean(rows.explored)
        gaps, max_gap = (part.importance - 1) * part.outcome, sample.max_importance - 1
        low += share * sample.lower_bound(gaps, (-1, 0)) / gain
        high += share * sample.upper_bound(gaps, (0, max_gap)) / gain
    if not rows.explored.all():
        part, share = rows.take(~rows.explored), rows.mean(~rows.explored)
        # Where the head agrees with the logger there is no difference, whatever was logged.
        logged = logger[~rows.explored]
        worst, best = (np.where(part.agrees, 0, _fill_unknown(part, x) - logged) for x in (0, 1))
        low += share * _normal_limits(part, worst)[0]
        high += share * _normal_limits(part, best)[1]
    same = ~rows.explored & rows.agrees
    gaps = np.where(same, 0, accuracy_scores(rows, estimate) - logger)
    if not np.isnan(rows.known).any():
        low, high = _normal_limits(rows, gaps)
    return _enclose(float(np.clip(rows.mean(gaps), -1, 1)), (max(low, -1), min(high, 1)))


def accuracy_scores(rows: OffPolicyRows, estimate: float) -> Floats:
    """Return `OffPolicyRows.scores`, shifted so that their mean is the recommended `estimate`."""
    scores = rows.scores()
    return scores + (estimate - rows.mean(scores))


def estimate_difference(first: OffPolicyRows, second: OffPolicyRows) -> Estimate:
    """Estimate the first head's accuracy minus the second's, from the rows where they differ."""
    differ = first.top != second.top
    share = first.mean(differ)
    if not share:
        return Estimate(0.0, 0.0, 0.0)
    ours, theirs = (estimate_accuracy(head.take(differ)) for head in (first, second))
    (our_down, our_up), (their_down, their_up) = _margins(ours), _margins(theirs)
    gap = ours.value - theirs.value
    # The margins add linearly, since one head being right on such a row makes the other wrong.
    low, high = max(gap - our_down - their_up, -1), min(gap + our_up + their_down, 1)
    value = estimate_accuracy(first).value - estimate_accuracy(second).value
    return _enclose(value, (share * low, share * high))


def is_one_right_plausible(logged: LoggedArrays) -> bool:
    """Whether the explored rows are consistent with exactly one option being right.

    Outcomes weighted by 1 / propensity average the number of options that are right.
    """
    rows = is_explored(logged.propensity)
    if not rows.any():
        return True
    weight, inverse = logged.observed.weight[rows], inverse_propensity(logged.propensity[rows])
    counts = logged.observed.outcome[rows] * inverse
    mean = np.average(counts, weights=weight)
    margin = Z_999 * standard_error(counts, weight, logged.record[rows])
    # A few rows of the largest weight may be missing by chance.
    allowance = 2 * Z_999 * np.quantile(inverse, 0.995) / effective_sample_size(weight)
    return bool(mean - margin - allowance <= 1 <= mean + margin + allowance)


def _build_bounded_sample(rows: OffPolicyRows) -> ImportanceSample:
    """Return the sample on the assumption that the logger could take every answer of the head."""
    largest = max(rows.max_importance, 2.0)
    return ImportanceSample(rows.importance, largest, rows.weight, rows.record)


def _build_sample(rows: OffPolicyRows, *, unexplored: bool = False) -> ImportanceSample:
    sample = _build_bounded_sample(rows)
    # A logger that was certain of another action could never have taken the head's answer.
    if sample.lacks_support or (unexplored and (~rows.explored & ~rows.agrees).any()):
        return replace(sample, max_importance=MAX_IMPORTANCE)
    return sample


def _ips_limits(rows: OffPolicyRows, sample: ImportanceSample) -> IntervalEnds:
    scores, largest = rows.importance * rows.outcome, sample.max_importance
    return sample.lower_bound(scores, (0, 0)), sample.upper_bound(scores, (0, largest))


def _dr_limits(rows: OffPolicyRows, sample: ImportanceSample) -> IntervalEnds:
    scores, largest = rows.doubly_robust(), sample.max_importance
    return sample.lower_bound(scores, (0, 1 - largest)), sample.upper_bound(scores, (1, largest))


def _explored_limits(rows: OffPolicyRows) -> IntervalEnds:
    sample = replace(_build_sample(rows), z=_Z_OF_TWO)
    lows, highs = zip(_ips_limits(rows, sample), _dr_limits(rows, sample), strict=True)
    return _correct_limits(rows, (max(lows), min(highs)))


def _unexplored_limits(rows: OffPolicyRows) -> IntervalEnds:
    if rows.flip_rates.is_clean:
        return _wilson_limits(rows)
    # The debiased outcomes of agreeing rows have the right mean only if all of them are used.
    # Corrections come with logged failures, so substituting them would bias the mean.
    logged = rows.flip_rates.debias(rows.outcome)
    worst, best = (np.where(rows.agrees, logged, _fill_unknown(rows, end)) for end in (0, 1))
    return _normal_limits(rows, worst)[0], _normal_limits(rows, best)[1]


def _wilson_limits(rows: OffPolicyRows) -> IntervalEnds:
    """Return `accuracy_bounds`, each widened to the far end of its Wilson interval."""
    sample = ImportanceSample(np.ones(len(rows)), 1.0, rows.weight, rows.record)
    worst, best = _fill_unknown(rows, 0), _fill_unknown(rows, 1)
    low, _ = wilson_interval(rows.mean(worst), sample.effective_size(worst))
    _, high = wilson_interval(rows.mean(best), sample.effective_size(best))
    return low, high


def _fill_unknown(rows: OffPolicyRows, value: float) -> Floats:
    return np.nan_to_num(rows.known, nan=value)


def _correct_limits(rows: OffPolicyRows, logged: IntervalEnds) -> IntervalEnds:
    """Convert limits on the rate of logged successes to limits on the true accuracy."""
    low, high = rows.flip_rates.correct_backward(np.array(logged)).tolist()
    return low, high


def _normal_limits(rows: OffPolicyRows, scores: Floats) -> IntervalEnds:
    """Return normal limits for the mean of scores of about unit size.

    The added term keeps a few equal scores from giving an interval of zero width.
    """
    spread = Z_95 * standard_error(scores, rows.weight, rows.record)
    margin = math.hypot(spread, Z_95**2 / len(rows))
    return rows.mean(scores) - margin, rows.mean(scores) + margin


def _estimate_normal(rows: OffPolicyRows, scores: Floats) -> Estimate:
    value = rows.mean(scores)
    if len(np.unique(rows.record)) < 2:
        return Estimate(value, None, None)
    margin = Z_95 * standard_error(scores, rows.weight, rows.record)
    return Estimate(value, value - margin, value + margin)


def _enclose(value: float, limits: IntervalEnds) -> Estimate:
    """Return an estimate whose interval is `limits`, extended if need be to contain the value."""
    return Estimate(float(value), float(min(*limits, value)), float(max(*limits, value)))


def _margins(estimate: Estimate) -> IntervalEnds:
    """Return how far the interval extends below and above the value."""
    assert estimate.low is not None and estimate.high is not None
    return estimate.value - estimate.low, estimate.high - estimate.value


def _add_flip_error(estimate: Estimate, noise: FlipRateEstimate | None) -> Estimate:
    """Widen an accuracy's interval by the errors of the two flip rates, taken as independent."""
    if noise is None or not noise.detected or estimate.low is None:
        return estimate
    value, gain = estimate.value, noise.flip_rates.gain
    margins, floor, ceiling = map(_margins, (estimate, noise.false_right, noise.false_wrong))
    down = math.hypot(margins[0], (1 - value) * floor[1] / gain, value * ceiling[0] / gain)
    up = math.hypot(margins[1], (1 - value) * floor[0] / gain, value * ceiling[1] / gain)
    return _enclose(value, (max(value - down, 0.0), min(value + up, 1.0)))


def _add_flip_error_to_gap(gap: Estimate, noise: FlipRateEstimate | None) -> Estimate:
    """Widen a difference's interval likewise. Flip rates scale a difference but don't shift it."""
    if noise is None or not noise.detected:
        return gap
    rates = math.hypot(max(_margins(noise.false_right)), max(_margins(noise.false_wrong)))
    error = gap.value * rates / noise.flip_rates.gain
    down, up = (math.hypot(side, error) for side in _margins(gap))
    return Estimate(gap.value, max(gap.value - down, -1.0), min(gap.value + up, 1.0))
