"""When two spellings are one name.

This is in the store because an outcome that came early is matched to its options whenever its
interaction arrives, by whichever process happens to write that.
"""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

YES_NO = ("false", "true")
"""The options of a two-way field. A tie goes to the first option, so no comes first."""

_SIDES = dict.fromkeys(("no", "n", "f", "0"), "false") | dict.fromkeys(
    ("yes", "y", "t", "1"), "true"
)
_MAX_LISTED = 8


class OptionMismatchError(ValueError):
    """A name, or a combination of them, that doesn't fit its question."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(reason)
        self.field = field


@lru_cache(maxsize=65536)
def normalise_name(name: str) -> str:
    """`Card  Lost`, `card-lost` and `card_lost.` are one name."""
    plain = unicodedata.normalize("NFKC", name).casefold().replace("\u200b", "").strip()
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "_", re.sub(r"(?<=\w)\.$", "", plain))


def format_names(names: Collection[str]) -> str:
    return ", ".join(list(names)[:_MAX_LISTED]) + ", ..." * (len(names) > _MAX_LISTED)


def match_name(name: str, names: Collection[str], field: str) -> str:
    """The one of `names` that `name` means."""
    if name in names:
        return name
    wanted = (
        _SIDES.get(normalise_name(name), normalise_name(name))
        if tuple(names) == YES_NO
        else normalise_name(name)
    )
    alike = [each for each in names if normalise_name(each) == wanted]
    if len(alike) != 1:
        raise OptionMismatchError(
            field, f"{name!r} isn't one of the options ({format_names(names)})"
        )
    return alike[0]


def check_agreement(outcome: bool | None, action: str | None, correction: str | None) -> None:
    if None in (outcome, action, correction) or outcome == (action == correction):
        return
    if outcome:
        raise OptionMismatchError(
            "correction", f"{action!r} is marked right, yet corrected to {correction!r}"
        )
    raise OptionMismatchError(
        "correction", f"{action!r} is marked wrong, yet is its own correction"
    )
