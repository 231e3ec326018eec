"""Matches a field to the model of its question, and its options to that model's columns."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decisiontool_runtime.arrays import NO_OPTION, Ints
from decisiontool_runtime.schema.distinct import deduplicate_fields
from decisiontool_runtime.schema.records import Field, Record, encode_json


@dataclass(frozen=True)
class QuestionKey:
    """The identity of a question, which doesn't depend on which of its options a row offers."""

    name: str
    subject: str
    """A hash of the question's type and label, and of its wording if it is a noul or a score."""
    instructions: str
    """A hash of the instructions."""

    @classmethod
    def from_field(cls, field: Field) -> "QuestionKey":
        subject: list[object] = [field.kind, field.label and field.label.key]
        if field.kind in ("noul", "score"):
            # Every scale has a level 0 and every noul a yes. Only their wording tells them apart.
            subject += [field.instructions, [option.description for option in field.options]]
        return cls(field.question, _digest(subject), _digest(field.instructions))


def _digest(value: object) -> str:
    return hashlib.sha256(encode_json(value).encode(errors="replace")).hexdigest()[:16]


_NO_INSTRUCTIONS = _digest(None)


@dataclass(frozen=True)
class StackQuestion:
    key: QuestionKey
    options: Sequence[str | None]
    """The key of each column's option, or None for one that is to be answered from its name."""

    @cached_property
    def column_by_option(self) -> dict[str, int]:
        return {key: column for column, key in enumerate(self.options) if key is not None}


def find_question(questions: Sequence[StackQuestion], field: Field) -> int | None:
    """Return the index of the trained question that this field asks, or None.

    The question must share an option with the field, and have the same instructions or the same
    name. If either has no instructions, as in a log from a spreadsheet, the options alone decide.
    """
    key, ranks = QuestionKey.from_field(field), {}
    for index, trained in enumerate(questions):
        same = (trained.key.instructions == key.instructions, trained.key.name == key.name)
        if trained.key.subject != key.subject:
            continue
        shared = len(trained.column_by_option.keys() & field.keys)
        unworded = _NO_INSTRUCTIONS in (key.instructions, trained.key.instructions)
        if shared and (any(same) or unworded):
            ranks[index] = (*same, shared)
    return max(ranks, key=ranks.__getitem__, default=None)


class FieldIndex:
    """An index of some records' fields, in order.

    Rows of a log share Field objects, so most work is done once for each distinct field.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        self.distinct, self.distinct_index = deduplicate_fields(records)
        sizes = [len(record.fields) for record in records]
        self.record_index: Ints = np.repeat(np.arange(len(records)), sizes)

    def rows(self, distinct: Sequence[int]) -> Ints:
        """Return the positions of all the fields that equal one of these distinct fields."""
        return np.flatnonzero(np.isin(self.distinct_index, distinct))

    def columns(self, question: StackQuestion, rows: Ints) -> Ints:
        """Return [rows, width]: the question's column for each offered option, or NO_OPTION."""
        used, inverse = np.unique(self.distinct_index[rows], return_inverse=True)
        option_lists = [self.distinct[index].keys for index in used]
        table = np.full((len(option_lists), max(map(len, option_lists))), NO_OPTION)
        for row, keys in zip(table, option_lists, strict=True):
            row[: len(keys)] = [question.column_by_option.get(key, NO_OPTION) for key in keys]
        return table[inverse]
