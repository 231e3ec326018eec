"""The head that the learner `auto` makes: a starting head, with a stack's models on top of it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from decisiontool.learning import storage
from decisiontool.learning.ensemble import member_of
from decisiontool.learning.head import (
    Answers,
    AnyHead,
    Fit,
    ParameterGroup,
    Resources,
    Support,
    records_for,
)
from decisiontool.learning.inference import Predictor, device
from decisiontool.learning.rows import Layout
from decisiontool.learning.wrapper import INNER, Wrapper
from decisiontool.profiles import Settings
from decisiontool.schema.records import Record
from decisiontool.stacking.arrays import Matrix
from decisiontool.stacking.bundle import Bundle
from decisiontool.stats.scores import Ints

_ENCODER, _ADAPTED = "encoder", "adapted"


class StackedSettings(Settings):
    inner_has_folds: bool = False
    """Whether the inner head is an ensemble that was trained on the same folds."""
    has_encoder: bool = False
    """Whether another head than the inner one gives the embeddings."""
    adapted: bool = False
    """Whether gradient training has gone on from this head."""


@dataclass(frozen=True)
class StackedLogits:
    layout: Layout
    logits: Tensor
    defer: Tensor
    base: Tensor
    """The inner head's logits."""
    adapted: Any
    """What the adapted head prepared, if there is one."""


class Stacked(Wrapper[StackedSettings, StackedLogits]):
    """The stack is NumPy, and has no gradient. So training that goes on from this head trains a
    copy of the inner head, and whatever that copy's logits gain is added to the stack's."""

    name = "stacked"
    settings_type = StackedSettings

    def __init__(
        self,
        settings: StackedSettings,
        resources: Resources,
        inner: AnyHead,
        bundle: Bundle,
        encoder: AnyHead | None = None,
    ) -> None:
        super().__init__(settings, resources, inner)
        self.bundle, self.encoder = bundle, encoder
        self.adapted: AnyHead | None = None
        self._fold: int | None = None

    def without_fold(self, number: int) -> "Stacked":
        inner = member_of(self.inner, number) if self.settings.inner_has_folds else self.inner
        head = Stacked(self.settings, self.resources, inner, self.bundle, self.encoder)
        head.adapted, head._fold = self.adapted, number
        return head

    @property
    def supports(self) -> Support:
        return replace(self.inner.supports, structured=True)

    @property
    def calibration_status(self) -> str:
        return "uncalibrated" if self.settings.adapted else "temperature"

    def _for_inner(self, records: Sequence[Record]) -> Sequence[Record]:
        """The stack reads fields and suggestions itself, so the inner head gets neither."""
        if not self.bundle.questions:
            return records_for(self.inner, records)
        return states_only(records)

    def parts(self, records: Sequence[Record]) -> list[tuple[AnyHead, Sequence[Record]]]:
        return self.inner.parts(self._for_inner(records))

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        return self.inner.fits(self._for_inner(records))

    def features(self, records: Sequence[Record]) -> Tensor | None:
        return (self.inner if self.encoder is None else self.encoder).features(states_only(records))

    def adopt(self, records: Sequence[Record]) -> None:
        if self.adapted is None:
            self.inner.parts(
                self._for_inner(records)
            )  # This makes any head that is made on demand.
            self.adapted = copy.deepcopy(self.inner, {id(self.resources): self.resources})
            self.settings = self.settings.model_copy(update={"adapted": True})
        self.adapted.adopt(self._for_inner(records))

    def prepare(self, records: Sequence[Record]) -> StackedLogits:
        plain = self._for_inner(records)
        predictor = Predictor(self.inner, plain, widen=False)
        if device().type != "cpu":
            self.inner.to(device())
        base, defer = predictor.answer(self.inner, self.resources.on_event)
        logits = self.bundle.logits(records, embeddings_of(self, records), base, self._fold)
        adapted = None if self.adapted is None else self.adapted.prepare(plain)
        return StackedLogits(
            predictor.layout,
            torch.from_numpy(logits),
            torch.from_numpy(defer),
            torch.from_numpy(base),
            adapted,
        )

    def lengths(self, prepared: StackedLogits) -> Ints | None:
        if self.adapted is None or prepared.adapted is None:
            return None
        return self.adapted.lengths(prepared.adapted)

    def forward(self, prepared: StackedLogits, records: Ints) -> Answers:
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
                storage.save(head, folder / name)

    @classmethod
    def load(cls, settings: StackedSettings, folder: Path, resources: Resources) -> Self:
        inner = storage.load(folder / INNER, resources)
        encoder = storage.load(folder / _ENCODER, resources) if settings.has_encoder else None
        head = cls(settings, resources, inner, Bundle.load(folder), encoder)
        if settings.adapted:
            head.adapted = storage.load(folder / _ADAPTED, resources)
        return head


def states_only(records: Sequence[Record]) -> Sequence[Record]:
    if not any(record.structured or record.suggestions for record in records):
        return records
    return [Record(record.id, record.state, record.fields) for record in records]


def embeddings_of(head: AnyHead, records: Sequence[Record]) -> Matrix:
    """[records, D], where D is 0 for a head that has no embeddings."""
    found = head.features(records)
    return np.zeros((len(records), 0), np.float32) if found is None else found.cpu().numpy()
