"""Labelled rows: a state, its right answer, and optionally the options that it was offered."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from decisiontool.data import json_values
from decisiontool.data.columns import Columns, cell_text, fold
from decisiontool.data.formats import Row
from decisiontool.errors import InputError
from decisiontool.schema.records import Content

USUAL = {
    "state": ("state", "text", "message", "sentence", "utterance", "utt", "query", "body", "sms"),
    "label": ("label", "gold", "intent", "category", "class", "queue", "target"),
    "options": ("options",),
    "id": ("id",),
}
"""The column names that are recognised for each field, best first."""


@dataclass(frozen=True)
class Example:
    id: str
    state: Content
    label: str
    options: tuple[str, ...] | None = None


def columns_for(mapped: Mapping[str, str] | None) -> Columns:
    return Columns(USUAL, mapped or {})


def examples_of(rows: Iterable[Row], columns: Columns, origin: str, split: str) -> list[Example]:
    """A row with no id of its own is named by its split and its position, from 1."""
    rows = list(rows)
    if not rows:
        raise InputError(f"{origin} has no rows.")
    header = dict.fromkeys(column for row in rows for column in row.values)
    found = columns.match(header, ("state", "label"), origin)
    ids = [cell_text(row.values.get(found.get("id", ""))) for row in rows]
    usable = None not in ids and len(set(ids)) == len(ids)
    examples = []
    for position, (row, own_id) in enumerate(zip(rows, ids, strict=True), 1):
        values = {field: row.values.get(column) for field, column in found.items()}
        field = "state"
        try:
            state = state_of(values["state"])
            field = "label"
            label = name_of(values["label"])
            field = "options"
            options = options_of(values.get("options"))
            if options is not None and fold(label) not in map(fold, options):
                raise ValueError(f"the label {label!r} isn't among them")
        except ValueError as error:
            where = f"{origin}, row {row.number}, column {found[field]!r}"
            raise InputError(f"{where}: {error}. Fix or remove the row.") from error
        example_id = own_id if usable and own_id else f"{split}-{position}"
        examples.append(Example(example_id, state, label, options))
    return examples


def state_of(value: Any) -> Content:
    if isinstance(value, dict | list) and value:
        try:
            json_values.dump(value)
        except TypeError:
            raise ValueError("it holds something that is neither text nor JSON") from None
        return value
    if isinstance(value, bytes):
        raise ValueError("it holds bytes, not text")
    text = None if isinstance(value, dict | list) else cell_text(value)
    if text is None:
        raise ValueError("it is empty")
    return text


def name_of(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError("it must be one name")
    if (name := cell_text(value)) is None:
        raise ValueError("it is empty")
    return name


def options_of(value: Any) -> tuple[str, ...] | None:
    """A list, a JSON list in a cell, or names separated by `|`."""
    if isinstance(value, str):
        value = json_values.parse(value) if value.lstrip().startswith("[") else value.split("|")
    if value is None:
        return None
    if not isinstance(value, list) or not value:
        raise ValueError("it must list the options, as JSON or separated by |")
    names = tuple(map(name_of, value))
    if len(set(map(fold, names))) < len(names):
        raise ValueError("an option is listed twice")
    return names
