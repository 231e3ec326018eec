"""Holds a file's rows as one column for each field, and collects the problems in them.

The data is kept by column because some things can be decided only from a whole column: what 01/02
means, what a cost of 0 means, and which spelling of an option is the usual one.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from decisiontool.data import spreadsheet
from decisiontool.data.columns import ColumnMatcher
from decisiontool.data.formats import Block
from decisiontool.errors import InputError, format_count
from decisiontool_runtime.names import normalise_name
from decisiontool_runtime.parsing.cells import is_object

_MAX_PROBLEMS_SHOWN = 10
_MAX_SHARED = 2_000


class InputTable:
    def __init__(
        self,
        blocks: Iterable[Block],
        columns: ColumnMatcher,
        required: Collection[str],
        origin: str,
    ) -> None:
        """Keep only the columns that could fill a field, because the rest may be personal data."""
        self.origin = origin
        self.row_numbers = array("q")
        self.problems: dict[int, list[str]] = {}
        """The messages for each bad row, by the row's position from 0."""
        self.bad_fields: defaultdict[int, set[str | None]] = defaultdict(set)
        """The fields that are wrong in each bad row."""
        self.generated_ids: dict[int, str] = {}
        """For each bad row without an id, the id that it must have when it is imported again."""
        self.outcome_only: set[int] = set()
        self.is_spreadsheet = False
        self.separator: str | None = None
        self._broken: set[int] = set()
        self._cells: dict[str, list[Any]] = {}
        self.header = self._load(blocks, columns.expected_names)
        if not self.row_numbers:
            raise InputError(f"{origin} has no rows.")
        if not self.header:
            self.raise_on_problems("No row could be read.")
        self.mapping = columns.match(self.header, required, origin)
        # Some exports have a column called fields that holds something else.
        optional = "fields" not in columns.mapped and self.mapping.keys() >= {"state", "fields"}
        if optional and not any(map(is_object, self.cells("fields"))):
            del self.mapping["fields"]
        self.field_types: dict[str, str] = {}
        """The type of each structured field that has a column of its own."""

    def __len__(self) -> int:
        return len(self.row_numbers)

    def _load(self, blocks: Iterable[Block], expected: Collection[str]) -> list[str]:
        header: dict[str, None] = {}
        shared: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for block in blocks:
            start = len(self.row_numbers)
            self.is_spreadsheet, self.separator = block.is_spreadsheet, block.separator
            self.row_numbers.extend(block.numbers)
            for offset, problem in block.problems:
                self.problems[start + offset] = [f"row {block.numbers[offset]}: {problem}."]
                self._broken.add(start + offset)
            self.outcome_only.update(start + offset for offset in block.outcome_only)
            header |= dict.fromkeys(block.columns)
            for name in (name for name in block.columns if normalise_name(name) in expected):
                column = self._cells.setdefault(normalise_name(name), [])
                cells = _intern_cells(block.columns[name], shared[name])
                if len(column) > start:  # Another spelling of the same key came first.
                    pairs = zip(column[start:], cells, strict=True)
                    cells = [second if first is None else first for first, second in pairs]
                column[start:] = [None] * (start - len(column)) + cells
        for column in self._cells.values():
            column.extend([None] * (len(self.row_numbers) - len(column)))
        return list(header)

    def cells(self, field: str) -> list[Any]:
        """Return a field's cells.

        Joined columns become paragraphs of a state, or keys of `meta`.
        """
        names = self.mapping.get(field, [])
        columns = [self._cells[normalise_name(name)] for name in names]
        is_meta_object = field == "meta" and list(map(normalise_name, names)) not in ([], ["meta"])
        if len(columns) < 2 and not is_meta_object:
            return columns[0] if columns else [None] * len(self)
        if field == "meta":
            pairs = (zip(names, row, strict=True) for row in zip(*columns, strict=True))
            return [{name: v for name, v in row if v is not None} or None for row in pairs]
        return list(map(_join_paragraphs, zip(*columns, strict=True)))

    def column(self, name: str) -> list[Any]:
        """Return a copy of the cells in the column with this name."""
        return list(self._cells[normalise_name(name)])

    def release(self) -> None:
        """Free the raw cells. Call this once every field is parsed."""
        self._cells.clear()

    def describe_column(self, field: str) -> str:
        return f"{self.origin}, column {'+'.join(self.mapping.get(field, [field]))!r}"

    def parse_field(
        self,
        field: str,
        parse: Callable[[Any], Any],
        skip: Collection[int] = (),
        column: list[Any] | None = None,
        name: str | None = None,
    ) -> list[Any]:
        """Return `parse` of each cell. Where it raises ValueError, reject the row and use None.

        The results overwrite the cells to halve the memory, so parse each field only once. A
        repeated value is parsed once. Rows in `skip` are never rejected. If `column` is given, it
        replaces the field's own cells, and messages call it `name`.
        """
        if column is None:
            if field not in self.mapping:
                return [parse(None)] * len(self)
            column = self.cells(field)
            if sum(self.mapping[field][0] in names for names in self.mapping.values()) > 1:
                column = list(column)
        parsed: dict[object, tuple[Any, Any]] = {}
        for position, value in enumerate(column):
            key = value if type(value) is str else id(value)
            if (earlier := parsed.get(key)) is not None:
                column[position] = earlier[1]
                continue
            try:
                column[position] = parse(value)
            except ValueError as error:
                column[position] = None
                if position not in skip:
                    self.reject(position, field, str(error), name)
            else:
                if len(parsed) < _MAX_SHARED:
                    # Keep the value alive, so that no other object reuses its id.
                    parsed[key] = value, column[position]
        return column

    def reject(
        self, position: int, field: str | None, reason: str, name: str | None = None
    ) -> None:
        """Record a problem in a row. The message names the field's columns, or else `name`."""
        self.bad_fields[position].add(field)
        if position in self._broken:
            return
        names = [name] if name else self.mapping.get(field or "")
        column = f", column {'+'.join(names)!r}" if names else ""
        problem = f"row {self.row_numbers[position]}{column}: {reason}."
        self.problems.setdefault(position, []).append(problem)

    def format_problems(self) -> list[str]:
        lines = [line for position in sorted(self.problems) for line in self.problems[position]]
        if len(lines) > _MAX_PROBLEMS_SHOWN:
            lines[_MAX_PROBLEMS_SHOWN:] = [f"... and {len(lines) - _MAX_PROBLEMS_SHOWN:,} more."]
        return [line if len(line) < 400 else f"{line[:200]} ... {line[-150:]}" for line in lines]

    def raise_on_problems(self, advice: str) -> None:
        if self.problems:
            raise InputError(
                f"{self.origin} has problems in {len(self.problems):,} of its "
                f"{format_count(len(self), 'row')}. {advice}",
                self.format_problems(),
            )


def _join_paragraphs(row: Iterable[Any]) -> str:
    texts = (str(spreadsheet.flatten_cell(cell)).strip() for cell in row if cell is not None)
    return "\n\n".join(filter(None, texts))


def _intern_cells(cells: list[Any], seen: dict[str, str]) -> list[Any]:
    """Make equal cells share one object, so that a million rows hold one list of options."""
    if len(seen) >= _MAX_SHARED:
        return cells
    for i, cell in enumerate(cells):
        if type(cell) is str:
            cells[i] = seen.setdefault(cell, cell)
        elif i and type(cell) in (list, dict) and _is_identical(cell, cells[i - 1]):
            cells[i] = cells[i - 1]
    return cells


def _is_identical(first: Any, second: Any) -> bool:
    """Return whether two cells are equal and in the same order, since option order matters."""
    if first != second:
        return False
    if type(first) is list:
        return all(type(item) is str for item in first)
    return repr(first) == repr(second)
