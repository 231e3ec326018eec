"""Parses a `suggestion`, which is the option that a person or another system picked for a case."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from decisiontool_runtime.errors import join_names
from decisiontool_runtime.names import YES_NO, match_name
from decisiontool_runtime.parsing import cells

OptionsByQuestion: TypeAlias = Mapping[str, tuple[str, Sequence[str]]]
"""Each question's type and option names, by the question's name."""


def parse_suggestions(
    suggestion: Any,
    questions: OptionsByQuestion,
    aliases: Callable[[str, str], Iterable[str]] = lambda *_: (),
) -> dict[tuple[str, str], str]:
    """Return the name of each suggested option by (question, label), or raise ValueError.

    `aliases(question, name)` returns other names under which an option may be offered.
    """
    if suggestion is None:
        return {}
    first, (kind, _) = next(iter(questions.items()))
    if not isinstance(suggestion, Mapping) or (
        len(questions) == 1 and kind == "independent" and first not in suggestion
    ):
        if len(questions) > 1:
            raise ValueError("with several questions, it must be an object by question name")
        suggestion = {first: suggestion}

    def match_option(question: str, value: Any) -> str:
        name, offered = cells.parse_name(value), questions[question][1]
        candidates = (alias for alias in (name, *aliases(question, name)) if alias in offered)
        return match_name(next(candidates, name), offered, "suggestion")

    suggested = {}
    for question, picked in suggestion.items():
        if question not in questions:
            raise ValueError(
                f"{question!r} isn't one of the questions ({join_names(questions, 8)})"
            )
        if cells.is_blank(picked):
            continue
        if questions[question][0] != "independent":
            suggested[question, ""] = match_option(question, picked)
            continue
        if not isinstance(picked, Mapping):
            raise ValueError(f"{question!r} needs true or false by label, as in its `action`")
        for label, side in picked.items():
            if not cells.is_blank(side):
                answer = match_name(cells.parse_name(side), YES_NO, "")
                suggested[question, match_option(question, label)] = answer
    return suggested
