"""Routes each type of question to its own head, and creates heads from a profile's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import nn

from decisiontool.errors import InputError, ModelError
from decisiontool.events import Caution
from decisiontool.learning.backbones import pin_revision
from decisiontool.learning.head import Answers, AnyHead, ParameterGroup, records_for
from decisiontool.learning.inference import concatenate_answers, fixed_seed, get_device
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.base import INNER, WrapperHead
from decisiontool.profiles import QuestionHeadSettings, Settings, split_head_settings
from decisiontool_runtime.arrays import Flags, Ints
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.media import MEDIA_KEYS
from decisiontool_runtime.schema.records import Record

_WORST_FIRST = ("deferred", "truncated", "chunked", None)


_WRAPPER_SOURCES = {
    "calibrated": "`correct`",
    "ensemble": "`train --folds`",
    "separate": "`train --several-right`",
    "stacked": "the learner `auto`",
    "by-type": "a table such as [head.noul]",
}


class ByTypeSettings(Settings):
    others: dict[str, QuestionHeadSettings]
    """The table of each question type that the inner head doesn't answer."""
    made: list[str] = []  # noqa: RUF012
    """The question types whose heads have been created, and so have saved weights."""


class _Part(NamedTuple):
    """The share of some records that one head answers."""

    head: AnyHead
    records: list[Record]
    """The records that have a field for this head, cut down to those fields."""
    indices: Ints
    """For each original record, its index in `records`, or -1 if it isn't there."""
    field_mask: Flags
    """For each original field, whether this head answers it."""


@dataclass(frozen=True)
class ByTypeInputs:
    layout: Layout
    parts: list[_Part]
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
            with fixed_seed(0):
                head = create_head(table.type, table.head_settings, f"[head.{key}]", self.resources)
            self._others[key] = head.to(get_device()).train(self.training)
            self.settings = self.settings.model_copy(update={"made": sorted(self._others)})
        return cast(AnyHead, self._others[key])

    def _split(self, records: Sequence[Record]) -> list[_Part]:
        """Divide the records' fields among the heads that answer them."""
        routed = self.settings.others
        keys = [f.kind if f.kind in routed else INNER for r in records for f in r.fields]
        parts, distinct = [], sorted(set(keys))
        for key in distinct:
            head, mask = self._get_head(key), np.array(keys) == key
            subset, indices = records, np.arange(len(records))
            if len(distinct) > 1:
                flags = iter(mask.tolist())
                subset = [replace(r, fields=tuple(compress(r.fields, flags))) for r in records]
                used = np.array([bool(record.fields) for record in subset])
                subset = list(compress(subset, used))
                indices = np.where(used, used.cumsum() - 1, -1)
            parts.append(_Part(head, list(records_for(head, subset)), indices, mask))
        return parts

    @property
    def supports(self) -> Support:
        """The inner head's support plus the others' media. `parts` gives each head's own limits."""
        tables = [table.head_settings for table in self.settings.others.values()]
        others = {medium for medium in MEDIA_KEYS if any(table.get(medium) for table in tables)}
        return replace(self.inner.supports, media=self.inner.supports.media | others)

    @property
    def precision(self) -> torch.dtype:
        used = {self._get_head(key).precision for key in self._others}
        return torch.float16 if torch.float16 in used else self.inner.precision

    def parts(self, records: Sequence[Record]) -> list[tuple[AnyHead, Sequence[Record]]]:
        return [leaf for part in self._split(records) for leaf in part.head.parts(part.records)]

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        fits = [Fit()] * len(records)
        for part in self._split(records):
            indices = np.flatnonzero(part.indices >= 0).tolist()
            for index, fit in zip(indices, part.head.fits(part.records), strict=True):
                worst = min(fit.overlong, fits[index].overlong, key=_WORST_FIRST.index)
                fits[index] = Fit(fit.tokens + fits[index].tokens, worst)
        return fits

    def adopt(self, records: Sequence[Record]) -> None:
        for part in self._split(records):
            part.head.adopt(part.records)

    def prepare(self, records: Sequence[Record]) -> ByTypeInputs:
        parts = self._split(records)
        return ByTypeInputs(Layout(records), parts, [p.head.prepare(p.records) for p in parts])

    def lengths(self, prepared: ByTypeInputs) -> Ints | None:
        by_part = [
            np.where(part.indices >= 0, lengths[part.indices], 0)
            for part, inputs in zip(prepared.parts, prepared.prepared, strict=True)
            if (lengths := part.head.lengths(inputs)) is not None
        ]
        return np.sum(by_part, axis=0) if by_part else None

    def forward(self, prepared: ByTypeInputs, records: Ints) -> Answers:
        if len(prepared.parts) == 1:
            return cast(Answers, prepared.parts[0].head(prepared.prepared[0], records))
        fields, outputs, rows = prepared.layout.fields(records), [], []
        for part, inputs in zip(prepared.parts, prepared.prepared, strict=True):
            if len(batch := part.indices[records][part.indices[records] >= 0]):
                outputs.append(part.head(inputs, batch))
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

    def _pin_table(self, key: str, table: QuestionHeadSettings) -> QuestionHeadSettings:
        """Fix the defaults and revisions of a head that isn't created yet, so they can't drift."""
        if key in self.settings.made:
            return table
        origin = f"[head.{key}]"
        _, settings = storage.validate_head_settings(table.type, table.head_settings, origin)
        try:
            settings = _pin_revisions(settings)
        except ModelError as error:
            warning = f"The model of {origin} isn't pinned, so its answers may change. {error}"
            self.resources.on_event(Caution(warning, "unpinned_model"))
        return table.model_copy(update=settings.model_dump())

    def save(self, folder: Path) -> None:
        if not self._is_pinned:
            tables = {k: self._pin_table(k, table) for k, table in self.settings.others.items()}
            self.settings = self.settings.model_copy(update={"others": tables})
            self._is_pinned = True
        for key in (INNER, *self.settings.made):
            storage.save_head(self._get_head(key), folder / key)

    @classmethod
    def load(cls, settings: ByTypeSettings, folder: Path, resources: Resources) -> Self:
        tables = {
            key: t.model_copy(update=storage.add_legacy_defaults(t.type, t.head_settings))
            for key, t in settings.others.items()
        }
        head = super().load(settings.model_copy(update={"others": tables}), folder, resources)
        for key in settings.made:
            head._others[key] = storage.load_head(folder / key, resources)
        return head


def create_head(name: str, values: Mapping[str, Any], origin: str, resources: Resources) -> AnyHead:
    """Make an untrained head from a `[head]` table, with any heads for other question types."""
    if name in _WRAPPER_SOURCES:
        source = _WRAPPER_SOURCES[name]
        raise InputError(f"{origin}: the {name} head wraps others. Use {source} to make one.")
    head_type, settings = storage.validate_head_settings(name, values, origin)
    head, (_, others) = head_type(settings, resources), split_head_settings(values, origin)
    return ByTypeHead(ByTypeSettings(others=others), resources, head) if others else head


def _pin_revisions(value: Any) -> Any:
    """Pin every table, at any depth, that has the keys `backbone` and `revision`."""
    if isinstance(value, list):
        return list(map(_pin_revisions, value))
    if not isinstance(value, Settings):
        return value
    keys = {key: _pin_revisions(item) for key, item in value}
    if {"backbone", "revision"} <= keys.keys():
        keys["backbone"], keys["revision"] = pin_revision(keys["backbone"], keys["revision"])
    return value.model_copy(update=keys)
