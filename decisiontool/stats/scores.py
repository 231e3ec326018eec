"""Array types, conversions from logits to probabilities, and each field's scores."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Logits: TypeAlias = NDArray[np.floating[Any]]
"""[fields, K]. Beyond a field's own options, the logit is -inf."""

_Key = TypeVar("_Key", bound=Hashable)

MIN_PROBABILITY = 1e-12
NO_OPTION = -1
"""The index that stands for a missing action, correction or answer."""


@dataclass(frozen=True)
class RowArrays:
    """The base of dataclasses whose arrays each have one entry for each row."""

    def take(self, rows: Ints | Flags) -> Self:
        """Select rows from every array, in nested members too. Scalar members are unchanged."""
        columns = {column.name: getattr(self, column.name) for column in fields(self)}
        return replace(self, **{name: _take(column, rows) for name, column in columns.items()})


def _take(column: Any, rows: Ints | Flags) -> Any:
    if isinstance(column, RowArrays):
        return column.take(rows)
    return column[rows] if getattr(column, "ndim", 0) else column


class FieldLogits(NamedTuple):
    """A head's answers, in the order of the request's fields."""

    logits: Logits
    defer: NDArray[np.floating[Any]]
    """[fields]: the log-odds of "can't tell" against the top option, or -inf if there is none."""
    familiarity: Floats
    """[fields]: how like the training states the field's state is, or NaN if the head can't say."""


def sigmoid(log_odds: Logits) -> Floats:
    """Return the logistic function in float64, without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds.astype(np.float64))))


def tbd_probability(defer: Logits) -> Floats:
    """Return the probability of "can't tell", or NaN where the head has no such answer."""
    return np.where(np.isfinite(defer), sigmoid(defer), np.nan)


def log_softmax(logits: Logits) -> Floats:
    """Return the log-softmax over the last axis, in float64."""
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: Floats = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def to_probabilities(logits: Logits, separate: Flags | None = None) -> Floats:
    """Return the softmax of each field, or each option's sigmoid in a `separate` field."""
    shared = np.exp(log_softmax(logits))
    return shared if separate is None else np.where(separate[:, None], sigmoid(logits), shared)


def normalize_probabilities(probabilities: Floats) -> Floats:
    """Scale each row to sum to 1. A row that already does, to within 1e-9, is left unchanged."""
    total = probabilities.sum(axis=-1, keepdims=True)
    scaled: Floats = probabilities / np.where(abs(total - 1) < 1e-9, 1, np.maximum(total, 1e-300))
    return scaled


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


def deduplicate(keys: Iterable[_Key]) -> tuple[list[_Key], list[int]]:
    """Return the distinct keys in order of first appearance, and each key's index among them."""
    numbers: dict[_Key, int] = {}
    indices = [numbers.setdefault(key, len(numbers)) for key in keys]
    return list(numbers), indices


def number_keys(keys: Iterable[Hashable]) -> Ints:
    """Give equal keys the same number, counting from 0 in order of first appearance."""
    return np.array(deduplicate(keys)[1], dtype=np.int64)
