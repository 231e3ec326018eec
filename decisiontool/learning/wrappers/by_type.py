"""A head that passes some types of question to other heads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import nn
from torch.nn.functional import pad

from decisiontool.errors import InputError, ModelError
from decisiontool.events import Caution
from decisiontool.learning import backbones
from decisiontool.learning.head import (
    Answers,
    AnyHead,
    Fit,
    ParameterGroup,
    Resources,
    Support,
    records_for,
)
from decisiontool.learning.inference import fixed_seed, get_device
from decisiontool.learning.rows import Layout
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.base import INNER, WrapperHead
from decisiontool.profiles import QuestionHeadSettings, Settings, split_head_settings
from decisiontool.schema.media import MEDIA_KEYS
from decisiontool.schema.records import Record
from decisiontool.stats.scores import Flags, Ints

_WORST_FIRST = ("deferred", "truncated", "chunked", None)


_WRAPPERS = {
    "calibrated": "`correct` makes one",
    "ensemble": "`train --folds` makes one",
    "separate": "`train --several-right` makes one",
    "stacked": "The learner `auto` makes one",
    "by-type": "A table such as [head.noul] makes one",
}


class ByTypeSettings(Settings):
    others: dict[str, QuestionHeadSettings]
    """By question type."""
    made: list[str] = []  # noqa: RUF012
    """Those whose weights are saved. The rest are untrained."""


class _SubheadRecords(NamedTuple):
    head: AnyHead
    records: list[Record]
    """With only the fields that are this head's."""
    place_of: Ints
    """[all records]: a place in `records`, or -1."""
    owns: Flags
    """[all fields]"""


@dataclass(frozen=True)
class ByTypeInputs:
    layout: Layout
    parts: list[_SubheadRecords]
    prepared: list[Any]


