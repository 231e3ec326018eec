"""Estimates how often a head's top option is right, from a log of another policy's outcomes.

docs/concepts/evaluation.md explains the estimates, and docs/results.md measures them.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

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
from decisiontool.stats.inference.drift import ErrorSeries, find_change
from decisiontool.stats.inference.partial_labels import Interval, PartialValues
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.proportions import Z_95, Z_999
from decisiontool_runtime.arrays import NO_OPTION, Flags, Floats

UNDEFINED = Estimate(math.nan, None, None)

# The overlap of two 95% intervals covered only 93.5% of simulated logs, so each is 96.5%.
_Z_OF_TWO = 2.11
_MIN_DEGREES = 3


@dataclass(frozen=True)
class PolicyOverlap:
    effective_n: float
    """The effective sample size of the rows where the logger took the head's answer."""
    agreeing: int
    falls_short: bool
    """Whether the weights show that the logger could never take some of the head's answers."""


def measure_overlap(rows: OffPolicyRows) -> PolicyOverlap:
    importance = np.where(np.isnan(rows.propensity), rows.agrees, rows.importance)
    size = effective_sample_size(importance * rows.weight * ~rows.pending)
    explored = rows.take(rows.explored)
    short = len(explored) > 0 and _build_bounded_sample(explored).lacks_support
    return PolicyOverlap(size, int((rows.agrees & ~rows.pending).sum()), short)


def estimate_all(rows: OffPolicyRows, noise: FlipRateEstimate | None = None) -> dict[str, Estimate]:
    """Return the recommended accuracy, four classical estimates, and the lead over the logger.

    `noise` is the estimate that the rows' flip rates came from. Its error widens the intervals.
    """
    classical = {name: _add_flip_error(x, noise) for name, x in _estimate_classical(rows).items()}
    accuracy = estimate_accuracy(rows, noise=noise)
    return {"accuracy": accuracy, **classical, "versus_logger": estimate_logger_gap(rows, noise)}


def _estimate_classical(rows: OffPolicyRows) -> dict[str, Estimate]:
    """Return the direct, IPS, SNIPS and DR estimates. The last three need propensities.

    The direct estimate and IPS get no interval, since their usual ones miss the truth too often.
    """
    estimates = {"dm": Estimate(rows.mean(rows.top_prior), None, None)}
    estimates |= dict.fromkeys(("ips", "snips", "dr"), UNDEFINED)
    weighted = ~np.isnan(rows.propensity)
    answered = rows.take(weighted & ~rows.pending)
    if not len(answered):
        return estimates

    def bound(limits: Interval) -> Interval:
        share = rows.mean(weighted)  # The rows with no propensity could go either way.
        low, high = _correct_limits(rows, limits)
        return Interval(share * low, share * high + 1 - share)

    part = rows.take(weighted)
    sample = _build_sample(part, unexplored=True)
    rewards = answered.importance * rows.flip_rates.debias(answered.outcome)
    estimates["ips"] = Estimate(answered.mean(rewards), None, None)
    if answered.agrees.any():
        value = answered.mean(rewards) / answered.mean(answered.importance)
        estimates["snips"] = _enclose(value, bound(_ips_limits(part, sample)))
    value = rows.flip_rates.debias(answered.mean(answered.doubly_robust()))
    estimates["dr"] = _enclose(value, bound(_dr_limits(part, sample)))
    return estimates


def accuracy_bounds(rows: OffPolicyRows) -> Interval:
    """Return these rows' accuracy if every unknown answer is wrong, and if every one is right."""
    return Interval(rows.mean(rows.right.label_low), rows.mean(rows.right.label_high))


def has_weighted_evidence(rows: OffPolicyRows) -> bool:
    """Whether propensities or flip rates let the outcomes say more than they do row by row."""
    return bool(rows.right.unknown.any() and (rows.explored.any() or not rows.flip_rates.is_clean))


