"""Between the store's rows and the records that heads read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Generic, NamedTuple, Protocol, TypeVar, cast

from decisiontool.data.labelled import Example
from decisiontool.schema.records import (
    DEFAULT_QUESTION,
    Content,
    Field,
    Kind,
    Option,
    Record,
    fields_of,
)
from decisiontool_store import content
from decisiontool_store.connection import Db
from decisiontool_store.content import StoredOption, StoredQuestion
from decisiontool_store.gold import Gold


def encoded(value: object) -> str:
    """JSON as the store keeps it. Key order is kept, because heads read it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def stored_question(
    kind: Kind, instructions: Content | None, options: Sequence[Option]
) -> StoredQuestion:
    descriptions = encoded([option.description for option in options])
    return StoredQuestion(kind, encoded(instructions), tuple(o.key for o in options), descriptions)


def stored_choice(names: Iterable[str]) -> StoredQuestion:
    return stored_question("choice", None, [Option(name, name) for name in names])


def gold_rows(examples: Iterable[Example]) -> list[Gold]:
    """Examples that have their options, as the store keeps them."""
    asked = cache(stored_choice)
    return [
        Gold(e.id, DEFAULT_QUESTION, "", asked(e.options), encoded(e.state), e.label)
        for e in examples
    ]


class FieldRow(Protocol):
    """An interaction or a gold label: one field of one record."""

    @property
    def id(self) -> str: ...
    @property
    def question(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def asked(self) -> StoredQuestion: ...
    @property
    def state(self) -> str: ...


R = TypeVar("R", bound=FieldRow)


class Grouped(NamedTuple, Generic[R]):
    records: list[Record]
    rows: list[R]
    """One for each of the records' fields, in their order."""

    @property
    def fields(self) -> list[Field]:
        return [field for record in self.records for field in record.fields]


class Catalogue:
    """Reads stored questions with the names and descriptions that their options have now."""

    def __init__(self, options: Iterable[StoredOption] = ()) -> None:
        self._current: Mapping[tuple[str, str], StoredOption] = {
            (option.question, option.option_id): option for option in options
        }
        self._fields: dict[tuple[str, str], dict[str, Field]] = {}

    @classmethod
    def of(cls, db: Db, log_id: int | None) -> "Catalogue":
        return cls(() if log_id is None else content.options(db, log_id))

    def names(self, question: str) -> list[str]:
        return [option.name for option in self._current.values() if option.question == question]

    def options(self, question: str, asked: StoredQuestion) -> list[Option]:
        options = []
        for key, description in zip(asked.option_ids, json.loads(asked.descriptions), strict=True):
            now = self._current.get((question, key))
            if now is not None and now.description is not None:
                description = json.loads(now.description)
            options.append(Option(key, key if now is None else now.name, description))
        return options

    def field(self, row: FieldRow) -> Field:
        key = (row.question, row.asked.question_id)
        if key not in self._fields:
            fields = fields_of(
                row.question,
                cast(Kind, row.asked.kind),
                json.loads(row.asked.instructions),
                self.options(row.question, row.asked),
            )
            self._fields[key] = {"" if f.label is None else f.label.key: f for f in fields}
        return self._fields[key][row.label]

    def group(self, rows: Iterable[R]) -> Grouped[R]:
        """Rows that share an id and a state become one record, where the first of them stood."""
        groups: dict[tuple[str, str], list[R]] = {}
        for row in rows:
            groups.setdefault((row.id, row.state), []).append(row)
        records = [
            Record(record_id, json.loads(state), tuple(map(self.field, members)))
            for (record_id, state), members in groups.items()
        ]
        return Grouped(records, [row for members in groups.values() for row in members])
