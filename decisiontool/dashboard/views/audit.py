"""The Audit tab."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import DataTable, Input, Static

from decisiontool.dashboard.responsive_table import ResponsiveTable
from decisiontool.dashboard.view import (
    NothingToShowError,
    View,
    build_fact_grid,
    highlight_commands,
    run_in_background,
)
from decisiontool.escaping import escape_controls, escape_multiline
from decisiontool.logs import activity
from decisiontool.policies import policy_versions
from decisiontool.policies.policy_versions import PolicyHistory
from decisiontool.report import hints
from decisiontool.report.pages import logs, policies, serving
from decisiontool.serving import audit
from decisiontool.serving.audit import DecisionExplanation
from decisiontool_store.serving.decisions import DecisionListRow

_MOST_LISTED = 200


@dataclass(frozen=True)
class _AuditViewData:
    decisions: list[DecisionListRow]
    policies: PolicyHistory


class AuditView(View[_AuditViewData]):
    TITLE, FOCUS = "Audit", "#decisions"
    ABOUT = (
        "The newest decisions, of the marked heads if there are any, and why each went as it did. "
        "Also every policy version, and what was live when."
    )
    RELOADS_ON_WRITE = True
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "Find id", tooltip="Find a decision by its id"),
        Binding(
            "p", "policies", "Policies", tooltip="Between the decisions and the policy history"
        ),
        Binding("escape", "clear", "Clear the search", show=False),
    ]

    _words = ""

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
        context, board = self.session.context, self.session.board
        if board is None or board.log is None:
            raise NothingToShowError(hints.LOG)
        activity.flush_backlog(context)
        heads = [e.run.run_id for e in self.session.shown_heads if e.run and self.session.marked]
        found = activity.list_recent_decisions(context, board.log, self._words, heads, _MOST_LISTED)
        return _AuditViewData(found, policy_versions.list_policies(context))

    def show_data(self, data: _AuditViewData) -> None:
        table = logs.tabulate_decisions(data.decisions, bool(self.session.marked))
        self.query_one("#decisions", ResponsiveTable).fill(
            table, [each.id for each in data.decisions]
        )
        self.query_one("#versions", ResponsiveTable).fill(policies.tabulate_versions(data.policies))
        self.query_one("#switches", ResponsiveTable).fill(policies.tabulate_switches(data.policies))
        self._describe()

    def _describe(self) -> None:
        if self.data is None:
            return
        key, pane = (
            self.query_one("#decisions", ResponsiveTable).selected_key,
            self.query_one("#why"),
        )
        self.workers.cancel_group(self, "why")
        if self.has_class("other"):
            policy = self.data.policies.policies[
                self.query_one("#versions", ResponsiveTable).cursor_row
            ]
            pane.border_title = f"Policy {policy.policy}"
            self.set_text("#explanation", Text(escape_multiline(policy.toml.strip())))
        elif key is None:
            pane.border_title = "Why"
            none = "No decision matches." if self._words or self.session.marked else hints.DECIDE
            self.set_text("#explanation", highlight_commands(none))
        else:
            work = partial(audit.show_decision, self.session.context, key)
            run_in_background(
                self, "why", work, self._explain, partial(self.set_text, "#explanation")
            )

    def _explain(self, decision: DecisionExplanation) -> None:
        self.query_one("#why").border_title = Text(escape_controls(f"Why: {decision.id}"))
        self.set_text("#explanation", build_fact_grid(serving.list_decision_facts(decision)))

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        if event.data_table.has_focus:
            self.set_class(event.data_table.id != "decisions", "other")
        self._describe()

    def on_input_changed(self, event: Input.Changed) -> None:
        self._words = event.value
        self.reload()

    def on_input_submitted(self) -> None:
        self.focus_main()

    def action_search(self) -> None:
        self.remove_class("other").add_class("filtered")
        self.query_one(Input).focus()

    def action_policies(self) -> None:
        self.toggle_class("other")
        self.query_one("#versions" if self.has_class("other") else "#decisions").focus()
        self._describe()

    def action_clear(self) -> None:
        self.query_one(Input).value = ""
        self.remove_class("filtered")
        self.focus_main()

    def focus_main(self) -> None:
        self.remove_class("other")
        super().focus_main()
        self._describe()
