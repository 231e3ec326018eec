"""Routes each type of question to its own head, and creates heads from a profile's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch import nn

from decisiontool import registry
from decisiontool.learning import head_files
from decisiontool.learning.head import Answers, AnyHead, ParameterGroup, records_for
from decisiontool.learning.inference import concatenate_answers, fixed_seed, get_device
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.base import WrapperHead
from decisiontool.profiles import split_head_settings
from decisiontool_runtime.arrays import Ints
from decisiontool_runtime.heads.by_type import TypePart, merge_fits, split_by_type
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.heads.wrapper_settings import INNER, ByTypeSettings
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Record


@dataclass(frozen=True)
class ByTypeInputs:
    layout: Layout
    parts: list[TypePart]
    prepared: list[Any]


class ByTypeHead(WrapperHead[ByTypeSettings, ByTypeInputs]):
    """Answers some question types with other heads, and the remaining types with `inner`.

    Each other head is created on first use, so its model is downloaded only if it is needed.
    """

    name = "by-type"
    settings_type = ByTypeSettings

    def __init__(self, settings: ByTypeSettings, resources: Resources, inner: AnyHead) -> None:
        super().__init__(settings, resources, inner)
        self._others = nn.ModuleDict()
        self._is_pinned = False

    def _get_head(self, key: str) -> AnyHead:
        if key == INNER:
            return self.inner
        if key not in self._others:
            table = self.settings.others[key]
            origin = f"[head.{key}]"
            head = create_seeded_head(table.type, table.head_settings, origin, self.resources)
            self._others[key] = head.to(get_device()).train(self.training)
            self.settings = self.settings.model_copy(update={"made": sorted(self._others)})
        return cast(AnyHead, self._others[key])

    def _split(self, records: Sequence[Record]) -> list[TypePart]:
        return [
            part._replace(records=records_for(self._get_head(part.key), part.records))
            for part in split_by_type(records, self.settings.others)
        ]

    @property
    def supports(self) -> Support:
        """The inner head's support plus the others' media. `parts` gives each head's own limits."""
        return self.settings.add_media(self.inner.supports)

    @property
    def precision(self) -> torch.dtype:
        used = {self._get_head(key).precision for key in self._others}
        return torch.float16 if torch.float16 in used else self.inner.precision

    def parts(self, records: Sequence[Record]) -> list[tuple[AnyHead, Sequence[Record]]]:
        return [
            leaf
            for part in self._split(records)
            for leaf in self._get_head(part.key).parts(part.records)
        ]

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        by_part = (
            (part, self._get_head(part.key).fits(part.records)) for part in self._split(records)
        )
        return merge_fits(len(records), by_part)

    def adopt(self, records: Sequence[Record]) -> None:
        for part in self._split(records):
            self._get_head(part.key).adopt(part.records)

    def prepare(self, records: Sequence[Record]) -> ByTypeInputs:
        parts = self._split(records)
        return ByTypeInputs(
            Layout(records), parts, [self._get_head(p.key).prepare(p.records) for p in parts]
        )

    def lengths(self, prepared: ByTypeInputs) -> Ints | None:
        by_part = [
            np.where(part.indices >= 0, lengths[part.indices], 0)
            for part, inputs in zip(prepared.parts, prepared.prepared, strict=True)
            if (lengths := self._get_head(part.key).lengths(inputs)) is not None
        ]
        return np.sum(by_part, axis=0) if by_part else None

    def forward(self, prepared: ByTypeInputs, records: Ints) -> Answers:
        if len(prepared.parts) == 1:
            return cast(
                Answers, self._get_head(prepared.parts[0].key)(prepared.prepared[0], records)
            )
        fields, outputs, rows = prepared.layout.fields(records), [], []
        for part, inputs in zip(prepared.parts, prepared.prepared, strict=True):
            if len(batch := part.indices[records][part.indices[records] >= 0]):
                outputs.append(self._get_head(part.key)(inputs, batch))
                rows.append(np.flatnonzero(part.field_mask[fields]))
        joined, order = concatenate_answers(outputs), np.argsort(np.concatenate(rows))
        defer = None if joined.defer is None else joined.defer[order]
        return Answers(joined.logits[order], joined.mask[order], defer)

    def parameter_groups(self) -> list[ParameterGroup]:
        return self.inner.parameter_groups() + [
            replace(group, rate=group.rate * self.settings.others[key].rate)
            for key in self.settings.made
            for group in self._get_head(key).parameter_groups()
        ]

    def save(self, folder: Path) -> None:
        if not self._is_pinned:
            self.settings = head_files.pin_tables(self.settings, self.resources.on_event)
            self._is_pinned = True
        for key in (INNER, *self.settings.made):
            storage.save_head(self._get_head(key), folder / key)

    @classmethod
    def load(cls, settings: ByTypeSettings, folder: Path, resources: Resources) -> Self:
        tables = {
            key: t.model_copy(update=head_files.add_legacy_defaults(t.type, t.head_settings))
            for key, t in settings.others.items()
        }
        head = super().load(settings.model_copy(update={"others": tables}), folder, resources)
        for key in settings.made:
            head._others[key] = storage.load_head(folder / key, resources)
        return head


def create_head(name: str, values: Mapping[str, Any], origin: str, resources: Resources) -> AnyHead:
    """Make an untrained head from a `[head]` table, with any heads for other question types."""
    settings = head_files.validate_new_head(name, values, origin)
    head: AnyHead = registry.load("head", name)(settings, resources)
    _, others = split_head_settings(values, origin)
    return ByTypeHead(ByTypeSettings(others=others), resources, head) if others else head


def create_seeded_head(
    name: str, values: Mapping[str, Any], origin: str, resources: Resources, seed: int = 0
) -> AnyHead:
    """Like `create_head`, with new weights that depend only on the seed."""
    with fixed_seed(seed):
        return create_head(name, values, origin, resources)
