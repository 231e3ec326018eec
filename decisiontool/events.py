"""What long work reports while it runs. The work itself knows no screen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Note:
    """Something that was picked or done."""

    text: str


@dataclass(frozen=True)
class Forecast(Note):
    """How long the work that is starting will take."""

    seconds: float


@dataclass(frozen=True)
class Caution:
    """Something that makes a result less trustworthy than it looks."""

    text: str


@dataclass(frozen=True)
class Progress:
    """A task ends when `done` reaches `total`."""

    task: str
    done: int
    total: int
    detail: str = ""


Event: TypeAlias = Note | Caution | Progress
OnEvent: TypeAlias = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """The listener for callers who want none."""
