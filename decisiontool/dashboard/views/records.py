"""Defines the Records tab, which lists single answers with their states and probabilities."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.widget import Widget
from textual.widgets import DataTable, Input, Static

from decisiontool.dashboard.responsive_table import ResponsiveTable
from decisiontool.dashboard.view import SearchView
from decisiontool.escaping import escape_controls, escape_multiline, truncate_line
from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
from decisiontool.evaluation.inspection import EvaluationRecords, RecordDetail
from decisiontool.report.pages.records import (
    format_head_answer,
    tabulate_confused_pairs,
    tabulate_records,
)

_MAX_CHARACTERS = 20_000
_MAX_BARS = 200
_EIGHTHS = " \u258f\u258e\u258d\u258c\u258b\u258a\u2589"


@dataclass(frozen=True)
class _RecordsViewData:
    entry: LeaderboardEntry
    records: EvaluationRecords
    others: dict[str, EvaluationRecords]
    pairs: list[tuple[str, str, int]]


class RecordsView(SearchView[_RecordsViewData]):
    TITLE, FOCUS = "Records", "#records"
    ABOUT = (
        "Single answers, the most confident errors first. Many of those turn out to be wrong "
        "labels. Tab moves between the panes, to scroll a long state."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "Search", tooltip="Search states, ids and options"),
        Binding("p", "pairs", "Confused pairs", tooltip="The most confused pairs; enter picks one"),
        Binding("escape", "clear", "Clear the search and the pair", show=False),
    ]

    _pair: tuple[str, str] | None = None

    def compose_body(self) -> Iterable[Widget]:
        yield Input(placeholder="Search states, ids and options", compact=True)
        yield Horizontal(ResponsiveTable("records"), ResponsiveTable("pairs"), id="lists")
        state = VerticalScroll(Static(id="state"), id="text")
        bars = VerticalScroll(Static(id="others"), Static(id="bars"), id="chances")
        yield Horizontal(state, bars, id="record")

    def load_data(self) -> _RecordsViewData:
        entry = self.require_evaluated_head()
        records = self.session.load_records(entry)
        heads = [e for e in self.session.evaluated_heads if e.name != entry.name]
        others = {e.name: self.session.load_records(e) for e in heads}
        records.search("-")  # Build the search index now, so that typing doesn't wait for it.
        return _RecordsViewData(entry, records, others, records.confused_pairs())

    def show_data(self, data: _RecordsViewData) -> None:
        self.get_table("pairs").fill(tabulate_confused_pairs(data.pairs))
        self._fill_records()

    def _fill_records(self, select: str | None = None) -> None:
        if self.data is not None:
            rows = self.data.records.search(self.search_text, self._pair)
            table = tabulate_records(self.data.entry, self.data.records, rows, self._pair)
            self.get_table("records").fill(table, list(map(str, rows[: len(table.rows)])), select)
            self._show_details()

    def _show_details(self) -> None:
        key = self.get_table("records").selected_key
        if self.data is None or key is None:
            self.query_one("#text").border_title = None
            self.set_text("#state", "No record matches.")
            self.set_text("#bars", "")
            self.set_text("#others", "")
            return
        record = self.data.records.record(int(key))
        title = truncate_line(f"{record.id}, {record.question}", 60)
        self.query_one("#text").border_title = Text(title)
        self.query_one("#chances").border_title = "Probabilities (\u2713 is right)"
        state = record.state[:_MAX_CHARACTERS] or "(This evaluation holds no states.)"
        if (rest := len(record.state) - _MAX_CHARACTERS) > 0:
            state += f"\n\u2026 and {rest:,} more characters"
        self.set_text("#state", Text(escape_multiline(state)))
        lines = [
            Text(escape_controls(format_head_answer(name, match)))
            for name, rows in self.data.others.items()
            if (match := rows.find_matching_record(self.data.records, int(key)))
        ]
        self.query_one("#others").display = bool(lines)
        self.set_text("#others", Text("\n").join(lines))
        self.query_one("#bars", Static).update(self._build_bars(record))
        for pane in self.query(VerticalScroll):
            pane.scroll_home(animate=False)

    def _build_bars(self, record: RecordDetail) -> Table:
        width = max(self.size.width // 2 - 6, 30)
        length = max(6, min(40, width - 38))
        table = Table.grid(padding=(0, 1))
        ranked = list(record.probabilities.items())
        # The right option comes second, so that it shows without scrolling.
        ranked[1:] = sorted(ranked[1:], key=lambda pair: pair[0] != record.gold)
        for name, chance in ranked[:_MAX_BARS]:
            whole, part = divmod(round(8 * length * chance), 8)
            bar = Text(("\u2588" * whole + _EIGHTHS[part]).ljust(length)[:length])
            style = "bold" if name == record.gold else ""
            label = Text(truncate_line(name, width - length - 10), style)
            table.add_row("\u2713" if name == record.gold else " ", bar, f"{chance:6.1%}", label)
        return table

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        if event.data_table.id == "records":
            self._show_details()

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        if event.data_table.id == "pairs" and self.data is not None:
            self._pair = self.data.pairs[event.cursor_row][:2]
            self._fill_records(select="")
            self.focus_main()

    def on_input_changed(self) -> None:
        self._fill_records(select="")

    def action_pairs(self) -> None:
        self.toggle_pane("#pairs")

    def action_clear(self) -> None:
        self._pair = None
        super().action_clear()
        self._fill_records(select="")
