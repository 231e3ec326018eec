"""Describes the inputs that a head can read, and refuses the others."""

from dataclasses import dataclass
from typing import Literal

from decisiontool_runtime.errors import InputError
from decisiontool_runtime.schema.media import list_media_keys
from decisiontool_runtime.schema.records import Kind, Record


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


def check_record(name: str, supports: Support, record: Record) -> None:
    kinds = [f"{f.kind} questions" for f in record.fields if f.kind not in supports.questions]
    media = [medium for medium in list_media_keys(record.state) if medium not in supports.media]
    if unsupported := kinds + media:
        advice = "Choose a profile with another head." if kinds else "Try --profile media."
        raise InputError(
            f"The {name} head can't read {unsupported[0]}, which record {record.id!r} has. {advice}"
        )
    widest = max(len(f.options) for f in record.fields)
    if widest > (supports.most_options or widest):
        raise InputError(
            f"The {name} head reads at most {supports.most_options} options, and record "
            f"{record.id!r} offers {widest}. Offer fewer, or use the encoder head "
            "(--profile default or tuned), which has no limit."
        )
