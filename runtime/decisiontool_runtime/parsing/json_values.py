"""Parses untrusted JSON strictly enough to store it, and writes JSON that is safe to print."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from decisiontool_runtime import limits

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# The json module escapes only the first 32 control characters. Terminals obey the ones below too,
# and some readers of JSON Lines end a line at U+2028 and U+2029.
_CONTROLS = re.compile("[\x7f-\x9f\u2028\u2029]")


def dump(value: Any, indent: int | None = None, *, compact: bool = False) -> str:
    separators = (",", ":") if compact else None
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, default=str)
    return _escape_controls(text)


def dump_lines(values: Iterable[Any]) -> bytes:
    """Return the values as compact JSON Lines.

    This writes floats several times faster than `dump`.
    """
    from pydantic_core import to_json

    return _escape_controls(b"".join(to_json(value) + b"\n" for value in values).decode()).encode()


def _escape_controls(text: str) -> str:
    if text.isascii() and "\x7f" not in text:
        return text
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def parse(text: str, on_number: Callable[[str], str] | None = None) -> Any:
    """Parse JSON. Raise ValueError if it is invalid, nested too deeply, or not valid Unicode.

    Each number's text passes through `on_number` before it is converted.
    """
    try:
        if on_number is None:
            value = json.loads(text)
        else:
            value = json.loads(
                text,
                parse_int=lambda digits: int(on_number(digits)),
                parse_float=lambda digits: float(on_number(digits)),
            )
    except RecursionError:
        raise ValueError(f"nested more than {limits.JSON_NESTING} deep") from None
    if text.count("[") + text.count("{") > limits.JSON_NESTING and _is_too_deep(value):
        raise ValueError(f"nested more than {limits.JSON_NESTING} deep")
    if _SURROGATE_ESCAPE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ValueError(
                "it holds half of a surrogate pair, which isn't valid Unicode"
            ) from None
    return value


def describe_error(error: ValueError) -> str:
    """Return the message for an error that `parse` raised."""
    reason = str(error)
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg}, at column {error.colno}"
    return f"this isn't usable JSON ({reason})"


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.JSON_NESTING + 1):
        containers = [v for v in level if isinstance(v, dict | list)]
        if not containers:
            return False
        level = [child for v in containers for child in (v.values() if isinstance(v, dict) else v)]
    return True
