"""Defines a table that fits the available width, and never reads a cell as markup."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from rich.cells import cell_len
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.events import Resize
from textual.widgets import DataTable

from decisiontool.escaping import escape_controls, truncate_line
from decisiontool.report.blocks import Table
from decisiontool.report.render import terminal


class ResponsiveTable(DataTable[Text], inherit_bindings=False):
    # The table never scrolls sideways, so the view gets the left and right keys.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "select_cursor", show=False),
        Binding("up,k", "cursor_up", show=False),
        Binding("down,j", "cursor_down", show=False),
        Binding("pageup", "page_up", show=False),
        Binding("pagedown", "page_down", show=False),
        Binding("home", "scroll_top", show=False),
        Binding("end", "scroll_bottom", show=False),
    ]

    def __init__(
        self, id: str, *, flexible: int = 0, passive: bool = False, min_width: int = 24
    ) -> None:
        """Column `flexible` shrinks to about `min_width` before any other column is dropped."""
        super().__init__(id=id, cursor_type="none" if passive else "row")
        self._flexible = flexible
        self._min_width = min_width
        self._table: Table | None = None
        self._keys: list[str] = []
        self._colours: Sequence[str] = ()
        self._width = 0

    @property
    def selected_key(self) -> str | None:
        """The key of the row under the cursor."""
        return self._keys[self.cursor_row] if self.cursor_row < len(self._keys) else None

    def fill(
        self,
        table: Table,
        keys: Sequence[str] | None = None,
        select: str | None = None,
        colours: Sequence[str] = (),
    ) -> None:
        """Replace the rows, and put the cursor on the key `select`, or by default on the same key.

        `colours` styles the first column of each row.
        """
        select = self.selected_key if select is None else select
        self._table, self._keys = table, list(keys or map(str, range(len(table.rows))))
        self._colours = colours
        if table.title:
            self.border_title = Text(escape_controls(table.title))
        self._draw(self._keys.index(select) if select in self._keys else 0)

    def on_resize(self, event: Resize) -> None:
        if self._usable_width != self._width:
            self._draw(self.cursor_row)

    @property
    def _usable_width(self) -> int:
        return self.content_size.width - self.styles.scrollbar_size_vertical - 2

    def _draw(self, cursor: int) -> None:
        if self._table is None:
            return
        self._width, table, flexible = self._usable_width, self._table, self._flexible
        room = self._width if self._width > 0 else self.app.size.width
        full_texts = [row[flexible].text for row in table.cells]
        min_width = min(room * 2 // 5, self._min_width + room // 12)
        rows = [
            [*row[:flexible], truncate_line(text, min_width), *row[flexible + 1 :]]
            for row, text in zip(table.rows, full_texts, strict=True)
        ]
        columns = terminal.fit_columns(replace(table, rows=rows), room)
        widths = {
            i: max(map(cell_len, [table.columns[i].title, *(t.plain for t in texts)]))
            for i, texts in columns.items()
        }
        spare = room + 2 - sum(width + 2 for width in widths.values())
        max_width = max(widths[flexible] + spare, 6)
        columns[flexible] = [Text(truncate_line(text, max_width)) for text in full_texts]
        for text in columns[flexible]:
            text.truncate(max_width, overflow="ellipsis")  # Wide characters take two cells.
        longest = max((text.cell_len for text in columns[flexible]), default=0)
        widths[flexible] = min(max_width, max(longest, cell_len(table.columns[flexible].title)))
        for text, colour in zip(columns[0], self._colours, strict=False):
            text.stylize(colour)
        top = self.scroll_y
        with self.prevent(DataTable.RowHighlighted):
            self.clear(columns=True)
            for i, texts in columns.items():
                title = Text(table.columns[i].title)
                for text in (title, *texts):
                    text.justify = "right" if table.columns[i].numeric else "left"
                self.add_column(title, width=widths[i], key=str(i))
            self.add_rows(zip(*columns.values(), strict=True))
            self.scroll_y = self.scroll_target_y = top
            self.move_cursor(row=cursor, animate=False)
