"""A file's rows as columns by field, with a list of whatever is wrong in them.

Columns, because some things can be decided only by all of a column: what 01/02 means, or a cost
of 0, or which spelling of an option is the usual one.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from decisiontool.data import spreadsheet
from decisiontool.data.cells import is_object
from decisiontool.data.columns import ColumnMatcher
from decisiontool.data.formats import Block
from decisiontool.errors import InputError, format_count
from decisiontool_store.names import normalise_name

_PROBLEMS_SHOWN = 10
_MAX_SHARED = 2_000


class InputTable:
    def __init__(
        self,
        blocks: Iterable[Block],
        columns: ColumnMatcher,
        required: Collection[str],
        origin: str,
    ) -> None:
        """Only the columns that could fill a field are kept; the rest may be personal data."""
        self.origin = origin
        self.row_numbers = array("q")
        self.problems: dict[int, list[str]] = {}
        """By position, from 0."""
        self.bad_fields: defaultdict[int, set[str | None]] = defaultdict(set)
        """The fields that each problem row has wrong."""
        self.generated_ids: dict[int, str] = {}
        """For problem rows with no id, the one that they will need once mended."""
        self.outcome_only: set[int] = set()
        self.is_spreadsheet = False
        self.separator: str | None = None
        self._broken: set[int] = set()
        self._cells: dict[str, list[Any]] = {}
        self.header = self._load(blocks, columns.expected_names)
        if not self.row_numbers:
            raise InputError(f"{origin} has no rows.")
        if not self.header:
            self.raise_on_problems("None could be read.")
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
            for place, problem in block.problems:
                self.problems[start + place] = [f"row {block.numbers[place]}: {problem}."]
                self._broken.add(start + place)
            self.outcome_only.update(start + place for place in block.outcome_only)
            header |= dict.fromkeys(block.columns)
            for name in (name for name in block.columns if normalise_name(name) in expected):
                column = self._cells.setdefault(normalise_name(name), [])
                cells = _sharing(block.columns[name], shared[name])
                if len(column) > start:  # Another spelling of the same key came first.
                    pairs = zip(column[start:], cells, strict=True)
                    cells = [second if first is None else first for first, second in pairs]
                column[start:] = [None] * (start - len(column)) + cells
        for column in self._cells.values():
            column.extend([None] * (len(self.row_numbers) - len(column)))
        return list(header)

    def cells(self, field: str) -> list[Any]:
        """A field's cells. Joined columns give paragraphs of a state, or the keys of `meta`."""
        names = self.mapping.get(field, [])
        columns = [self._cells[normalise_name(name)] for name in names]
        if len(columns) < 2 and (
            field != "meta" or list(map(normalise_name, names)) in ([], ["meta"])
        ):
            return columns[0] if columns else [None] * len(self)
        if field == "meta":
            pairs = (zip(names, row, strict=True) for row in zip(*columns, strict=True))
            return [{name: v for name, v in row if v is not None} or None for row in pairs]
        return [
            "\n\n".join(
                filter(
                    None, (str(spreadsheet.flatten_cell(v)).strip() for v in row if v is not None)
                )
            )
            for row in zip(*columns, strict=True)
        ]

    def column(self, name: str) -> list[Any]:
        """A copy of the cells in the column of this name."""
        return list(self._cells[normalise_name(name)])

    def release(self) -> None:
        """Free the raw cells, once all are parsed."""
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
        """`parse` of each cell, or None where it fails. A repeated value is parsed once.

        The results take the cells' place, to halve the memory, so a field is parsed only once.
        A `column` that is given stands in for the field's own, and messages call it `name`.
        """
        if column is None:
            if field not in self.mapping:
                return [parse(None)] * len(self)
            column = self.cells(field)
            if sum(self.mapping[field][0] in names for names in self.mapping.values()) > 1:
                column = list(column)
        known: dict[object, tuple[Any, Any]] = {}
        for position, value in enumerate(column):
            key = value if type(value) is str else id(value)
            if (earlier := known.get(key)) is not None:
                column[position] = earlier[1]
                continue
            try:
                column[position] = parse(value)
            except ValueError as error:
                column[position] = None
                if position not in skip:
                    self.reject(position, field, str(error), name)
            else:
                if len(known) < _MAX_SHARED:
                    known[key] = value, column[position]  # Kept alive, so its id stays its own.
        return column

    def reject(
        self, position: int, field: str | None, reason: str, name: str | None = None
    ) -> None:
        self.bad_fields[position].add(field)
        if position in self._broken:
            return
        names = [name] if name else self.mapping.get(field or "")
        column = f", column {'+'.join(names)!r}" if names else ""
        problem = f"row {self.row_numbers[position]}{column}: {reason}."
        self.problems.setdefault(position, []).append(problem)

    def format_problems(self) -> list[str]:
        lines = [line for position in sorted(self.problems) for line in self.problems[position]]
        if len(lines) > _PROBLEMS_SHOWN:
            lines[_PROBLEMS_SHOWN:] = [f"... and {len(lines) - _PROBLEMS_SHOWN:,} more."]
        return [line if len(line) < 400 else f"{line[:200]} ... {line[-150:]}" for line in lines]

    def raise_on_problems(self, advice: str) -> None:
        if self.problems:
            raise InputError(
                f"{self.origin} has problems in {len(self.problems):,} of its "
                f"{format_count(len(self), 'row')}. {advice}",
                self.format_problems(),
            )


def _sharing(cells: list[Any], seen: dict[str, str]) -> list[Any]:
    """With repeats as one object: a million rows mustn't hold a million lists of options."""
    if len(seen) >= _MAX_SHARED:
        return cells
    for i, cell in enumerate(cells):
        if type(cell) is str:
            cells[i] = seen.setdefault(cell, cell)
        elif i and type(cell) in (list, dict) and _same(cell, cells[i - 1]):
            cells[i] = cells[i - 1]
    return cells


def _same(first: Any, second: Any) -> bool:
    """Equal dicts may still differ in order, and the order of a question's options matters."""
    if first != second:
        return False
    return (
        all(type(each) is str for each in first)
        if type(first) is list
        else repr(first) == repr(second)
    )
