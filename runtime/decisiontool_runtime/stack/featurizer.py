"""Converts records to the features that the experts read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool_runtime.arrays import Matrix
from decisiontool_runtime.schema.records import Record, Structured, as_text
from decisiontool_runtime.stack.features import SparseRows, StateFeatures
from decisiontool_runtime.stack.structured_fields import StructuredEncoder, list_categories
from decisiontool_runtime.stack.tfidf import TfidfVocabulary, count_terms

# The vocabulary shrinks as options grow, so that a head stays under about 20 MB.
_MAX_WORD_WEIGHTS = 1_500_000
_VOCABULARY_SIZES = (3000, 40_000)
_COUNTED_REPEATS = (5, 6)
_MAX_CATEGORY_CHARACTERS = 40


@dataclass(frozen=True)
class Featurizer:
    vocabulary: TfidfVocabulary
    schema: StructuredEncoder

    @classmethod
    def fit(
        cls, records: Sequence[Record], embeddings: Matrix, options: int
    ) -> tuple["Featurizer", StateFeatures]:
        """Return a fitted featurizer and the records' features. `options` counts all columns."""
        counts, fields = _extract(records)
        size = int(np.clip(_MAX_WORD_WEIGHTS // max(options, 1), *_VOCABULARY_SIZES))
        rows = _select_counted_rows(records)
        fitted = cls(
            TfidfVocabulary.fit(counts[np.array(rows)], size),
            StructuredEncoder.fit([fields[i] for i in rows]),
        )
        return fitted, fitted._features(embeddings, counts, fields)

    def transform(self, records: Sequence[Record], embeddings: Matrix) -> StateFeatures:
        return self._features(embeddings, *_extract(records))

    def _features(
        self, embeddings: Matrix, counts: SparseRows, fields: Sequence[Structured]
    ) -> StateFeatures:
        words, table = self.vocabulary.transform(counts), self.schema.transform(fields)
        return StateFeatures(embeddings, words, table)


def _select_counted_rows(records: Sequence[Record]) -> list[int]:
    """Return the rows that decide which terms are common enough to keep.

    A text that was pasted twice counts once, so that its words stay out of the head. A text that
    keeps recurring, such as a form's stock phrase, counts a few times, so that the head can recall
    it.
    """
    seen: Counter[tuple[object, ...]] = Counter()
    rows = []
    for index, record in enumerate(records):
        seen[key := (as_text(record.state), *record.structured.items())] += 1
        if seen[key] == 1 or seen[key] in _COUNTED_REPEATS:
            rows.append(index)
    return rows


def _extract(records: Sequence[Record]) -> tuple[SparseRows, list[Structured]]:
    """Return the records' term counts and their structured fields."""
    fields = list(map(_extract_fields, records))
    texts = [as_text(record.state) for record in records]
    return count_terms(texts, list(map(list_categories, fields))), fields


def _extract_fields(record: Record) -> Structured:
    """Return a record's fields, plus the top-level numbers and short strings of a JSON state."""
    if not isinstance(record.state, dict):
        return record.structured
    return {
        name: value
        for name, value in record.state.items()
        if isinstance(value, int | float)
        or (isinstance(value, str) and len(value) <= _MAX_CATEGORY_CHARACTERS)
    } | dict(record.structured)
