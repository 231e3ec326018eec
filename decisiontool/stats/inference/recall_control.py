"""Finds the highest cutoff on an option's probability that is shown to keep a recall.

A positive is a row whose right answer is the option, and a cutoff misses the positives that score
below it. Cutoffs are tested from the lowest up, and the scan stops at its first failure, so it
needs no correction for their number.

Each test compares the total weights of the missed and the caught positives. As in `risk_curve`, the
misses gain one imaginary row of the highest possible weight. Each total is then treated as a gamma
variable with the same mean and variance. For independent labelled rows, this is exactly the
binomial test on the positives.
"""

from typing import NamedTuple

import numpy as np

from decisiontool.stats.inference.partial_labels import PartialValues
from decisiontool.stats.inference.risk_curve import measure_typical_unit, sum_unit_products
from decisiontool_runtime.arrays import Floats, Ints

_TINY = 1e-300


class _Counts(NamedTuple):
    """How many positives each row stands for. Every array is [rows]."""

    if_missed: Floats
    if_caught: Floats
    spread: Floats
    """The factor on a count's square that gives its variance."""
    ceiling: Floats
    """The highest count that the row could have had."""


def find_worst_case_cutoff(
    positive: PartialValues, score: Floats, recall: float, delta: float
) -> float | None:
    """Return the highest cutoff that passes at significance `delta`, or None if none does.

    `score` is the option's probability, or infinity where the option is the top answer. An unknown
    row counts as a positive if it would be missed, and not otherwise. So the unknown rows needn't
    be a random sample.
    """
    ones = np.ones(len(positive))
    counts = _Counts(positive.label_high, positive.label_low, ones, ones)
    return _scan(positive, counts, score, recall, delta)


def find_sampled_cutoff(
    positive: PartialValues, score: Floats, recall: float, delta: float
) -> float | None:
    """Do the same, but let each row that a review drew stand for 1 / chance open rows.

    If the sample is only planned, the result is a forecast from `positive.guess`.
    """
    sampled, sample = positive.sampled, positive.sample
    chance = np.where(sampled, sample.chance, 1)
    spread = 1 + (sample.inflation**2 - 1) * (1 - chance)
    labels = (positive.label_high, positive.label_low)
    if positive.planned:
        missed, caught = (np.where(sampled, positive.guess, x) for x in labels)
        spread = np.where(sampled, spread / (chance * positive.guess.clip(1e-12)), 1)
    else:
        missed, caught = (np.where(sampled, sample.drawn / chance, 1) * x for x in labels)
    return _scan(positive, _Counts(missed, caught, spread, 1 / chance), score, recall, delta)


def _scan(
    positive: PartialValues, counts: _Counts, score: Floats, recall: float, delta: float
) -> float | None:
    from scipy.special import betainc  # Slow to import.

    if not counts.if_caught.any():
        return None
    order = np.argsort(score, kind="stable")
    cutoffs = np.unique(np.append(score[score < 1], 1.0))
    below = np.searchsorted(score[order], cutoffs)
    missed, missed_variance = _accumulate(positive, counts.if_missed, counts.spread, order)[
        :, below
    ]
    from_top = _accumulate(positive, counts.if_caught, counts.spread, order[::-1])
    caught, caught_variance = from_top[:, len(score) - below].clip(_TINY)
    possible = (positive.high > 0) | (positive.label_high > 0)
    mass = measure_typical_unit(positive.weight[possible], positive.unit[possible])
    worst = mass * np.maximum.accumulate(np.append(1, counts.ceiling[order]))[below]
    missed, missed_variance = missed + worst, missed_variance + worst**2
    missed_scale, caught_scale = missed_variance / missed, caught_variance / caught
    point = recall * missed_scale / (recall * missed_scale + (1 - recall) * caught_scale)
    p_values = betainc(caught / caught_scale, missed / missed_scale, point)
    passed = int(np.logical_and.accumulate(p_values <= delta * (1 + 1e-9)).sum())
    return float(cutoffs[passed - 1]) if passed else None


def _accumulate(positive: PartialValues, count: Floats, spread: Floats, order: Ints) -> Floats:
    """Return [2, rows + 1]: the total of the first rows in `order`, and that total's variance."""
    values = (positive.weight * count)[order]
    variance = sum_unit_products(values, values, positive.unit[order])
    variance += (values**2 * (spread[order] - 1)).cumsum()
    return np.pad(np.stack([values.cumsum(), variance]), ((0, 0), (1, 0)))
