"""From a head's answers to the per-field figures that every metric is built on."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Logits: TypeAlias = NDArray[np.floating[Any]]
"""[fields, K]. Beyond a field's own options, the logit is -inf."""

MIN_PROBABILITY = 1e-12


class FieldLogits(NamedTuple):
    """A head's answers, in the order of the fields asked."""

    logits: Logits
    defer: NDArray[np.floating[Any]]
    """[fields]: the log-odds of "can't tell" against the top option. -inf where it has none."""


def tbd_probability(defer: NDArray[np.floating[Any]]) -> Floats:
    """As a probability, or NaN where the head has no such answer."""
    chance: Floats = np.exp(-np.logaddexp(0, -defer.astype(np.float64)))
    return np.where(np.isfinite(defer), chance, np.nan)


def log_softmax(logits: Logits) -> Floats:
    """Over the last axis, in float64."""
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: Floats = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def to_probabilities(logits: Logits, separate: Flags | None = None) -> Floats:
    """A softmax, except in `separate` fields, where each logit is an option's own log-odds."""
    shared = np.exp(log_softmax(logits))
    if separate is None:
        return shared
    return np.where(separate[:, None], np.exp(-np.logaddexp(0, -logits.astype(np.float64))), shared)


def normalize_probabilities(probabilities: Floats) -> Floats:
    """Separate chances of success, scaled to sum to 1. A softmax's are left exactly as they are."""
    total = probabilities.sum(axis=-1, keepdims=True)
    scaled: Floats = probabilities / np.where(abs(total - 1) < 1e-9, 1, np.maximum(total, 1e-300))
    return scaled


@dataclass(frozen=True)
class FieldScores:
    """Each of shape [fields]."""

    top: Ints
    confidence: Floats
    margin: Floats
    entropy: Floats
    """Over ln K, so 0 is certain and 1 is uniform."""
    correct: Floats
    brier: Floats
    nll: Floats


def score_fields(probabilities: Floats, sizes: Ints, gold: Ints) -> FieldScores:
    """`probabilities` is [fields, K], zero beyond each field's size. Ties go to the first."""
    rows = np.arange(len(gold))
    top = probabilities.argmax(axis=1)
    confidence = probabilities[rows, top]
    others = probabilities.copy()
    others[rows, top] = 0
    errors = probabilities.copy()
    errors[rows, gold] -= 1
    p = normalize_probabilities(probabilities)
    nats = -(p * np.log(np.where(p > 0, p, 1))).sum(axis=1)
    return FieldScores(
        top=top,
        confidence=confidence,
        margin=confidence - others.max(axis=1),
        entropy=nats / np.log(np.maximum(sizes, 2)),
        correct=(top == gold).astype(np.float64),
        brier=(errors**2).sum(axis=1),
        nll=-np.log(np.maximum(probabilities[rows, gold], MIN_PROBABILITY)),
    )


@dataclass(frozen=True)
class MetricInputs:
    """An evaluation's rows as metrics need them, each of shape [fields]."""

    record: Ints
    """Numbered from 0. A record's fields stay together in a resample."""
    predicted: Ints
    """A class number, shared with `gold`."""
    gold: Ints
    confidence: Floats
    correct: Floats
    brier: Floats
    nll: Floats
    entropy: Floats

    def take(self, rows: Ints) -> Self:
        taken = {column.name: getattr(self, column.name)[rows] for column in fields(self)}
        taken["record"] = np.unique(taken["record"], return_inverse=True)[1]
        return type(self)(**taken)
