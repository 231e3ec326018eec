"""The values of structured fields, in the one form that every file format and request gives."""

import math
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any, TypeAlias

from decisiontool import limits
from decisiontool.data import cells
from decisiontool.schema.records import Structured

Value: TypeAlias = float | int | str | bool

# NA may be a region, and None a category. A spreadsheet's failed formula has no value.
_GAPS = (cells.NOTHING - {"na", "none"}) | {"#div/0!", "#value!", "#ref!", "#num!", "#name?"}
_LARGEST_EXACT_INTEGER = 2**53


def value_of(value: Any) -> Value | None:
    """A number, a category or a boolean, or None for a gap. Raises ValueError."""
    if isinstance(value, Mapping | list | tuple) or getattr(value, "shape", None):
        raise ValueError("it is nested, but a field holds one number, text or boolean")
    if hasattr(value, "item"):  # A NumPy scalar.
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | date | time | timedelta):
        text = cells.text_of(value)
        return None if text is None or text.lower() in _GAPS else text
    if not isinstance(value, int | float | Decimal):
        raise ValueError("it must be a number, text or a boolean")
    if not isinstance(value, int) and not math.isfinite(value):
        raise ValueError(f"{value} isn't a finite number. Write a gap as null or an empty cell")
    if not -limits.FIELD_MAGNITUDE <= value <= limits.FIELD_MAGNITUDE:
        raise ValueError(f"its magnitude is above {limits.FIELD_MAGNITUDE:g}")
    number = float(value)
    return int(number) if number.is_integer() and abs(number) <= _LARGEST_EXACT_INTEGER else number


def structured_of(given: Any) -> Structured:
    """The `fields` object of a record or a request, without its gaps. Raises ValueError."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ValueError('it must be an object, as in {"tier": "gold", "amount": 720}')
    if len(given) > limits.FIELDS_PER_STATE:
        raise ValueError(f"there are more than {limits.FIELDS_PER_STATE:,} fields")
    values: dict[str, Value | None] = {}
    for key, value in given.items():
        try:
            if (name := cells.text_of(key)) is None or name in values:
                raise ValueError("its name is empty or repeated")
            values[name] = value_of(value)
        except ValueError as error:
            raise ValueError(f"{str(key)[:100]!r}: {error}") from None
    return {name: value for name, value in sorted(values.items()) if value is not None}
