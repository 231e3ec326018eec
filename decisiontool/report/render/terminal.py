"""Blocks on a terminal. Text goes to Rich only as `Text`, so it is never read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from decisiontool.escaping import escape_controls
from decisiontool.report.blocks import Cell, Chart, PageBlock, Table

_GAP = 2


def print_blocks(blocks: Iterable[PageBlock], console: Console) -> None:
    for i, block in enumerate(blocks):
        if i:
            console.print()
        if isinstance(block, str):
            console.print(Text(escape_controls(block)), soft_wrap=not console.is_terminal)
            continue
        if isinstance(block, Chart):
            _plot(block, console)
            continue
        if block.title:
            console.print(Text(escape_controls(block.title), style="bold"))
        for part, table in enumerate(_folded(block, console.width)):
            if part:
                console.print()
            console.print(_fitted(table, console.width))


def _plot(chart: Chart, console: Console) -> None:
    from decisiontool.report.render import text_plot  # It needs NumPy, which `--help` doesn't.

    console.print(Text(f"{chart.title}: the {chart.y.title}", style="bold"))
    for line in text_plot.render_lines(chart, console.width):
        console.print(Text(escape_controls(line)), no_wrap=True, overflow="ellipsis")


def _folded(table: Table, width: int) -> Iterator[Table]:
    """As many tables as the width calls for, each with the columns that name the rows."""
    if not table.foldable:
        yield table
        return
    cells = table.cells
    widths = [
        _width(column.title, _texts([row[i] for row in cells], True)) + _GAP
        for i, column in enumerate(table.columns)
    ]
    names = [i for i, column in enumerate(table.columns) if not column.numeric]
    parts: list[list[int]] = []
    for i in (i for i in range(len(widths)) if i not in names):
        if not parts or sum(widths[j] for j in (*parts[-1], i)) - _GAP > width:
            parts.append(list(names))
        parts[-1].append(i)
    for part in parts:
        columns = [replace(table.columns[i], essential=True) for i in part]
        rows = [
            row for row in cells if len(parts) == 1 or any(row[i].text for i in part[len(names) :])
        ]
        yield Table("", columns, [[row[i] for i in part] for row in rows])


def _width(title: str, texts: Iterable[Text]) -> int:
    return max(map(cell_len, [title, *(text.plain for text in texts)]))


def _layouts(table: Table) -> Iterator[dict[int, bool]]:
    """Which columns to show, and whether with details, from the fullest to the barest."""
    layout = dict.fromkeys(range(len(table.columns)), True)
    yield dict(layout)
    optional = [i for i, column in enumerate(table.columns) if not column.essential]
    layout |= dict.fromkeys(optional, False)
    yield dict(layout)
    for i in reversed(optional):
        del layout[i]
        yield dict(layout)
    for i in reversed(list(layout)):
        layout[i] = False
        yield dict(layout)


def fit_columns(table: Table, width: int) -> dict[int, list[Text]]:
    """The fullest columns that fit, or else the barest, by their place in the table."""
    cells = table.cells

    @cache
    def column(place: int, details: bool) -> tuple[list[Text], int]:
        texts = _texts([row[place] for row in cells], details)
        return texts, _width(table.columns[place].title, texts)

    for layout in _layouts(table):
        if sum(column(*each)[1] + _GAP for each in layout.items()) - _GAP <= width:
            break
    return {place: column(place, details)[0] for place, details in layout.items()}


def _fitted(table: Table, width: int) -> RichTable:
    columns = fit_columns(table, width)
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for i in columns:
        numeric = table.columns[i].numeric
        shown.add_column(
            Text(escape_controls(table.columns[i].title)),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for row in zip(*columns.values(), strict=True):
        shown.add_row(*row)
    return shown


def _texts(cells: Sequence[Cell], details: bool) -> list[Text]:
    """Details are padded to one width, so that the figures before them line up."""
    width = max((len(cell.detail) for cell in cells), default=0) if details else 0
    texts = [Text(escape_controls(cell.text)) for cell in cells]
    if width:
        for text, cell in zip(texts, cells, strict=True):
            text.append(" " + escape_controls(cell.detail).rjust(width), style="dim")
    return texts
