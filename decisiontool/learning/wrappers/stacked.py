"""The head that the learner `auto` makes: a starting head, with a stack's models on top of it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from decisiontool.learning.head import (
    Answers,
    AnyHead,
    Fit,
    ParameterGroup,
    Resources,
    Support,
    records_for,
)
from decisiontool.learning.inference import PreparedInputs, get_device
from decisiontool.learning.rows import Layout
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.base import INNER, WrapperHead
from decisiontool.learning.wrappers.ensemble import select_member
from decisiontool.profiles import Settings
from decisiontool.schema.distinct import deduplicate_fields
from decisiontool.schema.records import Field, Record
from decisiontool.stacking.arrays import Matrix
from decisiontool.stacking.bundle import StackBundle
from decisiontool.stats.scores import FieldLogits, Ints

_ENCODER, _ADAPTED = "encoder", "adapted"


class StackedSettings(Settings):
    inner_has_folds: bool = False
    """Whether the inner head is an ensemble that was trained on the same folds."""
    inner_reads_fields: bool = False
    """Whether the inner head is an earlier run's, which may have learned from structured fields."""
    has_encoder: bool = False
    """Whether another head than the inner one gives the embeddings."""
    adapted: bool = False
    """Whether gradient training has gone on from this head."""


@dataclass(frozen=True)
class StackedInputs:
    layout: Layout
    logits: Tensor
    defer: Tensor
    base: Tensor
    """The inner head's logits."""
    adapted: Any
    """What the adapted head prepared, if there is one."""


class StackedHead(WrapperHead[StackedSettings, StackedInputs]):
    """The stack is NumPy, and has no gradient. So training that goes on from this head trains a
    copy of the inner head, and whatever that copy's logits gain is added to the stack's."""

    name = "stacked"
    settings_type = StackedSettings

    def __init__(
        self,
        settings: StackedSettings,
        resources: Resources,
        inner: AnyHead,
        bundle: StackBundle,
        encoder: AnyHead | None = None,
    ) -> None:
        super().__init__(settings, resources, inner)
        self.bundle, self.encoder = bundle, encoder
        self.adapted: AnyHead | None = None
        self._fold: int | None = None

    def without_fold(self, number: int) -> "StackedHead":
        inner = select_member(self.inner, number) if self.settings.inner_has_folds else self.inner
        head = StackedHead(self.settings, self.resources, inner, self.bundle, self.encoder)
        head.adapted, head._fold = self.adapted, number
        return head

    @property
    def supports(self) -> Support:
        return replace(self.inner.supports, structured=True)

    @property
    def calibration_status(self) -> str:
        return "uncalibrated" if self.settings.adapted else "temperature"

    def parts(self, records: Sequence[Record]) -> list[tuple[AnyHead, Sequence[Record]]]:
        return self.inner.parts(records_for(self.inner, records))

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        return self.inner.fits(records_for(self.inner, records))

    def features(self, records: Sequence[Record]) -> Tensor | None:
        return (self.inner if self.encoder is None else self.encoder).features(
            strip_side_inputs(records)
        )

    def adopt(self, records: Sequence[Record]) -> None:
        if self.adapted is None:
            self.parts(records)  # This makes any inner head that is made on demand.
            self.adapted = copy.deepcopy(self.inner, {id(self.resources): self.resources})
            self.settings = self.settings.model_copy(update={"adapted": True})
        self.adapted.adopt(records_for(self.adapted, records))

    def prepare(self, records: Sequence[Record]) -> StackedInputs:
        hide = None if self.settings.inner_reads_fields else self.bundle.has_question
        base, defer = self._ask_inner(adapt_for_base_head(self.inner, records, hide))
        logits = self.bundle.logits(records, embed_records(self, records), base, self._fold)
        adapted = None
        if self.adapted is not None:
            whole = records_for(self.adapted, records)
            base = base if whole is records else self._ask_inner(whole).logits
            adapted = self.adapted.prepare(whole)
        return StackedInputs(
            Layout(records),
            torch.from_numpy(logits),
            torch.from_numpy(defer),
            torch.from_numpy(base),
            adapted,
        )

    def _ask_inner(self, records: Sequence[Record]) -> FieldLogits:
        predictor = PreparedInputs(self.inner, records, widen=False)
        if get_device().type != "cpu":
            self.inner.to(get_device())
        return predictor.answer(self.inner, self.resources.on_event)

    def lengths(self, prepared: StackedInputs) -> Ints | None:
        if self.adapted is None or prepared.adapted is None:
            return None
        return self.adapted.lengths(prepared.adapted)

    def forward(self, prepared: StackedInputs, records: Ints) -> Answers:
        fields = torch.from_numpy(prepared.layout.fields(records))
        logits, defer = prepared.logits[fields], prepared.defer[fields]
        mask = logits > -torch.inf
        if self.adapted is None or prepared.adapted is None:
            return Answers(logits, mask, defer)
        own: Answers = self.adapted(prepared.adapted, records)
        shift = (logits - prepared.base[fields]).where(mask, 0)[:, : own.logits.shape[1]]
        return replace(own, logits=own.logits.float() + shift.to(own.logits.device))

    def parameter_groups(self) -> list[ParameterGroup]:
        frozen = ParameterGroup(list(self.inner.parameters()), rate=0.0)
        return [frozen] if self.adapted is None else [frozen, *self.adapted.parameter_groups()]

    def save(self, folder: Path) -> None:
        self.bundle.save(folder)
        for name, head in ((INNER, self.inner), (_ENCODER, self.encoder), (_ADAPTED, self.adapted)):
            if head is not None:
                storage.save_head(head, folder / name)

    @classmethod
    def load(cls, settings: StackedSettings, folder: Path, resources: Resources) -> Self:
        inner = storage.load_head(folder / INNER, resources)
        encoder = storage.load_head(folder / _ENCODER, resources) if settings.has_encoder else None
        head = cls(settings, resources, inner, StackBundle.load(folder), encoder)
        if settings.adapted:
            head.adapted = storage.load_head(folder / _ADAPTED, resources)
        return head


def strip_side_inputs(records: Sequence[Record]) -> Sequence[Record]:
    if not any(record.structured or record.suggestions for record in records):
        return records
    return [Record(record.id, record.state, record.fields) for record in records]


def adapt_for_base_head(
    head: AnyHead, records: Sequence[Record], is_stacked: Callable[[Field], bool] | None
) -> Sequence[Record]:
    """The same fields in the same order, as the head under a stack must get them.

    A stack reads the structured inputs and the suggestion itself. A question that has no stack gets
    the structured inputs as any head would, so a record with both kinds of question is split.
    Without `is_stacked`, every question gets them.
    """
    if not any(record.structured for record in records):
        return strip_side_inputs(records)
    distinct, _ = deduplicate_fields(records)
    stacked = {id(field): bool(is_stacked and is_stacked(field)) for field in distinct}
    split = [
        Record(record.id, record.state, tuple(fields), {} if own else record.structured)
        for record in records
        for own, fields in groupby(record.fields, lambda field: stacked[id(field)])
    ]
    return records_for(head, split)


def embed_records(head: AnyHead, records: Sequence[Record]) -> Matrix:
    """[records, D], where D is 0 for a head that has no embeddings."""
    found = head.features(records)
    return np.zeros((len(records), 0), np.float32) if found is None else found.cpu().numpy()
