"""Writes a page for a terminal. Rich gets only `Text` objects, so nothing is read as markup."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from decisiontool.escaping import escape_controls
from decisiontool.report.blocks import Cell, Chart, PageBlock, PlainBlock, Table, select_blocks

_GAP = 2
_UNLIMITED_WIDTH = 10_000


def render(page: Iterable[PageBlock], *, is_terminal: bool = False, verbose: bool = True) -> str:
    """Return a page as text. A pipe or a file gets every column, unless COLUMNS sets a width."""
    width = None if is_terminal or "COLUMNS" in os.environ else _UNLIMITED_WIDTH
    console = Console(width=width, force_terminal=is_terminal)
    with console.capture() as captured:
        _print_blocks(select_blocks(page, verbose), console)
    return "".join(line.rstrip() + "\n" for line in captured.get().splitlines())


def _print_blocks(blocks: Iterable[PlainBlock], console: Console) -> None:
    for i, block in enumerate(blocks):
        if i:
            console.print()
        if isinstance(block, str):
            console.print(Text(escape_controls(block)), soft_wrap=not console.is_terminal)
            continue
        if isinstance(block, Chart):
            _print_chart(block, console)
            continue
        if block.title:
            console.print(Text(escape_controls(block.title), style="bold"))
        for part, table in enumerate(_fold_table(block, console.width)):
            if part:
                console.print()
            console.print(_build_rich_table(table, console.width))


def _print_chart(chart: Chart, console: Console) -> None:
    from decisiontool.report.render import text_plot  # Imported here because it needs NumPy.

    console.print(Text(f"{chart.title}: the {chart.y.title}", style="bold"))
    for line in text_plot.render_lines(chart, console.width):
        console.print(Text(escape_controls(line)), no_wrap=True, overflow="ellipsis")


def _fold_table(table: Table, width: int) -> Iterator[Table]:
    """Split a foldable table into tables that fit the width. Each repeats the text columns."""
    if not table.foldable:
        yield table
        return
    cells = table.cells
    widths = [
        _measure_column(column.title, _format_cells([row[i] for row in cells], True)) + _GAP
        for i, column in enumerate(table.columns)
    ]
    text_indices = [i for i, column in enumerate(table.columns) if not column.numeric]
    parts: list[list[int]] = []
    for i in (i for i in range(len(widths)) if i not in text_indices):
        if not parts or sum(widths[j] for j in (*parts[-1], i)) - _GAP > width:
            parts.append(list(text_indices))
        parts[-1].append(i)
    for part in parts:
        columns = [replace(table.columns[i], essential=True) for i in part]
        rows = [
            row
            for row in cells
            if len(parts) == 1 or any(row[i].text for i in part[len(text_indices) :])
        ]
        yield Table("", columns, [[row[i] for i in part] for row in rows])


def _measure_column(title: str, texts: Iterable[Text]) -> int:
    return max(map(cell_len, [title, *(text.plain for text in texts)]))


def _list_layouts(table: Table) -> Iterator[dict[int, bool]]:
    """Yield layouts from widest to narrowest. Each maps a column to whether it shows details."""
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
    """Return the cells, by column index, of the widest layout that fits, or of the narrowest."""
    cells = table.cells

    @cache
    def column(index: int, details: bool) -> tuple[list[Text], int]:
        texts = _format_cells([row[index] for row in cells], details)
        return texts, _measure_column(table.columns[index].title, texts)

    for layout in _list_layouts(table):
        if sum(column(*item)[1] + _GAP for item in layout.items()) - _GAP <= width:
            break
    return {index: column(index, details)[0] for index, details in layout.items()}


def _build_rich_table(table: Table, width: int) -> RichTable:
    columns = fit_columns(table, width)
    rich_table = RichTable(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for i in columns:
        numeric = table.columns[i].numeric
        rich_table.add_column(
            Text(escape_controls(table.columns[i].title)),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for row in zip(*columns.values(), strict=True):
        rich_table.add_row(*row)
    return rich_table


def _format_cells(cells: Sequence[Cell], details: bool) -> list[Text]:
    """Return a column's texts. Details are padded to one width, so that the figures line up."""
    width = max((len(cell.detail) for cell in cells), default=0) if details else 0
    texts = [Text(escape_controls(cell.text)) for cell in cells]
    if width:
        for text, cell in zip(texts, cells, strict=True):
            text.append(" " + escape_controls(cell.detail).rjust(width), style="dim")
    return texts
