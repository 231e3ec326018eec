"""Parses the structured fields of a request, or of a table's `fields` and `--fields` columns.

A text file doesn't say whether 720 is a number or a code, so each column's type is inferred from
all of its cells. A log remembers the types, so that its later files are read in the same way.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from decisiontool.data.table import InputTable
from decisiontool.errors import InputError
from decisiontool.events import Caution, Note, OnEvent
from decisiontool_runtime import limits
from decisiontool_runtime.names import normalise_name
from decisiontool_runtime.parsing import cells
from decisiontool_runtime.parsing.field_values import (
    FieldValue,
    parse_field_value,
    parse_structured,
)
from decisiontool_runtime.schema.records import Structured

POINT, COMMA = ".", ","
CURRENCY = re.compile(r"[$€£¥₹]")

_SPACES_IN_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_ACCOUNTING_NEGATIVE = re.compile(r"\A(?:\((.+)\)|(.+)-)\Z")
_NUMBER_PATTERNS = {
    # A leading zero, as in 007, marks a code, so these patterns don't match it.
    mark: re.compile(
        rf"[+-]?(?:(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:\{other}\d{{2,3}})*\{other}\d{{3}})"
        rf"(?:\{mark}\d+)?|\{mark}\d+)(?:e[+-]?\d+|%)?|[+-]?(?:nan|inf|infinity)",
        re.ASCII,
    )
    for mark, other in ((POINT, COMMA), (COMMA, POINT))
}


def parse_number_candidates(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal mark that fits it, or {} if it isn't a number.

    Unlike `cells.parse_number`, this accepts thousands separators and currency signs, so one text
    can have two values. The caller chooses between them by looking at the whole column.
    """
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    text = _SPACES_IN_THOUSANDS.sub("", CURRENCY.sub("", text, count=1)).strip().lower()
    text = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", text).replace(" %", "%")
    return {
        mark: float(text.replace(other, "").replace(mark, ".").replace("%", "e-2"))
        for mark, other in ((POINT, COMMA), (COMMA, POINT))
        if _NUMBER_PATTERNS[mark].fullmatch(text)
    }


AUTO, NUMBER, CATEGORY, BOOLEAN = "auto", "number", "category", "boolean"
_MARKS = {"decimal-point": POINT, "decimal-comma": COMMA}
_TYPES = (AUTO, NUMBER, CATEGORY, BOOLEAN, *_MARKS)
_BOOLEANS = {"true": True, "false": False}


def parse_field_types(fields: str | Sequence[str], known: Mapping[str, str]) -> dict[str, str]:
    """Return the type of each NAME or NAME:TYPE in `--fields`, under the log's spelling of NAME."""
    spelling, types = {normalise_name(name): name for name in known}, {}
    for item in filter(str.strip, fields.split(",") if isinstance(fields, str) else fields):
        name, colon, kind = (part.strip() for part in item.rpartition(":"))
        if not colon or kind not in _TYPES:
            name, kind = item.strip(), ""
        name = spelling.setdefault(normalise_name(name), name)
        types[name] = kind or known.get(name, AUTO)
    if len(spelling) > limits.FIELDS_PER_STATE:
        raise InputError(f"--fields names more than {limits.FIELDS_PER_STATE:,} columns.")
    return types


def parse_structured_rows(table: InputTable, on_event: OnEvent) -> list[Structured | None]:
    """Return each row's fields, or None for a row that has none and therefore needs a state.

    This fills in `table.field_types`. Call it before parsing any other column.
    """
    if not table.field_types and "fields" not in table.mapping:
        return [None] * len(table)
    rows: list[Any] = table.parse_field("fields", _parse_fields_cell)
    for name in table.field_types:
        for position, value in enumerate(_parse_column(table, name, on_event)):
            if value is not None:
                row = rows[position] = dict(rows[position] or {})
                if row.setdefault(name, value) != value:
                    table.reject(position, "fields", f"the column {name!r} has another value")
                elif len(row) == limits.FIELDS_PER_STATE + 1:
                    table.reject(position, "fields", f"it has more than {len(row) - 1:,} fields")
    if "state" in table.mapping:
        return rows
    advice = "If there is a text column, name it with --map state=COLUMN."
    on_event(Note(f"No column of {table.origin} is read as the text. {advice}"))
    return [row or {} for row in rows]


