"""Turns a grid of cells into rows by column name, for both CSV files and workbooks."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, TypeAlias

from decisiontool.data.formats import ROWS_PER_BLOCK, Block, Format, Reading, Row, group_into_blocks
from decisiontool_runtime.names import normalise_name

GridLine: TypeAlias = tuple[int, Sequence[Any]]

HEADER_SEARCH_ROWS = 30
"""The number of rows at the start of a file that are searched for the header."""


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def score_header(cells: Sequence[Any], expected: Collection[str]) -> tuple[int, bool]:
    """Score a row as the header: by its expected column names, then by having several names."""
    names = {normalise_name(str(cell)) for cell in cells if not _is_blank(cell)}
    several = len(names) > 1
    return (min(2, sum(name in expected for name in names)) if several else 0), several


def score_best_header(rows: Iterable[Sequence[Any]], expected: Collection[str]) -> tuple[int, bool]:
    """Return the best header score among the first rows."""
    start = islice(rows, HEADER_SEARCH_ROWS)
    return max((score_header(cells, expected) for cells in start), default=(0, False))


class GridFormat(Format):
    """A format whose files hold a grid of cells under a header."""

    @abstractmethod
    def open_grid(self, reading: Reading) -> "CellGrid": ...

    def read(self, reading: Reading) -> Iterator[Row]:
        return self.open_grid(reading).rows()

    def blocks(self, reading: Reading) -> Iterator[Block]:
        return self.open_grid(reading).blocks()


class CellGrid:
    """The rows under a header. Titles above it, empty rows and repeats of it are skipped."""

    def __init__(
        self, lines: Iterable[GridLine], reading: Reading, separator: str | None = None
    ) -> None:
        self._separator = separator
        remaining = iter(lines)
        filled = (line for line in remaining if not all(map(_is_blank, line[1])))
        start = list(islice(filled, HEADER_SEARCH_ROWS)) or [(1, [])]
        index = max(range(len(start)), key=lambda i: score_header(start[i][1], reading.expected))
        number, self._header = start[index]
        self._lines = chain(start[index + 1 :], remaining)
        self._names = ["" if _is_blank(cell) else str(cell).strip() for cell in self._header]
        folded = [normalise_name(name) for name in self._names]
        for name, key in zip(self._names, folded, strict=True):
            if key in reading.expected and folded.count(key) > 1:
                raise reading.problem(number, f"two columns are named {name!r}. Rename one.")

    def rows(self) -> Iterator[Row]:
        return self._iter_rows(self._lines)

    def blocks(self) -> Iterator[Block]:
        for block in self._iter_blocks():
            yield block._replace(is_spreadsheet=True, separator=self._separator)

    def _iter_blocks(self) -> Iterator[Block]:
        """Yield blocks of columns. A block of complete rows is transposed directly, for speed."""
        while lines := list(islice(self._lines, ROWS_PER_BLOCK)):
            numbers, rows = zip(*lines, strict=True)
            is_regular = set(map(len, rows)) == {len(self._names)} and self._header not in rows
            columns = list(zip(*rows, strict=True)) if is_regular else []
            if all(any(map(_is_blank, column)) for column in columns):
                yield from group_into_blocks(self._iter_rows(lines))
            else:
                named = zip(self._names, columns, strict=True)
                yield Block(
                    numbers, {name: _replace_empty(column) for name, column in named if name}
                )

    def _iter_rows(self, lines: Iterable[GridLine]) -> Iterator[Row]:
        names, width = self._names, len(self._names)
        for number, cells in lines:
            if cells == self._header or all(map(_is_blank, cells)):
                continue
            values = dict(zip_longest(names, _replace_empty(cells[:width])))
            values.pop("", None)
            problem = None
            if not all(map(_is_blank, cells[width:])):
                values["further cells"] = list(cells[width:])
                problem = (
                    f"it has {len(cells)} cells, but the header has {width}. "
                    "Put quotes around text that holds the separator"
                )
            yield Row(number, values, problem)


def _replace_empty(cells: Sequence[Any]) -> list[Any]:
    return [None if cell == "" else cell for cell in cells] if "" in cells else list(cells)
