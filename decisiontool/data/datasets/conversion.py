"""Converts a data set's rows to examples by following its recipe.

Only the columns that the recipe names ever reach a record.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from decisiontool.data import examples, state_columns
from decisiontool.data.datasets.labelled_rows import parse_targets
from decisiontool.data.datasets.locations import SINGLE_SPLIT, normalise_split
from decisiontool.data.datasets.near_duplicates import fingerprint, fingerprint_campaign, iter_texts
from decisiontool.data.formats import Row
from decisiontool.data.recipe import QuestionRecipe, Recipe
from decisiontool.errors import InputError, join_names
from decisiontool.events import Caution, OnEvent
from decisiontool_runtime.names import normalise_name
from decisiontool_runtime.parsing import cells
from decisiontool_runtime.schema.media import MEDIA_KEYS
from decisiontool_runtime.schema.records import value_as_text

EXCLUSION_KEY = "\0excluded"
"""A reader excludes a row by storing the reason under this key, which no real column can have."""

OUT_OF_SCOPE = "outside the subset"

_SLOT = re.compile(r"\{([^{}]+)\}")
_UNUSABLE, _MAX_PROBLEMS_SHOWN = "unusable", 3


class _MissingColumnError(Exception):
    pass


def _look_up(names: str, row: Mapping[str, Any]) -> Any:
    """Return the value of a template's slot.

    `a|b` is the first of those columns that isn't blank. `a.b` is the key `b` of column `a`, or of
    each item if the column holds a list.
    """
    blanks = []
    for name in names.split("|"):
        column, *keys = [name] if normalise_name(name) in row else name.split(".")
        if normalise_name(column) in row:
            value = row[normalise_name(column)]
            for key in keys:
                value = cells.parse_nested(value)
                value = [x[key] for x in value] if isinstance(value, list) else value[key]
            if not cells.is_blank(value):
                return value
            blanks.append(value)
    if not blanks:
        raise _MissingColumnError(names)
    return blanks[0]


def _fill(template: Any, row: Mapping[str, Any]) -> Any:
    """Fill a template from a row. A template that is only one slot keeps that value's type."""
    if isinstance(template, dict):
        return {key: _fill(item, row) for key, item in template.items()}
    if isinstance(template, list):
        return [_fill(item, row) for item in template]
    if not isinstance(template, str):
        return template
    if slot := _SLOT.fullmatch(template):
        return _look_up(slot[1], row)
    return _SLOT.sub(lambda match: value_as_text(_look_up(match[1], row)), template)


