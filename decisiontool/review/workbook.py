"""Writes a review's sheet as an Excel workbook, with a drop-down list for each label."""

from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from decisiontool.escaping import escape_multiline
from decisiontool_runtime.schema.records import as_text

_WIDTHS = {"state": 90, "label": 36, "instructions": 40, "options": 40}
_USUAL_WIDTH = 20
_TEXT_FORMAT = "@"


def write_workbook(
    columns: Sequence[str],
    lines: Sequence[Mapping[str, Any]],
    options: Sequence[Sequence[str]],
    stream: BinaryIO,
) -> None:
    """Write the lines, given the names of each line's options."""
    from openpyxl import Workbook
    from openpyxl.styles import Alignment, Font
    from openpyxl.utils import get_column_letter
    from openpyxl.worksheet.datavalidation import DataValidation

    book = Workbook()
    sheet, alignment = book.active, Alignment(wrap_text=True, vertical="top")
    sheet.title, sheet.freeze_panes = "review", "A2"
    for column, name in enumerate(columns, 1):
        sheet.column_dimensions[get_column_letter(column)].width = _WIDTHS.get(name, _USUAL_WIDTH)
        _write_text(sheet, 1, column, name).font = Font(bold=True)
        for row, line in enumerate(lines, 2):
            _write_text(sheet, row, column, as_text(line[name])).alignment = alignment

    # Excel limits a list that is written in place to 255 characters, so the lists get a sheet.
    lists, last_row = book.create_sheet("options"), 0
    lists.sheet_state = "hidden"
    validations: dict[tuple[str, ...], Any] = {}
    for row, names in enumerate(map(tuple, options), 2):
        if names not in validations:
            for offset, name in enumerate(names, 1):
                _write_text(lists, last_row + offset, 1, name)
            cells = f"options!$A${last_row + 1}:$A${last_row + len(names)}"
            validations[names] = DataValidation("list", formula1=cells, allow_blank=True)
            sheet.add_data_validation(validations[names])
            last_row += len(names)
        validations[names].add(sheet.cell(row, columns.index("label") + 1))
    book.save(stream)


def _write_text(sheet: Any, row: int, column: int, text: str) -> Any:
    """Make a cell that Excel never reads as a number or a formula, even after it is edited."""
    cell = sheet.cell(row, column, escape_multiline(text) or None)
    cell.data_type, cell.number_format = "s", _TEXT_FORMAT
    return cell
