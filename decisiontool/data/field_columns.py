"""A table's structured fields, from a `fields` column and from the columns that `--fields` names.

A text file doesn't say whether 720 is a number or a code, so each column gets a type from all of
its cells. A log remembers the types, so that its later files are read in the same way.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from decisiontool import limits
from decisiontool.data import cells, number_cells
from decisiontool.data.field_values import Value, structured_of, value_of
from decisiontool.data.number_cells import COMMA, POINT
from decisiontool.data.table import Table
from decisiontool.errors import InputError
from decisiontool.events import Caution, Note, OnEvent
from decisiontool.schema.records import Structured
from decisiontool_store.names import fold

AUTO, NUMBER, CATEGORY, BOOLEAN = "auto", "number", "category", "boolean"
_MARKS = {"decimal-point": POINT, "decimal-comma": COMMA}
_TYPES = (AUTO, NUMBER, CATEGORY, BOOLEAN, *_MARKS)
_BOOLEANS = {"true": True, "false": False}


def declared(given: str | Sequence[str], known: Mapping[str, str]) -> dict[str, str]:
    """The type of each NAME or NAME:TYPE of `--fields`, under the spelling that the log knows."""
    spelling, types = {fold(name): name for name in known}, {}
    for item in filter(str.strip, given.split(",") if isinstance(given, str) else given):
        name, colon, kind = (part.strip() for part in item.rpartition(":"))
        if not colon or kind not in _TYPES:
            name, kind = item.strip(), ""
        name = spelling.setdefault(fold(name), name)
        types[name] = kind or known.get(name, AUTO)
    if len(spelling) > limits.FIELDS_PER_STATE:
        raise InputError(f"--fields names more than {limits.FIELDS_PER_STATE:,} columns.")
    return types


def structured_rows(table: Table, on_event: OnEvent) -> list[Structured | None]:
    """Each row's fields, or None for a row that gives none and so needs a state.

    It fills in `table.field_types`. Call it before any other column is parsed.
    """
    if not table.field_types and "fields" not in table.mapping:
        return [None] * len(table)
    rows: list[Any] = table.parsed("fields", _object_of)
    for name in table.field_types:
        for position, value in enumerate(_column(table, name, on_event)):
            if value is not None:
                row = rows[position] = dict(rows[position] or {})
                if row.setdefault(name, value) != value:
                    table.reject(position, "fields", f"the column {name!r} has another value")
                elif len(row) == limits.FIELDS_PER_STATE + 1:
                    table.reject(position, "fields", f"it has more than {len(row) - 1:,} fields")
    if "state" in table.mapping:
        return rows
    advice = "If it has one, name it with --map state=COLUMN."
    on_event(Note(f"No column of {table.origin} is read as the text. {advice}"))
    return [row or {} for row in rows]


def _object_of(cell: Any) -> Structured | None:
    try:
        return None if cells.is_nothing(cell) else structured_of(cells.nested(cell))
    except ValueError as error:
        raise ValueError(f"{error}. --map fields= ignores the column") from None


def _column(table: Table, name: str, on_event: OnEvent) -> list[Value | None]:
    values = table.parsed("fields", value_of, column=table.column(name), name=name)
    distinct = [v for _, v in dict.fromkeys((type(v), v) for v in values) if v is not None]
    texts = [value for value in distinct if isinstance(value, str)]
    numbers = {text: found for text in texts if (found := number_cells.readings(text))}
    kind = table.field_types[name]
    if kind == AUTO:
        kind = table.field_types[name] = _inferred(table, name, distinct, numbers, on_event)
    if kind == AUTO:
        return values
    is_numeric = kind not in (CATEGORY, BOOLEAN)
    mark = _decimal_mark(table, name, numbers) if is_numeric else POINT

    def convert(value: Value | None) -> Value | None:
        if kind == CATEGORY:
            return cells.text_of(value)
        if cells.is_nothing(value):
            return None
        if kind == BOOLEAN and str(value).lower() in _BOOLEANS:
            return _BOOLEANS[str(value).lower()]
        if is_numeric and isinstance(value, str) and value in numbers:
            return value_of(numbers[value][mark])
        if is_numeric and not isinstance(value, str | bool):
            return value
        raise ValueError(
            f"{value!r} isn't a {NUMBER if is_numeric else 'boolean (true or false)'}. If the "
            f"column holds categories, import with --fields {name}:category"
        )

    return table.parsed("fields", convert, column=values, name=name)


def _inferred(
    table: Table,
    name: str,
    distinct: Sequence[Value],
    numbers: Mapping[str, Any],
    on_event: OnEvent,
) -> str:
    """The type of a column. It stays AUTO if the column is empty, or is of mixed JSON types."""
    values = [value for value in distinct if not cells.is_nothing(value)]
    if not values:
        return AUTO
    others = [str(v) for v in values if type(v) not in (int, float) and v not in numbers]
    if table.is_spreadsheet:
        if all(str(value).lower() in _BOOLEANS for value in values):
            return BOOLEAN
        if not others:
            return NUMBER
    else:
        kinds = {{bool: BOOLEAN, str: CATEGORY}.get(type(value), NUMBER) for value in values}
        if kinds != {CATEGORY}:
            return kinds.pop() if len(kinds) == 1 else AUTO
    if 2 * len(others) <= len(values) and not any(re.match(r"0\d", text) for text in others):
        why = f"{others[0]!r} isn't a number" if others else "the file stores its values as text"
        on_event(
            Caution(
                f"{table.origin}, column {name!r} is read as categories, because {why}. If it "
                f"holds numbers, import into a new log with --fields {name}:number."
            )
        )
    return CATEGORY


def _decimal_mark(table: Table, name: str, numbers: Mapping[str, Mapping[str, float]]) -> str:
    """The mark under which every one of these texts is a number. It is never guessed."""
    where = f"{table.origin}, column {name!r}"
    if len({sign for text in numbers for sign in number_cells.CURRENCY.findall(text)}) > 1:
        raise InputError(
            f"{where} has amounts in several currencies. Move the currency to a column of its "
            f"own, or import with --fields {name}:category."
        )
    misfits = {m: _first(t for t, own in numbers.items() if m not in own) for m in (POINT, COMMA)}
    if all(misfits.values()):
        raise InputError(
            f"{where} mixes decimal commas and decimal points: {misfits[POINT]!r} and "
            f"{misfits[COMMA]!r}. Use one of them, or import with --fields {name}:category."
        )
    if any(misfits.values()):
        return COMMA if misfits[POINT] else POINT
    if stated := _MARKS.get(table.field_types[name]):
        return stated
    # Only a file with semicolons is likely to use a point for thousands.
    doubtful = (t for t in numbers if COMMA in t or (POINT in t and table.separator == ";"))
    if text := _first(doubtful):
        raise InputError(
            f"{where}: {text!r} could be {numbers[text][POINT]:g} or {numbers[text][COMMA]:g}, and "
            f"no other cell shows the decimal mark. Import with --fields {name}:decimal-point or "
            f"--fields {name}:decimal-comma."
        )
    return POINT


def _first(texts: Iterable[str]) -> str | None:
    return next(iter(texts), None)
