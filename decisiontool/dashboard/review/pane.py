"""Defines the widget that shows a review's rows, one at a time."""

from __future__ import annotations

import json
import math
from functools import partial
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.containers import Vertical, VerticalScroll
from textual.message import Message
from textual.widgets import OptionList, Static

from decisiontool.dashboard.review.keyboard import KeyboardMode, ReviewKeyboard
from decisiontool.dashboard.view import build_fact_grid, run_in_background
from decisiontool.escaping import escape_controls, escape_multiline, truncate_line
from decisiontool.review.cases import ReviewCase, format_prompt
from decisiontool_runtime.schema.records import as_text, format_option_title, value_as_text

if TYPE_CHECKING:
    from decisiontool.review.session import ReviewSession
    from decisiontool.stats.bootstrap import Estimate

_BAR_CELLS = 20
_MAX_OPTIONS_SHOWN = 300
_DESCRIPTION_CHARACTERS = 300
_EXIT_INTERRUPTED = 130
_KEY_HINTS = {
    KeyboardMode.KEYS: ["s skip", "u undo", "a add option", "pgup/pgdn scroll", "q finish"],
    KeyboardMode.SEARCH: [
        "enter pick",
        "^s skip",
        "^z undo",
        "^n add option",
        "pgup/pgdn scroll",
        "esc finish",
    ],
    KeyboardMode.NAMING: ["enter continue", "esc cancel"],
    KeyboardMode.CONFIRMING: ["y add", "n cancel"],
    KeyboardMode.DONE: ["enter finish", "u undo"],
}


class ReviewPane(Vertical, can_focus=True, can_focus_children=False):
    """Takes every key while it has the focus. Its owner must call the review's `finish`."""

    DEFAULT_CSS = """
    ReviewPane {
        & > Static { height: 1; padding: 0 1; text-wrap: nowrap; text-overflow: ellipsis; }
        & > #review-prompt { height: auto; max-height: 3; text-wrap: wrap; }
        & > #review-keys { background: $panel; }
        & > #review-message.failed { color: $text-error; }
        & > #review-case, & > #review-options {
            height: 1fr;
            max-height: 100%;
            padding: 0 1;
            background: $background;
            border: round $foreground 25%;
            border-title-color: $foreground;
            scrollbar-size-vertical: 1;
        }
        & > #review-options.keyed { height: auto; max-height: 50%; }
        & > #review-options > .option-list--option-highlighted {
            color: $block-cursor-foreground;
            background: $block-cursor-background;
        }
    }
    """

    class Closed(Message):
        """The reviewer has asked to finish."""

    def __init__(self, review: ReviewSession) -> None:
        super().__init__()
        review.autosave = False
        self.review, self.keyboard = review, ReviewKeyboard(review)
        self._shown_case: ReviewCase | None = None
        self._shown_options: object = None
        self._estimated_at: int | None = None
        self._widest = (1.0, 0.0)
        self._save_error, self._is_stale = "", False

    def compose(self) -> ComposeResult:
        yield Static(id="review-progress")
        yield Static(id="review-interval")
        yield VerticalScroll(Static(id="review-state"), id="review-case")
        yield OptionList(id="review-options", markup=False)
        yield Static(id="review-prompt")
        yield Static(id="review-message")
        yield Static(id="review-keys")

    def on_mount(self) -> None:
        self._draw()

    def on_key(self, event: events.Key) -> None:
        event.stop().prevent_default()
        position, was_closed = self.review.position, self.keyboard.is_closed
        case = self.query_one("#review-case")
        if event.key == "ctrl+c":
            self.app.exit(return_code=_EXIT_INTERRUPTED)
        elif event.key in ("pageup", "pagedown"):
            lines = max(case.size.height - 1, 1) * (1 if event.key == "pagedown" else -1)
            case.scroll_to(y=case.scroll_y + lines, animate=False, immediate=True)
        else:
            self.keyboard.press(event.key, event.character if event.is_printable else None)
        if self.review.position != position:
            run_in_background(self, "save", self.review.save, self._show_save, self._show_save)
        if self.keyboard.is_closed and not was_closed:
            self.post_message(self.Closed())
        self._draw_soon()

    def on_paste(self, event: events.Paste) -> None:
        self.keyboard.type_text(" ".join(event.text.split()))
        self._draw_soon()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        # A click only moves the cursor, because a double click would label two rows.
        if event.option_index < len(self.keyboard.matches):
            self.keyboard.cursor = event.option_index

    def _show_save(self, error: str | None) -> None:
        self._save_error = f"Not saved yet: {error}" if error else ""
        self._draw_soon()

    def _draw_soon(self) -> None:
        """Draw once after the keys that are waiting, however many there are."""
        if not self._is_stale:
            self._is_stale = True
            self.call_later(self._draw)

    def _draw(self) -> None:
        self._is_stale = False
        if not self.query("#review-keys"):  # The pane is being removed.
            return
        review, keyboard = self.review, self.keyboard
        self._update("progress", _format_progress(review))
        self._update("prompt", _format_prompt(keyboard))
        self._update("message", Text(escape_controls(self._save_error or keyboard.message)))
        self.query_one("#review-message").set_class(bool(self._save_error), "failed")
        self._update("keys", _format_hints(keyboard))
        self._draw_case()
        self._draw_options()
        if self._estimated_at != (answers := review.blind_position):
            self._estimated_at = answers
            show = partial(self._show_estimate, answers)
            run_in_background(
                self, "estimate", partial(review.estimate_accuracy, answers), show, self._show_save
            )

    def _draw_case(self) -> None:
        case, box = self.keyboard.case, self.query_one("#review-case")
        if case is not self._shown_case:
            self._shown_case = case
            self._update("state", _format_case(case) if case else Text("That was the last row."))
            title = case and format_option_title(case.field.question, case.id)
            box.border_title = Text(escape_controls(title or ""))
            box.scroll_home(animate=False, immediate=True)

    def _draw_options(self) -> None:
        keyboard, box = self.keyboard, self.query_one(OptionList)
        keys = {o.key: key for key, o in keyboard.keys.items() if not keyboard.is_typing}
        shown = keyboard.matches[: max(_MAX_OPTIONS_SHOWN, (keyboard.cursor or 0) + 1)]
        if (shown, keys) != self._shown_options:
            self._shown_options = shown, keys
            box.set_options(
                Text.assemble(
                    (f"{keys[option.key]}  " if keys else "", "bold"),
                    escape_controls(option.name),
                    "  ",
                    (truncate_line(as_text(option.description), _DESCRIPTION_CHARACTERS), "dim"),
                )
                for option in shown
            )
            box.set_class(bool(keys), "keyed")
        box.display, box.highlighted = keyboard.case is not None, keyboard.cursor
        total = len(keyboard.case.options) if keyboard.case else 0
        box.border_title = f"{len(shown)} of {total} options" if len(shown) < total else "Options"

    def _show_estimate(self, answers: int, estimate: Estimate | None) -> None:
        if estimate is None or estimate.low is None or estimate.high is None:
            line = Text("These rows are chosen for training, so they give no estimate.", "dim")
        else:
            self._widest = min(self._widest[0], estimate.low), max(self._widest[1], estimate.high)
            line = _format_interval(estimate.low, estimate.high, self._widest, answers)
        if self.query("#review-interval"):
            self._update("interval", line)

    def _update(self, name: str, content: RenderableType) -> None:
        self.query_one(f"#review-{name}", Static).update(content)


