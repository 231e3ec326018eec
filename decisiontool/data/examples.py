"""One labelled field, and the fields that a question's target labels."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from decisiontool.data import cells
from decisiontool.errors import join_names
from decisiontool.schema.questions import parse_question
from decisiontool.schema.records import DEFAULT_QUESTION, Content, Kind, Structured, as_text
from decisiontool_store.names import YES_NO, match_name, normalise_name

# Published distributions are rounded.
_SUM_TOLERANCE = 0.02


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    state: Content
    label: str
    """The right option. For soft labels, the likeliest."""
    options: tuple[str, ...] | None = None
    question: str = DEFAULT_QUESTION
    """Examples that share an id are the fields of one record."""
    kind: Kind = "choice"
    instructions: Content | None = None
    descriptions: tuple[Content | None, ...] | None = None
    item: str = ""
    """Of an independent question's labels, which are its `options`, the one that this is about."""
    soft: tuple[float, ...] | None = None
    groups: tuple[str, ...] = ()
    """Records that share any of these stay on one side of every split."""
    source: str = ""
    language: str = ""
    meta: str | None = None
    """JSON, for breakdowns."""
    structured: Structured = field(default_factory=dict, hash=False)
    suggestion: str | None = None
    """The option that a person or another system picked."""


class DatasetQuestion(NamedTuple):
    kind: Kind
    instructions: Content | None
    options: tuple[str, ...]
    descriptions: tuple[Content | None, ...]


def parse_dataset_question(value: Any) -> DatasetQuestion:
    """A question in the System One form. Raises ValueError."""
    return _asked(cells.to_json_text(cells.parse_nested(value)))


@lru_cache(maxsize=4096)
def _asked(text: str) -> DatasetQuestion:
    question = parse_question(cells.parse_nested(text))
    names = tuple(option.name for option in question.options())
    if len(set(map(normalise_name, names))) < len(names):
        raise ValueError("an option is listed twice")
    descriptions = tuple(option.description for option in question.options())
    return DatasetQuestion(question.type, question.instructions, names, descriptions)


def parse_target(asked: DatasetQuestion, target: Any) -> Iterator[dict[str, Any]]:
    """What an Example needs beyond its record, for each field. Raises ValueError."""
    target = (
        cells.parse_nested(target) if asked.kind != "choice" or _is_json(target, asked) else target
    )
    if isinstance(target, Mapping) and isinstance(target.get("probabilities"), Mapping):
        target = target["probabilities"]  # As an answer is spelt.
    if asked.kind != "independent":
        yield asked._asdict() | _answer(asked, asked.options, target)
        return
    if not isinstance(target, Mapping):
        listed = () if target in ([], "") else cells.parse_options(target) or ()
        applying = {match_name(name, asked.options, "") for name in listed}
        target = {name: name in applying for name in asked.options}
    known = {match_name(str(name), asked.options, ""): own for name, own in target.items()}
    shared = asked._asdict()
    for name in (name for name in asked.options if known.get(name) is not None):
        yield {**shared, **_answer(asked, YES_NO, known[name]), "item": name}


def _is_json(target: Any, asked: DatasetQuestion) -> bool:
    """An option may well be called [other]."""
    return not isinstance(target, str) or target.strip() not in asked.options


def _answer(asked: DatasetQuestion, keys: tuple[str, ...], target: Any) -> dict[str, Any]:
    if isinstance(target, bool) and keys == YES_NO:
        return {"label": keys[target]}
    if isinstance(target, Mapping):
        # An answer lists every level by its position.
        whole = set(map(str, target)) == set(keys) != set(map(as_text, asked.descriptions))
        given = {
            str(k) if whole else resolve_option_key(asked, keys, k): p for k, p in target.items()
        }
        target = [given.get(key) or 0 for key in keys]
    elif asked.kind in ("noul", "independent") and (chance := _chance(target)) is not None:
        target = [1 - chance, chance]
    if not isinstance(target, list):
        return {"label": resolve_option_key(asked, keys, target)}
    chances = [cells.parse_number(each) or 0.0 for each in target]
    if len(chances) != len(keys):
        raise ValueError(f"it lists {len(chances)} probabilities for {len(keys)} options")
    if min(chances) < 0 or not math.isclose(total := sum(chances), 1, abs_tol=_SUM_TOLERANCE):
        raise ValueError("its probabilities must be from 0 to 1, and sum to 1")
    soft = tuple(each / total for each in chances)
    return {"label": keys[soft.index(max(soft))], "soft": None if max(soft) == 1 else soft}


def _chance(target: Any) -> float | None:
    try:
        return cells.parse_number(target)
    except ValueError:
        return None


def has_numeric_levels(kind: Kind, wordings: Iterable[Content | None]) -> bool:
    """Such as stars from 1 to 5, where a target of 3 means three stars and not the fourth level."""
    return kind == "score" and all(_chance(each) is not None for each in wordings)


def resolve_option_key(asked: DatasetQuestion, keys: tuple[str, ...], value: Any) -> str:
    """A level is named by its position or its wording, or if it `is_numbered` by its wording."""
    name = cells.parse_name(value)
    if has_numeric_levels(asked.kind, asked.descriptions):
        if (number := _chance(name)) not in (levels := list(map(_chance, asked.descriptions))):
            raise ValueError(
                f"{name} isn't a level: {join_names(map(as_text, asked.descriptions))}"
            )
        return keys[levels.index(number)]
    if asked.kind == "score" and name not in keys:
        worded = [normalise_name(as_text(each)) for each in asked.descriptions]
        name = keys[worded.index(normalise_name(name))] if normalise_name(name) in worded else name
    return match_name(name, keys, "")


def compute_vote_shares(asked: DatasetQuestion, votes: Sequence[Any]) -> list[float]:
    """For each option. Votes for anything else are left out."""
    counts: Counter[str] = Counter()
    for vote in votes:
        try:
            counts[resolve_option_key(asked, asked.options, vote)] += 1
        except ValueError:
            continue
    if not counts:
        raise ValueError("no vote is for one of the options")
    return [counts[name] / counts.total() for name in asked.options]
