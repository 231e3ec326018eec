"""Parses the structured fields of one request or record."""

import math
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any, TypeAlias

from decisiontool_runtime import limits
from decisiontool_runtime.parsing import cells
from decisiontool_runtime.schema.records import Structured

FieldValue: TypeAlias = float | int | str | bool

_FORMULA_ERRORS = {"#div/0!", "#value!", "#ref!", "#num!", "#name?"}
# NA may be a region and None may be a category, so neither counts as missing.
_MISSING_VALUES = (cells.MISSING_MARKERS - {"na", "none"}) | _FORMULA_ERRORS
_LARGEST_EXACT_INTEGER = 2**53


def parse_field_value(value: Any) -> FieldValue | None:
    """Return a number, a category or a boolean, or None if it is missing.

    Raise ValueError if it is anything else.
    """
    if isinstance(value, Mapping | list | tuple) or getattr(value, "shape", None):
        raise ValueError("it is nested, but a field holds one number, text or boolean")
    if hasattr(value, "item"):  # A NumPy scalar.
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | date | time | timedelta):
        text = cells.parse_text(value)
        return None if text is None or text.lower() in _MISSING_VALUES else text
    if not isinstance(value, int | float | Decimal):
        raise ValueError("it must be a number, text or a boolean")
    if not isinstance(value, int) and not math.isfinite(value):
        raise ValueError(f"{value} isn't a finite number. Leave a missing value null or empty")
    if not -limits.FIELD_MAGNITUDE <= value <= limits.FIELD_MAGNITUDE:
        raise ValueError(f"its magnitude is above {limits.FIELD_MAGNITUDE:g}")
    number = float(value)
    return int(number) if number.is_integer() and abs(number) <= _LARGEST_EXACT_INTEGER else number


def parse_structured(fields: Any) -> Structured:
    """Return a `fields` object without its missing values. Raise ValueError if it is invalid."""
    if fields is None:
        return {}
    if not isinstance(fields, Mapping):
        raise ValueError('it must be an object, as in {"tier": "gold", "amount": 720}')
    if len(fields) > limits.FIELDS_PER_STATE:
        raise ValueError(f"there are more than {limits.FIELDS_PER_STATE:,} fields")
    values: dict[str, FieldValue | None] = {}
    for key, value in fields.items():
        try:
            if (name := cells.parse_text(key)) is None or name in values:
                raise ValueError("its name is empty or repeated")
            values[name] = parse_field_value(value)
        except ValueError as error:
            raise ValueError(f"{str(key)[:100]!r}: {error}") from None
    return {name: value for name, value in sorted(values.items()) if value is not None}