def _format_bar(low: float, high: float) -> Text:
    """Draw the range from `low` to `high` on a scale from 0 to 1."""
    start, end = math.floor(low * _BAR_CELLS), math.ceil(high * _BAR_CELLS)
    return Text.assemble(
        ("\u2500" * start, "dim"), "\u2588" * (end - start), ("\u2500" * (_BAR_CELLS - end), "dim")
    )


def _format_progress(review: ReviewSession) -> Text:
    skipped = f", {review.skipped:,} skipped" if review.skipped else ""
    return Text.assemble(
        "Progress ",
        _format_bar(0, review.position / len(review)),
        (f" {review.position:,} of {len(review):,}{skipped}", "bold"),
        (f"  for {escape_controls(review.head)}", "dim"),
    )


def _format_interval(low: float, high: float, widest: tuple[float, float], answers: int) -> Text:
    """The bar spans the `widest` interval so far, which makes a gain of a few points visible."""
    start, span = widest[0], widest[1] - widest[0] or 1
    return Text.assemble(
        "Accuracy ",
        _format_bar((low - start) / span, (high - start) / span),
        (f" {low:.1%} to {high:.1%}", "bold"),
        (f"  {100 * (high - low):.1f} points wide, at row {answers:,}", "dim"),
    )


def _format_case(case: ReviewCase) -> Group:
    parts: list[RenderableType] = []
    if prompt := format_prompt(case.field):
        parts.append(Text(escape_multiline(prompt), "bold"))
    if case.structured:
        parts.append(build_fact_grid((k, value_as_text(v)) for k, v in case.structured.items()))
    state = case.state
    text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False, indent=2)
    return Group(*parts, Text(escape_multiline(text.replace("\r\n", "\n"))))


def _format_prompt(keyboard: ReviewKeyboard) -> Text:
    query = escape_controls(keyboard.query)
    if keyboard.mode is KeyboardMode.CONFIRMING:
        question = f'Add the option "{query.strip()}" to the log? Live decisions will offer it too.'
        return Text(question, "bold")
    if keyboard.is_typing:
        name = "New option: " if keyboard.mode is KeyboardMode.NAMING else "Type to search: "
        return Text.assemble((name, "dim"), (query, "bold"), (" ", "reverse"))
    return Text("Press an option's key." if keyboard.case else "", "dim")


def _format_hints(keyboard: ReviewKeyboard) -> Text:
    hints = (hint.partition(" ") for hint in _KEY_HINTS[keyboard.mode])
    return Text("  ").join(
        Text.assemble((key, "bold"), " ", effect)
        for key, _, effect in hints
        if keyboard.can_add or effect != "add option"
    )
