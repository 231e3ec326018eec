"""A label audit's file, once a judge has filled in its verdicts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decisiontool.data import cells, files
from decisiontool.data.columns import Columns
from decisiontool.data.table import Table
from decisiontool.errors import listed
from decisiontool.events import OnEvent
from decisiontool_store.names import fold

UNIFORM, SHARED_ERROR, BOTH = "uniform", "shared-error", "both"
VERDICTS = ("correct", "ambiguous", "wrong", "convention")

_USUAL = {name: (name,) for name in ("id", "question", "sample", "verdict")}


@dataclass(frozen=True)
class Judged:
    sample: str
    verdict: str | None
    """None where it was left blank."""


def read(path: str | Path, on_event: OnEvent, encoding: str | None) -> list[Judged]:
    columns = Columns(_USUAL, {})
    with files.opened(path, columns.expected, encoding=encoding, on_event=on_event) as opened:
        reader, reading = opened
        table = Table(reader.blocks(reading), columns, ("sample", "verdict"), reading.origin)
    samples = table.parsed("sample", lambda cell: _one_of(cell, (UNIFORM, SHARED_ERROR, BOTH)))
    verdicts = table.parsed("verdict", lambda cell: cells.text_of(cell) and _one_of(cell, VERDICTS))
    keys = zip(
        table.parsed("id", cells.text_of), table.parsed("question", cells.text_of), strict=True
    )
    seen: dict[object, int] = {}
    for position, key in enumerate(keys):
        if key[0] is not None and (first := seen.setdefault(key, position)) != position:
            table.reject(position, "id", f"it repeats row {table.numbers[first]}")
    table.refuse_problems("Fix them, and keep each judge's verdicts in a file of their own.")
    return list(map(Judged, samples, verdicts))


def _one_of(cell: Any, names: tuple[str, ...]) -> str:
    text = cells.text_of(cell) or ""
    for name in names:
        if fold(text) in (fold(name), fold(f"label {name}")):
            return name
    raise ValueError(f"{text!r} is none of: {listed(names)}")
