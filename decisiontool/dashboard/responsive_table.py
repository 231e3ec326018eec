"""A table that fits its width, and shows every cell as text."""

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

_LEAST_FLEXIBLE = 24


class ResponsiveTable(DataTable[Text], inherit_bindings=False):
    # Left and right are left to the view, since nothing ever needs scrolling sideways.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(keys, action, show=False)
        for keys, action in {
            **{"enter": "select_cursor", "up,k": "cursor_up", "down,j": "cursor_down"},
            **{"pageup": "page_up", "pagedown": "page_down"},
            **{"home": "scroll_top", "end": "scroll_bottom"},
        }.items()
    ]

    def __init__(
        self, id: str, *, flexible: int = 0, passive: bool = False, least: int = _LEAST_FLEXIBLE
    ) -> None:
        """The `flexible` column is cut to about `least` before another is dropped."""
        super().__init__(id=id, cursor_type="none" if passive else "row")
        self._flexible = flexible
        self._least = least
        self._table: Table | None = None
        self._keys: list[str] = []
        self._colours: Sequence[str] = ()
        self._width = 0

    @property
    def selected_key(self) -> str | None:
        """Of the row under the cursor."""
        return self._keys[self.cursor_row] if self.cursor_row < len(self._keys) else None

    def fill(
        self,
        table: Table,
        keys: Sequence[str] | None = None,
        at: str | None = None,
        colours: Sequence[str] = (),
    ) -> None:
        """The cursor goes to the key `at`, or stays on its own. `colours` are for the marks."""
        at = self.selected_key if at is None else at
        self._table, self._keys = table, list(keys or map(str, range(len(table.rows))))
        self._colours = colours
        if table.title:
            self.border_title = Text(escape_controls(table.title))
        self._draw(self._keys.index(at) if at in self._keys else 0)

    def on_resize(self, event: Resize) -> None:
        if self._room != self._width:
            self._draw(self.cursor_row)

    @property
    def _room(self) -> int:
        return self.content_size.width - self.styles.scrollbar_size_vertical - 2

    def _draw(self, cursor: int) -> None:
        if self._table is None:
            return
        self._width, table, flexible = self._room, self._table, self._flexible
        room = self._width if self._width > 0 else self.app.size.width
        whole = [row[flexible].text for row in table.cells]
        least = min(room * 2 // 5, self._least + room // 12)
        rows = [
            [*row[:flexible], truncate_line(text, least), *row[flexible + 1 :]]
            for row, text in zip(table.rows, whole, strict=True)
        ]
        columns = terminal.fit_columns(replace(table, rows=rows), room)
        widths = {
            i: max(map(cell_len, [table.columns[i].title, *(t.plain for t in texts)]))
            for i, texts in columns.items()
        }
        spare = room + 2 - sum(width + 2 for width in widths.values())
        most = max(widths[flexible] + spare, 6)
        columns[flexible] = [Text(truncate_line(text, most)) for text in whole]
        for text in columns[flexible]:
            text.truncate(most, overflow="ellipsis")  # Wide characters take two cells.
        longest = max((text.cell_len for text in columns[flexible]), default=0)
        widths[flexible] = min(most, max(longest, cell_len(table.columns[flexible].title)))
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
