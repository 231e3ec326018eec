"""JSON from outside, parsed strictly enough to store, and JSON that is safe to print."""

import json
import re
from collections.abc import Iterable
from typing import Any

from decisiontool import limits

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# json escapes the first 32 control characters. Terminals obey these too, and some readers of
# JSON Lines end a line at the last two.
_CONTROLS = re.compile("[\x7f-\x9f\u2028\u2029]")


def dump(value: Any, indent: int | None = None, *, compact: bool = False) -> str:
    separators = (",", ":") if compact else None
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, default=str)
    return _harmless(text)


def dump_lines(values: Iterable[Any]) -> bytes:
    """As JSON Lines. It writes floats several times as fast as `dump` does."""
    from pydantic_core import to_json

    return _harmless(b"".join(to_json(value) + b"\n" for value in values).decode()).encode()


def _harmless(text: str) -> str:
    if text.isascii() and "\x7f" not in text:
        return text
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def parse(text: str) -> Any:
    """Raises ValueError, with a message for the user."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(f"nested more than {limits.JSON_NESTING} deep") from None
    if text.count("[") + text.count("{") > limits.JSON_NESTING and _too_deep(value):
        raise ValueError(f"nested more than {limits.JSON_NESTING} deep")
    if _SURROGATE_ESCAPE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ValueError("it holds half of a surrogate pair, which is not text") from None
    return value


def describe_error(error: ValueError) -> str:
    """Why `parse` failed."""
    why = str(error)
    if isinstance(error, json.JSONDecodeError):
        why = f"{error.msg}, at column {error.colno}"
    return f"this isn't usable JSON ({why})"


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.JSON_NESTING + 1):
        containers = [v.values() if isinstance(v, dict) else v for v in level if _nests(v)]
        if not containers:
            return False
        level = [child for container in containers for child in container]
    return True


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)
