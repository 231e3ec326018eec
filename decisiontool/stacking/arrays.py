"""The array types that this package shares, and a few operations on them."""

from dataclasses import dataclass, fields
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from decisiontool.stats.scores import Flags, Ints

Matrix: TypeAlias = NDArray[np.floating[Any]]
"""Computed in float32, which halves the time and the memory of float64."""

NOT_OFFERED = -1e4
"""The logit of an option that a row doesn't offer. It is finite, so 0 times it is still 0."""

NO_OPTION = -1


@dataclass(frozen=True)
class RowArrays:
    """The base of dataclasses whose every member has one entry for each row."""

    def take(self, rows: Ints | Flags) -> Self:
        return type(self)(
            **{each.name: _take(getattr(self, each.name), rows) for each in fields(self)}
        )


def _take(column: Any, rows: Ints | Flags) -> Any:
    return column.take(rows) if isinstance(column, RowArrays) else column[rows]


@dataclass(frozen=True)
class StateFeatures(RowArrays):
    """What the models read of each state."""

    embeddings: Matrix
    """[rows, D]: the encoder's unit vectors. D is 0 for a head that has none."""
    words: "csr_array[np.float32]"
    """[rows, V]: the TF-IDF weights of hashed words, character n-grams and categories."""
    table: Matrix
    """[rows, F]: the structured fields, with NaN for a missing number."""


def softmax(logits: Matrix) -> Matrix:
    return normalize(np.exp(logits - logits.max(axis=1, keepdims=True)))


def log_odds(log_probabilities: Matrix) -> Matrix:
    odds: Matrix = log_probabilities - np.log(np.maximum(-np.expm1(log_probabilities), 1e-6))
    return odds


def normalize(values: Matrix) -> Matrix:
    """Scale each row to sum to 1."""
    scaled: Matrix = values / np.maximum(values.sum(axis=1, keepdims=True), 1e-30)
    return scaled


def one_hot(options: Ints, width: int) -> Matrix:
    """[rows, width]. The row of NO_OPTION is all zeros."""
    return np.asarray(options[:, None] == np.arange(width), dtype=np.float32)


def mask_logits(offered: Flags) -> Matrix:
    """Logits that rule out the options which a row doesn't offer, and are 0 for the rest."""
    return np.where(offered, np.float32(0), np.float32(NOT_OFFERED))


def subsample_rows(rows: Ints, size: int) -> Ints:
    """At most `size` of the rows, in order. Chance picks them, since a log may be periodic."""
    if len(rows) <= size:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, size, replace=False))
