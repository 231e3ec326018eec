"""Defines the base classes of the tabs, which load their data in a thread and then show it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import ClassVar, Generic, TypeVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container, Vertical
from textual.dom import DOMNode
from textual.notifications import SeverityLevel
from textual.widget import Widget
from textual.widgets import Input, Static
from textual.worker import get_current_worker

from decisiontool.dashboard.responsive_table import ResponsiveTable
from decisiontool.dashboard.session import DashboardSession, WorkCancelledError, retry_while_busy
from decisiontool.errors import DecisionToolError, shorten_error
from decisiontool.escaping import escape_controls
from decisiontool.evaluation.comparison.leaderboard import Leaderboard, LeaderboardEntry
from decisiontool.report import hints
from decisiontool_store.logs import Log

Data = TypeVar("Data")


class NothingToShowError(Exception):
    """A view has no data. The message names the command that would produce some."""


def run_in_background(
    node: DOMNode,
    group: str,
    work: Callable[[], Data],
    on_done: Callable[[Data], object],
    on_error: Callable[[str], object],
) -> None:
    """Run `work` in a thread, and pass its result or error message to a callback in the UI thread.

    A later call with the same node and group cancels this one.
    """
    app = node.app

    def run() -> None:
        worker = get_current_worker()
        try:
            callback = partial(on_done, retry_while_busy(work))
        except WorkCancelledError:
            return
        except (DecisionToolError, NothingToShowError) as error:
            callback = partial(on_error, str(error))
        except Exception as error:  # A failure in one view shouldn't close the dashboard.
            callback = partial(on_error, f"This view can't be loaded: {shorten_error(error)}.")
        if not worker.is_cancelled:
            app.call_later(lambda: None if worker.is_cancelled else callback())

    node.run_worker(run, group=group, exclusive=True, thread=True)


def show_notice(node: DOMNode, text: str, severity: SeverityLevel, title: str = "") -> None:
    """Show a notification whose text is never read as markup."""
    node.app.notify(escape_controls(text), title=title, severity=severity, markup=False, timeout=15)


def build_fact_grid(rows: Iterable[Sequence[str]]) -> Table:
    """Lay out names beside their values, wrapping long values."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_controls(cell)) for cell in row))
    return table


def highlight_commands(text: str, *, apart: bool = False) -> Text:
    """Show the commands in backticks in bold. `apart` puts each on a line of its own."""
    parts = escape_controls(text).split("`")
    if apart:
        parts = [
            part if i % 2 else part.strip(" ,").removeprefix(".").strip()
            for i, part in enumerate(parts)
        ]
    styled = (Text(part, "bold" if i % 2 else "") for i, part in enumerate(parts) if part)
    return Text("\n" if apart else "").join(styled)


class View(Container, Generic[Data], can_focus=True):
    TITLE: ClassVar[str]
    ABOUT: ClassVar[str]
    """The description on the help screen and in the command palette."""
    FOCUS: ClassVar[str | None] = None
    """The selector of the widget that gets the focus."""
    RELOADS_ON_WRITE: ClassVar[bool] = False
    """Whether to reload after any write to the store, and not only when the board changes."""

    def __init__(self, session: DashboardSession) -> None:
        super().__init__()
        self.session = session
        self.data: Data | None = None

    def compose(self) -> ComposeResult:
        yield Static("Reading the store\u2026", classes="empty")
        with Vertical(classes="body"):
            yield from self.compose_body()

    def compose_body(self) -> Iterable[Widget]:
        raise NotImplementedError

    def load_data(self) -> Data:
        """Return the view's data. This runs in a thread, and may read the store."""
        raise NotImplementedError

    def show_data(self, data: Data) -> None:
        raise NotImplementedError

    def redraw(self) -> None:
        if self.data is not None:
            self.show_data(self.data)

    def reload(self) -> None:
        if self.session.board is not None:
            run_in_background(self, "reload", self.load_data, self._fill, self.show_placeholder)

    def _fill(self, data: Data) -> None:
        if not self.has_class("filled"):
            # Tables and plots are drawn to their size, which they have only once they are shown.
            self.add_class("filled")
            self.call_after_refresh(self._fill, data)
            return
        self.data = data
        self.show_data(data)
        self.refresh_bindings()
        if self.display and (self.has_focus or not self.has_focus_within):
            self.focus_main()

    def show_placeholder(self, text: str) -> None:
        self.data = None
        self.remove_class("filled")
        self.query_one(".empty", Static).update(highlight_commands(text, apart=True))
        if self.display:
            self.focus_main()

    def focus_main(self) -> None:
        target = self.query_one(self.FOCUS) if self.FOCUS and self.data is not None else self
        self.screen.set_focus(target, scroll_visible=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self.data is not None

    def set_text(self, selector: str, text: Text | Table | str) -> None:
        """Update a text widget. A plain string is never read as markup."""
        shown = Text(escape_controls(text)) if isinstance(text, str) else text
        widget = self.query_one(selector, Static)
        height = widget.styles.height
        widget.update(shown, layout=height is None or height.is_auto)

    def get_table(self, id: str) -> ResponsiveTable:
        return self.query_one(f"#{id}", ResponsiveTable)

    @property
    def board(self) -> Leaderboard:
        assert self.session.board is not None  # No view loads data before the board is read.
        return self.session.board

    def require_log(self) -> Log:
        if self.board.log is None:
            raise NothingToShowError(hints.LOG)
        return self.board.log

    def require_heads(self) -> None:
        if not self.board.entries:
            self.require_log()
            raise NothingToShowError(hints.TRAIN)

    def require_evaluated_head(self) -> LeaderboardEntry:
        """Return the focused head, or raise `NothingToShowError` if no shown head has results."""
        self.require_heads()
        if (entry := self.session.focused_head) is None:
            name = self.session.shown_heads[0].name if self.session.shown_heads else "This head"
            raise NothingToShowError(f"{name} has no results on these rows. {hints.EVALUATE}")
        return entry


class SearchView(View[Data]):
    """A view with a search box, and a second pane that a narrow screen shows only on request."""

    @property
    def search_text(self) -> str:
        return self.query_one(Input).value

    def on_input_submitted(self) -> None:
        self.focus_main()

    def action_search(self) -> None:
        self.remove_class("other").add_class("filtered")
        self.query_one(Input).focus()

    def action_clear(self) -> None:
        self.query_one(Input).value = ""
        self.remove_class("filtered")
        self.focus_main()

    def toggle_pane(self, selector: str) -> None:
        """Switch between the main pane and the second pane, which `selector` names."""
        if self.has_class("other"):
            self.focus_main()
        else:
            self.add_class("other").query_one(selector).focus()

    def focus_main(self) -> None:
        self.remove_class("other")
        super().focus_main()
