"""CSV and TSV. Every cell is read as text, so that 007 and 1e3 stay as they are."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, ClassVar

from decisiontool import limits
from decisiontool.data import spreadsheet, text
from decisiontool.data.formats import Format, Reading, Row
from decisiontool_plugins.formats import grid


class Csv(Format):
    suffixes: ClassVar[tuple[str, ...]] = (".csv",)
    separators: ClassVar[str] = ",;\t|"
    """Those tried when reading. The first is written, and wins a tie."""

    def read(self, reading: Reading) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))
        encoding = text.encoding_of(reading)
        start = list(islice(text.lines(reading, encoding), grid.HEADER_WITHIN))
        separator = max(self.separators, key=lambda each: _fit(start, each, reading))
        return grid.rows_of(_cells(reading, encoding, separator), reading)

    def write(
        self, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], stream: BinaryIO
    ) -> None:
        for line in spreadsheet.lines(columns, rows, self.separators[0]):
            stream.write(line.encode())


class Tsv(Csv):
    suffixes = (".tsv", ".tab")
    separators = "\t,;|"


def _fit(start: Sequence[str], separator: str, reading: Reading) -> tuple[int, bool]:
    """How good a header this separator finds."""
    best = (0, False)
    with suppress(csv.Error):
        for line in start:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            best = max(best, grid.header_score(cells, reading.expected))
    return best


def _cells(reading: Reading, encoding: str, separator: str) -> Iterator[grid.Line]:
    # Tab-separated files come both with CSV's quoting and with none, where a text may well start
    # with a quotation mark. Only the first kind parses strictly.
    quoted = separator != "\t" or _parses(text.lines(reading, encoding))
    reader = csv.reader(
        text.lines(reading, encoding),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = 1
    try:
        for cells in reader:
            yield number, [spreadsheet.unguard(c) if c[:1] == "'" else c for c in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise reading.problem(
            number,
            f"a quoted cell isn't closed properly ({error}). "
            'Inside quotes, write a quotation mark as "".',
        ) from error


def _parses(lines: Iterable[str]) -> bool:
    try:
        for _ in csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True):
            pass
    except csv.Error:
        return False
    return True
