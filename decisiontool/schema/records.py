"""What a head reads: records, each a state with its fields. A field is one softmax."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from decisiontool_store.names import YES_NO

Content: TypeAlias = str | dict[str, Any] | list[Any]
Kind: TypeAlias = Literal["choice", "noul", "score", "independent"]
Structured: TypeAlias = Mapping[str, float | int | str | bool]
"""A case's structured inputs by name, which users call "fields". A gap is an absent key."""

DEFAULT_QUESTION = "answer"
"""The name of the only question in a row that gives just its options."""


@dataclass(frozen=True, slots=True)
class Option:
    key: str
    """Its first name. Heads read this one and learn under it, so that renaming changes nothing."""
    name: str
    description: Content | None = None
    absorbed: tuple["Option", ...] = ()
    """Those that were merged into it. Heads are asked about these too, and needn't know."""


@dataclass(frozen=True)
class Field:
    """A question, or one label of an `independent` question, whose options are then no and yes."""

    question: str
    kind: Kind
    options: tuple[Option, ...]
    instructions: Content | None = None
    label: Option | None = None

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(option.key for option in self.options)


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


def build_fields(
    question: str, kind: Kind, instructions: Content | None, options: Sequence[Option]
) -> list[Field]:
    """A question's fields. The `options` of an `independent` question are its labels."""
    if kind != "independent":
        return [Field(question, kind, tuple(options), instructions)]
    sides = tuple(Option(side, side) for side in YES_NO)
    return [Field(question, kind, sides, instructions, label) for label in options]


encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
"""JSON as the store keeps it. Key order is kept, because heads read it."""


def as_text(content: Content | None) -> str:
    """Content for a model that reads only text."""
    if content is None or isinstance(content, str):
        return content or ""
    return json.dumps(content, ensure_ascii=False)
