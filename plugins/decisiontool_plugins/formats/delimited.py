"""CSV and TSV. Every cell is read as text, so that 007 and 1e3 stay as they are."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, ClassVar

from decisiontool import limits
from decisiontool.data import spreadsheet, text_files
from decisiontool.data.formats import Block, Format, Reading, Row
from decisiontool.events import Note
from decisiontool_plugins.formats import cell_grid


class Csv(Format):
    suffixes: ClassVar[tuple[str, ...]] = (".csv",)
    separators: ClassVar[str] = ",;\t|"
    """Those tried when reading. The first is written, and wins a tie."""

    def read(self, reading: Reading) -> Iterator[Row]:
        return self._grid(reading).rows()

    def blocks(self, reading: Reading) -> Iterator[Block]:
        return self._grid(reading).blocks()

    def _grid(self, reading: Reading) -> cell_grid.CellGrid:
        csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))
        encoding = text_files.detect_encoding(reading)
        start = list(islice(text_files.read_lines(reading, encoding), cell_grid.HEADER_SEARCH_ROWS))
        separator = max(self.separators, key=lambda each: _fit(start, each, reading))
        return cell_grid.CellGrid(_cells(reading, encoding, separator), reading, separator)

    def write(
        self, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], stream: BinaryIO
    ) -> None:
        for line in spreadsheet.format_csv_lines(columns, rows, self.separators[0]):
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
            best = max(best, cell_grid.score_header(cells, reading.expected))
    return best


def _cells(reading: Reading, encoding: str, separator: str) -> Iterator[cell_grid.GridLine]:
    quoted = separator != "\t" or _has_quoting(reading, encoding)
    reader = csv.reader(
        text_files.read_lines(reading, encoding),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = 1
    try:
        for cells in reader:
            yield number, [spreadsheet.unescape_formula(c) if c[:1] == "'" else c for c in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise reading.problem(
            number,
            f"a quoted cell isn't closed properly ({error}). "
            'Inside quotes, write a quotation mark as "".',
        ) from error


def _has_quoting(reading: Reading, encoding: str) -> bool:
    """Tab-separated files come with CSV's quoting, or with none and texts that start with quotes.

    In the second kind, quoting either fails to parse, or joins lines that are whole rows already.
    """
    rows = csv.reader(
        text_files.read_lines(reading, encoding), delimiter="\t", skipinitialspace=True, strict=True
    )
    try:
        if not any("\n" in cell for cells in rows for cell in cells if "\t" in cell):
            return True
        if (
            len(
                {
                    line.count("\t")
                    for line in text_files.read_lines(reading, encoding)
                    if line.strip()
                }
            )
            > 1
        ):
            return True
    except csv.Error:
        pass
    reading.on_event(Note(f"{reading.origin} has stray quotes, so all of them are read as text."))
    return False
