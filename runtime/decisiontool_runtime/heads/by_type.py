"""Routes each type of question to the head that answers it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from threading import Lock
from typing import NamedTuple

import numpy as np

from decisiontool_runtime.arrays import FieldLogits, Flags, Ints
from decisiontool_runtime.heads.scorer import Scorer
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.heads.wrapper_settings import INNER, ByTypeSettings
from decisiontool_runtime.heads.wrappers import WrapperScorer
from decisiontool_runtime.schema.layout import select_fields
from decisiontool_runtime.schema.records import Record

_WORST_FIRST = ("deferred", "truncated", "chunked", None)


class TypePart(NamedTuple):
    """The share of some records that one head answers."""

    key: str
    """The question type that names the head, or INNER."""
    records: Sequence[Record]
    """The records that have a field for this head, cut down to those fields."""
    indices: Ints
    """For each original record, its index in `records`, or -1 if it isn't there."""
    field_mask: Flags
    """For each original field, whether this head answers it."""


def split_by_type(records: Sequence[Record], routed: Collection[str]) -> list[TypePart]:
    """Divide the records' fields between the heads of the `routed` types and the inner head."""
    keys = [f.kind if f.kind in routed else INNER for r in records for f in r.fields]
    if len(distinct := sorted(set(keys))) == 1:
        return [TypePart(keys[0], records, np.arange(len(records)), np.ones(len(keys), np.bool_))]
    parts = []
    for key in distinct:
        mask = np.array(keys) == key
        subset, indices = select_fields(records, mask.tolist()), np.full(len(records), -1)
        indices[list(subset)] = np.arange(len(subset))
        parts.append(TypePart(key, list(subset.values()), indices, mask))
    return parts


def merge_fits(size: int, by_part: Iterable[tuple[TypePart, list[Fit]]]) -> list[Fit]:
    """Add up each record's tokens over the heads that read it, and keep the worst handling."""
    merged = [Fit()] * size
    for part, fits in by_part:
        for index, fit in zip(np.flatnonzero(part.indices >= 0).tolist(), fits, strict=True):
            worst = min(fit.overlong, merged[index].overlong, key=_WORST_FIRST.index)
            merged[index] = Fit(fit.tokens + merged[index].tokens, worst)
    return merged


class ByTypeScorer(WrapperScorer):
    """Loads each other head on first use, so its model is fetched only if it is needed."""

    name = "by-type"

    def __init__(
        self, inner: Scorer, settings: ByTypeSettings, load: Callable[[str], Scorer]
    ) -> None:
        super().__init__(inner)
        self._settings, self._load = settings, load
        self._scorers, self._lock = {INNER: inner}, Lock()

    def get_scorer(self, key: str) -> Scorer:
        if key not in self._scorers:
            with self._lock:
                if key not in self._scorers:
                    self._scorers[key] = self._load(key)
        return self._scorers[key]

    @cached_property
    def supports(self) -> Support:
        return self._settings.add_media(self.inner.supports)

    def parts(self, records: Sequence[Record]) -> list[tuple[Scorer, Sequence[Record]]]:
        split = split_by_type(records, self._settings.others)
        return [leaf for part in split for leaf in self.get_scorer(part.key).parts(part.records)]

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        split = split_by_type(records, self._settings.others)
        fits = [self.get_scorer(part.key).fits(part.records) for part in split]
        return (
            fits[0] if len(split) == 1 else merge_fits(len(records), zip(split, fits, strict=True))
        )

    def score(self, records: Sequence[Record]) -> FieldLogits:
        split = split_by_type(records, self._settings.others)
        answers = [self.get_scorer(part.key).score(part.records) for part in split]
        if len(split) == 1:
            return answers[0]
        joined = FieldLogits.create(
            len(split[0].field_mask), max(x.logits.shape[1] for x in answers)
        )
        for part, answer in zip(split, answers, strict=True):
            joined.fill(part.field_mask, answer)
        return joined
