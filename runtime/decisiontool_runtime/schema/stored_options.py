"""Defines questions and options as a log keeps them, with options identified by id."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple


def hash_content(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class StoredQuestion:
    """A question with the options that it offered. `instructions` and `descriptions` are JSON."""

    kind: str
    instructions: str
    option_ids: tuple[str, ...]
    descriptions: str = field(repr=False)

    @cached_property
    def question_id(self) -> str:
        parts = [self.kind, self.instructions, self.option_ids, self.descriptions]
        return hash_content(json.dumps(parts))


class StoredOption(NamedTuple):
    question: str
    option_id: str
    name: str
    description: str | None
    usual: bool = True
    former_names: Sequence[str] = ()
    merged_into: str | None = None
    """The id of the option that replaced this one, which is never itself a merged option."""
    available_from: datetime | None = None
    retired_at: datetime | None = None

    @property
    def names(self) -> list[str]:
        """Every name that refers to this option: its id, its former names and its current name."""
        return [self.option_id, *self.former_names, self.name]

    @property
    def is_gone(self) -> bool:
        return self.merged_into is not None or self.retired_at is not None
