"""Computes the answers of the head that the learner `auto` trains."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from itertools import groupby

import numpy as np

from decisiontool_runtime.arrays import FieldLogits, Matrix
from decisiontool_runtime.heads.scorer import Scorer, inline_structured
from decisiontool_runtime.heads.support import Support
from decisiontool_runtime.heads.wrapper_settings import StackedSettings
from decisiontool_runtime.heads.wrappers import WrapperScorer
from decisiontool_runtime.schema.distinct import deduplicate_fields
from decisiontool_runtime.schema.records import Field, Record
from decisiontool_runtime.stack.bundle import StackBundle

ENCODER, ADAPTED = "encoder", "adapted"


class StackedScorer(WrapperScorer):
    """Feeds the inner head's logits and the states' embeddings to a stack of models.

    If the head was trained further by gradient, `adapted` is the trained copy of the inner head.
    The difference between the two heads' logits is then added to the stack's.
    """

    name = "stacked"

    def __init__(
        self,
        inner: Scorer,
        settings: StackedSettings,
        bundle: StackBundle,
        encoder: Scorer | None = None,
        adapted: Scorer | None = None,
        fold: int | None = None,
    ) -> None:
        super().__init__(inner)
        self._settings, self._bundle = settings, bundle
        self._encoder, self._adapted = encoder, adapted
        self._supports = replace(inner.supports, structured=True)
        self._fold = fold

    @property
    def supports(self) -> Support:
        return self._supports

    @property
    def calibration_status(self) -> str:
        return self._settings.status

    def without_fold(self, fold: int) -> Scorer:
        scorer = copy(self)
        scorer._fold = fold
        if self._settings.inner_has_folds:
            scorer.inner = self.inner.without_fold(fold)
        return scorer

    def embed(self, records: Sequence[Record]) -> Matrix:
        return (self._encoder or self.inner).embed(strip_side_inputs(records))

    def score_stack(self, records: Sequence[Record]) -> tuple[FieldLogits, Matrix]:
        """Return the stack's answers, and the inner head's logits that `adapted` started from."""
        is_stacked = None if self._settings.inner_reads_fields else self._bundle.has_question
        base, defer, _ = self.inner.score(adapt_for_base_head(records, is_stacked))
        embeddings = self.embed(records)
        logits = self._bundle.logits(records, embeddings, base, self._fold)
        scores = self._bundle.familiarity(records, embeddings, self._fold)
        scores = np.full(len(records), np.nan) if scores is None else scores
        familiarity = np.repeat(scores, [len(record.fields) for record in records])
        inlined = inline_structured(self.inner.supports, records)
        if self._settings.adapted and inlined is not records:
            base = self.inner.score(inlined).logits
        return FieldLogits(logits, defer, familiarity), base

    def score(self, records: Sequence[Record]) -> FieldLogits:
        stack, base = self.score_stack(records)
        if self._adapted is None:
            return stack
        adapted = self._adapted.score(records)
        shift = np.subtract(stack.logits, base, out=np.zeros_like(base), where=base > -np.inf)
        return FieldLogits(adapted.logits + shift, adapted.defer, stack.familiarity)


def strip_side_inputs(records: Sequence[Record]) -> Sequence[Record]:
    """Return the records without their structured inputs and suggestions."""
    if not any(record.structured or record.suggestions for record in records):
        return records
    return [Record(record.id, record.state, record.fields) for record in records]


def adapt_for_base_head(
    records: Sequence[Record], is_stacked: Callable[[Field], bool] | None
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
    return [
        Record(record.id, record.state, tuple(fields), {} if hide else record.structured)
        for record in records
        for hide, fields in groupby(record.fields, lambda field: stacked[id(field)])
    ]
