"""Defines `Scorer`, which computes the logits of a loaded head or of one of its parts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from decisiontool_runtime.arrays import FieldLogits, Floats, Matrix
from decisiontool_runtime.engine.text_encoder import DeviceUsage, measure_cpu
from decisiontool_runtime.heads.support import Fit, Support, check_record
from decisiontool_runtime.schema.records import Content, Record
from decisiontool_runtime.schema.stored_states import inline_fields


class Scorer(ABC):
    """The answering half of a head, in NumPy. Any thread may call it.

    `decisiontool.learning.head.Head`, which is the trainable form, documents the members.
    """

    name: str

    @property
    @abstractmethod
    def supports(self) -> Support: ...

    @abstractmethod
    def score(self, records: Sequence[Record]) -> FieldLogits:
        """Answer every field. The logits are as wide as the widest field."""

    @abstractmethod
    def fits(self, records: Sequence[Record]) -> list[Fit]: ...

    @property
    def separate(self) -> bool:
        return False

    @property
    def calibration_status(self) -> str:
        return "uncalibrated"

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        return {}

    @property
    def is_frozen_encoder(self) -> bool:
        """Whether `embed` gives everything that the scorer reads from a state."""
        return False

    def parts(self, records: Sequence[Record]) -> list[tuple["Scorer", Sequence[Record]]]:
        return [(self, records)]

    def check(self, records: Sequence[Record]) -> None:
        supports = self.supports
        for record in records:
            check_record(self.name, supports, record)

    def embed(self, records: Sequence[Record]) -> Matrix:
        """Return each state's unit vector, as [records, D], where D is 0 if there is none."""
        return np.zeros((len(records), 0), np.float32)

    def confidence(self, top_probability: Floats) -> Floats:
        return top_probability

    def score_auxiliary(self, states: Sequence[Content]) -> dict[str, Floats]:
        """Return each channel's log-odds, as [states, labels]."""
        return {}

    def without_fold(self, fold: int) -> "Scorer":
        """Return the scorer as it was trained without this fold, or itself if it has no folds."""
        return self

    def measure_device(self) -> DeviceUsage:
        return measure_cpu()


def inline_structured(supports: Support, records: Sequence[Record]) -> Sequence[Record]:
    """Move structured inputs into each state as text, unless the head reads them itself.

    Records that need no change are returned as the same object, so a second call does nothing.
    """
    if supports.structured or not any(record.structured for record in records):
        return records
    return [replace(r, state=inline_fields(r.state, r.structured), structured={}) for r in records]


def wrap_logits(logits: Matrix, defer: Matrix | None = None) -> FieldLogits:
    """Return the answers of a head that can't judge familiarity, and by default never defers."""
    defer = np.full(len(logits), -np.inf) if defer is None else defer
    unknown = np.full(len(logits), np.nan)
    return FieldLogits(logits.astype(np.float32), defer.astype(np.float32), unknown)
