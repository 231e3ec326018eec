"""Which model answers a field, and where the field's options lie among that model's columns."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decisiontool.schema.distinct import deduplicate_fields
from decisiontool.schema.records import Field, Record, encode_json
from decisiontool.stacking.arrays import NO_OPTION
from decisiontool.stats.scores import Ints


@dataclass(frozen=True)
class QuestionKey:
    """What tells one question from another, whichever of its options a row offers."""

    name: str
    subject: str
    """A hash of the type, with the label or the wording without which options mean nothing."""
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
    """The place of the trained question that this field asks, if there is one.

    It must share an option with the field, and have the same instructions or the same name. Where
    either side has no instructions, as in a log from a spreadsheet, the options alone decide.
    """
    key, ranks = QuestionKey.from_field(field), {}
    for place, each in enumerate(questions):
        same = (each.key.instructions == key.instructions, each.key.name == key.name)
        shared = (
            len(each.column_by_option.keys() & field.keys) if each.key.subject == key.subject else 0
        )
        if shared and (any(same) or _NO_INSTRUCTIONS in (key.instructions, each.key.instructions)):
            ranks[place] = (*same, shared)
    return max(ranks, key=ranks.__getitem__, default=None)


class FieldIndex:
    """The fields of some records, in order. Rows of a log share Field objects, so most work is done
    once for each distinct one."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.distinct, self.distinct_index = deduplicate_fields(records)
        self.record_index: Ints = np.repeat(
            np.arange(len(records)), [len(r.fields) for r in records]
        )

    def rows(self, distinct: Sequence[int]) -> Ints:
        """The positions of all the fields that are one of these distinct ones."""
        return np.flatnonzero(np.isin(self.distinct_index, distinct))

    def columns(self, question: StackQuestion, rows: Ints) -> Ints:
        """[rows, width]: the question's column for each option of these fields, or NO_OPTION."""
        used, places = np.unique(self.distinct_index[rows], return_inverse=True)
        menus = [self.distinct[each].keys for each in used]
        table = np.full((len(menus), max(map(len, menus))), NO_OPTION)
        for row, keys in zip(table, menus, strict=True):
            row[: len(keys)] = [question.column_by_option.get(key, NO_OPTION) for key in keys]
        return table[places]
