"""The frame around the views: tabs, the keys that work everywhere, and following the store."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

from rich.text import Text
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.screen import ModalScreen, Screen
from textual.widgets import Footer, Static, Tab, Tabs

from decisiontool.context import Context
from decisiontool.dashboard.dialogs import HelpDialog, PickDialog
from decisiontool.dashboard.session import DashboardSession
from decisiontool.dashboard.view import View, run_in_background
from decisiontool.dashboard.views.audit import AuditView
from decisiontool.dashboard.views.calibration import CalibrationView
from decisiontool.dashboard.views.log import LogView
from decisiontool.dashboard.views.records import RecordsView
from decisiontool.dashboard.views.risk import RiskView
from decisiontool.dashboard.views.runs import RunsView
from decisiontool.dashboard.views.seeds import SeedsView
from decisiontool.dashboard.views.thresholds import ThresholdView
from decisiontool.escaping import escape_controls
from decisiontool.evaluation.comparison import leaderboard
from decisiontool.evaluation.comparison.leaderboard import Leaderboard
from decisiontool.events import Caution, Event
from decisiontool.logs import activity
from decisiontool.report.pages import comparison
from decisiontool.training import jobs

_KINDS: tuple[type[View[Any]], ...] = (
    RunsView,
    RiskView,
    ThresholdView,
    SeedsView,
    CalibrationView,
    RecordsView,
    LogView,
    AuditView,
)
VIEWS = {kind.TITLE: kind for kind in _KINDS}
THEMES = {"dark": "textual-dark", "light": "textual-light"}

_SECONDS_BETWEEN_LOOKS = 1.0
_EVERYWHERE = "Choose a head in Runs, a threshold in Threshold, and save it there as a policy."


class Dashboard(App[None]):
    TITLE = "decisiontool"
    CSS_PATH = "dashboard.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (140, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (36, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(n), f"show('{name}')", name, show=False) for n, name in enumerate(VIEWS, 1)),
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit"),
        Binding("h", "next_head", "Look into the next head", show=False),
        Binding("r", "pick_rows", "Choose the rows that heads are judged on", show=False),
        Binding("l", "pick_log", "Choose the log", show=False),
        Binding("t", "toggle_dark", "Light or dark", show=False),
    ]

    def __init__(self, context: Context, split: str | None = None, theme: str = "dark") -> None:
        super().__init__()
        self.session = DashboardSession(context, split)
        self.theme, self.animation_level = THEMES[theme], "none"
        self.views: dict[str, View[Any]] = {}
        self._tab, self._seen = RunsView.TITLE, object()
        context.on_event = self._hear

    def compose(self) -> ComposeResult:
        yield Static(id="title")
        tabs = Tabs(*(Tab(f"{n} {name}", id=name) for n, name in enumerate(VIEWS, 1)))
        tabs.can_focus = False
        yield tabs
        yield Static(id="training")
        yield Container(id="views")
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._frame = self.screen
        self._look()
        self.set_interval(_SECONDS_BETWEEN_LOOKS, self._look_again)

    def _look_again(self) -> None:
        # The timer can still fire while the app shuts down, after its widgets have been removed.
        if self.is_running:
            self._look()

    @property
    def view(self) -> View[Any] | None:
        return self.views.get(self._tab)

    def _hear(self, event: Event) -> None:
        if isinstance(event, Caution):
            self.notify(escape_controls(event.text), severity="warning", markup=False, timeout=15)

    def _look(self) -> None:
        """Neither of these opens the store, which is read again only once it has changed."""
        context, log = self.session.context, self.session.board.log if self.session.board else None
        lines = [comparison.format_progress(each, log) for each in jobs.list_running_jobs(context)]
        banner = self._frame.query_one("#training", Static)
        if lines or banner.display:
            banner.display = bool(lines)
            banner.update(Text("\n".join(map(escape_controls, lines[:3]))))
        busy = any(not worker.is_finished for worker in self.workers)
        if not busy and (version := activity.get_change_token(context)) != self._seen:
            self._seen = version
            self._read()

    def _read(self) -> None:
        work = partial(leaderboard.load_leaderboard, self.session.context, self.session.split)
        run_in_background(self, "board", work, self._adopt, self._failed)

    def _adopt(self, found: Leaderboard) -> None:
        changed = found != self.session.board
        self.session.set_board(found)
        self._frame.query_one("#title", Static).update(_title(found))
        if self.view and (changed or self.view.RELOADS_ON_WRITE):
            self.view.reload()

    def _failed(self, why: str) -> None:
        self.notify(escape_controls(why), severity="error", markup=False, timeout=15)

    async def on_tabs_tab_activated(self, event: Tabs.TabActivated) -> None:
        await self.action_show(event.tabs.active)

    async def action_show(self, name: str) -> None:
        """A view is made when it is first opened, which keeps the start quick."""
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
                self._read()

        if (found := self.session.board) and found.splits:
            self.push_screen(PickDialog("Judge the heads on", found.splits, found.split), picked)

    def action_pick_log(self) -> None:
        async def picked(name: str | None) -> None:
            if name is not None:
                self.session.switch_log(name)
                await self._frame.query_one("#views").remove_children()
                self.views.clear()
                await self.action_show(self._tab)
                self._read()

        if (found := self.session.board) and found.log:
            self.push_screen(PickDialog("Log", found.logs, found.log.name), picked)

    def action_help(self) -> None:
        order = sorted(VIEWS.values(), key=lambda kind: self._tab != kind.TITLE)
        own = [(kind.TITLE, kind.ABOUT, self._keys(kind.BINDINGS)) for kind in order]
        shared = [(f"1 to {len(VIEWS)}", "Go to a tab"), ("tab", "The next pane")]
        shared += [*self._keys(self.BINDINGS[len(VIEWS) :]), ("^p", "The command palette")]
        self.push_screen(HelpDialog([own[0], ("Everywhere", _EVERYWHERE, shared), *own[1:]]))

    def _keys(self, bindings: Sequence[BindingType]) -> list[tuple[str, str]]:
        own = Binding.make_bindings(bindings)
        return [(self.get_key_display(each), each.tooltip or each.description) for each in own]

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        if (view := self.view) and view.data is not None:
            for each in Binding.make_bindings(view.BINDINGS):
                run = partial(self.run_action, each.action, view)
                yield SystemCommand(
                    each.tooltip or each.description, f"Key: {self.get_key_display(each)}", run
                )
        for name, kind in VIEWS.items():
            yield SystemCommand(
                f"Go to {name}", kind.ABOUT.partition(". ")[0], partial(self.action_show, name)
            )
        for each in Binding.make_bindings(self.BINDINGS[len(VIEWS) :]):
            run = partial(self.run_action, each.action)
            yield SystemCommand(each.description, f"Key: {self.get_key_display(each)}", run)


def _title(found: Leaderboard) -> Text:
    title = Text("decisiontool", "bold")
    for name, value in comparison.list_title_fields(found):
        title.append_text(Text.assemble("  ", (f"{name} ", "dim"), escape_controls(value)))
    return title
