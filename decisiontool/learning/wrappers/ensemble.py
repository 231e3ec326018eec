"""A head whose logits are the mean of its members'."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from decisiontool.learning.head import (
    Answers,
    AnyHead,
    Fit,
    Head,
    ParameterGroup,
    Resources,
    Support,
)
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.calibration import CalibratedHead
from decisiontool.profiles import Settings
from decisiontool.schema.records import Content, Record
from decisiontool.stats.scores import Ints


class EnsembleSettings(Settings):
    members: int = Field(ge=2)


class EnsembleHead(Head[EnsembleSettings, list[Any]]):
    """The members are of one kind and have the same settings, so the first speaks for all."""

    name = "ensemble"
    settings_type = EnsembleSettings

    def __init__(
        self, settings: EnsembleSettings, resources: Resources, members: Sequence[AnyHead]
    ) -> None:
        super().__init__(settings, resources)
        self._members = nn.ModuleList(members)

    @property
    def members(self) -> list[AnyHead]:
        return cast(list[AnyHead], list(self._members))

    @property
    def inner(self) -> AnyHead:
        return self.members[0]

    @property
    def supports(self) -> Support:
        return self.inner.supports

    @property
    def separate(self) -> bool:
        return self.inner.separate

    def parts(self, records: Sequence[Record]) -> list[tuple[AnyHead, Sequence[Record]]]:
        return self.inner.parts(records)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        return self.inner.fits(records)

    def features(self, records: Sequence[Record]) -> Tensor | None:
        return self.inner.features(records)

    def prepare(self, records: Sequence[Record]) -> list[Any]:
        return [member.prepare(records) for member in self.members]

    def lengths(self, prepared: list[Any]) -> Ints | None:
        return self.inner.lengths(prepared[0])

    def forward(self, prepared: list[Any], records: Ints) -> Answers:
        each: list[Answers] = [m(p, records) for m, p in zip(self.members, prepared, strict=True)]
        defers = [answers.defer for answers in each if answers.defer is not None]
        logits = _mean([answers.logits for answers in each])
        return Answers(logits, each[0].mask, _mean(defers) if defers else None)

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        return self.inner.channels

    def auxiliary(self, states: Sequence[Content]) -> Mapping[str, Tensor]:
        each = [member.auxiliary(states) for member in self.members]
        return {name: _mean([found[name] for found in each]) for name in each[0]}

    def parameter_groups(self) -> list[ParameterGroup]:
        return [group for member in self.members for group in member.parameter_groups()]

    def save(self, folder: Path) -> None:
        for number, member in enumerate(self.members):
            storage.save_head(member, folder / f"member-{number}")

    @classmethod
    def load(cls, settings: EnsembleSettings, folder: Path, resources: Resources) -> Self:
        folders = (folder / f"member-{number}" for number in range(settings.members))
        return cls(settings, resources, [storage.load_head(each, resources) for each in folders])


def select_member(head: AnyHead, number: int) -> AnyHead:
    """The head with one member in place of its ensemble, if it has one. Numbers wrap round."""
    if isinstance(head, CalibratedHead):
        return CalibratedHead(head.settings, head.resources, select_member(head.inner, number))
    return head.members[number % len(head.members)] if isinstance(head, EnsembleHead) else head


def _mean(values: Sequence[Tensor]) -> Tensor:
    return torch.stack([each.float() for each in values]).mean(dim=0)
