"""Following a recipe, row by row. Only the columns that it names ever reach a record."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from decisiontool.data import cells, state_columns
from decisiontool.data.datasets.labelled_rows import parse_targets
from decisiontool.data.datasets.locations import SINGLE_SPLIT, normalise_split
from decisiontool.data.datasets.near_duplicates import fingerprint, fingerprint_campaign
from decisiontool.data.examples import (
    DatasetQuestion,
    Example,
    compute_vote_shares,
    has_numeric_levels,
    parse_dataset_question,
)
from decisiontool.data.formats import Row
from decisiontool.data.recipe import QuestionRecipe, Recipe
from decisiontool.errors import InputError, join_names
from decisiontool.events import Caution, OnEvent
from decisiontool.schema.media import MEDIA_KEYS
from decisiontool.schema.records import as_text
from decisiontool_store.names import normalise_name

EXCLUSION_KEY = "\0excluded"
"""A reader gives a row this key, which no column has, with its reason to be left out."""

OUT_OF_SCOPE = "outside the subset"

_SLOT = re.compile(r"\{([^{}]+)\}")
_UNUSABLE, _SHOWN = "unusable", 3


class _MissingColumnError(Exception):
    pass


def _value(names: str, row: Mapping[str, Any]) -> Any:
    """`a|b` is the first that isn't blank, and `a.b` the `b` of `a`, or of each item in it."""
    blanks = []
    for name in names.split("|"):
        column, *keys = [name] if normalise_name(name) in row else name.split(".")
        if normalise_name(column) in row:
            value = row[normalise_name(column)]
            for key in keys:
                value = cells.parse_nested(value)
                value = [x[key] for x in value] if isinstance(value, list) else value[key]
            if not _is_blank(value):
                return value
            blanks.append(value)
    if not blanks:
        raise _MissingColumnError(names)
    return blanks[0]


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _filled(template: Any, row: Mapping[str, Any]) -> Any:
    """A template that is one column and nothing else gives its value as it is."""
    if isinstance(template, dict):
        return {key: _filled(each, row) for key, each in template.items()}
    if isinstance(template, list):
        return [_filled(each, row) for each in template]
    if not isinstance(template, str):
        return template
    if whole := _SLOT.fullmatch(template):
        return _value(whole[1], row)
    return _SLOT.sub(lambda found: _text(_value(found[1], row)), template)


def _text(value: Any) -> str:
    return as_text(value) if isinstance(value, str | dict | list | None) else str(value)


