"""Defines the Calibration tab, which compares a head's confidence with its accuracy."""

from collections.abc import Iterable
from dataclasses import dataclass

from textual.containers import Horizontal
from textual.widget import Widget
from textual.widgets import Static

from decisiontool.dashboard.plot import Plot
from decisiontool.dashboard.responsive_table import ResponsiveTable
from decisiontool.dashboard.view import View, highlight_commands
from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
from decisiontool.evaluation.inspection import EvaluationCurves
from decisiontool.report import charts
from decisiontool.report.pages import comparison


@dataclass(frozen=True)
class _CalibrationViewData:
    before: LeaderboardEntry | None
    after: LeaderboardEntry | None
    curves: dict[str, EvaluationCurves]


class CalibrationView(View[_CalibrationViewData]):
    TITLE, FOCUS = "Calibration", "#bins"
    ABOUT = (
        "How often a head is right at each confidence, before and after `correct`. Below the "
        "diagonal it is overconfident. A bin with few answers says little."
    )

    def compose_body(self) -> Iterable[Widget]:
        yield Static(id="summary")
        yield Horizontal(Plot("reliability"), ResponsiveTable("bins"))

    def load_data(self) -> _CalibrationViewData:
        pair = self.board.find_correction_pair(self.require_evaluated_head())
        shown = filter(None, (*pair, *self.session.evaluated_heads))
        return _CalibrationViewData(*pair, {e.title: self.session.load_curves(e) for e in shown})

    def show_data(self, data: _CalibrationViewData) -> None:
        summary = comparison.format_calibration_summary(data.before, data.after)
        self.set_text("#summary", highlight_commands(summary))
        self.query_one(Plot).draw(charts.build_reliability(data.curves), names=self.session.titles)
        sides = {"before": data.before, "after": data.after}
        curves = {side: data.curves[entry.title] for side, entry in sides.items() if entry}
        self.query_one(ResponsiveTable).fill(comparison.tabulate_bins(curves))