def estimate_accuracy(
    rows: OffPolicyRows, scores: Floats | None = None, noise: FlipRateEstimate | None = None
) -> Estimate:
    """Return the recommended estimate of the accuracy.

    If `rows` is a subset of a log, pass its part of the whole log's `scores`. Only the value
    depends on the head's own probabilities.
    """
    value, limits = rows.mean(rows.scores() if scores is None else scores), rows.right.interval()
    if has_weighted_evidence(rows):
        low = high = 0.0
        for share, part in _split_by_exploration(rows):
            ends = _explored_limits(part) if part.explored[0] else _unexplored_limits(part, Z_95)
            low, high = low + share * ends.low, high + share * ends.high
        weighted = _add_flip_error(_enclose(np.clip(value, low, high), Interval(low, high)), noise)
        limits = _intersect(limits, weighted)
    return _enclose(np.clip(np.clip(value, *limits), *accuracy_bounds(rows)), limits)


def bound_weighted_risk(rows: OffPolicyRows, level: float, noise: FlipRateEstimate | None) -> float:
    """Bound the error rate from propensities and flip rates, with a chance `level` of failing."""
    z, low = NormalDist().inv_cdf(1 - level), 0.0
    for share, part in _split_by_exploration(rows):
        if part.explored[0]:
            low += share * _correct_limits(rows, Interval(_ips_lower_bound(part, z), 1)).low
        else:
            low += share * _unexplored_limits(part, z).low
    value = max(rows.mean(rows.top_posterior), low)
    return 1 - (_add_flip_error(Estimate(value, low, 1.0), noise).low or 0)


def _split_by_exploration(rows: OffPolicyRows) -> list[tuple[float, OffPolicyRows]]:
    masks = (rows.explored, ~rows.explored)
    return [(rows.mean(mask), rows.take(mask)) for mask in masks if mask.any()]


def estimate_logger_gap(rows: OffPolicyRows, noise: FlipRateEstimate | None = None) -> Estimate:
    """Estimate the head's accuracy minus the logger's, on the rows where the logger acted."""
    acted: Flags = rows.action != NO_OPTION
    if not acted.any():
        return UNDEFINED
    scores, rows = accuracy_scores(rows, estimate_accuracy(rows).value)[acted], rows.take(acted)
    limits = bound_gap(rows.right.minus(rows.action_right, rows.agrees))
    debiased = rows.flip_rates.debias(rows.outcome)
    logger = np.where(rows.explored & ~rows.pending, debiased, rows.action_right.fill())
    value = rows.mean(np.where(~rows.explored & rows.agrees, 0, scores - logger))
    if rows.explored.any() and has_weighted_evidence(rows):
        part, share = rows.take(rows.explored), rows.mean(rows.explored)
        sample, gain = _build_sample(part), rows.flip_rates.gain
        gaps = [(part.importance - 1) * part.fill_pending(x).outcome for x in (0, 1)]
        low = sample.lower_bound(np.min(gaps, axis=0), (-1, 0)) / gain
        high = sample.upper_bound(np.max(gaps, axis=0), (0, sample.max_importance - 1)) / gain
        ends = Interval(share * low, share * high)
        if len(rest := rows.take(~rows.explored)):
            others = bound_gap(rest.right.minus(rest.action_right, rest.agrees))
            ends = Interval(*np.add(ends, np.multiply(others, 1 - share)))
        weighted = _enclose(np.clip(value, *ends), ends)
        limits = _intersect(limits, _add_flip_error_to_gap(weighted, noise))
    return _enclose(np.clip(value, *limits), limits)


def accuracy_scores(rows: OffPolicyRows, estimate: float) -> Floats:
    """Return `OffPolicyRows.scores`, shifted so that their mean is the recommended `estimate`."""
    scores = rows.scores()
    return scores + (estimate - rows.mean(scores))


def estimate_difference(
    first: OffPolicyRows, second: OffPolicyRows, noise: FlipRateEstimate | None = None
) -> Estimate:
    """Estimate the first head's accuracy minus the second's. Only rows where they differ count."""
    differ = first.top != second.top
    limits = bound_gap(first.right.minus(second.right, ~differ))
    parts = [head.take(differ) for head in (first, second)]
    if differ.any() and any(map(has_weighted_evidence, parts)):
        ours, theirs = map(estimate_accuracy, parts)
        (our_down, our_up), (their_down, their_up) = _margins(ours), _margins(theirs)
        # The margins add linearly, since one head being right on such a row makes the other wrong.
        gap, share = ours.value - theirs.value, first.mean(differ)
        low, high = max(gap - our_down - their_up, -1), min(gap + our_up + their_down, 1)
        weighted = Estimate(share * gap, share * low, share * high)
        limits = _intersect(limits, _add_flip_error_to_gap(weighted, noise))
    value = estimate_accuracy(first).value - estimate_accuracy(second).value if differ.any() else 0
    return _enclose(np.clip(value, *limits), limits)


