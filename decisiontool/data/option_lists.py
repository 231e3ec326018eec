"""`--options`: names separated by commas, or a file of names with descriptions."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from decisiontool.data import cells, files, json_values, text_files
from decisiontool.data.formats import Format, Reading
from decisiontool.errors import InputError
from decisiontool.schema.records import Content
from decisiontool_store.names import normalise_name

OptionsInput: TypeAlias = str | Path | Sequence[str] | Mapping[str, Content | None]

_NAMES = ("name", "option", "action", "label", "queue", "team", "id")
_DESCRIPTIONS = ("description", "meaning", "text")


def read_options(given: OptionsInput) -> dict[str, Content | None]:
    """Each option's description, or None, in the order given."""
    try:
        pairs = _pairs(given)
        names = cells.parse_options([name for name, _ in pairs]) or ()
        described = [cells.parse_state(text) if text else None for _, text in pairs]
    except ValueError as error:
        raise InputError(f"--options {str(given)[:200]!r} can't be used: {error}.") from error
    return dict(zip(names, described, strict=True))


def _pairs(given: OptionsInput) -> list[tuple[Any, Any]]:
    if isinstance(given, Mapping):
        return list(given.items())
    if not isinstance(given, str | Path):
        return [(name, None) for name in given]
    # os.path, since pathlib raises on a list of names that is too long to be a file's.
    if os.path.isfile(given):  # noqa: PTH113
        with files.open_input(given, (*_NAMES, *_DESCRIPTIONS)) as (reader, reading):
            return _from_file(reader, reading, Path(given).suffix.lower())
    if isinstance(given, Path) or ("," not in given and _looks_like_a_file(given)):
        raise ValueError("there is no such file")
    return [(name, None) for name in given.split(",")]


def _looks_like_a_file(name: str) -> bool:
    return name.lower().endswith(".txt") or files.find_format(name) is not None


def _from_file(reader: Format, reading: Reading, suffix: str) -> list[tuple[Any, Any]]:
    if suffix in (".json", ".txt", ""):
        lines = list(text_files.read_lines(reading, text_files.detect_encoding(reading)))
        if suffix != ".json":
            return [line.partition(":")[::2] for line in map(str.strip, lines) if line]
        value = json_values.parse("".join(lines))
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, list) and not any(isinstance(each, dict) for each in value):
            return [(name, None) for name in value]
    pairs = []
    for row in reader.read(reading):
        values = {normalise_name(name): value for name, value in row.values.items()}
        if row.problem is not None:
            raise ValueError(f"row {row.number}: {row.problem}")
        if not any(name in values for name in _NAMES):
            raise ValueError("it needs a header with the columns name and description")
        name, description = (
            next((values[key] for key in keys if key in values), None)
            for keys in (_NAMES, _DESCRIPTIONS)
        )
        pairs.append((name, description))
    return pairs
