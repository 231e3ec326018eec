"""Defines the head that the learner `auto` trains: a base head with stacked models on top."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from decisiontool.learning.head import Answers, AnyHead, ParameterGroup, records_for
from decisiontool.learning.inference import run_inference, wrap_logits
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.base import INNER, WrapperHead, select_fold_head
from decisiontool.profiles import Settings
from decisiontool_runtime.arrays import Floats, Ints, Logits, Matrix
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.distinct import deduplicate_fields
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Field, Record
from decisiontool_runtime.stack.bundle import StackBundle

_ENCODER, _ADAPTED = "encoder", "adapted"


class StackedSettings(Settings):
    inner_has_folds: bool = False
    """Whether the inner head is an ensemble that was trained on the same folds."""
    inner_reads_fields: bool = False
    """Whether the inner head is an earlier run's, which may have learned from structured fields."""
    has_encoder: bool = False
    """Whether the embeddings come from a separate head, and not from the inner head."""
    adapted: bool = False
    """Whether the head has been trained further by gradient."""


@dataclass(frozen=True)
class StackedInputs:
    layout: Layout
    logits: Logits
    defer: Logits
    base: Logits
    """The inner head's logits."""
    adapted: Any
    """The adapted head's prepared inputs, or None if there is no adapted head."""
    familiarity: Floats | None


class StackedHead(WrapperHead[StackedSettings, StackedInputs]):
    """Feeds the inner head's logits and the states' embeddings to a stack of NumPy models.

    The stack has no gradients. Further training therefore updates `adapted`, a copy of the inner
    head, and the difference between the two heads' logits is added to the stack's logits.
    """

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

    def without_fold(self, fold: int) -> AnyHead:
        inner = select_fold_head(self.inner, fold) if self.settings.inner_has_folds else self.inner
        head = StackedHead(self.settings, self.resources, inner, self.bundle, self.encoder)
        head.adapted, head._fold = self.adapted, fold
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
        encoder = self.inner if self.encoder is None else self.encoder
        return encoder.features(strip_side_inputs(records))

    def adopt(self, records: Sequence[Record]) -> None:
        if self.adapted is None:
            self.parts(records)  # Create any lazily created heads before they are copied.
            self.adapted = copy.deepcopy(self.inner, {id(self.resources): self.resources})
            self.settings = self.settings.model_copy(update={"adapted": True})
        self.adapted.adopt(records_for(self.adapted, records))

    def prepare(self, records: Sequence[Record]) -> StackedInputs:
        is_stacked = None if self.settings.inner_reads_fields else self.bundle.has_question
        base_records = adapt_for_base_head(self.inner, records, is_stacked)
        base, defer, _ = run_inference(self.inner, base_records, widen=False)
        embeddings = embed_records(self, records)
        logits = self.bundle.logits(records, embeddings, base, self._fold)
        familiarity = self.bundle.familiarity(records, embeddings, self._fold)
        adapted = None
        if self.adapted is not None:
            inlined = records_for(self.adapted, records)
            if inlined is not records:
                base = run_inference(self.inner, inlined, widen=False).logits
            adapted = self.adapted.prepare(inlined)
        return StackedInputs(Layout(records), logits, defer, base, adapted, familiarity)

    def familiarity(self, prepared: StackedInputs) -> Floats | None:
        return prepared.familiarity

    def lengths(self, prepared: StackedInputs) -> Ints | None:
        if self.adapted is None or prepared.adapted is None:
            return None
        return self.adapted.lengths(prepared.adapted)

    def forward(self, prepared: StackedInputs, records: Ints) -> Answers:
        fields = prepared.layout.fields(records)
        stack = wrap_logits(prepared.logits[fields])
        if self.adapted is None or prepared.adapted is None:
            return replace(stack, defer=torch.from_numpy(prepared.defer[fields]))
        answers: Answers = self.adapted(prepared.adapted, records)
        shift = (stack.logits - torch.from_numpy(prepared.base[fields])).where(stack.mask, 0)
        shift = shift[:, : answers.logits.shape[1]].to(answers.logits.device)
        return replace(answers, logits=answers.logits.float() + shift)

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
    """Return the records without their structured inputs and suggestions."""
    if not any(record.structured or record.suggestions for record in records):
        return records
    return [Record(record.id, record.state, record.fields) for record in records]


def adapt_for_base_head(
    head: AnyHead, records: Sequence[Record], is_stacked: Callable[[Field], bool] | None
) -> Sequence[Record]:
    """Return the records as the base head of a stack must see them, with the fields in order.

    The stack reads structured inputs and suggestions itself, so they are hidden from the base head.
    A question without a stack still needs the structured inputs, so a record with both kinds of
    question is split. If `is_stacked` is None, every question gets the structured inputs.
    """
    if not any(record.structured for record in records):
        return strip_side_inputs(records)
    distinct, _ = deduplicate_fields(records)
    stacked = {id(field): bool(is_stacked and is_stacked(field)) for field in distinct}
    split = [
        Record(record.id, record.state, tuple(fields), {} if hide else record.structured)
        for record in records
        for hide, fields in groupby(record.fields, lambda field: stacked[id(field)])
    ]
    return records_for(head, split)


def embed_records(head: AnyHead, records: Sequence[Record]) -> Matrix:
    """Return embeddings of shape [records, D], where D is 0 if the head has none."""
    features = head.features(records)
    return np.zeros((len(records), 0), np.float32) if features is None else features.cpu().numpy()
