"""Array types, and conversions from logits to probabilities."""

from collections.abc import Hashable, Iterable, Sequence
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

    @classmethod
    def create(cls, fields: int, width: int) -> "FieldLogits":
        """Return a table for `fill` to write into."""
        logits = np.full((fields, width), -np.inf, np.float32)
        return cls(logits, np.full(fields, -np.inf, np.float32), np.full(fields, np.nan))

    def fill(self, rows: Ints | Flags, part: "FieldLogits") -> None:
        self.logits[rows, : part.logits.shape[1]] = part.logits
        self.defer[rows], self.familiarity[rows] = part.defer, part.familiarity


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


def deduplicate(keys: Iterable[_Key]) -> tuple[list[_Key], list[int]]:
    """Return the distinct keys in order of first appearance, and each key's index among them."""
    numbers: dict[_Key, int] = {}
    indices = [numbers.setdefault(key, len(numbers)) for key in keys]
    return list(numbers), indices


def number_keys(keys: Iterable[Hashable]) -> Ints:
    """Give equal keys the same number, counting from 0 in order of first appearance."""
    return np.array(deduplicate(keys)[1], dtype=np.int64)


def deduplicate_rows(rows: Sequence[Sequence[_Key]]) -> tuple[list[_Key], Ints]:
    """Return the distinct items of all rows, and a [rows, K] table of indices, padded with -1."""
    distinct, indices = deduplicate(item for row in rows for item in row)
    lengths = np.array([len(row) for row in rows])
    table = np.full((len(rows), lengths.max()), -1)
    table[np.arange(table.shape[1]) < lengths[:, None]] = indices
    return distinct, table


def compact_table(table: Ints) -> tuple[Ints, Ints]:
    """Return the distinct indices in a padded table, and the table as positions among them.

    Padding is replaced by its row's first entry, so every position is safe to index with.
    """
    used, positions = np.unique(np.where(table < 0, table[:, :1], table), return_inverse=True)
    return used, positions.reshape(table.shape)


Matrix: TypeAlias = NDArray[np.floating[Any]]
"""A float array. Training uses float32, which halves the time and the memory of float64."""


def to_unit_length(vectors: Matrix) -> Matrix:
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return np.asarray(vectors / lengths, dtype=np.float32)
