"""Scores each field's answer against its label."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from decisiontool_runtime.arrays import Flags, Floats, RowArrays, normalize_probabilities
from decisiontool_runtime.arrays import Ints as Ints

MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class FieldScores:
    """How each field was answered. Every array is [fields]."""

    top: Ints
    confidence: Floats
    margin: Floats
    entropy: Floats
    """The entropy divided by ln K, so that 0 is certain and 1 is uniform."""
    correct: Floats
    brier: Floats
    nll: Floats


def score_fields(probabilities: Floats, sizes: Ints, gold: Ints) -> FieldScores:
    """Score each field against its gold option.

    `probabilities` is [fields, K], and zero beyond each field's size. A tie for the top goes to the
    first option.
    """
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
class MetricInputs(RowArrays):
    """The columns of an evaluation that metrics read. Every array is [fields]."""

    record: Ints
    """Each field's record, numbered from 0. Copies of a text are one record to a resample."""
    predicted: Ints
    """The predicted class, numbered in the same way as `gold`."""
    gold: Ints
    confidence: Floats
    correct: Floats
    brier: Floats
    nll: Floats
    entropy: Floats

    def take(self, rows: Ints | Flags) -> Self:
        """Select rows, and renumber their records from 0."""
        taken = super().take(rows)
        return replace(taken, record=np.unique(taken.record, return_inverse=True)[1])