class ByTypeHead(WrapperHead[ByTypeSettings, ByTypeInputs]):
    """Another head is made only when its type is first asked, so that nobody else downloads it."""

    name = "by-type"
    settings_type = ByTypeSettings

    def __init__(self, settings: ByTypeSettings, resources: Resources, inner: AnyHead) -> None:
        super().__init__(settings, resources, inner)
        self._others = nn.ModuleDict()
        self._is_pinned = False

    def _head(self, key: str) -> AnyHead:
        if key == INNER:
            return self.inner
        if key not in self._others:
            table = self.settings.others[key]
            with fixed_seed(0):
                head = create_head(table.type, table.head_settings, f"[head.{key}]", self.resources)
            self._others[key] = head.to(get_device()).train(self.training)
            self.settings = self.settings.model_copy(update={"made": sorted(self._others)})
        return cast(AnyHead, self._others[key])

    def _split(self, records: Sequence[Record]) -> list[_SubheadRecords]:
        routed = self.settings.others
        keys = [f.kind if f.kind in routed else INNER for r in records for f in r.fields]
        if len(distinct := sorted(set(keys))) == 1:
            every = np.arange(len(records)), np.ones(len(keys), dtype=bool)
            head = self._head(distinct[0])
            return [_SubheadRecords(head, list(records_for(head, records)), *every)]
        parts = []
        for key in distinct:
            owns = np.array(keys) == key
            flags = iter(owns.tolist())
            own = [replace(r, fields=tuple(f for f in r.fields if next(flags))) for r in records]
            has = np.array([bool(record.fields) for record in own])
            places = np.where(has, has.cumsum() - 1, -1)
            head, own = self._head(key), [r for r in own if r.fields]
            parts.append(_SubheadRecords(head, list(records_for(head, own)), places, owns))
        return parts

    @property
    def supports(self) -> Support:
        """The media of any of its heads. `parts` gives each one's own limits."""
        tables = [table.head_settings for table in self.settings.others.values()]
        others = {medium for medium in MEDIA_KEYS if any(table.get(medium) for table in tables)}
        return replace(self.inner.supports, media=self.inner.supports.media | others)

    @property
    def precision(self) -> torch.dtype:
        used = {self._head(key).precision for key in self._others}
        return torch.float16 if torch.float16 in used else self.inner.precision

    def parts(self, records: Sequence[Record]) -> list[tuple[AnyHead, Sequence[Record]]]:
        return [each for part in self._split(records) for each in part.head.parts(part.records)]

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        fits = [Fit()] * len(records)
        for part in self._split(records):
            places = np.flatnonzero(part.place_of >= 0).tolist()
            for place, fit in zip(places, part.head.fits(part.records), strict=True):
                worst = min(fit.overlong, fits[place].overlong, key=_WORST_FIRST.index)
                fits[place] = Fit(fit.tokens + fits[place].tokens, worst)
        return fits

    def adopt(self, records: Sequence[Record]) -> None:
        for part in self._split(records):
            part.head.adopt(part.records)

    def prepare(self, records: Sequence[Record]) -> ByTypeInputs:
        parts = self._split(records)
        return ByTypeInputs(
            Layout(records), parts, [part.head.prepare(part.records) for part in parts]
        )

    def lengths(self, prepared: ByTypeInputs) -> Ints | None:
        found = [
            np.where(part.place_of >= 0, lengths[part.place_of], 0)
            for part, own in zip(prepared.parts, prepared.prepared, strict=True)
            if (lengths := part.head.lengths(own)) is not None
        ]
        return np.sum(found, axis=0) if found else None

    def forward(self, prepared: ByTypeInputs, records: Ints) -> Answers:
        if len(prepared.parts) == 1:
            return cast(Answers, prepared.parts[0].head(prepared.prepared[0], records))
        fields, each, rows = prepared.layout.fields(records), list[Answers](), []
        for part, own in zip(prepared.parts, prepared.prepared, strict=True):
            if len(places := part.place_of[records][part.place_of[records] >= 0]):
                each.append(part.head(own, places))
                rows.append(np.flatnonzero(part.owns[fields]))
        order, width = np.argsort(np.concatenate(rows)), max(a.mask.shape[1] for a in each)
        logits, masks = (
            torch.cat([pad(x, (0, width - x.shape[1])) for x in tables])[order]
            for tables in ([a.logits.float() for a in each], [a.mask for a in each])
        )
        defers = [
            logits.new_full((len(a.mask),), -torch.inf) if a.defer is None else a.defer.float()
            for a in each
        ]
        return Answers(logits, masks, torch.cat(defers)[order])

    def parameter_groups(self) -> list[ParameterGroup]:
        return self.inner.parameter_groups() + [
            replace(group, rate=group.rate * self.settings.others[key].rate)
            for key in self.settings.made
            for group in self._head(key).parameter_groups()
        ]

    def _pinned_table(self, key: str, table: QuestionHeadSettings) -> QuestionHeadSettings:
        """Spell out the settings and revisions of a head that may be made only after loading."""
        if key in self.settings.made:
            return table
        _, settings = storage.validate_head_settings(
            table.type, table.head_settings, f"[head.{key}]"
        )
        try:
            settings = _with_revisions(settings)
        except ModelError as error:
            warning = f"The model of [head.{key}] isn't pinned, so its answers may change. {error}"
            self.resources.on_event(Caution(warning, "unpinned_model"))
        return table.model_copy(update=settings.model_dump())

    def save(self, folder: Path) -> None:
        if not self._is_pinned:
            tables = {k: self._pinned_table(k, table) for k, table in self.settings.others.items()}
            self.settings = self.settings.model_copy(update={"others": tables})
            self._is_pinned = True
        for key in (INNER, *self.settings.made):
            storage.save_head(self._head(key), folder / key)

    @classmethod
    def load(cls, settings: ByTypeSettings, folder: Path, resources: Resources) -> Self:
        tables = {
            key: table.model_copy(
                update=storage.add_legacy_defaults(table.type, table.head_settings)
            )
            for key, table in settings.others.items()
        }
        head = super().load(settings.model_copy(update={"others": tables}), folder, resources)
        head._others.update(
            {key: storage.load_head(folder / key, resources) for key in settings.made}
        )
        return head


def create_head(name: str, values: Mapping[str, Any], origin: str, resources: Resources) -> AnyHead:
    """Make an untrained head from a `[head]` table, with any heads for other question types."""
    if name in _WRAPPERS:
        raise InputError(f"{origin}: the {name} head wraps others. {_WRAPPERS[name]}.")
    head_type, settings = storage.validate_head_settings(name, values, origin)
    head, (_, others) = head_type(settings, resources), split_head_settings(values, origin)
    return ByTypeHead(ByTypeSettings(others=others), resources, head) if others else head


def _with_revisions(value: Any) -> Any:
    """Pin every table, at any depth, that has the keys `backbone` and `revision`."""
    if isinstance(value, list):
        return list(map(_with_revisions, value))
    if not isinstance(value, Settings):
        return value
    keys = {key: _with_revisions(each) for key, each in value}
    if {"backbone", "revision"} <= keys.keys():
        keys["backbone"], keys["revision"] = backbones.pin_revision(
            keys["backbone"], keys["revision"]
        )
    return value.model_copy(update=keys)
