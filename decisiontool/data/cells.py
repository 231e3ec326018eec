"""One cell at a time, as people and programs write them. Each raises ValueError with the reason."""

import json
import math
import re
import unicodedata
from contextlib import suppress
from typing import Any

from decisiontool import limits
from decisiontool.data import json_values
from decisiontool.schema.records import Content
from decisiontool_store.names import normalise_name

MISSING_MARKERS = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "n/a", "#n/a", "na", "null", "none", "\\n"}
)
"""How exports write a missing value, in lower case."""

_NO_NAME = MISSING_MARKERS - {"na", "none"} | {"nan"}
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")


def parse_text(value: Any) -> str | None:
    """A name or an id, or None if it is blank. A spreadsheet's 3.0 is 3."""
    if type(value) is not str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return None  # NaN is how pandas writes a blank.
        if isinstance(value, dict | list | bytes):
            raise ValueError("it must be one name")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        value = str(value).lower() if isinstance(value, bool) else str(value)
    if len(value) > limits.NAME_CHARACTERS:
        raise ValueError(f"it is longer than {limits.NAME_CHARACTERS:,} characters")
    return _tidy(value) or None


def _tidy(text: str) -> str:
    """Without the differences that depend on the program which saved it."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("it holds bytes that aren't UTF-8 text") from None
        text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")
    return text.strip()


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in MISSING_MARKERS)


def is_missing_name(value: Any) -> bool:
    """Narrower, since a team may well be called NA, and an option None."""
    return value is None or str(value).strip().lower() in _NO_NAME


def parse_id(value: Any) -> str | None:
    text = parse_text(value)
    return None if text is None or text.lower() in _NO_NAME else text


def parse_name(value: Any) -> str:
    if (name := parse_text(value)) is None:
        raise ValueError("it is empty")
    return name


def parse_state(value: Any) -> Content:
    if type(value) is str and len(value) <= limits.STATE_CHARACTERS and (text := _tidy(value)):
        return text
    if isinstance(value, bytes):
        raise ValueError("it holds bytes, not text")
    state: Content | None
    if isinstance(value, dict | list):
        state, size = value, len(to_json_text(value))
    else:
        state = _tidy(value) if isinstance(value, str) else parse_text(value)
        size = len(state or "")
    if not state:
        raise ValueError("it is empty")
    if size > limits.STATE_CHARACTERS:
        raise ValueError(f"it is longer than {limits.STATE_CHARACTERS:,} characters")
    return state


def to_json_text(value: Any) -> str:
    try:
        return _tidy(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError("it holds something that JSON can't, such as NaN or a date") from None


def parse_nested(value: Any) -> Any:
    """A cell that holds a JSON object or list as text, parsed. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return json_values.parse(value)
        except ValueError as error:
            raise ValueError(json_values.describe_error(error)) from None
    return value


def is_object(cell: Any) -> bool:
    return isinstance(cell, dict) or (isinstance(cell, str) and cell.lstrip().startswith("{"))


def parse_options(value: Any) -> tuple[str, ...] | None:
    """A list, a JSON list in a cell, or names separated by `|`."""
    if is_blank(value):
        return None
    if isinstance(value := parse_nested(value), str):
        value = value.split("|")
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("it must list the options, as JSON or separated by |")
    if len(value) > limits.OPTIONS_PER_QUESTION:
        raise ValueError(f"it lists more than {limits.OPTIONS_PER_QUESTION:,} options")
    names = tuple(map(parse_name, value))
    if len(set(map(normalise_name, names))) < len(names):
        raise ValueError("an option is listed twice")
    return names


def parse_number(value: Any) -> float | None:
    """Also with a decimal comma, or as a percentage."""
    if is_missing(value):
        return None
    if not isinstance(value, bool | dict | list) and "_" not in (text := str(value)):
        text = re.sub(r"\s", "", text).replace("\u2212", "-") if not _plain(text) else text
        try:
            if text.endswith("%"):
                # In the exponent, since dividing would make 7% differ from 0.07.
                return float(text[:-1].replace(",", ".") + "e-2")
            return float(text.replace(",", "."))
        except ValueError:
            pass
    raise ValueError(f"{value!r} isn't a number")


def _plain(text: str) -> bool:
    return text.isascii() and " " not in text


def parse_propensity(value: Any) -> float | None:
    if (
        type(value) is str
        and value[:2] == "0."
        and value[2:].isdecimal()
        and (plain := float(value))
    ):
        return plain
    number = parse_number(value)
    if number is not None and not 0 < number <= 1:
        raise ValueError(f"{value!r} isn't a probability above 0 and up to 1. Blank means unknown")
    return number


def parse_weight(value: Any) -> float:
    if isinstance(value, str) and _THOUSANDS_OR_DECIMALS.fullmatch(value.strip()):
        raise ValueError(f"the comma in {value!r} could mark thousands or decimals. Use a point")
    number = parse_number(value)
    if number is not None and not 0 < number < math.inf:
        raise ValueError(f"{value!r} isn't a positive number")
    return 1.0 if number is None else number


def parse_meta(value: Any) -> str | None:
    if is_blank(value):
        return None
    with suppress(ValueError):  # Text that merely starts with a bracket stays text.
        value = parse_nested(value)
    return to_json_text(_dates_as_text(value))


def _dates_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _dates_as_text(each) for key, each in value.items()}
    return value.isoformat() if hasattr(value, "isoformat") else value
