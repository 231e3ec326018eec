"""Defines an Example, which is one labelled field, and parses a question's target into labels."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from decisiontool.errors import join_names
from decisiontool_runtime.names import YES_NO, match_name, normalise_name
from decisiontool_runtime.parsing import cells
from decisiontool_runtime.schema.questions import parse_question
from decisiontool_runtime.schema.records import DEFAULT_QUESTION, Content, Kind, Structured, as_text

# Published distributions are rounded, so they don't sum to exactly 1.
_SUM_TOLERANCE = 0.02


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    state: Content
    label: str
    """The right option. For a soft label, this is the most likely option."""
    options: tuple[str, ...] | None = None
    question: str = DEFAULT_QUESTION
    """The question's name. Examples that share an id are the fields of one record."""
    kind: Kind = "choice"
    instructions: Content | None = None
    descriptions: tuple[Content | None, ...] | None = None
    item: str = ""
    """For an `independent` question, the label in `options` that this example answers."""
    soft: tuple[float, ...] | None = None
    groups: tuple[str, ...] = ()
    """Records that share any of these groups are kept in the same split."""
    source: str = ""
    language: str = ""
    meta: str | None = None
    """Extra values as JSON, by which reports can break results down."""
    structured: Structured = field(default_factory=dict, hash=False)
    suggestion: str | None = None
    """The option that a person or another system picked."""


class DatasetQuestion(NamedTuple):
    kind: Kind
    instructions: Content | None
    options: tuple[str, ...]
    descriptions: tuple[Content | None, ...]


def parse_dataset_question(value: Any) -> DatasetQuestion:
    """Parse a question in the System One form. Raise ValueError if it is invalid."""
    return _parse_question_json(cells.to_json_text(cells.parse_nested(value)))


@lru_cache(maxsize=4096)
def _parse_question_json(text: str) -> DatasetQuestion:
    question = parse_question(cells.parse_nested(text))
    names = cells.check_distinct_options(tuple(question.names()))
    descriptions = tuple(option.description for option in question.options())
    return DatasetQuestion(question.type, question.instructions, names, descriptions)


def parse_target(question: DatasetQuestion, target: Any) -> Iterator[dict[str, Any]]:
    """Yield the question and label keywords of an Example, once for each labelled field.

    Raise ValueError if the target doesn't fit the question.
    """
    # An option may be called [other], which looks like JSON but isn't.
    is_option = isinstance(target, str) and target.strip() in question.options
    if question.kind != "choice" or not is_option:
        target = cells.parse_nested(target)
    if isinstance(target, Mapping) and isinstance(target.get("probabilities"), Mapping):
        target = target["probabilities"]  # The target is an answer from the API.
    if question.kind != "independent":
        yield question._asdict() | _parse_label(question, question.options, target)
        return
    if not isinstance(target, Mapping):
        listed = () if target in ([], "") else cells.parse_options(target) or ()
        applying = {match_name(name, question.options, "") for name in listed}
        target = {name: name in applying for name in question.options}
    by_label = {match_name(str(k), question.options, ""): value for k, value in target.items()}
    shared = question._asdict()
    for name in (name for name in question.options if by_label.get(name) is not None):
        yield {**shared, **_parse_label(question, YES_NO, by_label[name]), "item": name}


def _parse_label(question: DatasetQuestion, keys: tuple[str, ...], target: Any) -> dict[str, Any]:
    """Return an Example's `label`, and its `soft` label if the target is a distribution."""
    if isinstance(target, bool) and keys == YES_NO:
        return {"label": keys[target]}
    if isinstance(target, Mapping):
        # An answer from the API lists every level by its index, even if the levels are numbers.
        descriptions = set(map(as_text, question.descriptions))
        by_index = set(map(str, target)) == set(keys) != descriptions
        names = (str(k) if by_index else resolve_option_key(question, keys, k) for k in target)
        by_key = dict(zip(names, target.values(), strict=True))
        target = [by_key.get(key) or 0 for key in keys]
    elif (
        question.kind in ("noul", "independent")
        and (probability := _try_number(target)) is not None
    ):
        target = [1 - probability, probability]
    if not isinstance(target, list):
        return {"label": resolve_option_key(question, keys, target)}
    probabilities = [cells.parse_number(item) or 0.0 for item in target]
    if len(probabilities) != len(keys):
        raise ValueError(f"it lists {len(probabilities)} probabilities for {len(keys)} options")
    if min(probabilities) < 0 or not math.isclose(
        total := sum(probabilities), 1, abs_tol=_SUM_TOLERANCE
    ):
        raise ValueError("its probabilities must be from 0 to 1, and sum to 1")
    soft = tuple(item / total for item in probabilities)
    return {"label": keys[soft.index(max(soft))], "soft": None if max(soft) == 1 else soft}


def _try_number(target: Any) -> float | None:
    try:
        return cells.parse_number(target)
    except ValueError:
        return None


def has_numeric_levels(kind: Kind, descriptions: Iterable[Content | None]) -> bool:
    """Return whether a score's levels are numbers, such as 1 to 5 stars.

    A target of 3 then means three stars, and not the level at index 3.
    """
    return kind == "score" and all(_try_number(item) is not None for item in descriptions)


def resolve_option_key(question: DatasetQuestion, keys: tuple[str, ...], value: Any) -> str:
    """Return the key of the option that `value` names, or raise ValueError.

    A score's level is named by its index or its description. If the levels are numbers, only the
    description counts.
    """
    name = cells.parse_name(value)
    if has_numeric_levels(question.kind, question.descriptions):
        if (number := _try_number(name)) not in (
            levels := list(map(_try_number, question.descriptions))
        ):
            listed = join_names(map(as_text, question.descriptions))
            raise ValueError(f"{name} isn't a level. The levels are {listed}")
        return keys[levels.index(number)]
    if question.kind == "score" and name not in keys:
        worded = [normalise_name(as_text(item)) for item in question.descriptions]
        name = keys[worded.index(normalise_name(name))] if normalise_name(name) in worded else name
    return match_name(name, keys, "")


def compute_vote_shares(question: DatasetQuestion, votes: Sequence[Any]) -> list[float]:
    """Return each option's share of the votes. Votes for anything else are ignored."""
    counts: Counter[str] = Counter()
    for vote in votes:
        try:
            counts[resolve_option_key(question, question.options, vote)] += 1
        except ValueError:
            continue
    if not counts:
        raise ValueError("no vote is for one of the options")
    return [counts[name] / counts.total() for name in question.options]
