"""What every tab does alike: read in a thread, then show, or else say what would fill it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import ClassVar, Generic, TypeVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container, Vertical
from textual.dom import DOMNode
from textual.widget import Widget
from textual.widgets import Static
from textual.worker import get_current_worker

from decisiontool.dashboard.session import DashboardSession, WorkCancelledError, retry_while_busy
from decisiontool.errors import DecisionToolError, shorten_error
from decisiontool.escaping import escape_controls
from decisiontool.report import hints

Data = TypeVar("Data")


class NothingToShowError(Exception):
    """Its text names the command that would change that."""


def run_in_background(
    node: DOMNode,
    group: str,
    work: Callable[[], Data],
    done: Callable[[Data], object],
    failed: Callable[[str], object],
) -> None:
    """A later call for the same node and group takes this one's place."""
    app = node.app

    def run() -> None:
        worker = get_current_worker()
        try:
            then = partial(done, retry_while_busy(work))
        except WorkCancelledError:
            return
        except (DecisionToolError, NothingToShowError) as error:
            then = partial(failed, str(error))
        except Exception as error:  # One view that can't be read shouldn't end the others.
            then = partial(failed, f"Can't read this: {shorten_error(error)}.")
        if not worker.is_cancelled:
            app.call_later(lambda: None if worker.is_cancelled else then())

    node.run_worker(run, group=group, exclusive=True, thread=True)


def build_fact_grid(rows: Iterable[Sequence[str]]) -> Table:
    """Names beside their values, which wrap."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_controls(cell)) for cell in row))
    return table


def highlight_commands(text: str, *, apart: bool = False) -> Text:
    """What stands in backticks is a command. `apart` gives each a line of its own."""
    parts = escape_controls(text).split("`")
    if apart:
        parts = [
            part if i % 2 else part.strip(" ,").removeprefix(".").strip()
            for i, part in enumerate(parts)
        ]
    styled = (Text(part, "bold" if i % 2 else "") for i, part in enumerate(parts) if part)
    return Text("\n" * apart).join(styled)


class View(Container, Generic[Data], can_focus=True):
    TITLE: ClassVar[str]
    ABOUT: ClassVar[str]
    """For the help screen and the command palette."""
    FOCUS: ClassVar[str | None] = None
    """The selector of the widget that takes the keys."""
    RELOADS_ON_WRITE: ClassVar[bool] = False
    """Whether any write to the store may change it, and not only one to heads or policies."""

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
        """Runs in a thread, and may read the store."""
        raise NotImplementedError

    def show_data(self, data: Data) -> None:
        raise NotImplementedError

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
        """A plain string is shown as it is, and never read as markup."""
        shown = Text(escape_controls(text)) if isinstance(text, str) else text
        self.query_one(selector, Static).update(shown, layout=self._grows(selector))

    def _grows(self, selector: str) -> bool:
        height = self.query_one(selector).styles.height
        return height is None or height.is_auto

    def require_heads(self) -> None:
        board = self.session.board
        if board is None or not board.entries:
            raise NothingToShowError(hints.TRAIN if board and board.log else hints.LOG)
        if not self.session.evaluated_heads:
            name = self.session.shown_heads[0].name if self.session.shown_heads else "This head"
            raise NothingToShowError(f"{name} has no results on these rows. {hints.EVALUATE}")
