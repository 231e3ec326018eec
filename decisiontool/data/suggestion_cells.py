"""Reading a `suggestion`: the option that a person or another system picked for a case."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from decisiontool.data import cells
from decisiontool.errors import join_names
from decisiontool_store.names import YES_NO, match_name

OptionsByQuestion: TypeAlias = Mapping[str, tuple[str, Sequence[str]]]
"""For each question's name, its type and the names of its options."""


def parse_suggestions(
    given: Any,
    menus: OptionsByQuestion,
    aliases: Callable[[str, str], Iterable[str]] = lambda *_: (),
) -> dict[tuple[str, str], str]:
    """The suggested option's name, by question and label. Raises ValueError.

    `aliases(question, name)` gives other names under which an option may be offered.
    """
    if given is None:
        return {}
    first, (kind, _) = next(iter(menus.items()))
    if not isinstance(given, Mapping) or (
        len(menus) == 1 and kind == "independent" and first not in given
    ):
        if len(menus) > 1:
            raise ValueError("with several questions, it must be an object by question name")
        given = {first: given}

    def option(question: str, value: Any) -> str:
        name, offered = cells.parse_name(value), menus[question][1]
        known = (each for each in (name, *aliases(question, name)) if each in offered)
        return match_name(next(known, name), offered, "suggestion")

    found = {}
    for question, picked in given.items():
        if question not in menus:
            raise ValueError(f"{question!r} isn't one of the questions ({join_names(menus, 8)})")
        if cells.is_blank(picked):
            continue
        if menus[question][0] != "independent":
            found[question, ""] = option(question, picked)
            continue
        if not isinstance(picked, Mapping):
            raise ValueError(f"{question!r} needs true or false by label, as in its `action`")
        for label, side in picked.items():
            if not cells.is_blank(side):
                found[question, option(question, label)] = match_name(
                    cells.parse_name(side), YES_NO, ""
                )
    return found
