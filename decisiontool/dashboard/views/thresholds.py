"""Defines the Threshold tab, where the user tries thresholds and saves them as a policy."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.timer import Timer
from textual.widget import Widget
from textual.widgets import DataTable, Static

from decisiontool.dashboard import policy_dialogs
from decisiontool.dashboard.dialogs import FormDialog
from decisiontool.dashboard.plot import Plot
from decisiontool.dashboard.responsive_table import ResponsiveTable
from decisiontool.dashboard.session import DashboardSession
from decisiontool.dashboard.slider import Slider
from decisiontool.dashboard.view import View
from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
from decisiontool.policies.manual_thresholds import (
    OVERALL_KEY,
    ThresholdKey,
    ThresholdTuner,
    get_effective_threshold,
    get_starting_rules,
    get_step,
    get_step_position,
    parse_number,
    parse_rate,
    step_threshold,
    with_costs,
    with_threshold,
)
from decisiontool.report import charts
from decisiontool.report.pages import thresholds
from decisiontool_runtime.routing.rules import Costs, Rules

# The figures update on every key press, but the slower tables and plots wait for a pause.
_DEBOUNCE_SECONDS = 0.15
_PLOTS = ("taken", "wrong")
_TILES = ("automated", "risk", "deferred", "cost")


@dataclass(frozen=True)
class _ThresholdViewData:
    entry: LeaderboardEntry
    start: Rules
    tuners: dict[str, ThresholdTuner]
    """The tuner of each shown head, by name."""

    @property
    def tuner(self) -> ThresholdTuner:
        return self.tuners[self.entry.name]


class ThresholdView(View[_ThresholdViewData]):
    TITLE, FOCUS = "Threshold", "#options"
    ABOUT = (
        "The head acts alone from the threshold up, and defers the rest. Pick an option in the "
        "table to give it a threshold of its own. The bound is the error rate that these rows rule "
        "out with 90% confidence. Nothing changes until you save."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1)", "Lower", tooltip="Lower the threshold, or drag the slider"),
        Binding("right", "move(1)", "Raise", tooltip="Raise the threshold"),
        Binding("shift+left", "move(-10)", "Lower by ten steps", show=False),
        Binding("shift+right", "move(10)", "Raise by ten steps", show=False),
        Binding("g", "target", "Target risk", tooltip="Jump to a target risk"),
        Binding("c", "costs", "Costs", tooltip="Edit the costs"),
        Binding("s", "save", "Save", tooltip="Save as a new policy version"),
        Binding("e", "type", "Type a threshold", show=False),
        Binding("C", "cheapest", "Jump to the least cost", show=False),
        Binding("x", "clear", "Remove this threshold", show=False),
        Binding("u", "reset", "Undo all changes", show=False),
    ]

    def __init__(self, session: DashboardSession) -> None:
        super().__init__(session)
        self._edited: dict[str, Rules] = {}
        self._costs: dict[str, float] = {}
        self._redraw_timer: Timer | None = None

    def compose_body(self) -> Iterable[Widget]:
        yield Static(id="subject")
        yield Slider()
        yield Horizontal(*(Static(id=name) for name in _TILES), id="tiles")
        yield ResponsiveTable("heads", passive=True)
        yield Horizontal(*(Plot(name, legend=False) for name in _PLOTS), id="plots")
        yield Horizontal(
            ResponsiveTable("options"), ResponsiveTable("changes", flexible=3), id="tables"
        )

    def load_data(self) -> _ThresholdViewData:
        entry = self.require_evaluated_head()
        heads = self.session.evaluated_heads
        tuners = {e.name: ThresholdTuner(self.session.load_records(e)) for e in heads}
        start = get_starting_rules(self.board, entry)
        for tuner in tuners.values():
            tuner.measure(start)  # Import SciPy now, so that the first key press doesn't wait.
        return _ThresholdViewData(entry, start, tuners)

    @property
    def _loaded(self) -> _ThresholdViewData:
        assert self.data is not None
        return self.data

    def _get_rules(self, name: str) -> Rules:
        board, start = self.board, self._loaded.start
        if name != self._loaded.entry.name and name in board.entries:
            start = get_starting_rules(board, board.entries[name])
        return with_costs(self._edited.get(name, start), **self._costs)

    @property
    def _rules(self) -> Rules:
        return self._get_rules(self._loaded.entry.name)

    @property
    def _option(self) -> ThresholdKey:
        return ThresholdKey(*json.loads(self.get_table("options").selected_key or "[]"))

    def show_data(self, data: _ThresholdViewData) -> None:
        self.set_class(len(data.tuners) > 1, "several")
        if (proposed := self.session.proposed_threshold) is not None:
            self.session.proposed_threshold = None
            self._edited[data.entry.name] = with_threshold(self._rules, OVERALL_KEY, proposed)
        self._show_tables(select="" if proposed is not None else None)
        self._show_figures()

    def _show_figures(self) -> None:
        data, rules, option = self._loaded, self._rules, self._option
        threshold = get_effective_threshold(rules, option)
        edited = self._edited.get(data.entry.name, data.start) != data.start
        title = data.tuner.title(option)
        self.set_text(
            "#subject", thresholds.format_heading(data.entry, option, title, rules, edited)
        )
        self.query_one(Slider).value = threshold or 0.0
        tiles = thresholds.build_tiles(
            data.tuner.measure(rules), rules.costs or Costs(), data.entry.is_estimate
        )
        for name, (title, value, detail) in zip(_TILES, tiles, strict=True):
            text = Text.assemble((title, "dim"), "\n", (value, "bold"), "\n", (detail, "dim"))
            self.set_text(f"#{name}", text)

    def _show_tables(self, select: str | None = None) -> None:
        if self.data is None:
            return
        data, rules = self._loaded, self._rules
        rows = data.tuner.list_thresholds(rules)
        table = thresholds.tabulate_options(rules, data.tuner.measure(rules), rows)
        self.get_table("options").fill(table, ["", *(json.dumps(row.key) for row in rows)], select)
        changed = data.tuner.find_changed_rows(data.start, rules)
        self.get_table("changes").fill(thresholds.tabulate_route_changes(data.tuner.rows, *changed))
        by_head = {
            n: (self._get_rules(n), t.measure(self._get_rules(n))) for n, t in data.tuners.items()
        }
        self.get_table("heads").fill(thresholds.tabulate_heads(by_head))
        position = get_step_position(get_effective_threshold(rules, self._option))
        plots = charts.build_threshold_charts(
            data.tuner.risk_curve(rules, self._option), data.entry.is_estimate
        )
        for name, chart in zip(_PLOTS, plots, strict=True):
            self.query_one(f"#{name}", Plot).draw(chart, position)

    def _redraw(self) -> None:
        self._show_figures()
        if self._redraw_timer is not None:
            self._redraw_timer.stop()
        self._redraw_timer = self.set_timer(_DEBOUNCE_SECONDS, self._show_tables)

    def _set_threshold(self, value: float | None) -> None:
        base = self._edited.get(self._loaded.entry.name, self._loaded.start)
        self._edited[self._loaded.entry.name] = with_threshold(base, self._option, value)
        self._redraw()

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        if event.data_table.id == "options" and self.data is not None:
            self._redraw()

    def on_slider_moved(self, event: Slider.Moved) -> None:
        self._set_threshold(event.value)

    def on_plot_picked(self, event: Plot.Picked) -> None:
        self._set_threshold(get_step(event.x))

    def action_move(self, steps: int) -> None:
        self._set_threshold(
            step_threshold(get_effective_threshold(self._rules, self._option), steps)
        )

    def action_clear(self) -> None:
        self._set_threshold(None)

    def action_reset(self) -> None:
        self._edited.pop(self._loaded.entry.name, None)
        self._redraw()

    def action_cheapest(self) -> None:
        self._set_threshold(self._loaded.tuner.find_cheapest_threshold(self._rules, self._option))

    def action_type(self) -> None:
        about = "The least confidence at which the head acts alone, from 0 to 1."
        form = FormDialog(
            "Threshold", about, {"Threshold": ""}, lambda x: self._set_threshold(parse_number(x))
        )
        self.app.push_screen(form)

    def action_target(self) -> None:
        def accept(text: str) -> None:
            tuner, rate = self._loaded.tuner, parse_rate(text)
            self._set_threshold(tuner.find_threshold_for_risk(self._rules, self._option, rate))

        about = "Finds the lowest threshold whose error rate is within this, with 90% confidence."
        self.app.push_screen(FormDialog("Target risk", about, {"Error rate": "5%"}, accept))

    def action_costs(self) -> None:
        def accept(wrong: str, defer: str) -> None:
            costs = {"wrong": parse_number(wrong), "defer": parse_number(defer)}
            with_costs(self._rules, **costs)  # This raises InputError if the costs are invalid.
            self._costs = costs
            self._redraw()

        current = self._rules.costs or Costs()
        fields = {"An error": f"{current.wrong:g}", "A deferral": f"{current.defer:g}"}
        about = "In any unit, such as minutes. C then jumps to the threshold with the least cost."
        self.app.push_screen(FormDialog("Costs", about, fields, accept))

    def action_save(self) -> None:
        point = self._loaded.tuner.measure(self._rules)
        policy_dialogs.prompt_to_save(self, self._loaded.entry, self._rules, point)