class RecipeConverter:
    def __init__(self, name: str, recipe: Recipe, unpacked: Path | None) -> None:
        self._name, self._recipe, self._unpacked = name, recipe, unpacked
        self._fixed: dict[str, DatasetQuestion] = {}
        self._read: Counter[str] = Counter()
        self._ids: defaultdict[str, set[str]] = defaultdict(set)
        self._problems: list[str] = []
        self.splits: defaultdict[str, list[Example]] = defaultdict(list)
        self.excluded: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, rows: Iterable[Row], split: str, origin: str, base: Path) -> None:
        for row in rows:
            values, own = {normalise_name(key): value for key, value in row.values.items()}, split
            try:
                if row.problem is not None:
                    raise ValueError(row.problem)
                if split == SINGLE_SPLIT and self._recipe.split_column:
                    own = normalise_split(_text(_value(self._recipe.split_column, values)))
                if self._recipe.splits and own not in self._recipe.splits:
                    continue
                own = normalise_split(self._recipe.splits.get(own, own))
                self._read[own] += 1
                if reason := row.values.get(EXCLUSION_KEY) or self._unwanted(values):
                    self.excluded[own][reason] += 1
                else:
                    self.splits[own] += self._record(values, own, base)
            except _MissingColumnError as error:
                raise InputError(
                    f"{origin}, row {row.number}: the recipe of {self._name} names the column "
                    f"{str(error)!r}, and the row has only {join_names(map(repr, row.values))}."
                ) from None
            except (ValueError, LookupError, TypeError) as error:
                self.excluded[own][_UNUSABLE] += 1
                self._problems.append(f"{origin}, row {row.number}: {error}."[:400])

    def finish(self, on_event: OnEvent) -> None:
        """Public sets have a few bad rows. Many mean that the recipe is wrong."""
        kept, bad = sum(map(len, self._ids.values())), len(self._problems)
        if bad > kept:
            summary = f"{bad:,} rows of {self._name} don't fit its recipe, and only {kept:,} do."
            raise InputError(summary, self._problems[:_SHOWN])
        if not kept:
            raise InputError(f"The recipe of {self._name} keeps none of its rows.")
        if bad:
            shown = " ".join(self._problems[:_SHOWN])
            on_event(
                Caution(
                    f"Leaving out {bad:,} unusable rows of {self._name}. {shown}", "unusable_rows"
                )
            )

    def _unwanted(self, row: Mapping[str, Any]) -> str | None:
        for column, allowed in self._recipe.where.items():
            if cells.parse_text(_value(column, row)) not in map(cells.parse_text, allowed):
                return OUT_OF_SCOPE
        lacks = any(_is_blank(_value(column, row)) for column in self._recipe.requires)
        return OUT_OF_SCOPE if lacks else None

    def _record(self, row: dict[str, Any], split: str, base: Path) -> list[Example]:
        recipe = self._recipe
        row |= {
            normalise_name(name): cells.parse_nested(_value(name, row))
            for name in recipe.json_columns
        }
        row.setdefault("_position", f"{split}-{self._read[split]}")
        state = _filled(recipe.state, row)
        if isinstance(recipe.state, dict):
            state = {key: each for key, each in state.items() if each not in (None, "", [])}
            state |= {
                m: state_columns.parse_file_list(state[m], base) for m in MEDIA_KEYS if m in state
            }
        state, fields = (
            state_columns.parse_media_state(state, base, self._unpacked),
            list(self._fields(row)),
        )
        family = recipe.family or self._name
        keys = [_text(_filled(template, row)) for template in recipe.group]
        groups = [f"{family}/{i}/{fingerprint(key)}" for i, key in enumerate(keys) if key.strip()]
        groups += [f"{family}/campaign/{fingerprint_campaign(state)}"] if recipe.campaigns else []
        language = _text(_filled(recipe.language, row))
        tags: dict[str, Any] = {"source": self._name, "groups": tuple(groups)}
        tags["language"] = recipe.language_codes.get(language, language)
        record = cells.parse_text(_filled(recipe.id, row))
        if record is None or record in self._ids[split]:
            record = f"{split}-{self._read[split]}"
        self._ids[split].add(record)
        return [Example(record, state, **tags, **each) for each in fields]

    def _fields(self, row: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        recipe = self._recipe
        if isinstance(recipe.questions, str):
            yield from parse_targets(_filled(recipe.questions, row), _filled(recipe.targets, row))
            return
        targets = {name: _filled(own.target, row) for name, own in recipe.questions.items()}
        # A blank cell of labels means that none applies.
        listing = {name for name, own in recipe.questions.items() if own.type == "independent"}
        given = [name for name, own in targets.items() if name in listing or not _is_blank(own)]
        given += [name for name, own in recipe.questions.items() if "" in own.values]
        if not given:
            raise ValueError("it has no target")
        for name, asking in ((k, own) for k, own in recipe.questions.items() if k in given):
            several = name in listing or asking.target_is == "votes"
            target = _mapped(_items(targets[name]) if several else targets[name], asking.values)
            if asking.type == "choice" and asking.criteria is None:
                own = {"instructions": _filled(asking.instructions, row), "question": name}
                yield {"label": cells.parse_name(target), **own}
                continue
            asked = self._asked(name, asking, row)
            if asking.target_is == "votes":
                target = compute_vote_shares(asked, target)
            elif asking.target_is == "index":
                target = _by_index(asked, cells.parse_nested(target))
            elif name in listing and isinstance(target, list):
                target = list(dict.fromkeys(target))
            yield from parse_targets({name: asked}, {name: target})

    def _asked(self, name: str, asking: QuestionRecipe, row: Mapping[str, Any]) -> DatasetQuestion:
        if name in self._fixed:
            return self._fixed[name]
        criteria = cells.parse_nested(_filled(asking.criteria, row))
        if asking.type in ("choice", "independent") and not isinstance(criteria, dict):
            criteria = dict.fromkeys(cells.parse_options(criteria) or ())
        elif isinstance(criteria, dict):
            criteria = {option: text or None for option, text in criteria.items()}
        given = {"instructions": _filled(asking.instructions, row), "criteria": criteria}
        asked = parse_dataset_question({"type": asking.type, **given})
        if not any(map(_SLOT.search, _strings([asking.instructions, asking.criteria]))):
            self._fixed[name] = asked
        return asked


def list_recipe_columns(recipe: Recipe) -> set[str]:
    """Those that it names, by which a table's header and delimiter are found."""
    templates = _strings(
        recipe.model_dump(include={"state", "questions", "targets", "group", "id"})
    )
    slots = (slot for template in templates for slot in _SLOT.findall(template))
    return {normalise_name(name) for slot in slots for name in slot.split("|")}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
    elif isinstance(value, str):
        yield value


def _items(cell: Any) -> Any:
    if _is_blank(cell := cells.parse_nested(cell)):
        return []
    return [each.strip() for each in cell.split("|")] if isinstance(cell, str) else cell


def _mapped(target: Any, values: Mapping[str, str]) -> Any:
    """`*` stands for any other."""
    if isinstance(target, list):
        return [_mapped(each, values) for each in target]
    if not values or isinstance(target, dict):
        return target
    folded = {normalise_name(name): new for name, new in values.items()}
    return folded.get(normalise_name(_text(target).strip()), values.get("*", target))


def _by_index(asked: DatasetQuestion, target: Any) -> Any:
    if isinstance(target, list):
        return [_by_index(asked, each) for each in target]
    if isinstance(target, str) and not target.isdecimal():
        return target  # Some copies of a data set name what others number.
    if not 0 <= int(target) < len(asked.options):
        raise ValueError(f"there is no option number {target}")
    numbered = has_numeric_levels(asked.kind, asked.descriptions)
    return (asked.descriptions if numbered else asked.options)[int(target)]
