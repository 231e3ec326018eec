"""Defines the errors that a user can act on, and helpers for writing their messages.

A message says what failed, where, and what to try.
"""

import difflib
from collections.abc import Iterable, Sequence

_MAX_LISTED = 40


class DecisionToolError(Exception):
    """The base class of every expected failure."""

    exit_code = 1

    def __init__(self, summary: str, details: Sequence[str] = ()) -> None:
        """`details` are further lines, such as one for each bad row."""
        super().__init__("\n  ".join([summary, *details]))
        self.summary, self.details = summary, list(details)


class InputError(DecisionToolError):
    """The usage or the input was invalid. Nothing was changed."""

    exit_code = 2


class ModelError(DecisionToolError):
    """A backbone or a saved head can't be loaded."""


def build_unknown_error(what: str, name: str, known: Iterable[str], advice: str = "") -> InputError:
    """Return the error for a name that isn't in `known`, suggesting the closest match."""
    names = list(known)
    parts = [f"Unknown {what} {name!r}."]
    if close := difflib.get_close_matches(name, names, n=1):
        parts.append(f"Did you mean {close[0]!r}?")
    if names:
        parts.append(f"Known: {join_names(names)}.")
    return InputError(" ".join([*parts, advice]).strip())


def join_names(names: Iterable[str], limit: int = _MAX_LISTED) -> str:
    """Join the first `limit` names with commas, and say how many more there are."""
    names = list(names)
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def shorten_error(error: BaseException) -> str:
    """Return the start of a library's error message, to quote inside another message."""
    lines = str(error).strip().splitlines()
    return (lines[0][:300] if lines else type(error).__name__).rstrip(".")
