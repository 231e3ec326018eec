"""Defines the Audit tab, which explains recent decisions and lists the policy history."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import DataTable, Input, Static

from decisiontool.dashboard import view
from decisiontool.dashboard.responsive_table import ResponsiveTable
from decisiontool.escaping import escape_controls, escape_multiline
from decisiontool.logs import activity
from decisiontool.policies import policy_versions
from decisiontool.policies.policy_versions import PolicyHistory
from decisiontool.report import hints
from decisiontool.report.pages import logs, policies, serving
from decisiontool.serving import audit
from decisiontool.serving.audit import DecisionExplanation
from decisiontool_store.serving.decisions import DecisionListRow

_MAX_LISTED = 200


@dataclass(frozen=True)
class _AuditViewData:
    decisions: list[DecisionListRow]
    policies: PolicyHistory


class AuditView(view.SearchView[_AuditViewData]):
    TITLE, FOCUS = "Audit", "#decisions"
    ABOUT = (
        "The newest decisions, of the marked heads if there are any, and why each went as it did. "
        "Also every policy version, and what was live when."
    )
    RELOADS_ON_WRITE = True
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "Find id", tooltip="Find a decision by its id"),
        Binding("p", "policies", "Policies", tooltip="Switch between decisions and policies"),
        Binding("escape", "clear", "Clear the search", show=False),
    ]

    _words = ""
    """A copy of the search text, which the loading thread can read safely."""

    def compose_body(self) -> Iterable[Widget]:
        yield Input(placeholder="A decision's id, or part of it", compact=True)
        history = Vertical(
            ResponsiveTable("versions", flexible=2),
            ResponsiveTable("switches", flexible=1),
            id="history",
        )
        yield Horizontal(ResponsiveTable("decisions"), history, id="lists")
        yield VerticalScroll(Static(id="explanation"), id="why")

    def load_data(self) -> _AuditViewData:
        context, log = self.session.context, self.require_log()
        activity.flush_backlog(context)
        heads = [e.run.run_id for e in self.session.shown_heads if e.run and self.session.marked]
        decisions = activity.list_recent_decisions(context, log, self._words, heads, _MAX_LISTED)
        return _AuditViewData(decisions, policy_versions.list_policies(context))

    def show_data(self, data: _AuditViewData) -> None:
        table = logs.tabulate_decisions(data.decisions, bool(self.session.marked))
        self.get_table("decisions").fill(table, [row.id for row in data.decisions])
        self.get_table("versions").fill(policies.tabulate_versions(data.policies))
        self.get_table("switches").fill(policies.tabulate_switches(data.policies))
        self._show_details()

    def _show_details(self) -> None:
        if self.data is None:
            return
        key, pane = self.get_table("decisions").selected_key, self.query_one("#why")
        self.workers.cancel_group(self, "why")
        if self.has_class("other"):
            policy = self.data.policies.policies[self.get_table("versions").cursor_row]
            pane.border_title = f"Policy {policy.policy}"
            self.set_text("#explanation", Text(escape_multiline(policy.toml.strip())))
        elif key is None:
            pane.border_title = "Why"
            message = "No decision matches." if self._words or self.session.marked else hints.DECIDE
            self.set_text("#explanation", view.highlight_commands(message))
        else:
            work = partial(audit.show_decision, self.session.context, key)
            on_error = partial(self.set_text, "#explanation")
            view.run_in_background(self, "why", work, self._explain, on_error)

    def _explain(self, decision: DecisionExplanation) -> None:
        self.query_one("#why").border_title = Text(escape_controls(f"Why: {decision.id}"))
        self.set_text("#explanation", view.build_fact_grid(serving.list_decision_facts(decision)))

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        if event.data_table.has_focus:
            self.set_class(event.data_table.id != "decisions", "other")
        self._show_details()

    def on_input_changed(self, event: Input.Changed) -> None:
        self._words = event.value
        self.reload()

    def action_policies(self) -> None:
        self.toggle_pane("#versions")
        self._show_details()

    def focus_main(self) -> None:
        super().focus_main()
        self._show_details()
