"""JSON Lines, and JSON files that hold a list of objects. Either is read under either suffix."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, ClassVar

from decisiontool.data import json_values, text
from decisiontool.data.formats import Format, Reading, Row
from decisiontool.errors import InputError


class JsonLines(Format):
    suffixes: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson")

    def recognises(self, start: bytes) -> bool:
        return start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")[:1] in (b"{", b"[")

    def read(self, reading: Reading) -> Iterator[Row]:
        encoding = text.encoding_of(reading)
        start = list(islice(filter(str.strip, text.lines(reading, encoding)), 2))
        lines = text.lines(reading, encoding)
        values = _by_line(lines, reading) if _is_lines(start) else _whole(lines, reading)
        for number, value in values:
            if not isinstance(value, dict):
                raise reading.problem(number, "each row must be a JSON object.")
            yield Row(number, value)

    def write(
        self, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], stream: BinaryIO
    ) -> None:
        for row in rows:
            stream.write(_encoded(row) + b"\n")


class Json(JsonLines):
    suffixes = (".json",)

    def write(
        self, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], stream: BinaryIO
    ) -> None:
        stream.write(b"[")
        for i, row in enumerate(rows):
            stream.write((b",\n" if i else b"\n") + _encoded(row))
        stream.write(b"\n]\n")


def _encoded(row: Mapping[str, Any]) -> bytes:
    return json_values.dump(row).encode()


def _is_lines(start: Sequence[str]) -> bool:
    """Whether the file has an object on each line. One bad line doesn't change what it is."""
    if len(start) < 2:
        return not start
    with suppress(ValueError):
        return isinstance(json_values.parse(start[0]), dict)
    return all(line.startswith("{") for line in start)


def _by_line(lines: Iterable[str], reading: Reading) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, json_values.parse(line)
            except ValueError as error:
                raise _invalid(reading, number, error) from error


def _whole(lines: Iterable[str], reading: Reading) -> Iterator[tuple[int, Any]]:
    try:
        value = json_values.parse("".join(lines))
    except ValueError as error:
        raise _invalid(reading, getattr(error, "lineno", 1), error) from error
    if isinstance(value, dict):
        # An API's reply wraps its rows, as in {"data": [...]}; anything else is a single row.
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        wrapped = len(lists) == 1 and not any(key in reading.expected for key in value)
        value = lists[0] if wrapped else [value]
    if not isinstance(value, list):
        raise InputError(f"{reading.origin} must hold a list of JSON objects.")
    return enumerate(value, 1)


def _invalid(reading: Reading, number: int, error: ValueError) -> InputError:
    why = str(error)
    if isinstance(error, json.JSONDecodeError):
        why = f"{error.msg}, at column {error.colno}"
    return reading.problem(number, f"this isn't usable JSON ({why}).")
