"""Describes the inputs that a head can read, and refuses the others."""

from dataclasses import dataclass
from typing import Literal

from decisiontool_runtime.schema.records import Kind


@dataclass(frozen=True)
class Support:
    """The inputs that a head can read. Any other input is refused before the head sees it."""

    questions: frozenset[Kind]
    media: frozenset[str] = frozenset()
    any_length: bool = True
    """Whether the head reads every state in full. If not, `Head.fits` must report the long ones."""
    most_options: int | None = None
    """The maximum number of options in a field, or None if there is no limit."""
    training_tokens: int | None = None
    """The maximum tokens in a training state. A longer state is answered, but isn't trained on."""
    structured: bool = False
    """Whether the head reads `Record.structured`. If not, it gets those inputs in the state."""


@dataclass(frozen=True)
class Fit:
    """How a record's state fits the head's window."""

    tokens: int = 0
    overlong: Literal["chunked", "truncated", "deferred"] | None = None
    """What the head does with the state if it is too long, or None if the state fits."""

    @property
    def deferred(self) -> bool:
        return self.overlong == "deferred"
