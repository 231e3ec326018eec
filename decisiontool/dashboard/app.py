"""Defines the dashboard's app, which holds the tabs and the global keys, and polls the store."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.dom import DOMNode
from textual.screen import ModalScreen, Screen
from textual.widgets import Footer, Static, Tab, Tabs

from decisiontool.context import Context
from decisiontool.dashboard.dialogs import HelpDialog, PickDialog
from decisiontool.dashboard.review.recording import RecordingApp
from decisiontool.dashboard.session import DashboardSession
from decisiontool.dashboard.view import View, run_in_background, show_notice
from decisiontool.dashboard.views.audit import AuditView
from decisiontool.dashboard.views.bill import BillView
from decisiontool.dashboard.views.calibration import CalibrationView
from decisiontool.dashboard.views.log import LogView
from decisiontool.dashboard.views.records import RecordsView
from decisiontool.dashboard.views.review import ReviewView
from decisiontool.dashboard.views.risk import RiskView
from decisiontool.dashboard.views.runs import RunsView
from decisiontool.dashboard.views.seeds import SeedsView
from decisiontool.dashboard.views.thresholds import ThresholdView
from decisiontool.escaping import escape_controls
from decisiontool.evaluation.comparison.leaderboard import Leaderboard, load_leaderboard
from decisiontool.events import Caution, Event
from decisiontool.logs import activity
from decisiontool.report.pages import comparison
from decisiontool.training import jobs

_VIEW_TYPES: tuple[type[View[Any]], ...] = (
    RunsView,
    RiskView,
    ThresholdView,
    SeedsView,
    CalibrationView,
    RecordsView,
    LogView,
    AuditView,
    ReviewView,
    BillView,
)
VIEWS = {kind.TITLE: kind for kind in _VIEW_TYPES}
THEMES = {"dark": "textual-dark", "light": "textual-light"}

# All the tabs must fit in 80 columns.
_SHORT_TITLES = {"Calibration": "ECE"}
_POLL_SECONDS = 1.0
_OVERVIEW = "Choose a head in Runs, a threshold in Threshold, and save it there as a policy."


class Dashboard(RecordingApp):
    TITLE = "decisiontool"
    CSS_PATH = "dashboard.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (140, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (36, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(n % 10), f"show('{name}')", name, show=False)
            for n, name in enumerate(VIEWS, 1)
        ),
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit"),
        Binding("h", "next_head", "Focus on the next head", show=False),
        Binding("r", "pick_rows", "Choose the rows that heads are judged on", show=False),
        Binding("l", "pick_log", "Choose the log", show=False),
        Binding("t", "toggle_dark", "Switch between light and dark", show=False),
    ]

    def __init__(self, context: Context, split: str | None = None, theme: str = "dark") -> None:
        super().__init__()
        self.session = DashboardSession(context, split)
        self.theme, self.animation_level = THEMES[theme], "none"
        self.views: dict[str, View[Any]] = {}
        self._tab, self._change_token = RunsView.TITLE, object()
        context.on_event = self._show_warning

    def compose(self) -> ComposeResult:
        yield Static(id="title")
        tabs = Tabs(
            *(
                Tab(f"{n % 10} {_SHORT_TITLES.get(name, name)}", id=name)
                for n, name in enumerate(VIEWS, 1)
            )
        )
        tabs.can_focus = False
        yield tabs
        yield Static(id="training")
        yield Container(id="views")
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._frame = self.screen
        self._poll()
        self.set_interval(_POLL_SECONDS, self._poll_if_running)

    def _poll_if_running(self) -> None:
        # The timer can still fire while the app shuts down, after its widgets have been removed.
        if self.is_running:
            self._poll()

    @property
    def view(self) -> View[Any] | None:
        return self.views.get(self._tab)

    def _show_warning(self, event: Event) -> None:
        if isinstance(event, Caution):
            show_notice(self, event.text, "warning")

    def _poll(self) -> None:
        """Show the progress of running trainings, and reload the board if the store has changed.

        Neither check opens the store, so polling never blocks another process.
        """
        context, log = self.session.context, self.session.board.log if self.session.board else None
        lines = [comparison.format_progress(job, log) for job in jobs.list_running_jobs(context)]
        banner = self._frame.query_one("#training", Static)
        if lines or banner.display:
            banner.display = bool(lines)
            banner.update(Text("\n".join(map(escape_controls, lines[:3]))))
        busy = any(not worker.is_finished for worker in self.workers)
        if not busy and (version := activity.get_change_token(context)) != self._change_token:
            self._change_token = version
            self._load_board()

    def _load_board(self) -> None:
        work = partial(load_leaderboard, self.session.context, self.session.split)
        on_error = partial(show_notice, self, severity="error")
        run_in_background(self, "board", work, self._show_board, on_error)

    def _show_board(self, board: Leaderboard) -> None:
        changed = board != self.session.board
        self.session.set_board(board)
        self._frame.query_one("#title", Static).update(_format_title(board))
        if self.view and (changed or self.view.RELOADS_ON_WRITE):
            self.view.reload()

    async def on_tabs_tab_activated(self, event: Tabs.TabActivated) -> None:
        await self.action_show(event.tabs.active)

    async def action_show(self, name: str) -> None:
        """Switch to a tab. Its view is created on first use, which keeps start-up quick."""
        if name == self._tab and self.view:
            return
        self._tab = self._frame.query_one(Tabs).active = name
        for title, view in self.views.items():
            view.display = title == name
        if name not in self.views:
            self.views[name] = VIEWS[name](self.session)
            await self._frame.query_one("#views").mount(self.views[name])
        self.views[name].focus_main()
        self.views[name].reload()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return not (action == "command_palette" and isinstance(self.screen, ModalScreen))

    def action_next_head(self) -> None:
        self.session.focus_next()
        if self.view:
            self.view.reload()

    def action_pick_rows(self) -> None:
        def picked(split: str | None) -> None:
            if split is not None:
                self.session.split = split
                self._load_board()

        if (board := self.session.board) and board.splits:
            self.push_screen(PickDialog("Judge the heads on", board.splits, board.split), picked)

    def action_pick_log(self) -> None:
        async def picked(name: str | None) -> None:
            if name is not None:
                self.session.switch_log(name)
                await self._frame.query_one("#views").remove_children()
                self.views.clear()
                await self.action_show(self._tab)
                self._load_board()

        if (board := self.session.board) and board.log:
            self.push_screen(PickDialog("Log", board.logs, board.log.name), picked)

    def action_help(self) -> None:
        order = sorted(VIEWS.values(), key=lambda kind: self._tab != kind.TITLE)
        sections = [(kind.TITLE, kind.ABOUT, self._describe_keys(kind.BINDINGS)) for kind in order]
        shared = [("1 to 9, 0", "Go to a tab"), ("tab", "Go to the next pane")]
        shared += [
            *self._describe_keys(self.BINDINGS[len(VIEWS) :]),
            ("^p", "Open the command palette"),
        ]
        self.push_screen(
            HelpDialog([sections[0], ("Everywhere", _OVERVIEW, shared), *sections[1:]])
        )

    def _describe_keys(self, bindings: Sequence[BindingType]) -> list[tuple[str, str]]:
        keys = Binding.make_bindings(bindings)
        return [(self.get_key_display(key), key.tooltip or key.description) for key in keys]

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        def from_bindings(node: DOMNode, keys: Sequence[BindingType]) -> Iterable[SystemCommand]:
            for key in Binding.make_bindings(keys):
                run = partial(self.run_action, key.action, node)
                hint = f"Key: {self.get_key_display(key)}"
                yield SystemCommand(key.tooltip or key.description, hint, run)

        if (view := self.view) and view.data is not None:
            yield from from_bindings(view, view.BINDINGS)
        for name, kind in VIEWS.items():
            summary = kind.ABOUT.partition(". ")[0]
            yield SystemCommand(f"Go to {name}", summary, partial(self.action_show, name))
        yield from from_bindings(self, self.BINDINGS[len(VIEWS) :])


def _format_title(board: Leaderboard) -> Text:
    title = Text("decisiontool", "bold")
    for name, value in comparison.list_title_fields(board):
        title.append_text(Text.assemble("  ", (f"{name} ", "dim"), escape_controls(value)))
    return title
