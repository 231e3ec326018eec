"""From a grid of cells to rows by column name: the part that CSV and workbooks share."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeAlias

from decisiontool.data.formats import Reading, Row
from decisiontool_store.names import fold

Line: TypeAlias = tuple[int, Sequence[Any]]

HEADER_WITHIN = 30
"""How many rows may be searched for the header."""


def _blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _filled(cells: Sequence[Any]) -> bool:
    return bool(cells) and not (_blank(cells[0]) and all(map(_blank, cells)))


def header_score(cells: Sequence[Any], expected: Collection[str]) -> tuple[int, bool]:
    """Higher for a likelier header: it names columns that we know, and more than one."""
    names = {fold(str(cell)) for cell in cells if not _blank(cell)}
    several = len(names) > 1
    return (min(2, sum(name in expected for name in names)) if several else 0), several


def rows_of(lines: Iterable[Line], reading: Reading) -> Iterator[Row]:
    """Skips titles above the header, empty rows, and the header's repeats in joined files."""
    filled = (line for line in lines if _filled(line[1]))
    start = list(islice(filled, HEADER_WITHIN))
    if not start:
        return
    at = max(range(len(start)), key=lambda i: header_score(start[i][1], reading.expected))
    number, header = start[at]
    names = ["" if _blank(cell) else str(cell).strip() for cell in header]
    folded = [fold(name) for name in names]
    for name, key in zip(names, folded, strict=True):
        if key in reading.expected and folded.count(key) > 1:
            raise reading.problem(number, f"two columns are named {name!r}. Rename one.")
    width, unnamed = len(names), "" in names
    for number, cells in chain(start[at + 1 :], filled):
        if cells == header:
            continue
        values: dict[str, Any] = dict(zip(names, cells, strict=False))
        if "" in cells:
            values = {name: None if cell == "" else cell for name, cell in values.items()}
        if unnamed:
            values.pop("", None)
        problem = None
        if len(cells) < width:
            values = dict.fromkeys(filter(None, names)) | values
        elif len(cells) > width and not all(map(_blank, cells[width:])):
            values["further cells"] = list(cells[width:])
            problem = (
                f"it has {len(cells)} cells, but the header has {width}. "
                "Put quotes around text that holds the separator"
            )
        yield Row(number, values, problem)
