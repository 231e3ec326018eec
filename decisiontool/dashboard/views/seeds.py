"""Defines the Seeds tab, which compares recipes over runs that differ only in their seed."""

from collections.abc import Iterable
from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widget import Widget
from textual.widgets import Static

from decisiontool.dashboard import view
from decisiontool.dashboard.plot import Plot
from decisiontool.dashboard.responsive_table import ResponsiveTable
from decisiontool.dashboard.session import DashboardSession
from decisiontool.evaluation.comparison import seed_curves
from decisiontool.evaluation.comparison.paired_metrics import MetricDifference
from decisiontool.evaluation.comparison.seed_curves import SeedPoint
from decisiontool.report import charts, hints
from decisiontool.report.pages import comparison

_METRICS = ("accuracy", "ece", "aurc", "macro_f1")


class SeedsView(view.View[list[SeedPoint]]):
    TITLE, FOCUS = "Seeds", "#recipes"
    ABOUT = (
        "Runs that differ only in their seed, with their mean and range. Each is paired with the "
        "baseline at the same N and flip rate. A verdict of better or worse needs three seeds on "
        "each side, ranges that don't overlap, and an interval that excludes 0."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("b", "baseline", "Baseline", tooltip="Compare with the recipe under the cursor"),
        Binding("m", "metric", "Metric", tooltip="Show the next metric"),
        Binding("x", "axis", "N / flips", tooltip="On a narrow screen, show the other plot"),
    ]

    def __init__(self, session: DashboardSession) -> None:
        super().__init__(session)
        self._metric, self._baseline = _METRICS[0], ""
        self._gaps: dict[tuple[str, ...], MetricDifference] = {}

    def compose_body(self) -> Iterable[Widget]:
        yield ResponsiveTable("recipes", min_width=10)
        yield Static(id="why")
        yield Horizontal(Plot("sizes"), Plot("flips"), id="plots")

    def load_data(self) -> list[SeedPoint]:
        if not (points := seed_curves.load_points(self.session.context, self.board)):
            self.require_heads()
            raise view.NothingToShowError(hints.SEEDS)
        marked = self.session.shown_heads if self.session.marked else []
        return seed_curves.filter_by_heads(points, marked)

    def _get_gap_key(self, point: SeedPoint, rival: SeedPoint) -> tuple[str, ...]:
        return self._metric, *(e.evaluation_id for e in (*point.evaluations, *rival.evaluations))

    def _get_gap(self, point: SeedPoint, rival: SeedPoint | None) -> MetricDifference | None:
        return self._gaps.get(self._get_gap_key(point, rival)) if rival else None

    def show_data(self, data: list[SeedPoint]) -> None:
        if self._baseline not in {point.recipe for point in data}:
            self._baseline = seed_curves.find_default_baseline(data)
        rivals = [seed_curves.find_baseline_point(data, point, self._baseline) for point in data]
        gaps = list(map(self._get_gap, data, rivals))
        table = comparison.tabulate_verdicts(data, self._metric, self._baseline, rivals, gaps)
        widget = self.query_one(ResponsiveTable)
        widget.fill(table)
        self._show_details()
        waiting = [i for i, rival in enumerate(rivals) if rival and gaps[i] is None]
        if waiting and self.display:
            # Each comparison is a slow bootstrap, so run one at a time, nearest the cursor first.
            index = min(waiting, key=lambda i: abs(i - widget.cursor_row))
            point, rival = data[index], rivals[index]
            assert rival is not None
            context = self.session.context
            work = partial(seed_curves.compare_points, context, point, rival, self._metric)
            store = partial(self._store_gap, self._get_gap_key(point, rival))
            view.run_in_background(self, "gaps", work, store, self.show_placeholder)

    def _store_gap(self, key: tuple[str, ...], gap: MetricDifference) -> None:
        self._gaps[key] = gap
        self.redraw()

    def _show_details(self) -> None:
        if self.data is None:
            return
        point = self.data[self.query_one(ResponsiveTable).cursor_row]
        rival = seed_curves.find_baseline_point(self.data, point, self._baseline)
        gap = self._get_gap(point, rival)
        verdict = comparison.explain_verdict(point, self._metric, self._baseline, rival, gap)
        self.set_text("#why", view.highlight_commands(verdict))
        names = list(dict.fromkeys(p.recipe for p in self.data))
        names = names if len(names) <= 8 else [point.recipe, self._baseline, *names]
        flip, n = charts.find_fullest_slices(self.data)
        by_size = charts.build_learning_curve(self.data, self._metric, flip)
        by_flip = charts.build_noise_curve(self.data, self._metric, n)
        self.query_one("#sizes", Plot).draw(by_size, names=names)
        self.query_one("#flips", Plot).draw(by_flip, names=names)

    def on_data_table_row_highlighted(self) -> None:
        self._show_details()

    def action_baseline(self) -> None:
        assert self.data is not None
        self._baseline = self.data[self.query_one(ResponsiveTable).cursor_row].recipe
        self.redraw()

    def action_metric(self) -> None:
        self._metric = _METRICS[(_METRICS.index(self._metric) + 1) % len(_METRICS)]
        self.redraw()

    def action_axis(self) -> None:
        self.toggle_class("other")
