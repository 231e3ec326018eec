"""Excel and OpenDocument workbooks, through calamine. Formulas are read as their saved values."""

from collections.abc import Iterator, Sequence
from typing import Any

from decisiontool.data.formats import Format, Reading, Row
from decisiontool.errors import InputError, first_line
from decisiontool.events import Note
from decisiontool_plugins.formats import grid


class Workbook(Format):
    suffixes = (".xlsx", ".xlsm", ".xls", ".ods")

    def recognises(self, start: bytes) -> bool:
        return start.startswith(b"PK\x03\x04")

    def read(self, reading: Reading) -> Iterator[Row]:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            with reading.path.open("rb") as file:
                book = CalamineWorkbook.from_filelike(file)
            sheets = {
                name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in book.sheet_names
            }
        except CalamineError as error:
            raise InputError(
                f"{reading.origin} can't be read as a workbook: {first_line(error)}."
            ) from error

        def fit(cells: Sequence[Sequence[Any]]) -> tuple[int, bool]:
            start = cells[: grid.HEADER_WITHIN]
            return max((grid.header_score(r, reading.expected) for r in start), default=(0, False))

        name = max(sheets, key=lambda each: fit(sheets[each]))
        if len(sheets) > 1:
            reading.on_event(Note(f"Reading only the sheet {name!r} of {reading.origin}."))
        return grid.rows_of(enumerate(sheets[name], 1), reading)
