"""Metrics that take a flip rate or a threshold, and accuracy by the gold option's position."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stats.metrics import LOWER_IS_BETTER, METRICS, Metric, count_weighted_mean, ece
from decisiontool.stats.outcome_likelihood import FlipRates
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool.stats.scores import MetricInputs
from decisiontool_runtime.arrays import Floats, Ints


def _channel_ece(rows: MetricInputs, counts: Floats, flips: FlipRates) -> Floats:
    return ece(replace(rows, correct=flips.apply(rows.correct)), counts)


def _mapped_ece(rows: MetricInputs, counts: Floats, flips: FlipRates) -> Floats:
    return _channel_ece(replace(rows, confidence=flips.apply(rows.confidence)), counts, flips)


def _backward_ece(rows: MetricInputs, counts: Floats, flips: FlipRates) -> Floats:
    if flips.gain <= 0:
        return np.full(len(counts), np.nan)
    return ece(replace(rows, confidence=flips.correct_backward(rows.confidence)), counts)


NOISE_METRICS: dict[str, Callable[[MetricInputs, Floats, FlipRates], Floats]] = {
    "mean_confidence": lambda r, counts, _: count_weighted_mean(r.confidence, counts),
    "channel_line": lambda r, counts, flips: count_weighted_mean(flips.apply(r.correct), counts),
    "channel_ece": _channel_ece,
    "mapped_ece": _mapped_ece,
    "backward_ece": _backward_ece,
}

METRIC_NAMES = (*METRICS, *NOISE_METRICS, "kept_at_0.95", "accuracy_at_0.95")
"""The names to show to users. `find_metric` accepts any threshold from 0 to 1 in place of 0.95."""

LOWER_IS_BETTER_BY_METRIC = {name: name in LOWER_IS_BETTER for name in METRICS}
"""Whether lower is better, for each metric that has a better direction."""
LOWER_IS_BETTER_BY_METRIC |= {"channel_ece": True, "backward_ece": True}


def find_metric(name: str, flip: float = 0.0) -> Metric | None:
    """Return the named metric, or None. Noise metrics assume the symmetric flip rate `flip`."""
    if name in NOISE_METRICS:
        return lambda rows, counts: NOISE_METRICS[name](rows, counts, FlipRates(flip, flip))
    if (match := re.fullmatch(r"(kept|accuracy)_at_(0(?:\.\d+)?|1(?:\.0+)?)", name)) is None:
        return METRICS.get(name)
    threshold = float(match[2])

    def coverage(rows: MetricInputs, counts: Floats) -> Floats:
        return count_weighted_mean((rows.confidence >= threshold).astype(np.float64), counts)

    def accuracy(rows: MetricInputs, counts: Floats) -> Floats:
        with np.errstate(invalid="ignore"):  # The result is NaN where no answer is accepted.
            return count_weighted_mean(rows.correct, counts * (rows.confidence >= threshold))

    return coverage if match[1] == "kept" else accuracy


def best_log_likelihood(flip: float) -> float:
    """Return -H(flip) in nats: the mean log-likelihood of flipped outcomes for a perfect head."""
    return float(sum(p * math.log(p) for p in (flip, 1 - flip) if p))


@dataclass(frozen=True)
class PositionAccuracy:
    position: int
    """The option's position, counted from 1."""
    accuracy: Share
    """The accuracy on the questions whose gold option is at this position."""
    picked: int
    """How often the top option was at this position."""


def accuracy_by_position(gold: Ints, top: Ints) -> list[PositionAccuracy]:
    size = int(max(gold.max(initial=-1), top.max(initial=-1))) + 1
    totals, hits, picked = (np.bincount(x, minlength=size) for x in (gold, gold[gold == top], top))
    return [
        PositionAccuracy(i + 1, estimate_share(int(hits[i]), int(totals[i])), int(picked[i]))
        for i in range(size)
    ]
