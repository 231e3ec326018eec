"""Defines the Bill tab, which shows what a cascade's language model costs and what is saved."""

from collections.abc import Iterable

from textual.widget import Widget
from textual.widgets import Static

from decisiontool.dashboard.plot import Plot
from decisiontool.dashboard.view import NothingToShowError, View
from decisiontool.evaluation.cascade_bill import CascadeBill, load_bill
from decisiontool.logs import activity
from decisiontool.report import charts, hints
from decisiontool.report.pages import cascades


class BillView(View[CascadeBill]):
    TITLE = "Bill"
    ABOUT = (
        "The calls to a language model that the head avoided, and the money that saved. The chart "
        "marks the policy among the other thresholds that its fit tried."
    )
    RELOADS_ON_WRITE = True

    def compose_body(self) -> Iterable[Widget]:
        yield Static(id="bill")
        yield Plot("cost")

    def load_data(self) -> CascadeBill:
        self.require_log()
        activity.flush_backlog(self.session.context)
        if (bill := load_bill(self.session.context)) is None:
            raise NothingToShowError(hints.CASCADE)
        return bill

    def show_data(self, data: CascadeBill) -> None:
        self.set_text("#bill", " ".join(cascades.describe_bill(data)))
        plot = self.query_one(Plot)
        plot.display = bool(data.curve)
        if data.curve:
            plot.draw(charts.build_cost_curve(data))
