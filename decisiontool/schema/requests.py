"""A request to decide: a System One request with an optional id, or the short form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from decisiontool.schema.questions import Question
from decisiontool.schema.records import Content, Structured


@dataclass(frozen=True)
class Request:
    state: Content
    questions: Mapping[str, Question]
    id: str | None = None
    group: str | None = None
    subject: str | None = None
    meta: Any = None
    structured: Structured = field(default_factory=dict)
    suggestion: Any = None
    """As it was sent. Only the log knows every name that its options have had."""
