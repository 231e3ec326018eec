"""Defines the Log tab, which counts outcomes over time and by option."""

from collections.abc import Iterable

from textual.containers import Horizontal, Vertical
from textual.widget import Widget
from textual.widgets import Static

from decisiontool.dashboard.plot import Plot
from decisiontool.dashboard.responsive_table import ResponsiveTable
from decisiontool.dashboard.view import NothingToShowError, View
from decisiontool.logs import activity
from decisiontool.logs.activity import LogActivity
from decisiontool.report import charts, hints
from decisiontool.report.pages import logs


class LogView(View[LogActivity]):
    TITLE, FOCUS = "Log", "#taken"
    ABOUT = (
        "What was logged, over time and by the option taken. While many outcomes are pending, the "
        "share that is right may be skewed."
    )
    RELOADS_ON_WRITE = True

    def compose_body(self) -> Iterable[Widget]:
        yield Static(id="totals")
        yield Vertical(
            Plot("outcomes"), Horizontal(ResponsiveTable("taken"), ResponsiveTable("periods"))
        )

    def load_data(self) -> LogActivity:
        context, log = self.session.context, self.require_log()
        activity.flush_backlog(context)
        if not (counts := activity.read_activity(context, log)).total.interactions:
            raise NothingToShowError(hints.LOG)
        return counts

    def show_data(self, data: LogActivity) -> None:
        self.set_text("#totals", logs.format_totals(data.total))
        self.query_one(Plot).draw(charts.build_outcome_timeline(data))
        by_option = logs.tabulate_outcome_counts("By option taken", "option", data.by_option)
        self.get_table("taken").fill(by_option)
        unit = "from row" if data.unit == "rows" else data.unit
        over_time = logs.tabulate_outcome_counts("Over time", unit, data.over_time[::-1])
        self.get_table("periods").fill(over_time)
