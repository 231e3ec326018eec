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
    build_fields,
    encode_json,
)
from decisiontool.schema.stored_states import pack_state, unpack_state
from decisiontool_store import content
from decisiontool_store.content import StoredOption, StoredQuestion
from decisiontool_store.gold import GoldLabel
from decisiontool_store.interactions import Interaction
from decisiontool_store.names import normalise_name
from decisiontool_store.sql import Db

if TYPE_CHECKING:
    from decisiontool.schema.questions import Question


def make_stored_question(
    kind: Kind, instructions: Content | None, options: Sequence[Option]
) -> StoredQuestion:
    descriptions = encode_json([option.description for option in options])
    return StoredQuestion(
        kind, encode_json(instructions), tuple(o.key for o in options), descriptions
    )


def make_stored_choice(names: Iterable[str]) -> StoredQuestion:
    return make_stored_question("choice", None, [Option(name, name) for name in names])


def make_gold_labels(examples: Iterable[Example]) -> list[GoldLabel]:
    """Examples that have their options, as the store keeps them."""
    examples = list(examples)
    known: dict[tuple[object, ...], StoredQuestion] = {}
    cases = {(id(e.state), id(e.structured or None)): e for e in examples}
    texts = {key: pack_state(e.state, e.structured) for key, e in cases.items()}

    def asked(e: Example) -> StoredQuestion:
        # Descriptions may be objects, which can't be hashed. Rows that ask the same share them.
        key = (e.kind, encode_json(e.instructions), e.options, id(e.descriptions))
        if key not in known:
            names = e.options or ()
            described = zip(names, e.descriptions or [None] * len(names), strict=True)
            options = [Option(name, name, text) for name, text in described]
            known[key] = make_stored_question(e.kind, e.instructions, options)
        return known[key]

    return [
        GoldLabel(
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


def hash_gold_labels(rows: Iterable[GoldLabel]) -> str:
    return provenance.hash_rows(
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


class GroupedRows(NamedTuple, Generic[R]):
    records: list[Record]
    rows: list[R]
    """One for each of the records' fields, in their order."""

    @property
    def fields(self) -> list[Field]:
        return [field for record in self.records for field in record.fields]


class OptionCatalog:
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
    def load(cls, db: Db, log_id: int | None) -> "OptionCatalog":
        return cls(() if log_id is None else content.read_options(db, log_id))

    @property
    def stored_options(self) -> list[StoredOption]:
        return list(self._current.values())

    def _usual(self, question: str) -> list[StoredOption]:
        """Those of single requests count only where the log has no others."""
        own = [option for option in self._current.values() if option.question == question]
        usual = [option for option in own if option.usual] or own
        return list({normalise_name(option.name): option for option in usual}.values())

    def list_active_names(self, question: str) -> list[str]:
        """The log's own options, as they are today."""
        return [option.name for option in self._usual(question) if not option.is_gone]

    def list_option_ids(self, question: str) -> list[str]:
        """All that the log has ever had as its own."""
        return [option.option_id for option in self._usual(question)]

    def get_aliases(self, question: str) -> dict[str, str]:
        """The id for each folded name, past or present, of an option that has been renamed."""
        own = (o for o in self._current.values() if o.question == question and o.former_names)
        return {normalise_name(name): option.option_id for option in own for name in option.names}

    def find_option(self, question: str, name: str) -> StoredOption | None:
        key = self._keys.get((question, name)) or self._keys.get(
            (question, normalise_name(name)), name
        )
        return self._current.get((question, key))

    def get_name(self, question: str, key: str) -> str:
        return self._current[question, key].name if (question, key) in self._current else key

    def resolve_names(self, question: str, name: str) -> list[str]:
        """Today's name of the option that `name` means, then that of any it was merged into."""
        known = self.find_option(question, name)
        keys = (known.option_id, known.merged_into) if known else ()
        return [self.get_name(question, key) for key in keys if key]

    def is_gone(self, question: str, key: str) -> bool:
        return (question, key) in self._current and self._current[question, key].is_gone

    def get_ids_by_name(self, question: str = DEFAULT_QUESTION) -> dict[str, str]:
        """For each folded name that the log knows, the id of the option that it now means."""
        own = (option for option in self._current.values() if option.question == question)
        ordered = sorted(own, key=lambda option: option.usual)
        return {
            normalise_name(name): o.merged_into or o.option_id for o in ordered for name in o.names
        }

    def remap_examples(self, examples: list[Example]) -> list[Example]:
        """With each option under the log's own id, so that what is learned carries over."""
        own = self.get_ids_by_name()
        return sources.respell_labels(examples, own) if own else examples

    def remap_interaction(self, row: Interaction) -> Interaction:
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
        made = make_stored_question("choice", json.loads(asked.instructions), options)
        return self._menus.setdefault((made.question_id,), made)

    def encode_question(
        self, question: str, kind: Kind, instructions: Content | None, options: Sequence[Option]
    ) -> StoredQuestion:
        """A question as a user wrote it, with each option under the id that the log knows it by."""
        if kind in ("choice", "independent"):
            keys = [self.resolve_id(question, option.name) for option in options]
            if len(set(keys)) < len({normalise_name(option.name) for option in options}):
                twice = self.get_name(question, max(keys, key=keys.count))
                raise InputError(f"{twice} is listed twice, once under a former name")
            if len(set(keys)) == len(keys):
                options = [replace(o, key=key) for o, key in zip(options, keys, strict=True)]
        return make_stored_question(kind, instructions, options)

    def encode_request_question(self, name: str, question: "Question") -> StoredQuestion:
        """The same for a request's question. Most requests repeat one, so it is remembered."""
        key = (name, question.model_dump_json())
        if key not in self._asked:
            options = question.options()
            for folded in map(normalise_name, question.names()):
                # A head knows an option under any question, but only as it was first spelt.
                if (own := self._own_by_name.get(folded)) and normalise_name(
                    own.option_id
                ) == folded:
                    self._keys.setdefault((name, folded), own.option_id)
            self._asked[key] = self.encode_question(
                name, question.type, question.instructions, options
            )
        return self._asked[key]

    def find_similar_question(self, name: str, question: "Question") -> str | None:
        """The log's own question that has most of these options, if that has another name."""
        if name in self._own_questions or question.type not in ("choice", "independent"):
            return None
        known = (self._own_by_name.get(normalise_name(each)) for each in question.names())
        owners = Counter(own.question for own in known if own).most_common(1)
        return next((own for own, count in owners if 2 * count > len(question.names())), None)

    @cached_property
    def _own_by_name(self) -> dict[str, StoredOption]:
        return {
            normalise_name(name): o for o in self._current.values() if o.usual for name in o.names
        }

    @cached_property
    def _own_questions(self) -> set[str]:
        return {option.question for option in self._current.values() if option.usual}

    def trim_caches(self, most: int) -> None:
        """Forget what was remembered, so that an endless stream of new questions needs no more."""
        if len(self._fields) > most:
            self._fields.clear()
            self._asked.clear()
        if len(self._keys) > 2 * len(self._current) + 100 * most:
            del self._keys

    def resolve_id(self, question: str, name: str) -> str:
        """The id of the option that has this name, in any case. A new option's is its name."""
        return self._keys.get((question, name)) or self._keys.setdefault(
            (question, normalise_name(name)), name
        )

    @cached_property
    def _keys(self) -> dict[tuple[str, str], str]:
        options = self._current.values()
        folded = {
            (o.question, normalise_name(name)): o.option_id for o in options for name in o.names
        }
        return folded | {(o.question, o.name): o.option_id for o in options}

    def build_options(self, question: str, asked: StoredQuestion) -> list[Option]:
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

    def build_field(self, row: FieldRow) -> Field:
        key = (row.question, row.asked.question_id)
        if key not in self._fields:
            fields = build_fields(
                row.question,
                cast(Kind, row.asked.kind),
                json.loads(row.asked.instructions),
                self.build_options(row.question, row.asked),
            )
            self._fields[key] = {"" if f.label is None else f.label.key: f for f in fields}
        return self._fields[key][row.label]

    def group_rows(self, rows: Iterable[R]) -> GroupedRows[R]:
        """Rows that share an id and a state become one record, where the first of them stood."""
        groups: dict[tuple[str, str], list[R]] = {}
        for row in rows:
            groups.setdefault((row.id, row.state), []).append(row)
        records = [
            self.build_record(members, *unpack_state(state))
            for (_, state), members in groups.items()
        ]
        return GroupedRows(records, [row for members in groups.values() for row in members])

    def build_record(
        self, rows: Sequence[FieldRow], state: Content, structured: Structured
    ) -> Record:
        """The record whose fields these rows are."""
        suggested = {(r.question, r.label): r.suggestion for r in rows if r.suggestion is not None}
        return Record(rows[0].id, state, tuple(map(self.build_field, rows)), structured, suggested)