class RecipeConverter:
    """Collects examples by split as rows are added, and counts the rows that are left out."""

    def __init__(self, name: str, recipe: Recipe, unpacked: Path | None) -> None:
        self._name, self._recipe, self._unpacked = name, recipe, unpacked
        self._constant_questions: dict[str, examples.DatasetQuestion] = {}
        self._row_counts: Counter[str] = Counter()
        self._ids: defaultdict[str, set[str]] = defaultdict(set)
        self._problems: list[str] = []
        self.splits: defaultdict[str, list[examples.Example]] = defaultdict(list)
        self.excluded: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, rows: Iterable[Row], split: str, origin: str, base: Path) -> None:
        """Convert rows of one split.

        `origin` names them in messages, and media paths start at `base`.
        """
        for row in rows:
            values = {normalise_name(key): value for key, value in row.values.items()}
            row_split = split
            try:
                if row.problem is not None:
                    raise ValueError(row.problem)
                if split == SINGLE_SPLIT and self._recipe.split_column:
                    cell = _look_up(self._recipe.split_column, values)
                    row_split = normalise_split(value_as_text(cell))
                if self._recipe.splits and row_split not in self._recipe.splits:
                    continue
                row_split = normalise_split(self._recipe.splits.get(row_split, row_split))
                self._row_counts[row_split] += 1
                reason = row.values.get(EXCLUSION_KEY)
                if reason or self._is_out_of_scope(values):
                    self.excluded[row_split][reason or OUT_OF_SCOPE] += 1
                else:
                    self.splits[row_split] += self._convert_row(values, row_split, base)
            except _MissingColumnError as error:
                raise InputError(
                    f"{origin}, row {row.number}: the recipe of {self._name} names the column "
                    f"{str(error)!r}, and the row has only {join_names(map(repr, row.values))}."
                ) from None
            except (ValueError, LookupError, TypeError) as error:
                self.excluded[row_split][_UNUSABLE] += 1
                self._problems.append(f"{origin}, row {row.number}: {error}."[:400])

    def finish(self, on_event: OnEvent) -> None:
        """Warn of unusable rows, or raise InputError if they are the majority.

        Public data sets have a few bad rows, but many bad rows mean that the recipe is wrong.
        """
        usable, bad = sum(map(len, self._ids.values())), len(self._problems)
        if bad > usable:
            summary = f"{bad:,} rows of {self._name} don't fit its recipe, and only {usable:,} do."
            raise InputError(summary, self._problems[:_MAX_PROBLEMS_SHOWN])
        if not usable:
            raise InputError(
                f"The recipe of {self._name} keeps none of its rows. Check its `splits`, `where` "
                "and `requires`."
            )
        if bad:
            shown = " ".join(self._problems[:_MAX_PROBLEMS_SHOWN])
            message = f"Leaving out {bad:,} unusable rows of {self._name}. {shown}"
            on_event(Caution(message, "unusable_rows"))

    def _is_out_of_scope(self, row: Mapping[str, Any]) -> bool:
        for column, allowed in self._recipe.where.items():
            if cells.parse_text(_look_up(column, row)) not in map(cells.parse_text, allowed):
                return True
        return any(cells.is_blank(_look_up(column, row)) for column in self._recipe.requires)

    def _convert_row(self, row: dict[str, Any], split: str, base: Path) -> list[examples.Example]:
        recipe = self._recipe
        parsed = {name: cells.parse_nested(_look_up(name, row)) for name in recipe.json_columns}
        row |= {normalise_name(name): value for name, value in parsed.items()}
        row.setdefault("_position", f"{split}-{self._row_counts[split]}")
        state = _fill(recipe.state, row)
        if isinstance(recipe.state, dict):
            state = {key: item for key, item in state.items() if item not in (None, "", [])}
            for medium in state.keys() & MEDIA_KEYS:
                state[medium] = state_columns.parse_file_list(state[medium], base)
        state = state_columns.parse_media_state(state, base, self._unpacked)
        fields = list(self._parse_fields(row))
        family = recipe.family or self._name
        keys = [value_as_text(_fill(template, row)) for template in recipe.group]
        groups = [f"{family}/{i}/{fingerprint(key)}" for i, key in enumerate(keys) if key.strip()]
        groups += [f"{family}/campaign/{fingerprint_campaign(state)}"] if recipe.campaigns else []
        language = value_as_text(_fill(recipe.language, row))
        tags: dict[str, Any] = {"source": self._name, "groups": tuple(groups)}
        tags["language"] = recipe.language_codes.get(language, language)
        record_id = cells.parse_text(_fill(recipe.id, row))
        if record_id is None or record_id in self._ids[split]:
            record_id = f"{split}-{self._row_counts[split]}"
        self._ids[split].add(record_id)
        return [examples.Example(record_id, state, **tags, **item) for item in fields]

    def _parse_fields(self, row: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the question and label keywords of an Example, once for each labelled field."""
        specs = self._recipe.questions
        if isinstance(specs, str):
            yield from parse_targets(_fill(specs, row), _fill(self._recipe.targets, row))
            return
        targets = {name: _fill(spec.target, row) for name, spec in specs.items()}
        # For an independent question, a blank cell means that no label applies.
        answered = {
            name: spec
            for name, spec in specs.items()
            if spec.type == "independent" or "" in spec.values or not cells.is_blank(targets[name])
        }
        if not answered:
            raise ValueError("it has no target")
        for name, spec in answered.items():
            is_list = spec.type == "independent" or spec.target_is == "votes"
            target = _split_items(targets[name]) if is_list else targets[name]
            target = _map_values(target, spec.values)
            if spec.type == "choice" and spec.criteria is None:
                instructions, label = _fill(spec.instructions, row), cells.parse_name(target)
                yield {"label": label, "instructions": instructions, "question": name}
                continue
            question = self._build_question(name, spec, row)
            if spec.target_is == "votes":
                target = examples.compute_vote_shares(question, target)
            elif spec.target_is == "index":
                target = _resolve_index(question, cells.parse_nested(target))
            elif spec.type == "independent" and isinstance(target, list):
                target = list(dict.fromkeys(target))
            yield from parse_targets({name: question}, {name: target})

    def _build_question(
        self, name: str, spec: QuestionRecipe, row: Mapping[str, Any]
    ) -> examples.DatasetQuestion:
        if name in self._constant_questions:
            return self._constant_questions[name]
        criteria = cells.parse_nested(_fill(spec.criteria, row))
        if spec.type in ("choice", "independent") and not isinstance(criteria, dict):
            criteria = dict.fromkeys(cells.parse_options(criteria) or ())
        elif isinstance(criteria, dict):
            criteria = {option: text or None for option, text in criteria.items()}
        keys = {"instructions": _fill(spec.instructions, row), "criteria": criteria}
        question = examples.parse_dataset_question({"type": spec.type, **keys})
        if not any(map(_SLOT.search, iter_texts([spec.instructions, spec.criteria]))):
            self._constant_questions[name] = question
        return question


def list_recipe_columns(recipe: Recipe) -> set[str]:
    """Return the columns that a recipe names, which help to find a table's header and delimiter."""
    templates = recipe.model_dump(include={"state", "questions", "targets", "group", "id"})
    slots = (slot for template in iter_texts(templates) for slot in _SLOT.findall(template))
    return {normalise_name(name) for slot in slots for name in slot.split("|")}


def _split_items(cell: Any) -> Any:
    if cells.is_blank(cell := cells.parse_nested(cell)):
        return []
    return [item.strip() for item in cell.split("|")] if isinstance(cell, str) else cell


def _map_values(target: Any, values: Mapping[str, str]) -> Any:
    """Apply a question's `values` table to a target. The key `*` matches any other value."""
    if isinstance(target, list):
        return [_map_values(item, values) for item in target]
    if not values or isinstance(target, dict):
        return target
    folded = {normalise_name(name): new for name, new in values.items()}
    return folded.get(normalise_name(value_as_text(target).strip()), values.get("*", target))


def _resolve_index(question: examples.DatasetQuestion, target: Any) -> Any:
    if isinstance(target, list):
        return [_resolve_index(question, item) for item in target]
    if isinstance(target, str) and not target.isdecimal():
        return target  # Some copies of a data set have names where others have indices.
    if not 0 <= int(target) < len(question.options):
        raise ValueError(f"there is no option number {target}")
    numbered = examples.has_numeric_levels(question.kind, question.descriptions)
    return (question.descriptions if numbered else question.options)[int(target)]
