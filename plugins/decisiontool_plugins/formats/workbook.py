"""Reads Excel and OpenDocument workbooks with calamine. A formula is read as its saved value."""

import zipfile
from contextlib import suppress

from decisiontool.data.formats import Reading
from decisiontool.errors import InputError, build_unknown_error, join_names, shorten_error
from decisiontool.events import Note
from decisiontool_plugins.formats import cell_grid
from decisiontool_runtime import limits


class Workbook(cell_grid.GridFormat):
    suffixes = (".xlsx", ".xlsm", ".xls", ".ods")

    def recognises(self, start: bytes) -> bool:
        return start.startswith(b"PK\x03\x04")

    def open_grid(self, reading: Reading) -> cell_grid.CellGrid:
        from python_calamine import CalamineError, CalamineWorkbook

        _check_size(reading)
        try:
            with reading.path.open("rb") as file:
                book = CalamineWorkbook.from_filelike(file)
            sheets = {
                name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in book.sheet_names
            }
        except CalamineError as error:
            raise InputError(
                f"{reading.origin} can't be read as a workbook: {shorten_error(error)}."
            ) from error

        scores = {n: cell_grid.score_best_header(s, reading.expected) for n, s in sheets.items()}
        best = max(scores.values())
        likely = [name for name, score in scores.items() if score == best]
        name = likely[0] if reading.sheet is None else reading.sheet
        if name not in sheets:
            raise build_unknown_error("sheet", name, sheets)
        if reading.sheet is None and len(likely) > 1 and best[0]:
            raise InputError(
                f"{reading.origin} has rows in several sheets: {join_names(likely)}. "
                f"Name one at a time, as in '{reading.origin}#{name}'."
            )
        if reading.sheet is None and len(sheets) > 1:
            reading.on_event(Note(f"Reading only the sheet {name!r} of {reading.origin}."))
        return cell_grid.CellGrid(enumerate(sheets[name], 1), reading)


def _check_size(reading: Reading) -> None:
    """Refuse a workbook that is too large unzipped, since it is unzipped in memory."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(reading.path) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.UNPACKED_BYTES:
            limit = f"{limits.UNPACKED_BYTES >> 30} GiB"
            raise InputError(f"{reading.origin} holds more than {limit}. Split it up.")
