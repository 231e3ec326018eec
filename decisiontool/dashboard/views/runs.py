"""Defines the Runs tab, which lists the heads and chooses those that the other tabs show."""

from collections.abc import Iterable
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import DataTable, Input, Static

from decisiontool.dashboard.plot import Plot
from decisiontool.dashboard.responsive_table import ResponsiveTable
from decisiontool.dashboard.session import MAX_MARKED
from decisiontool.dashboard.view import SearchView, build_fact_grid, run_in_background
from decisiontool.escaping import escape_controls
from decisiontool.evaluation.comparison.leaderboard import Leaderboard, load_selection_curves
from decisiontool.evaluation.inspection import EvaluationCurves
from decisiontool.report import charts
from decisiontool.report.pages import comparison
from decisiontool_store.tracking.runs import Run, StoredCheckpoint

_DEBOUNCE_SECONDS = 0.08


class RunsView(SearchView[Leaderboard]):
    TITLE, FOCUS = "Runs", "#runs"
    ABOUT = (
        "Every head, with 95% intervals. The other tabs show the head under the cursor, or all "
        "that you mark. A ~ means an estimate from logged outcomes."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "mark", "Mark", tooltip="Mark this head, to compare it in the other tabs"),
        Binding("u", "unmark", "Unmark all", show=False),
        Binding("slash", "search", "Filter", tooltip="Keep the heads that match some words"),
        Binding("s", "sort", "Sort", tooltip="Sort by the next column, or click a heading"),
        Binding("S", "reverse", "Reverse the order", show=False),
        Binding("d", "details", "Details", tooltip="Settings, provenance and the selection curve"),
        Binding("escape", "back", "Clear the filter, or close the details", show=False),
    ]

    _sort: str | None = None
    _reverse = False

    def compose_body(self) -> Iterable[Widget]:
        yield Input(placeholder="Filter by name, learner, profile or settings", compact=True)
        details = VerticalScroll(Static(id="facts"), id="about")
        heads = Vertical(ResponsiveTable("runs", flexible=1), Plot("preview"), id="list")
        yield Horizontal(heads, Vertical(Plot("selection"), details, id="details"))

    def load_data(self) -> Leaderboard:
        self.require_heads()
        return self.board

    def show_data(self, data: Leaderboard) -> None:
        entries = data.list_entries(self.search_text, self._sort, self._reverse)
        table = comparison.tabulate_runs(data, entries, self.session.marked, self._sort)
        widget = self.query_one(ResponsiveTable)
        widget.fill(table, [entry.name for entry in entries], self.session.current)
        self.session.current = widget.selected_key or self.session.current
        self._show_details()

    def on_data_table_row_highlighted(self) -> None:
        self.session.current = self.query_one(ResponsiveTable).selected_key or self.session.current
        self.set_timer(_DEBOUNCE_SECONDS, self._show_details)

    def on_data_table_row_selected(self) -> None:
        self.action_details()

    def on_data_table_header_selected(self, event: DataTable.HeaderSelected) -> None:
        column = comparison.SORT_KEYS[int(event.column_key.value or 0)]
        self._sort, self._reverse = column, column == self._sort and not self._reverse
        self.redraw()

    def on_input_changed(self) -> None:
        self.redraw()

    def _show_details(self) -> None:
        entry = self.data.entries.get(self.session.current or "") if self.data else None
        if entry is None:
            return
        self.query_one("#about").border_title = Text(escape_controls(entry.name))
        self.set_text("#facts", build_fact_grid(comparison.list_head_facts(entry)))
        heads = [e.run for e in (entry, *self.session.shown_heads) if e.run and e.run.learner]
        curves = partial(load_selection_curves, self.session.context, heads)
        run_in_background(self, "details", curves, self._draw_selection, self.show_placeholder)
        if self.screen.has_class("-tall"):
            load = self.session.load_all_curves
            run_in_background(self, "preview", load, self._draw_preview, self.show_placeholder)

    def _draw_selection(self, curves: list[tuple[Run, list[StoredCheckpoint]]]) -> None:
        plot = self.query_one("#selection", Plot)
        plot.display = bool(curves)
        plot.draw(charts.build_selection_curves(curves), names=self.session.titles)

    def _draw_preview(self, curves: dict[str, EvaluationCurves]) -> None:
        plot = self.query_one("#preview", Plot)
        plot.draw(charts.build_risk_coverage(curves), names=self.session.titles)

    def on_resize(self) -> None:
        self.call_after_refresh(self._show_details)

    def action_mark(self) -> None:
        marked, name = self.session.marked, self.query_one(ResponsiveTable).selected_key
        if name in marked:
            marked.remove(name)
        elif len(marked) >= MAX_MARKED:
            message = f"At most {MAX_MARKED} heads fit in one plot. Press u to unmark all."
            self.notify(message, severity="warning")
        elif name is not None:
            marked.append(name)
        self.redraw()

    def action_unmark(self) -> None:
        self.session.marked.clear()
        self.redraw()

    def action_sort(self) -> None:
        order = list(dict.fromkeys([None, "accuracy", *comparison.SORT_KEYS]))
        self._sort, self._reverse = order[(order.index(self._sort) + 1) % len(order)], False
        self.redraw()

    def action_reverse(self) -> None:
        self._reverse = not self._reverse
        self.redraw()

    def action_details(self) -> None:
        self.toggle_pane("#about")

    def action_back(self) -> None:
        if self.has_class("other"):
            self.focus_main()
        else:
            self.action_clear()