def bound_gap(gap: PartialValues) -> Interval:
    """Return the 95% interval of a difference from `PartialValues.minus`."""
    low, high = gap.interval()
    return Interval(2 * low - 1, 2 * high - 1)


def find_drift(rows: OffPolicyRows, confidence: Floats) -> int:
    """Return the index from which the head's errors differ from before, or 0 if they never do.

    The rows must be oldest first. The estimated error rate can miss errors on unknown rows, so the
    worst case is watched too, overall and among the more confident half of the answers. So is
    the excess of errors over what the head's confidence predicts, which is far less noisy.
    """
    right, answered = rows.right, ~rows.pending | ~rows.right.open
    estimated, worst = (np.where(answered, 1 - x, np.nan) for x in (right.guess, right.low))
    reviewed = right.open & right.sample.drawn & ~right.unknown
    middle = np.quantile(confidence, 0.5, weights=rows.weight, method="inverted_cdf")
    series = [
        ErrorSeries(estimated),
        ErrorSeries((estimated + rows.top_prior) / 2, rises_only=True),
        ErrorSeries(worst, rises_only=True),
        ErrorSeries(np.where(confidence >= middle, worst, np.nan), rises_only=True),
        ErrorSeries(np.where(reviewed, 1 - right.label_low, np.nan)),
    ]
    return find_change(series, rows.record, rows.weight)


def count_right_options(logged: LoggedArrays) -> Interval:
    """Return a 99.9% interval for the mean number of options that are right for a case.

    That number is the mean of the explored rows' outcomes, weighted by 1 / propensity.
    """
    rows = is_explored(logged.propensity)
    if not rows.any():
        return Interval(0, math.inf)
    weight, inverse = logged.observed.weight[rows], inverse_propensity(logged.propensity[rows])
    # A few rows of the largest weight may be missing by chance.
    allowance = 2 * Z_999 * np.quantile(inverse, 0.995) / effective_sample_size(weight)

    def bound(pending: float, sign: int) -> float:
        counts = np.nan_to_num(logged.observed.outcome[rows], nan=pending) * inverse
        margin = Z_999 * standard_error(counts, weight, logged.record[rows]) + allowance
        return float(np.average(counts, weights=weight) + sign * margin)

    return Interval(bound(0, -1), bound(1, 1))


def _build_bounded_sample(rows: OffPolicyRows) -> ImportanceSample:
    """Return the sample on the assumption that the logger could take every answer of the head."""
    largest = max(rows.max_importance, 2.0)
    return ImportanceSample(rows.importance, largest, rows.weight, rows.record)


def _adjust_for_heavy_rows(rows: OffPolicyRows, z: float) -> float:
    """Return Student's quantile in place of `z`, with Satterthwaite's degrees of freedom.

    The answers that the logger seldom takes are judged on a few rows of large weight. With five
    such rows, the normal quantile gives a 95% interval that covers about 87% of the time.
    """
    from scipy.special import ndtr, stdtrit  # Slow to import.

    totals = np.bincount(rows.record, rows.weight * (rows.importance - 1))
    squares = np.square(totals, dtype=np.float64)
    return float(stdtrit(max(effective_sample_size(squares), _MIN_DEGREES), float(ndtr(z))))


def _build_sample(
    rows: OffPolicyRows, z: float = Z_95, *, unexplored: bool = False
) -> ImportanceSample:
    sample = replace(_build_bounded_sample(rows), z=_adjust_for_heavy_rows(rows, z))
    # A logger that was certain of another action could never have taken the head's answer.
    if sample.lacks_support or (unexplored and (~rows.explored & ~rows.agrees).any()):
        return replace(sample, max_importance=MAX_IMPORTANCE)
    return sample


