"""The Review tab, which loads a head only once the user starts a review."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, cast

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.widget import Widget
from textual.widgets import Footer, Static

from decisiontool.dashboard.review.recording import RecordingApp
from decisiontool.dashboard.session import DashboardSession
from decisiontool.dashboard.view import View, highlight_commands, run_in_background
from decisiontool.report.pages import learning

if TYPE_CHECKING:
    from decisiontool.context import Context
    from decisiontool.dashboard.review.pane import ReviewPane
    from decisiontool.review.session import ReviewResult, ReviewSession


class ReviewView(View[str]):
    TITLE = "Review"
    ABOUT = (
        "Label the rows that are worth most, without seeing any model's answer. During a review, "
        "the keys are those on the bottom line, and escape finishes it."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "start", "Start", tooltip="Start a review for accuracy and policy"),
        Binding("a", "start('accuracy')", "For accuracy", tooltip="Start a review for accuracy"),
        Binding("c", "start('policy')", "For policy", tooltip="Start a review for a threshold"),
        Binding("n", "start('training')", "For training", tooltip="Start a review for training"),
    ]

    def __init__(self, session: DashboardSession) -> None:
        super().__init__(session)
        self.pane: ReviewPane | None = None
        self._is_waiting = False
        self._news: list[str] = []

    def compose_body(self) -> Iterable[Widget]:
        yield Static(id="intro")

    def load_data(self) -> str:
        """Return the name of the head to review for, or an empty string for the default."""
        self.require_log()
        entry = self.board.entries.get(self.session.current or "")
        return entry.name if entry and entry.run else ""

    def show_data(self, data: str) -> None:
        offer = f"Press enter to label the rows that tell most about {data or 'the newest head'}."
        lines = self._news if self._is_waiting else [*self._news, offer]
        self.set_text("#intro", Text("\n\n").join(map(highlight_commands, lines)))

    def focus_main(self) -> None:
        self.screen.set_focus(self.pane or self, scroll_visible=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self.data is not None and self.pane is None and not self._is_waiting

    def action_start(self, purpose: str | None = None) -> None:
        context = self.session.context.make_child(self.session.context.log)
        self._show_news("Loading the head and choosing the rows\u2026", is_waiting=True)
        work = partial(_start_review, context, self.data or None, purpose)
        run_in_background(self, "review", work, self._open, self._show_news)

    def _open(self, review: ReviewSession) -> None:
        from decisiontool.dashboard.review.pane import ReviewPane

        if not len(review):
            self._show_news(learning.NOTHING_TO_REVIEW)
            return
        cast(RecordingApp, self.app).reviews.append(review)
        self.pane = ReviewPane(review)
        self.query_one("#intro").display = False
        self.query_one(".body").mount(self.pane)
        self._show_news()
        if self.display:
            self.call_later(self.focus_main)

    def on_review_pane_closed(self) -> None:
        pane, self.pane = self.pane, None
        assert pane is not None
        self.focus_main()
        pane.remove()
        self.query_one("#intro").display = True
        self._show_news("Recording the labels\u2026", is_waiting=True)
        run_in_background(self, "review", pane.review.finish, self._show_result, self._show_news)

    def _show_result(self, result: ReviewResult) -> None:
        lines = list(learning.describe_review(result))
        if result.labelled:
            lines.append(
                f"Next: `decisiontool {' '.join(learning.get_command_after_review(result))}`"
            )
        self._show_news(*lines)

    def _show_news(self, *lines: str, is_waiting: bool = False) -> None:
        self._news, self._is_waiting = list(lines), is_waiting
        self.redraw()
        self.refresh_bindings()
        self._set_footer(is_shown=self.pane is None or not self.display)

    def on_show(self) -> None:
        self._set_footer(is_shown=self.pane is None)

    def on_hide(self) -> None:
        self._set_footer(is_shown=True)

    def on_unmount(self) -> None:
        self._set_footer(is_shown=True)

    def _set_footer(self, *, is_shown: bool) -> None:
        """The dashboard's keys don't apply during a review, which lists its own."""
        for screen in self.app.screen_stack[:1]:
            screen.query(Footer).set(display=is_shown)


def _start_review(context: Context, head: str | None, purpose: str | None) -> ReviewSession:
    # These modules take a second to import, so they are imported in the worker.
    from decisiontool.review.drawing import ReviewConfig, draw_review
    from decisiontool.review.session import ReviewSession

    return ReviewSession(context, draw_review(context, ReviewConfig(head=head, purpose=purpose)))
