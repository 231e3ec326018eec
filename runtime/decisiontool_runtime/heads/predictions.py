"""Holds a model's answers as NumPy arrays, and builds padded arrays from ragged rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from decisiontool_runtime.arrays import Flags, Floats, Ints, Logits, to_probabilities
from decisiontool_runtime.schema.records import Field

Row = TypeVar("Row")


@dataclass(frozen=True)
class Predictions:
    """A model's answers. Every array has one entry for each field, in the order of the records."""

    fields: Sequence[Field]
    logits: Logits
    """[fields, K], with -inf beyond a field's own options."""
    probabilities: Floats
    """[fields, K], with 0 beyond a field's own options."""
    confidence: Floats
    """The chance that the top option is right, after any correction for label noise."""
    defer: Logits
    """The log-odds of "can't tell" against the top option, or -inf if the model has none."""
    familiarity: Floats
    """How like the training states the field's state is, from 0 to 1, or NaN if that is unknown."""
    separate: Flags | None = None
    """True where each option has its own chance of success. None if the model never does that."""

    @staticmethod
    def from_logits(
        fields: Sequence[Field],
        logits: Logits,
        defer: Logits | None = None,
        separate: Flags | None = None,
        to_confidence: Callable[[Floats], Floats] = np.asarray,
        familiarity: Floats | None = None,
    ) -> "Predictions":
        """Derive the probabilities, and the confidence from the top probability."""
        probabilities = to_probabilities(logits, separate)
        confidence = to_confidence(probabilities.max(axis=1))
        defer = np.full(len(fields), -np.inf, np.float32) if defer is None else defer
        familiarity = np.full(len(fields), np.nan) if familiarity is None else familiarity
        return Predictions(fields, logits, probabilities, confidence, defer, familiarity, separate)

    def __len__(self) -> int:
        return len(self.fields)

    @cached_property
    def sizes(self) -> Ints:
        """The number of options of each field."""
        return np.array([len(field.keys) for field in self.fields])

    def take(self, indices: Ints) -> Self:
        return replace(
            self,
            fields=[self.fields[i] for i in indices],
            logits=self.logits[indices],
            probabilities=self.probabilities[indices],
            confidence=self.confidence[indices],
            defer=self.defer[indices],
            familiarity=self.familiarity[indices],
            separate=None if self.separate is None else self.separate[indices],
        )

    @staticmethod
    def concatenate(parts: Sequence["Predictions"]) -> "Predictions":
        """Join one model's answers to several batches, which may differ in width."""
        separate = [part.separate for part in parts if part.separate is not None]
        return Predictions(
            [field for part in parts for field in part.fields],
            pad_rows([row for part in parts for row in part.logits], -np.inf),
            pad_rows([row for part in parts for row in part.probabilities]),
            np.concatenate([part.confidence for part in parts]),
            np.concatenate([part.defer for part in parts]),
            np.concatenate([part.familiarity for part in parts]),
            np.concatenate(separate) if separate else None,
        )


@dataclass(frozen=True, kw_only=True)
class RowPredictions(Predictions, Generic[Row]):
    """Predictions with the labelled or logged row that each field came from."""

    rows: Sequence[Row]

    @classmethod
    def attach(cls, rows: Sequence[Row], to: Predictions) -> Self:
        return cls(
            to.fields,
            to.logits,
            to.probabilities,
            to.confidence,
            to.defer,
            to.familiarity,
            to.separate,
            rows=rows,
        )

    def take(self, indices: Ints) -> Self:
        return replace(super().take(indices), rows=[self.rows[i] for i in indices])


def pad_rows(rows: Sequence[Any], fill: float = 0.0, width: int = 0) -> NDArray[Any]:
    """Stack rows of different lengths as a table that is at least `width` wide."""
    return unflatten_rows(np.concatenate(rows), np.array(list(map(len, rows))), fill, width)


def unflatten_rows(
    values: NDArray[Any], sizes: Ints, fill: float = 0.0, width: int = 0
) -> NDArray[Any]:
    """Like `pad_rows`, for rows that lie end to end in `values`. Floats keep their precision."""
    filled = np.arange(max(width, sizes.max())) < sizes[:, None]
    table = np.full(filled.shape, fill, np.promote_types(values.dtype, np.float32))
    table[filled] = values
    return table
