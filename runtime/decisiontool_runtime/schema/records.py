"""Defines the records that a head reads. A record is a state with fields, one for each softmax."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

from decisiontool_runtime.names import YES_NO

Content: TypeAlias = str | dict[str, Any] | list[Any]
Kind: TypeAlias = Literal["choice", "noul", "score", "independent"]
Structured: TypeAlias = Mapping[str, float | int | str | bool]
"""A case's structured inputs by name, which users call "fields". A missing value has no key."""

DEFAULT_QUESTION = "answer"
"""The name of the question in a row that gives only options."""


@dataclass(frozen=True, slots=True)
class Option:
    key: str
    """The option's original name. Heads read and learn this name, so a rename changes no answer."""
    name: str
    description: Content | None = None
    absorbed: tuple["Option", ...] = ()
    """The options that were merged into this one. Heads score them too, as ordinary options."""


@dataclass(frozen=True)
class Field:
    """One softmax: a question, or the no and yes of one label of an `independent` question."""

    question: str
    kind: Kind
    options: tuple[Option, ...]
    instructions: Content | None = None
    label: Option | None = None

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(option.key for option in self.options)

    @cached_property
    def absorbers(self) -> tuple[int, ...]:
        """For each merged option, the index of the option that absorbed it."""
        return tuple(index for index, option in enumerate(self.options) for _ in option.absorbed)

    @cached_property
    def unmerged(self) -> "Field":
        """The field that a head scores, in which merged options follow the others as options."""
        extra = [old for option in self.options for old in option.absorbed]
        return replace(
            self, options=tuple(replace(x, absorbed=()) for x in [*self.options, *extra])
        )


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    state: Content
    """The user's state without its structured inputs, or an empty string if there is none."""
    fields: tuple[Field, ...]
    structured: Structured = field(default_factory=dict, hash=False)
    suggestions: Mapping[tuple[str, str], str] = field(default_factory=dict, hash=False)
    """The key of the option that a person or another system picked, by question and label key.

    The label key is an empty string unless the question is `independent`.
    """


def unmerge_options(records: Sequence[Record]) -> Sequence[Record]:
    """Return the records with `Field.unmerged` fields, or the same object if nothing is merged."""
    if not any(f.absorbers for record in records for f in record.fields):
        return records
    return [replace(r, fields=tuple(f.unmerged for f in r.fields)) for r in records]


def build_fields(
    question: str, kind: Kind, instructions: Content | None, options: Sequence[Option]
) -> list[Field]:
    """Return a question's fields. The `options` of an `independent` question are its labels."""
    if kind != "independent":
        return [Field(question, kind, tuple(options), instructions)]
    sides = tuple(Option(side, side) for side in YES_NO)
    return [Field(question, kind, sides, instructions, label) for label in options]


encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
"""Encodes compact JSON for the store.

Keys keep their order, because it affects what a head reads.
"""


def as_text(content: Content | None) -> str:
    """Return content as text, for a model that reads only text. Objects and lists become JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    return json.dumps(content, ensure_ascii=False)


def value_as_text(value: object) -> str:
    """Return `as_text` of content, and `str` of any other value, such as a number or a date."""
    return as_text(value) if isinstance(value, str | dict | list | None) else str(value)


def format_option_title(question: str, *names: str | None) -> str:
    """Return `question / label / option`, without the default question or an empty label."""
    return " / ".join(filter(None, [None if question == DEFAULT_QUESTION else question, *names]))
