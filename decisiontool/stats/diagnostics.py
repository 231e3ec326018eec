"""Metrics that take a flip rate or a threshold, and accuracy by the gold option's position."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stats.metrics import LOWER_IS_BETTER, METRICS, Metric, ece, mean
from decisiontool.stats.outcomes import Channel
from decisiontool.stats.proportions import Share, share
from decisiontool.stats.scores import Floats, Ints, Results


def _logged(channel: Channel, chance: Floats) -> Floats:
    """The chance of being logged as right."""
    return channel.false_right + channel.gain * chance


def _channel_ece(r: Results, counts: Floats, channel: Channel) -> Floats:
    return ece(replace(r, correct=_logged(channel, r.correct)), counts)


def _mapped_ece(r: Results, counts: Floats, channel: Channel) -> Floats:
    return _channel_ece(replace(r, confidence=_logged(channel, r.confidence)), counts, channel)


def _backward_ece(r: Results, counts: Floats, channel: Channel) -> Floats:
    if channel.gain <= 0:
        return np.full(len(counts), np.nan)
    return ece(replace(r, confidence=channel.undo(r.confidence)), counts)


NOISE_METRICS: dict[str, Callable[[Results, Floats, Channel], Floats]] = {
    "mean_confidence": lambda r, counts, _: mean(r.confidence, counts),
    "channel_line": lambda r, counts, channel: mean(_logged(channel, r.correct), counts),
    "channel_ece": _channel_ece,
    "mapped_ece": _mapped_ece,
    "backward_ece": _backward_ece,
}

NAMES = (*METRICS, *NOISE_METRICS, "kept_at_0.95", "accuracy_at_0.95")
"""Any other threshold from 0 to 1 works too."""

JUDGED = {name: name in LOWER_IS_BETTER for name in METRICS} | dict.fromkeys(
    ("channel_ece", "backward_ece"), True
)
"""The metrics that can be better or worse, each with whether lower is better."""


def metric_named(name: str, flip: float = 0.0) -> Metric | None:
    if name in NOISE_METRICS:
        return lambda r, counts: NOISE_METRICS[name](r, counts, Channel(flip, flip))
    if (found := re.fullmatch(r"(kept|accuracy)_at_(0(?:\.\d+)?|1(?:\.0+)?)", name)) is None:
        return METRICS.get(name)
    threshold = float(found[2])

    def kept(r: Results, counts: Floats) -> Floats:
        return mean((r.confidence >= threshold).astype(np.float64), counts)

    def accuracy(r: Results, counts: Floats) -> Floats:
        with np.errstate(invalid="ignore"):  # NaN where nothing is kept.
            return mean(r.correct, counts * (r.confidence >= threshold))

    return kept if found[1] == "kept" else accuracy


def best_criterion(flip: float) -> float:
    """-H(f) nats: the mean log-likelihood of flipped outcomes to someone who knows every answer."""
    return float(sum(p * math.log(p) for p in (flip, 1 - flip) if p))


@dataclass(frozen=True)
class Position:
    position: int
    """From 1."""
    accuracy: Share
    """On the questions whose gold option stood here."""
    picked: int
    """How often the top option stood here."""


def by_position(gold: Ints, top: Ints) -> list[Position]:
    size = int(max(gold.max(initial=-1), top.max(initial=-1))) + 1
    asked, hits, picked = (np.bincount(x, minlength=size) for x in (gold, gold[gold == top], top))
    return [
        Position(i + 1, share(int(hits[i]), int(asked[i])), int(picked[i])) for i in range(size)
    ]
