"""Resolves the option names in a request to a log's options, and builds the record for a head."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol, cast

from decisiontool_runtime import limits
from decisiontool_runtime.errors import InputError
from decisiontool_runtime.names import normalise_name
from decisiontool_runtime.schema.questions import Choice, Question, build_choice
from decisiontool_runtime.schema.records import (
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
from decisiontool_runtime.schema.stored_options import StoredOption, StoredQuestion

_MAX_CACHED_CHARACTERS = 1_000_000


def make_stored_question(
    kind: Kind, instructions: Content | None, options: Sequence[Option]
) -> StoredQuestion:
    descriptions = encode_json([option.description for option in options])
    return StoredQuestion(
        kind, encode_json(instructions), tuple(o.key for o in options), descriptions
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


class OptionResolver:
    """Reads questions with the names and descriptions that their options have now.

    Several threads may build requests at once. Each cache is read in one step, since another thread
    may clear it at any time.
    """

    def __init__(self, options: Iterable[StoredOption] = ()) -> None:
        self._options: Mapping[tuple[str, str], StoredOption] = {
            (option.question, option.option_id): option for option in options
        }
        self._request_questions: dict[tuple[str, str], StoredQuestion] = {}
        self._fields: dict[tuple[str, str], dict[str, Field]] = {}
        self._last_question: tuple[str, Question, StoredQuestion] | None = None
        self._cached_characters = 0
        self._merges = {key: o.merged_into for key, o in self._options.items() if o.merged_into}

    @property
    def stored_options(self) -> list[StoredOption]:
        return list(self._options.values())

    def _list_usual_options(self, question: str) -> list[StoredOption]:
        """Return the log's own options, or if it has none, those that single requests offered."""
        options = [option for option in self._options.values() if option.question == question]
        usual = [option for option in options if option.usual] or options
        return list({normalise_name(option.name): option for option in usual}.values())

    def list_active_names(self, question: str) -> list[str]:
        """Return the current names of the log's own options, except retired and merged ones."""
        return [option.name for option in self._list_usual_options(question) if not option.is_gone]

    @cached_property
    def default_choice(self) -> Choice | None:
        """The question for a request without options, or None if the log has none or too many."""
        names = self.list_active_names(DEFAULT_QUESTION)
        return build_choice(names) if 0 < len(names) <= limits.OPTIONS_PER_QUESTION else None

    def find_option(self, question: str, name: str) -> StoredOption | None:
        """Return the option that has or once had this name, however it is capitalised."""
        ids = self._ids
        key = ids.get((question, name)) or ids.get((question, normalise_name(name)), name)
        return self._options.get((question, key))

    def get_name(self, question: str, key: str) -> str:
        return self._options[question, key].name if (question, key) in self._options else key

    def resolve_names(self, question: str, name: str) -> list[str]:
        """Return the named option's current name, then that of the option it was merged into."""
        option = self.find_option(question, name)
        keys = (option.option_id, option.merged_into) if option else ()
        return [self.get_name(question, key) for key in keys if key]

    def is_gone(self, question: str, key: str) -> bool:
        return (question, key) in self._options and self._options[question, key].is_gone

    def flag_gone(self, question: str, keys: Sequence[str]) -> list[bool]:
        """Return `is_gone` of each key. This is quick for a question that has lost no option."""
        gone = self._gone_keys.get(question)
        return [key in gone for key in keys] if gone else [False] * len(keys)

    @cached_property
    def _gone_keys(self) -> dict[str, set[str]]:
        gone: dict[str, set[str]] = {}
        for option in self._options.values():
            if option.is_gone:
                gone.setdefault(option.question, set()).add(option.option_id)
        return gone

    def encode_question(
        self, question: str, kind: Kind, instructions: Content | None, options: Sequence[Option]
    ) -> StoredQuestion:
        """Convert a user's question for the store, giving each option the log's id for it."""
        if kind in ("choice", "independent"):
            keys = [self.resolve_id(question, option.name) for option in options]
            if len(set(keys)) < len({normalise_name(option.name) for option in options}):
                repeated = self.get_name(question, max(keys, key=keys.count))
                raise InputError(f"{repeated} is listed twice, once under a former name")
            if len(set(keys)) == len(keys):
                options = [replace(o, key=key) for o, key in zip(options, keys, strict=True)]
        return make_stored_question(kind, instructions, options)

    def encode_request_question(self, name: str, question: Question) -> StoredQuestion:
        """Encode a request's question. The result is cached, since most requests repeat one."""
        last = self._last_question
        if last is not None and last[0] == name and last[1] is question:
            return last[2]  # The requests of a batch often share one object.
        key = (name, question.model_dump_json())
        if (stored := self._request_questions.get(key)) is None:
            for folded in map(normalise_name, question.names()):
                # A head recognises an option under any question, but only by its first spelling.
                option = self._usual_by_name.get(folded)
                if option and normalise_name(option.option_id) == folded:
                    self._ids.setdefault((name, folded), option.option_id)
            self._cached_characters += len(name) + len(key[1])
            stored = self._request_questions[key] = self.encode_question(
                name, question.type, question.instructions, question.options()
            )
        self._last_question = name, question, stored
        return stored

    def find_similar_question(self, name: str, question: Question) -> str | None:
        """If the log has no question `name`, return one that has most of the same options."""
        if name in self._usual_questions or question.type not in ("choice", "independent"):
            return None
        options = map(self._usual_by_name.get, map(normalise_name, question.names()))
        owners = Counter(option.question for option in options if option).most_common(1)
        return next((owner for owner, count in owners if 2 * count > len(question.names())), None)

    @cached_property
    def _usual_by_name(self) -> dict[str, StoredOption]:
        return {
            normalise_name(name): o for o in self._options.values() if o.usual for name in o.names
        }

    @cached_property
    def _usual_questions(self) -> set[str]:
        return {option.question for option in self._options.values() if option.usual}

    def trim_caches(self, max_questions: int) -> None:
        """Clear oversized caches, so that a stream of new questions uses bounded memory."""
        is_large = self._cached_characters > _MAX_CACHED_CHARACTERS
        if is_large or len(self._fields) > max_questions:
            self._cached_characters = 0
            self._fields.clear()
            self._request_questions.clear()
        if is_large or len(self._ids) > 2 * len(self._options) + 100 * max_questions:
            self._ids = self._index_ids()

    def resolve_id(self, question: str, name: str) -> str:
        """Return the id for a name, however it is capitalised. A new option's id is its name."""
        return self._ids.get((question, name)) or self._ids.setdefault(
            (question, normalise_name(name)), name
        )

    @cached_property
    def _ids(self) -> dict[tuple[str, str], str]:
        return self._index_ids()

    def _index_ids(self) -> dict[tuple[str, str], str]:
        options = self._options.values()
        folded = {
            (o.question, normalise_name(name)): o.option_id for o in options for name in o.names
        }
        return folded | {(o.question, o.name): o.option_id for o in options}

    def build_options(self, question: str, stored: StoredQuestion) -> list[Option]:
        """Return a stored question's options, each with the options that were merged into it."""
        merged = [
            (target, self._build_option(question, key, None))
            for (owner, key), target in self._merges.items()
            if owner == question and key not in stored.option_ids and stored.kind == "choice"
        ]
        return [
            self._build_option(question, key, text, tuple(o for into, o in merged if into == key))
            for key, text in zip(stored.option_ids, json.loads(stored.descriptions), strict=True)
        ]

    def _build_option(
        self, question: str, key: str, text: Content | None, absorbed: tuple[Option, ...] = ()
    ) -> Option:
        stored = self._options.get((question, key))
        if text is None and stored is not None and stored.description is not None:
            text = json.loads(stored.description)
        return Option(key, key if stored is None else stored.name, text, absorbed)

    def build_field(self, row: FieldRow) -> Field:
        key = (row.question, row.asked.question_id)
        if (by_label := self._fields.get(key)) is None:
            fields = build_fields(
                row.question,
                cast(Kind, row.asked.kind),
                json.loads(row.asked.instructions),
                self.build_options(row.question, row.asked),
            )
            by_label = {"" if f.label is None else f.label.key: f for f in fields}
            self._fields[key] = by_label
        return by_label[row.label]

    def build_record(
        self, rows: Sequence[FieldRow], state: Content, structured: Structured
    ) -> Record:
        """Return the record that has one field for each of `rows`."""
        suggested = {(r.question, r.label): r.suggestion for r in rows if r.suggestion is not None}
        return Record(rows[0].id, state, tuple(map(self.build_field, rows)), structured, suggested)
