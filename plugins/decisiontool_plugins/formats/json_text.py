"""Reads and writes JSON Lines, and JSON lists of objects. Either may have either suffix."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, ClassVar

from decisiontool.data import text_files
from decisiontool.data.formats import Format, Reading, Row
from decisiontool.errors import InputError
from decisiontool_runtime.parsing import json_values


class JsonLines(Format):
    suffixes: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson")

    def recognises(self, start: bytes) -> bool:
        return start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")[:1] in (b"{", b"[")

    def read(self, reading: Reading) -> Iterator[Row]:
        encoding = text_files.detect_encoding(reading)
        start = list(islice(filter(str.strip, text_files.read_lines(reading, encoding)), 2))
        lines = text_files.read_lines(reading, encoding)
        return parse_json_lines(lines) if _is_json_lines(start) else _parse_document(lines, reading)

    def write(
        self, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], stream: BinaryIO
    ) -> None:
        for row in rows:
            stream.write(json_values.dump(row).encode() + b"\n")


class Json(JsonLines):
    suffixes = (".json",)

    def write(
        self, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], stream: BinaryIO
    ) -> None:
        stream.write(b"[")
        for i, row in enumerate(rows):
            stream.write((b",\n" if i else b"\n") + json_values.dump(row).encode())
        stream.write(b"\n]\n")


def _is_json_lines(start: Sequence[str]) -> bool:
    """Return whether a file's first two lines look like JSON Lines, even if one is invalid."""
    if len(start) < 2:
        return not start
    with suppress(ValueError):
        return isinstance(json_values.parse(start[0]), dict)
    return all(line.startswith("{") for line in start)


def parse_json_lines(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line and not line.isspace():
            try:
                yield _make_row(number, json_values.parse(line))
            except ValueError as error:
                yield Row(number, {"line": line.rstrip("\n")}, json_values.describe_error(error))


def _make_row(number: int, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(number, value)
    return Row(number, {"line": json_values.dump(value)}, "each row must be a JSON object")


def _parse_document(lines: Iterable[str], reading: Reading) -> Iterator[Row]:
    try:
        value = json_values.parse("".join(lines))
    except ValueError as error:
        raise reading.problem(
            getattr(error, "lineno", 1), f"{json_values.describe_error(error)}."
        ) from error
    if isinstance(value, dict):
        # An API's reply wraps its rows, as in {"data": [...]}; anything else is a single row.
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        wrapped = len(lists) == 1 and not any(key in reading.expected for key in value)
        value = lists[0] if wrapped else [value]
    if not isinstance(value, list):
        raise InputError(f"{reading.origin} must hold a list of JSON objects.")
    return (_make_row(number, item) for number, item in enumerate(value, 1))
