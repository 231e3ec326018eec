"""From a grid of cells to rows by column name: the part that CSV and workbooks share."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, TypeAlias

from decisiontool.data.formats import ROWS_PER_BLOCK, Block, Reading, Row, group_into_blocks
from decisiontool_store.names import normalise_name

GridLine: TypeAlias = tuple[int, Sequence[Any]]

HEADER_SEARCH_ROWS = 30
"""How many rows may be searched for the header."""


def _blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def score_header(cells: Sequence[Any], expected: Collection[str]) -> tuple[int, bool]:
    """Higher for a likelier header: it names columns that we know, and more than one."""
    names = {normalise_name(str(cell)) for cell in cells if not _blank(cell)}
    several = len(names) > 1
    return (min(2, sum(name in expected for name in names)) if several else 0), several


class CellGrid:
    """Skips titles above the header, empty rows, and the header's repeats in joined files."""

    def __init__(
        self, lines: Iterable[GridLine], reading: Reading, separator: str | None = None
    ) -> None:
        self._separator = separator
        remaining = iter(lines)
        filled = (line for line in remaining if not all(map(_blank, line[1])))
        start = list(islice(filled, HEADER_SEARCH_ROWS)) or [(1, [])]
        at = max(range(len(start)), key=lambda i: score_header(start[i][1], reading.expected))
        number, self._header = start[at]
        self._lines = chain(start[at + 1 :], remaining)
        self._names = ["" if _blank(cell) else str(cell).strip() for cell in self._header]
        folded = [normalise_name(name) for name in self._names]
        for name, key in zip(self._names, folded, strict=True):
            if key in reading.expected and folded.count(key) > 1:
                raise reading.problem(number, f"two columns are named {name!r}. Rename one.")

    def rows(self) -> Iterator[Row]:
        return self._rows(self._lines)

    def blocks(self) -> Iterator[Block]:
        for block in self._blocks():
            yield block._replace(is_spreadsheet=True, separator=self._separator)

    def _blocks(self) -> Iterator[Block]:
        """A block in which every line is a plain, full row is just turned on its side."""
        while lines := list(islice(self._lines, ROWS_PER_BLOCK)):
            numbers, rows = zip(*lines, strict=True)
            even = set(map(len, rows)) == {len(self._names)} and self._header not in rows
            columns = list(zip(*rows, strict=True)) if even else []
            if all(any(map(_blank, column)) for column in columns):
                yield from group_into_blocks(self._rows(lines))
            else:
                named = zip(self._names, columns, strict=True)
                yield Block(numbers, {name: _values(column) for name, column in named if name})

    def _rows(self, lines: Iterable[GridLine]) -> Iterator[Row]:
        names, width = self._names, len(self._names)
        for number, cells in lines:
            if cells == self._header or all(map(_blank, cells)):
                continue
            values = dict(zip_longest(names, _values(cells[:width])))
            values.pop("", None)
            problem = None
            if not all(map(_blank, cells[width:])):
                values["further cells"] = list(cells[width:])
                problem = (
                    f"it has {len(cells)} cells, but the header has {width}. "
                    "Put quotes around text that holds the separator"
                )
            yield Row(number, values, problem)


def _values(cells: Sequence[Any]) -> list[Any]:
    return [None if cell == "" else cell for cell in cells] if "" in cells else list(cells)