def _ips_limits(rows: OffPolicyRows, sample: ImportanceSample) -> Interval:
    worst, best = (rows.importance * rows.fill_pending(x).outcome for x in (0, 1))
    largest = sample.max_importance
    return Interval(sample.lower_bound(worst, (0, 0)), sample.upper_bound(best, (0, largest)))


def _ips_lower_bound(rows: OffPolicyRows, z: float) -> float:
    """Return the lower limit of `_ips_limits` at any level, with one imaginary failure added.

    Empirical likelihood alone is too hopeful about a sample that has few failures or none.
    """
    sample = _build_sample(rows, z)
    typical = np.median(rows.importance[rows.agrees]) if rows.agrees.any() else 1.0
    extended = ImportanceSample(
        np.append(sample.importance, typical),
        sample.max_importance,
        np.append(rows.weight, np.median(rows.weight)),
        np.append(rows.record, rows.record.max() + 1),
        sample.z,
    )
    rewards = rows.importance * rows.fill_pending(0).outcome
    return extended.lower_bound(np.append(rewards, 0), (0, 0))


def _dr_limits(rows: OffPolicyRows, sample: ImportanceSample) -> Interval:
    worst, best = (rows.fill_pending(x).doubly_robust() for x in (0, 1))
    largest = sample.max_importance
    low, high = sample.lower_bound(worst, (0, 1 - largest)), sample.upper_bound(best, (1, largest))
    return Interval(low, high)


def _explored_limits(rows: OffPolicyRows) -> Interval:
    sample = _build_sample(rows, _Z_OF_TWO)
    lows, highs = zip(_ips_limits(rows, sample), _dr_limits(rows, sample), strict=True)
    return _correct_limits(rows, Interval(*sorted((max(lows), min(highs)))))


def _unexplored_limits(rows: OffPolicyRows, z: float) -> Interval:
    if rows.flip_rates.is_clean:
        level = NormalDist().cdf(z)
        return Interval(
            1 - rows.right.complement().upper_bound(level), rows.right.upper_bound(level)
        )

    def bound(fill: Floats, outcome: float, sign: int) -> float:
        # The debiased outcomes of agreeing rows have the right mean only if all of them are used.
        # Corrections come with logged failures, so substituting them would bias the mean.
        logged = rows.flip_rates.debias(rows.fill_pending(outcome).outcome)
        scores = np.where(rows.agrees, logged, fill)
        spread = z * standard_error(scores, rows.weight, rows.record)
        # The second term keeps a few equal scores from giving an interval of zero width.
        return rows.mean(scores) + sign * math.hypot(spread, z**2 / len(rows))

    return Interval(bound(rows.right.label_low, 0, -1), bound(rows.right.label_high, 1, 1))


def _correct_limits(rows: OffPolicyRows, logged: Interval) -> Interval:
    """Convert limits on the rate of logged successes to limits on the true accuracy."""
    return Interval(*rows.flip_rates.correct_backward(np.array(logged)).tolist())


def _intersect(direct: Interval, weighted: Estimate) -> Interval:
    """Narrow an interval by a weighted estimate's. If the two conflict, the direct one stands."""
    assert weighted.low is not None and weighted.high is not None
    both = Interval(max(direct.low, weighted.low), min(direct.high, weighted.high))
    return both if both.low < both.high else direct


def _enclose(value: float, limits: Interval) -> Estimate:
    """Return an estimate whose interval is `limits`, extended if need be to contain the value."""
    return Estimate(float(value), float(min(*limits, value)), float(max(*limits, value)))


def _margins(estimate: Estimate) -> tuple[float, float]:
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
    return _enclose(value, Interval(max(value - down, 0.0), min(value + up, 1.0)))


def _add_flip_error_to_gap(gap: Estimate, noise: FlipRateEstimate | None) -> Estimate:
    """Widen a difference's interval likewise. Flip rates scale a difference but don't shift it."""
    if noise is None or not noise.detected:
        return gap
    rates = math.hypot(max(_margins(noise.false_right)), max(_margins(noise.false_wrong)))
    error = gap.value * rates / noise.flip_rates.gain
    down, up = (math.hypot(side, error) for side in _margins(gap))
    return Estimate(gap.value, max(gap.value - down, -1.0), min(gap.value + up, 1.0))
