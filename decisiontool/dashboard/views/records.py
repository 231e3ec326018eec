"""The Records tab."""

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
from decisiontool.dashboard.view import View
from decisiontool.escaping import escape_controls, escape_multiline, truncate_line
from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
from decisiontool.evaluation.inspection import EvaluationRecords, RecordDetail
from decisiontool.report.pages import diagnosis

_MOST_CHARACTERS = 20_000
_MOST_BARS = 200
_EIGHTHS = " \u258f\u258e\u258d\u258c\u258b\u258a\u2589"


@dataclass(frozen=True)
class _RecordsViewData:
    entry: LeaderboardEntry
    own: EvaluationRecords
    others: dict[str, EvaluationRecords]
    pairs: list[tuple[str, str, int]]


class RecordsView(View[_RecordsViewData]):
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
        yield Horizontal(
            ResponsiveTable("records", flexible=0), ResponsiveTable("pairs"), id="lists"
        )
        state = VerticalScroll(Static(id="state"), id="text")
        bars = VerticalScroll(Static(id="others"), Static(id="bars"), id="chances")
        yield Horizontal(state, bars, id="record")

    def load_data(self) -> _RecordsViewData:
        self.require_heads()
        entry = self.session.focused_head
        assert entry is not None
        own = self.session.load_records(entry)
        others = {
            e.name: self.session.load_records(e)
            for e in self.session.evaluated_heads
            if e.name != entry.name
        }
        own.search("-")  # The first search builds its index, which no key should wait for.
        return _RecordsViewData(entry, own, others, own.confused_pairs())

    def show_data(self, data: _RecordsViewData) -> None:
        self.query_one("#pairs", ResponsiveTable).fill(
            diagnosis.tabulate_confused_pairs(data.pairs)
        )
        self._list()

    def _list(self, at: str | None = None) -> None:
        if self.data is not None:
            rows = self.data.own.search(self.query_one(Input).value, self._pair)
            table = diagnosis.tabulate_records(self.data.entry, self.data.own, rows, self._pair)
            self.query_one("#records", ResponsiveTable).fill(
                table, list(map(str, rows[: len(table.rows)])), at
            )
            self._describe()

    def _describe(self) -> None:
        key = self.query_one("#records", ResponsiveTable).selected_key
        if self.data is None or key is None:
            self.query_one("#text").border_title = None
            for selector, text in (
                ("#state", "No record matches."),
                ("#bars", ""),
                ("#others", ""),
            ):
                self.set_text(selector, text)
            return
        record = self.data.own.record(int(key))
        self.query_one("#text").border_title = Text(
            truncate_line(f"{record.id}, {record.question}", 60)
        )
        self.query_one("#chances").border_title = "Probabilities (\u2713 is right)"
        state = record.state[:_MOST_CHARACTERS] or "(This evaluation holds no states.)"
        rest = len(record.state) - _MOST_CHARACTERS
        self.set_text(
            "#state",
            Text(escape_multiline(state) + f"\n\u2026 and {rest:,} more characters" * (rest > 0)),
        )
        theirs = {
            n: rows.find_matching_record(self.data.own, int(key))
            for n, rows in self.data.others.items()
        }
        lines = [
            Text(escape_controls(diagnosis.format_head_answer(name, own)))
            for name, own in theirs.items()
            if own
        ]
        self.query_one("#others").display = bool(lines)
        self.set_text("#others", Text("\n").join(lines))
        self.query_one("#bars", Static).update(self._bars(record))
        for pane in self.query(VerticalScroll):
            pane.scroll_home(animate=False)

    def _bars(self, record: RecordDetail) -> Table:
        width = max(self.size.width // 2 - 6, 30)
        length = max(6, min(40, width - 38))
        table = Table.grid(padding=(0, 1))
        ranked = list(record.probabilities.items())
        # The right option comes second, so that it shows without scrolling.
        ranked[1:] = sorted(ranked[1:], key=lambda pair: pair[0] != record.gold)
        for name, chance in ranked[:_MOST_BARS]:
            whole, part = divmod(round(8 * length * chance), 8)
            bar = Text(("\u2588" * whole + _EIGHTHS[part]).ljust(length)[:length])
            label = Text(
                truncate_line(name, width - length - 10), "bold" if name == record.gold else ""
            )
            table.add_row("\u2713" if name == record.gold else " ", bar, f"{chance:6.1%}", label)
        return table

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        if event.data_table.id == "records":
            self._describe()

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        if event.data_table.id == "pairs" and self.data is not None:
            self._pair = self.data.pairs[event.cursor_row][:2]
            self._list(at="")
            self.focus_main()

    def on_input_changed(self) -> None:
        self._list(at="")

    def on_input_submitted(self) -> None:
        self.focus_main()

    def action_search(self) -> None:
        self.remove_class("other").add_class("filtered")
        self.query_one(Input).focus()

    def action_pairs(self) -> None:
        self.toggle_class("other")
        self.query_one("#pairs" if self.has_class("other") else "#records").focus()

    def action_clear(self) -> None:
        self._pair, self.query_one(Input).value = None, ""
        self.remove_class("filtered")
        self._list(at="")
        self.focus_main()

    def focus_main(self) -> None:
        self.remove_class("other")
        super().focus_main()
