"""Between the store's rows and the records that heads read."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar, cast

from decisiontool import provenance
from decisiontool.data import sources
from decisiontool.data.examples import Example
from decisiontool.errors import InputError
from decisiontool.schema.records import (
    DEFAULT_QUESTION,
    Content,
    Field,
    Kind,
    Option,
    Record,
    Structured,
    encoded,
    fields_of,
)
from decisiontool.schema.structured import pack, unpack
from decisiontool_store import content
from decisiontool_store.content import StoredOption, StoredQuestion
from decisiontool_store.gold import Gold
from decisiontool_store.interactions import Interaction
from decisiontool_store.names import fold
from decisiontool_store.sql import Db

if TYPE_CHECKING:
    from decisiontool.schema.questions import Question


def stored_question(
    kind: Kind, instructions: Content | None, options: Sequence[Option]
) -> StoredQuestion:
    descriptions = encoded([option.description for option in options])
    return StoredQuestion(kind, encoded(instructions), tuple(o.key for o in options), descriptions)


def stored_choice(names: Iterable[str]) -> StoredQuestion:
    return stored_question("choice", None, [Option(name, name) for name in names])


def gold_rows(examples: Iterable[Example]) -> list[Gold]:
    """Examples that have their options, as the store keeps them."""
    examples = list(examples)
    known: dict[tuple[object, ...], StoredQuestion] = {}
    cases = {(id(e.state), id(e.structured or None)): e for e in examples}
    texts = {key: pack(e.state, e.structured) for key, e in cases.items()}

    def asked(e: Example) -> StoredQuestion:
        # Descriptions may be objects, which can't be hashed. Rows that ask the same share them.
        key = (e.kind, encoded(e.instructions), e.options, id(e.descriptions))
        if key not in known:
            names = e.options or ()
            described = zip(names, e.descriptions or [None] * len(names), strict=True)
            options = [Option(name, name, text) for name, text in described]
            known[key] = stored_question(e.kind, e.instructions, options)
        return known[key]

    return [
        Gold(
            *(
                e.id,
                e.question,
                e.item,
                asked(e),
                texts[id(e.state), id(e.structured or None)],
                e.label,
            ),
            *(e.soft, e.source or None, e.language or None, next(iter(e.groups), None), e.meta),
            suggestion=e.suggestion,
        )
        for e in examples
    ]


def sha256_of_gold(rows: Iterable[Gold]) -> str:
    return provenance.sha256_of_rows(
        (r.id, r.question, r.label, r.asked.question_id, r.state, r.answer, *(r.soft_target or ()))
        + ((r.suggestion,) if r.suggestion else ())
        for r in rows
    )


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
    @property
    def suggestion(self) -> str | None: ...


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
        self._asked: dict[tuple[str, str], StoredQuestion] = {}
        self._fields: dict[tuple[str, str], dict[str, Field]] = {}
        self._menus: dict[tuple[object, ...], StoredQuestion] = {}
        self._heirs = {key: o.merged_into for key, o in self._current.items() if o.merged_into}

    @classmethod
    def of(cls, db: Db, log_id: int | None) -> "Catalogue":
        return cls(() if log_id is None else content.options(db, log_id))

    @property
    def stored_options(self) -> list[StoredOption]:
        return list(self._current.values())

    def _usual(self, question: str) -> list[StoredOption]:
        """Those of single requests count only where the log has no others."""
        own = [option for option in self._current.values() if option.question == question]
        usual = [option for option in own if option.usual] or own
        return list({fold(option.name): option for option in usual}.values())

    def names(self, question: str) -> list[str]:
        """The log's own options, as they are today."""
        return [option.name for option in self._usual(question) if not option.is_gone]

    def ids(self, question: str) -> list[str]:
        """All that the log has ever had as its own."""
        return [option.option_id for option in self._usual(question)]

    def aliases(self, question: str) -> dict[str, str]:
        """The id for each folded name, past or present, of an option that has been renamed."""
        own = (o for o in self._current.values() if o.question == question and o.former_names)
        return {fold(name): option.option_id for option in own for name in option.names}

    def get(self, question: str, name: str) -> StoredOption | None:
        key = self._keys.get((question, name)) or self._keys.get((question, fold(name)), name)
        return self._current.get((question, key))

    def name(self, question: str, key: str) -> str:
        return self._current[question, key].name if (question, key) in self._current else key

    def current_names(self, question: str, name: str) -> list[str]:
        """Today's name of the option that `name` means, then that of any it was merged into."""
        known = self.get(question, name)
        keys = (known.option_id, known.merged_into) if known else ()
        return [self.name(question, key) for key in keys if key]

    def is_gone(self, question: str, key: str) -> bool:
        return (question, key) in self._current and self._current[question, key].is_gone

    def spellings(self, question: str = DEFAULT_QUESTION) -> dict[str, str]:
        """For each folded name that the log knows, the id of the option that it now means."""
        own = (option for option in self._current.values() if option.question == question)
        ordered = sorted(own, key=lambda option: option.usual)
        return {fold(name): o.merged_into or o.option_id for o in ordered for name in o.names}

    def respelled(self, examples: list[Example]) -> list[Example]:
        """With each option under the log's own id, so that what is learned carries over."""
        own = self.spellings()
        return sources.respelled(examples, own) if own else examples

    def current(self, row: Interaction) -> Interaction:
        """With merged options as one, and offered any of the log's options that it names."""
        asked, question = row.asked, row.question
        named = (row.action, row.correction, row.recommendation, row.suggestion)
        if asked.kind != "choice":
            return row
        if not self._heirs and all(key is None or key in asked.option_ids for key in named[:2]):
            return row
        heirs = (key and self._heirs.get((question, key), key) for key in named)
        action, correction, pick, suggestion = heirs
        late = [k for k in (action, correction) if k and (question, k) in self._current]
        if (key := (question, asked.question_id, *late)) not in self._menus:
            self._menus[key] = self._menu(question, asked, late)
        joined = sum(self._heirs.get((question, k), k) == action for k in asked.option_ids) > 1
        return row._replace(
            asked=self._menus[key],
            action=action,
            correction=correction,
            recommendation=pick,
            suggestion=suggestion,
            # The chance of taking any of the merged options was never logged.
            propensity=None if joined and row.propensity != 1 else row.propensity,
        )

    def _menu(self, question: str, asked: StoredQuestion, late: Sequence[str]) -> StoredQuestion:
        described = dict(zip(asked.option_ids, json.loads(asked.descriptions), strict=True))
        keys = (self._heirs.get((question, key), key) for key in (*asked.option_ids, *late))
        options = [Option(key, key, described.get(key)) for key in dict.fromkeys(keys)]
        made = stored_question("choice", json.loads(asked.instructions), options)
        return self._menus.setdefault((made.question_id,), made)

    def stored(
        self, question: str, kind: Kind, instructions: Content | None, options: Sequence[Option]
    ) -> StoredQuestion:
        """A question as a user wrote it, with each option under the id that the log knows it by."""
        if kind in ("choice", "independent"):
            keys = [self.key(question, option.name) for option in options]
            if len(set(keys)) < len({fold(option.name) for option in options}):
                twice = self.name(question, max(keys, key=keys.count))
                raise InputError(f"{twice} is listed twice, once under a former name")
            if len(set(keys)) == len(keys):
                options = [replace(o, key=key) for o, key in zip(options, keys, strict=True)]
        return stored_question(kind, instructions, options)

    def stored_question(self, name: str, question: "Question") -> StoredQuestion:
        """The same for a request's question. Most requests repeat one, so it is remembered."""
        key = (name, question.model_dump_json())
        if key not in self._asked:
            options = question.options()
            for folded in map(fold, question.names()):
                # A head knows an option under any question, but only as it was first spelt.
                if (own := self._own_by_name.get(folded)) and fold(own.option_id) == folded:
                    self._keys.setdefault((name, folded), own.option_id)
            self._asked[key] = self.stored(name, question.type, question.instructions, options)
        return self._asked[key]

    def likely_meant(self, name: str, question: "Question") -> str | None:
        """The log's own question that has most of these options, if that has another name."""
        if name in self._own_questions or question.type not in ("choice", "independent"):
            return None
        known = (self._own_by_name.get(fold(each)) for each in question.names())
        owners = Counter(own.question for own in known if own).most_common(1)
        return next((own for own, count in owners if 2 * count > len(question.names())), None)

    @cached_property
    def _own_by_name(self) -> dict[str, StoredOption]:
        return {fold(name): o for o in self._current.values() if o.usual for name in o.names}

    @cached_property
    def _own_questions(self) -> set[str]:
        return {option.question for option in self._current.values() if option.usual}

    def trim(self, most: int) -> None:
        """Forget what was remembered, so that an endless stream of new questions needs no more."""
        if len(self._fields) > most:
            self._fields.clear()
            self._asked.clear()
        if len(self._keys) > 2 * len(self._current) + 100 * most:
            del self._keys

    def key(self, question: str, name: str) -> str:
        """The id of the option that has this name, in any case. A new option's is its name."""
        return self._keys.get((question, name)) or self._keys.setdefault(
            (question, fold(name)), name
        )

    @cached_property
    def _keys(self) -> dict[tuple[str, str], str]:
        options = self._current.values()
        folded = {(o.question, fold(name)): o.option_id for o in options for name in o.names}
        return folded | {(o.question, o.name): o.option_id for o in options}

    def options(self, question: str, asked: StoredQuestion) -> list[Option]:
        gone = [
            (heir, self._option(question, key, None))
            for (own, key), heir in self._heirs.items()
            if own == question and key not in asked.option_ids and asked.kind == "choice"
        ]
        return [
            self._option(question, key, text, tuple(each for heir, each in gone if heir == key))
            for key, text in zip(asked.option_ids, json.loads(asked.descriptions), strict=True)
        ]

    def _option(
        self, question: str, key: str, text: Content | None, absorbed: tuple[Option, ...] = ()
    ) -> Option:
        now = self._current.get((question, key))
        if text is None and now is not None and now.description is not None:
            text = json.loads(now.description)
        return Option(key, key if now is None else now.name, text, absorbed)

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
        records = [self.record(members, *unpack(state)) for (_, state), members in groups.items()]
        return Grouped(records, [row for members in groups.values() for row in members])

    def record(self, rows: Sequence[FieldRow], state: Content, structured: Structured) -> Record:
        """The record whose fields these rows are."""
        suggested = {(r.question, r.label): r.suggestion for r in rows if r.suggestion is not None}
        return Record(rows[0].id, state, tuple(map(self.field, rows)), structured, suggested)
