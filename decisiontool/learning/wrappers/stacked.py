"""Defines the head that the learner `auto` trains: a base head with stacked models on top."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from decisiontool.learning.head import Answers, AnyHead, ParameterGroup, records_for
from decisiontool.learning.inference import wrap_logits
from decisiontool.learning.resources import Resources
from decisiontool.learning.torch_scorer import TorchScorer
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.base import WrapperHead
from decisiontool_runtime.arrays import Floats, Ints, Logits
from decisiontool_runtime.heads.stacked import ADAPTED, ENCODER, StackedScorer, strip_side_inputs
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.heads.wrapper_settings import INNER, StackedSettings
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Record
from decisiontool_runtime.stack.bundle import StackBundle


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
        inner = self.inner.without_fold(fold) if self.settings.inner_has_folds else self.inner
        head = StackedHead(self.settings, self.resources, inner, self.bundle, self.encoder)
        head.adapted, head._fold = self.adapted, fold
        return head

    @property
    def supports(self) -> Support:
        return replace(self.inner.supports, structured=True)

    @property
    def calibration_status(self) -> str:
        return self.settings.status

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
        inner = TorchScorer(self.inner)
        encoder = None if self.encoder is None else TorchScorer(self.encoder)
        scorer = StackedScorer(inner, self.settings, self.bundle, encoder, fold=self._fold)
        stack, base = scorer.score_stack(records)
        adapted = None
        if self.adapted is not None:
            adapted = self.adapted.prepare(records_for(self.adapted, records))
        layout = Layout(records)
        familiarity = stack.familiarity[layout.starts]
        return StackedInputs(layout, stack.logits, stack.defer, base, adapted, familiarity)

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
        for name, head in ((INNER, self.inner), (ENCODER, self.encoder), (ADAPTED, self.adapted)):
            if head is not None:
                storage.save_head(head, folder / name)

    @classmethod
    def load(cls, settings: StackedSettings, folder: Path, resources: Resources) -> Self:
        inner = storage.load_head(folder / INNER, resources)
        encoder = storage.load_head(folder / ENCODER, resources) if settings.has_encoder else None
        head = cls(settings, resources, inner, StackBundle.load(folder), encoder)
        if settings.adapted:
            head.adapted = storage.load_head(folder / ADAPTED, resources)
        return head