def _parse_fields_cell(cell: Any) -> Structured | None:
    try:
        return None if cells.is_missing(cell) else parse_structured(cells.parse_nested(cell))
    except ValueError as error:
        raise ValueError(f"{error}. To ignore the column, add --map fields=") from None


def _parse_column(table: InputTable, name: str, on_event: OnEvent) -> list[FieldValue | None]:
    values = table.parse_field("fields", parse_field_value, column=table.column(name), name=name)
    distinct = [v for _, v in dict.fromkeys((type(v), v) for v in values) if v is not None]
    texts = [value for value in distinct if isinstance(value, str)]
    numbers = {text: candidates for text in texts if (candidates := parse_number_candidates(text))}
    kind = table.field_types[name]
    if kind == AUTO:
        kind = table.field_types[name] = _infer_type(table, name, distinct, numbers, on_event)
    if kind == AUTO:
        return values
    is_numeric = kind not in (CATEGORY, BOOLEAN)
    mark = _find_decimal_mark(table, name, numbers) if is_numeric else POINT

    def convert(value: FieldValue | None) -> FieldValue | None:
        if kind == CATEGORY:
            return cells.parse_text(value)
        if cells.is_missing(value):
            return None
        if kind == BOOLEAN and str(value).lower() in _BOOLEANS:
            return _BOOLEANS[str(value).lower()]
        if is_numeric and isinstance(value, str) and value in numbers:
            return parse_field_value(numbers[value][mark])
        if is_numeric and not isinstance(value, str | bool):
            return value
        raise ValueError(
            f"{value!r} isn't a {NUMBER if is_numeric else 'boolean (true or false)'}. If the "
            f"column holds categories, import with --fields {name}:category"
        )

    return table.parse_field("fields", convert, column=values, name=name)


def _infer_type(
    table: InputTable,
    name: str,
    distinct: Sequence[FieldValue],
    numbers: Mapping[str, Any],
    on_event: OnEvent,
) -> str:
    """Return a column's type. It stays AUTO if the column is empty or mixes JSON types."""
    values = [value for value in distinct if not cells.is_missing(value)]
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
        reason = f"{others[0]!r} isn't a number" if others else "the file stores its values as text"
        message = (
            f"{table.origin}, column {name!r} is read as categories, because {reason}. If it holds "
            f"numbers, import into a new log with --fields {name}:number."
        )
        on_event(Caution(message, "field_read_as_category"))
    return CATEGORY


def _find_decimal_mark(
    table: InputTable, name: str, numbers: Mapping[str, Mapping[str, float]]
) -> str:
    """Return the decimal mark that fits all of the texts. Raise InputError if that is ambiguous."""
    where = f"{table.origin}, column {name!r}"
    if len({sign for text in numbers for sign in CURRENCY.findall(text)}) > 1:
        raise InputError(
            f"{where} has amounts in several currencies. Move the currency to a column of its "
            f"own, or import with --fields {name}:category."
        )
    misfits = {m: next((t for t in numbers if m not in numbers[t]), None) for m in (POINT, COMMA)}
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
    ambiguous = (t for t in numbers if COMMA in t or (POINT in t and table.separator == ";"))
    if text := next(ambiguous, None):
        raise InputError(
            f"{where}: {text!r} could be {numbers[text][POINT]:g} or {numbers[text][COMMA]:g}, and "
            f"no other cell shows the decimal mark. Import with --fields {name}:decimal-point or "
            f"--fields {name}:decimal-comma."
        )
    return POINT
