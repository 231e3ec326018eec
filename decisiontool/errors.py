"""The product's errors and helpers for their messages. The runtime defines most of them."""

from decisiontool_runtime.errors import (
    DecisionToolError,
    InputError,
    ModelError,
    build_unknown_error,
    join_names,
    shorten_error,
)

__all__ = [
    "DecisionToolError",
    "InputError",
    "ModelError",
    "TrainingError",
    "build_unknown_error",
    "check_positive",
    "format_count",
    "join_names",
    "shorten_error",
]


class TrainingError(DecisionToolError):
    """Training broke down. No run was stored."""


def check_positive(flag: str, count: int | None) -> None:
    if count is not None and count < 1:
        raise InputError(f"{flag} is {count}, but must be at least 1.")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
