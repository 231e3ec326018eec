"""The Threshold tab."""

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
from decisiontool.policies import manual_thresholds
from decisiontool.policies.manual_thresholds import ThresholdTuner
from decisiontool.report import charts
from decisiontool.report.pages import thresholds
from decisiontool.routing.rules import Costs, Rules

# The figures follow every key. The tables and the plot wait for a pause.
_SETTLE_SECONDS = 0.15
_PLOTS = ("taken", "wrong")
_TILES = ("automated", "risk", "deferred", "cost")


@dataclass(frozen=True)
class _ThresholdViewData:
    entry: LeaderboardEntry
    start: Rules
    tuners: dict[str, ThresholdTuner]
    """By the name of each head that is shown."""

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
        Binding("shift+left", "move(-10)", "Lower by ten stops", show=False),
        Binding("shift+right", "move(10)", "Raise by ten stops", show=False),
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
        self._settling: Timer | None = None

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
        self.require_heads()
        board, entry = self.session.board, self.session.focused_head
        assert board is not None and entry is not None
        tuners = {
            each.name: ThresholdTuner(self.session.load_records(each))
            for each in self.session.evaluated_heads
        }
        start = manual_thresholds.get_starting_rules(board, entry)
        for tuner in tuners.values():
            tuner.measure(start)  # Its first use imports SciPy, which the first key shouldn't.
        return _ThresholdViewData(entry, start, tuners)

    @property
    def _bench(self) -> _ThresholdViewData:
        assert self.data is not None
        return self.data

    def _rules_of(self, name: str) -> Rules:
        board = self.session.board
        assert board is not None
        start = self._bench.start
        if name != self._bench.entry.name and name in board.entries:
            start = manual_thresholds.get_starting_rules(board, board.entries[name])
        return manual_thresholds.with_costs(self._edited.get(name, start), **self._costs)

    @property
    def _rules(self) -> Rules:
        return self._rules_of(self._bench.entry.name)

    @property
    def _option(self) -> manual_thresholds.ThresholdKey:
        return manual_thresholds.ThresholdKey(
            *json.loads(self.query_one("#options", ResponsiveTable).selected_key or "[]")
        )

    def show_data(self, data: _ThresholdViewData) -> None:
        self.set_class(len(data.tuners) > 1, "several")
        if (proposed := self.session.proposed_threshold) is not None:
            self.session.proposed_threshold = None
            self._edited[data.entry.name] = manual_thresholds.with_threshold(
                self._rules, manual_thresholds.OVERALL_KEY, proposed
            )
        self._tables(at="" if proposed is not None else None)
        self._figures()

    def _figures(self) -> None:
        bench, rules, option = self._bench, self._rules, self._option
        threshold = manual_thresholds.get_effective_threshold(rules, option)
        edited = bench.entry.name in self._edited and self._edited[bench.entry.name] != bench.start
        title = bench.tuner.title(option)
        self.set_text(
            "#subject", thresholds.format_heading(bench.entry, option, title, rules, edited)
        )
        self.query_one(Slider).value = threshold or 0.0
        tiles = thresholds.build_tiles(
            bench.tuner.measure(rules), rules.costs or Costs(), bench.entry.is_estimate
        )
        for name, (title, value, detail) in zip(_TILES, tiles, strict=True):
            self.set_text(
                f"#{name}",
                Text.assemble((title, "dim"), "\n", (value, "bold"), "\n", (detail, "dim")),
            )

    def _tables(self, at: str | None = None) -> None:
        if self.data is None:
            return
        bench, rules = self._bench, self._rules
        rows = bench.tuner.list_thresholds(rules)
        table = thresholds.tabulate_options(rules, bench.tuner.measure(rules), rows)
        self.query_one("#options", ResponsiveTable).fill(
            table, ["", *(json.dumps(row.part) for row in rows)], at
        )
        changed = bench.tuner.find_changed_rows(bench.start, rules)
        self.query_one("#changes", ResponsiveTable).fill(
            thresholds.tabulate_route_changes(bench.tuner.rows, *changed)
        )
        every = {
            n: (self._rules_of(n), t.measure(self._rules_of(n))) for n, t in bench.tuners.items()
        }
        self.query_one("#heads", ResponsiveTable).fill(thresholds.tabulate_heads(every))
        place = manual_thresholds.get_step_position(
            manual_thresholds.get_effective_threshold(rules, self._option)
        )
        drawn = charts.build_threshold_charts(
            bench.tuner.risk_curve(rules, self._option), bench.entry.is_estimate
        )
        for name, chart in zip(_PLOTS, drawn, strict=True):
            self.query_one(f"#{name}", Plot).draw(chart, place)

    def _changed(self) -> None:
        self._figures()
        if self._settling is not None:
            self._settling.stop()
        self._settling = self.set_timer(_SETTLE_SECONDS, self._tables)

    def _set(self, value: float | None) -> None:
        base = self._edited.get(self._bench.entry.name, self._bench.start)
        self._edited[self._bench.entry.name] = manual_thresholds.with_threshold(
            base, self._option, value
        )
        self._changed()

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        if event.data_table.id == "options" and self.data is not None:
            self._changed()

    def on_slider_moved(self, event: Slider.Moved) -> None:
        self._set(event.value)

    def on_plot_picked(self, event: Plot.Picked) -> None:
        self._set(
            manual_thresholds.THRESHOLD_STEPS[
                max(0, min(round(event.x), len(manual_thresholds.THRESHOLD_STEPS) - 1))
            ]
        )

    def action_move(self, steps: int) -> None:
        self._set(
            manual_thresholds.step_threshold(
                manual_thresholds.get_effective_threshold(self._rules, self._option), steps
            )
        )

    def action_clear(self) -> None:
        self._set(None)

    def action_reset(self) -> None:
        self._edited.pop(self._bench.entry.name, None)
        self._changed()

    def action_cheapest(self) -> None:
        self._set(self._bench.tuner.find_cheapest_threshold(self._rules, self._option))

    def action_type(self) -> None:
        about = "The least confidence at which the head acts alone, from 0 to 1."
        form = FormDialog(
            "Threshold",
            about,
            {"Threshold": ""},
            lambda x: self._set(manual_thresholds.parse_number(x)),
        )
        self.app.push_screen(form)

    def action_target(self) -> None:
        def accept(text: str) -> None:
            self._set(
                self._bench.tuner.find_threshold_for_risk(
                    self._rules, self._option, manual_thresholds.parse_rate(text)
                )
            )

        about = "Finds the lowest threshold whose error rate is within this, with 90% confidence."
        self.app.push_screen(FormDialog("Target risk", about, {"Error rate": "5%"}, accept))

    def action_costs(self) -> None:
        def accept(wrong: str, defer: str) -> None:
            costs = {
                "wrong": manual_thresholds.parse_number(wrong),
                "defer": manual_thresholds.parse_number(defer),
            }
            manual_thresholds.with_costs(self._rules, **costs)
            self._costs = costs
            self._changed()

        now = self._rules.costs or Costs()
        fields = {"An error": f"{now.wrong:g}", "A deferral": f"{now.defer:g}"}
        about = "In any unit, such as minutes. C then jumps to the threshold with the least cost."
        self.app.push_screen(FormDialog("Costs", about, fields, accept))

    def action_save(self) -> None:
        bench = self._bench
        policy_dialogs.prompt_to_save(
            self, bench.entry, self._rules, bench.tuner.measure(self._rules)
        )
