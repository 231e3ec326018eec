"""Parses a column of outcomes, using the usual words for right and wrong, or the user's own."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from decisiontool.errors import InputError, join_names
from decisiontool_runtime.names import normalise_name
from decisiontool_runtime.parsing import cells

OutcomeKey: TypeAlias = str | float

_RIGHT = """
    true t yes y right correct success succeeded successful ok pass passed good accepted
    wahr ja vrai oui verdadero s\u00ed si sim \u2713 \u2714 \u2705 \U0001f44d
"""
_WRONG = """
    false f no n wrong incorrect failure failed fail bad rejected
    falsch nein faux non falso n\u00e3o \u2717 \u2718 \u274c \U0001f44e
"""
RIGHT_WORDS, WRONG_WORDS = frozenset(_RIGHT.split()), frozenset(_WRONG.split())
PENDING_WORDS = cells.MISSING_MARKERS | {"pending", "unknown", "?", "nan", "open"}


def normalise_outcome(value: Any) -> OutcomeKey:
    """Return a key under which `1`, `1.0` and `1,0` are equal, as are `Yes` and `yes`."""
    with suppress(ValueError):
        if (number := cells.parse_number(value)) is not None and number == number:
            return number
    return normalise_name(str(value if value is not None else "")).replace("\ufe0f", "")


class OutcomeParser:
    """Parses an outcome as True for right, False for wrong, or None for pending."""

    def __init__(
        self,
        column: Iterable[Any],
        where: str,
        *,
        is_cost: bool = False,
        right: Sequence[str] = (),
        wrong: Sequence[str] = (),
        pending: Sequence[str] = (),
    ) -> None:
        """Infer what numbers mean from the whole column. `where` names the column in messages."""
        self._meaning: dict[OutcomeKey, bool | None] = {}
        for values, meaning in ((right, True), (wrong, False), (pending, None)):
            for value in values:
                if self._meaning.setdefault(normalise_outcome(value), meaning) != meaning:
                    flags = "--right, --wrong and --pending"
                    raise InputError(f"{value!r} is given to two of {flags}. Give it to only one.")
        distinct = {value for value in column if not isinstance(value, dict | list)}
        numbers = {key for key in map(normalise_outcome, distinct) if isinstance(key, float)}
        # With `--right no`, as for a column called Reassigned, yes must mean wrong too.
        opposite = {True: WRONG_WORDS, False: RIGHT_WORDS, None: frozenset[str]()}
        inverted = any(key in opposite[meaning] for key, meaning in self._meaning.items())
        words = ((PENDING_WORDS, None), (RIGHT_WORDS, not inverted), (WRONG_WORDS, inverted))
        usual: dict[OutcomeKey, bool | None] = {w: m for group, m in words for w in group}
        self._meaning = usual | self._infer_number_meanings(numbers, where, is_cost) | self._meaning

    def _infer_number_meanings(
        self, seen: set[float], where: str, is_cost: bool
    ) -> dict[OutcomeKey, bool | None]:
        stated = {m for key, m in self._meaning.items() if isinstance(key, float) and m is not None}
        rest = seen - self._meaning.keys()
        if stated:
            # If only two numbers occur, the meaning of one implies the meaning of the other.
            return dict.fromkeys(rest, not stated.pop()) if len(rest) == len(stated) == 1 else {}
        if is_cost and (not rest or (-1 in rest and rest <= {-1, 0})):
            return {-1.0: True, 0.0: False}
        if is_cost or {-1, 0} <= rest:
            values = join_names((f"{number:g}" for number in sorted(rest)), 8)
            advice = "--right, --wrong and --pending."
            if is_cost:
                advice = "--right 0 or --wrong 0. If the column isn't an outcome, add --map cost="
            raise InputError(
                f"{where} holds {values}, and logs differ on which of those means right. "
                f"Say which with {advice}"
            )
        return {1.0: True, 0.0: False, -1.0: False}

    def __call__(self, value: Any) -> bool | None:
        if (key := normalise_outcome(value)) not in self._meaning:
            raise ValueError(
                f"{value!r} is neither right, wrong nor pending. "
                "Say which with --right, --wrong or --pending"
            )
        return self._meaning[key]
