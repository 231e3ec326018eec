"""A label audit's file, once a judge has filled in its verdicts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decisiontool.data import cells, files
from decisiontool.data.columns import ColumnMatcher
from decisiontool.data.table import InputTable
from decisiontool.errors import join_names
from decisiontool.events import OnEvent
from decisiontool_store.names import normalise_name

UNIFORM, SHARED_ERROR, BOTH = "uniform", "shared-error", "both"
VERDICTS = ("correct", "ambiguous", "wrong", "convention")

_USUAL = {name: (name,) for name in ("id", "question", "sample", "verdict")}


@dataclass(frozen=True)
class LabelVerdict:
    sample: str
    verdict: str | None
    """None where it was left blank."""


def read_verdicts(path: str | Path, on_event: OnEvent, encoding: str | None) -> list[LabelVerdict]:
    columns = ColumnMatcher(_USUAL, {})
    with files.open_input(
        path, columns.expected_names, encoding=encoding, on_event=on_event
    ) as opened:
        reader, reading = opened
        table = InputTable(reader.blocks(reading), columns, ("sample", "verdict"), reading.origin)
    samples = table.parse_field("sample", lambda cell: _one_of(cell, (UNIFORM, SHARED_ERROR, BOTH)))
    verdicts = table.parse_field(
        "verdict", lambda cell: cells.parse_text(cell) and _one_of(cell, VERDICTS)
    )
    keys = zip(
        table.parse_field("id", cells.parse_text),
        table.parse_field("question", cells.parse_text),
        strict=True,
    )
    seen: dict[object, int] = {}
    for position, key in enumerate(keys):
        if key[0] is not None and (first := seen.setdefault(key, position)) != position:
            table.reject(position, "id", f"it repeats row {table.row_numbers[first]}")
    table.raise_on_problems("Fix them, and keep each judge's verdicts in a file of their own.")
    return list(map(LabelVerdict, samples, verdicts))


def _one_of(cell: Any, names: tuple[str, ...]) -> str:
    text = cells.parse_text(cell) or ""
    for name in names:
        if normalise_name(text) in (normalise_name(name), normalise_name(f"label {name}")):
            return name
    raise ValueError(f"{text!r} is none of: {join_names(names)}")
