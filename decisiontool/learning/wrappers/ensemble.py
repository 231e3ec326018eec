"""Combines several heads into an ensemble that averages their logits."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from decisiontool.learning.head import Answers, AnyHead, Head, ParameterGroup
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.base import WrapperHead
from decisiontool.schema.channels import ChannelRows
from decisiontool_runtime.arrays import Floats, Ints
from decisiontool_runtime.heads.wrapper_settings import EnsembleSettings
from decisiontool_runtime.schema.records import Content, Record


class EnsembleHead(WrapperHead[EnsembleSettings, list[Any]]):
    """An ensemble of heads of one type and the same settings. `inner` is the first member."""

    name = "ensemble"
    settings_type = EnsembleSettings

    def __init__(
        self, settings: EnsembleSettings, resources: Resources, members: Sequence[AnyHead]
    ) -> None:
        super().__init__(settings, resources, members[0])
        self._members = nn.ModuleList(members)

    @property
    def members(self) -> list[AnyHead]:
        return cast(list[AnyHead], list(self._members))

    def without_fold(self, fold: int) -> AnyHead:
        """Return the member that held out this fold. Fold numbers wrap around."""
        return self.members[fold % len(self.members)]

    def adopt(self, records: Sequence[Record]) -> None:
        """Add no parameters. Delegating would add them to the first member alone."""

    def adopt_channel(self, rows: ChannelRows) -> None:
        """Refuse a new channel. Delegating would add it to the first member alone."""
        Head.adopt_channel(self, rows)

    def prepare(self, records: Sequence[Record]) -> list[Any]:
        return [member.prepare(records) for member in self.members]

    def lengths(self, prepared: list[Any]) -> Ints | None:
        return self.inner.lengths(prepared[0])

    def familiarity(self, prepared: list[Any]) -> Floats | None:
        """Return the first member's scores. Gradient training leaves every member's the same."""
        return self.inner.familiarity(prepared[0])

    def forward(self, prepared: list[Any], records: Ints) -> Answers:
        outputs = [m(p, records) for m, p in zip(self.members, prepared, strict=True)]
        defers = [answers.defer for answers in outputs if answers.defer is not None]
        logits = _mean([answers.logits for answers in outputs])
        return Answers(logits, outputs[0].mask, _mean(defers) if defers else None)

    def auxiliary(self, states: Sequence[Content]) -> Mapping[str, Tensor]:
        outputs = [member.auxiliary(states) for member in self.members]
        return {name: _mean([output[name] for output in outputs]) for name in outputs[0]}

    def parameter_groups(self) -> list[ParameterGroup]:
        return [group for member in self.members for group in member.parameter_groups()]

    def save(self, folder: Path) -> None:
        for number, member in enumerate(self.members):
            storage.save_head(member, folder / f"member-{number}")

    @classmethod
    def load(cls, settings: EnsembleSettings, folder: Path, resources: Resources) -> Self:
        folders = (folder / f"member-{number}" for number in range(settings.members))
        return cls(settings, resources, [storage.load_head(path, resources) for path in folders])


def _mean(values: Sequence[Tensor]) -> Tensor:
    return torch.stack([value.float() for value in values]).mean(dim=0)
