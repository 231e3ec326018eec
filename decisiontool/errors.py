"""Failures that a user can act on. A message says what failed, where, and what to try."""

import difflib
from collections.abc import Iterable, Sequence

_MAX_LISTED = 40


class DecisionToolError(Exception):
    """The base of every expected failure."""

    exit_code = 1

    def __init__(self, summary: str, details: Sequence[str] = ()) -> None:
        """`details` are further lines, such as one for each bad row."""
        super().__init__("\n  ".join([summary, *details]))
        self.summary, self.details = summary, list(details)


class InputError(DecisionToolError):
    """Bad usage or bad input. Nothing was changed."""

    exit_code = 2


class ModelError(DecisionToolError):
    """A backbone or a saved head can't be loaded."""


class TrainingError(DecisionToolError):
    """Training broke down. No run was stored."""


def build_unknown_error(what: str, name: str, known: Iterable[str], advice: str = "") -> InputError:
    """The error for a name that isn't one of `known`, with the likeliest one that was meant."""
    names = list(known)
    parts = [f"Unknown {what} {name!r}."]
    if close := difflib.get_close_matches(name, names, n=1):
        parts.append(f"Did you mean {close[0]!r}?")
    if names:
        parts.append(f"Known: {join_names(names)}.")
    return InputError(" ".join([*parts, advice]).strip())


def join_names(names: Iterable[str], most: int = _MAX_LISTED) -> str:
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def shorten_error(error: BaseException) -> str:
    """A library's message, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return (lines[0][:300] if lines else type(error).__name__).rstrip(".")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
