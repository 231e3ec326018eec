"""Metrics that take a flip rate or a threshold, and accuracy by the gold option's position."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stats.metrics import LOWER_IS_BETTER, METRICS, Metric, count_weighted_mean, ece
from decisiontool.stats.outcome_likelihood import FlipRates
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool.stats.scores import Floats, Ints, MetricInputs


def _logged(channel: FlipRates, chance: Floats) -> Floats:
    """The chance of being logged as right."""
    return channel.false_right + channel.gain * chance


def _channel_ece(r: MetricInputs, counts: Floats, channel: FlipRates) -> Floats:
    return ece(replace(r, correct=_logged(channel, r.correct)), counts)


def _mapped_ece(r: MetricInputs, counts: Floats, channel: FlipRates) -> Floats:
    return _channel_ece(replace(r, confidence=_logged(channel, r.confidence)), counts, channel)


def _backward_ece(r: MetricInputs, counts: Floats, channel: FlipRates) -> Floats:
    if channel.gain <= 0:
        return np.full(len(counts), np.nan)
    return ece(replace(r, confidence=channel.correct_backward(r.confidence)), counts)


NOISE_METRICS: dict[str, Callable[[MetricInputs, Floats, FlipRates], Floats]] = {
    "mean_confidence": lambda r, counts, _: count_weighted_mean(r.confidence, counts),
    "channel_line": lambda r, counts, channel: count_weighted_mean(
        _logged(channel, r.correct), counts
    ),
    "channel_ece": _channel_ece,
    "mapped_ece": _mapped_ece,
    "backward_ece": _backward_ece,
}

METRIC_NAMES = (*METRICS, *NOISE_METRICS, "kept_at_0.95", "accuracy_at_0.95")
"""Any other threshold from 0 to 1 works too."""

LOWER_IS_BETTER_BY_METRIC = {name: name in LOWER_IS_BETTER for name in METRICS} | dict.fromkeys(
    ("channel_ece", "backward_ece"), True
)
"""The metrics that can be better or worse, each with whether lower is better."""


def find_metric(name: str, flip: float = 0.0) -> Metric | None:
    if name in NOISE_METRICS:
        return lambda r, counts: NOISE_METRICS[name](r, counts, FlipRates(flip, flip))
    if (found := re.fullmatch(r"(kept|accuracy)_at_(0(?:\.\d+)?|1(?:\.0+)?)", name)) is None:
        return METRICS.get(name)
    threshold = float(found[2])

    def kept(r: MetricInputs, counts: Floats) -> Floats:
        return count_weighted_mean((r.confidence >= threshold).astype(np.float64), counts)

    def accuracy(r: MetricInputs, counts: Floats) -> Floats:
        with np.errstate(invalid="ignore"):  # NaN where nothing is kept.
            return count_weighted_mean(r.correct, counts * (r.confidence >= threshold))

    return kept if found[1] == "kept" else accuracy


def best_log_likelihood(flip: float) -> float:
    """-H(f) nats: the mean log-likelihood of flipped outcomes to someone who knows every answer."""
    return float(sum(p * math.log(p) for p in (flip, 1 - flip) if p))


@dataclass(frozen=True)
class PositionAccuracy:
    position: int
    """From 1."""
    accuracy: Share
    """On the questions whose gold option stood here."""
    picked: int
    """How often the top option stood here."""


def accuracy_by_position(gold: Ints, top: Ints) -> list[PositionAccuracy]:
    size = int(max(gold.max(initial=-1), top.max(initial=-1))) + 1
    asked, hits, picked = (np.bincount(x, minlength=size) for x in (gold, gold[gold == top], top))
    return [
        PositionAccuracy(i + 1, estimate_share(int(hits[i]), int(asked[i])), int(picked[i]))
        for i in range(size)
    ]
