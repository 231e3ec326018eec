"""Defines the Risk tab, which plots each head's error rate against its coverage."""

from collections.abc import Iterable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widget import Widget

from decisiontool.dashboard.plot import Plot, pick_series_style
from decisiontool.dashboard.responsive_table import ResponsiveTable
from decisiontool.dashboard.view import View
from decisiontool.evaluation.inspection import EvaluationCurves
from decisiontool.report import charts
from decisiontool.report.pages import comparison


class RiskView(View[dict[str, EvaluationCurves]]):
    TITLE = "Risk"
    ABOUT = (
        "The error rate if a head answers only its most confident cases. Lower is better. A dotted "
        "curve is estimated from logged outcomes. Click or drag to move the cursor."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1)", "Less", tooltip="Move the cursor to less coverage"),
        Binding("right", "move(1)", "More", tooltip="Move the cursor to more coverage"),
        Binding("shift+left", "move(-10)", "Ten points less", show=False),
        Binding("shift+right", "move(10)", "Ten points more", show=False),
        Binding("enter", "use", "Try threshold", tooltip="Take this threshold to the next tab"),
    ]

    _percent = 80

    def compose_body(self) -> Iterable[Widget]:
        yield Plot("curves", legend=False)
        legend = ResponsiveTable("readings", flexible=1, passive=True)
        legend.can_focus = False
        yield legend

    def load_data(self) -> dict[str, EvaluationCurves]:
        self.require_evaluated_head()
        return self.session.load_all_curves()

    def show_data(self, data: dict[str, EvaluationCurves]) -> None:
        coverage, names = self._percent / 100, list(dict.fromkeys([*self.session.titles, *data]))
        self.query_one(Plot).draw(charts.build_risk_coverage(data), coverage, names)
        styles = [pick_series_style(self.app, names.index(title)) for title in data]
        markers, colours = zip(*styles, strict=True)
        table = comparison.tabulate_at_coverage(data, coverage, markers)
        self.get_table("readings").fill(table, colours=colours)

    def action_move(self, points: int) -> None:
        self._percent = max(1, min(self._percent + points, 100))
        self.redraw()

    def on_plot_picked(self, event: Plot.Picked) -> None:
        self.action_move(round(100 * event.x) - self._percent)

    async def action_use(self) -> None:
        if (entry := self.session.focused_head) and self.data and entry.title in self.data:
            curves = self.data[entry.title]
            index = curves.index_at_coverage(self._percent / 100)
            self.session.proposed_threshold = float(curves.threshold[index])
            await self.app.run_action("show('Threshold')")
