"""Turns key presses into a review's answers.

Every key changes this state at once and in order. With a text box and dialogs of their own, a key
typed before the focus has moved would be lost, or would land on the wrong row.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING

from decisiontool.dashboard.review.option_search import assign_keys, rank_options
from decisiontool.errors import InputError
from decisiontool_runtime import limits

if TYPE_CHECKING:
    from decisiontool.review.session import ReviewSession
    from decisiontool_runtime.schema.records import Option

SKIP_KEY, UNDO_KEY, ADD_KEY, CLOSE_KEY = "ctrl+s", "ctrl+z", "ctrl+n", "escape"
_LETTER_KEYS = {"s": SKIP_KEY, "u": UNDO_KEY, "a": ADD_KEY, "q": CLOSE_KEY}


class KeyboardMode(Enum):
    KEYS = auto()
    SEARCH = auto()
    NAMING = auto()
    CONFIRMING = auto()
    DONE = auto()


class ReviewKeyboard:
    def __init__(self, review: ReviewSession) -> None:
        self.review, self.is_closed = review, False
        self._given: list[str] = []
        self._begin_row("")

    def _begin_row(self, message: str) -> None:
        self.case, self.message = self.review.case, message
        self.keys = assign_keys(self.case.field, self.case.options) if self.case else {}
        self.mode = KeyboardMode.KEYS if self.keys else KeyboardMode.SEARCH
        if self.case is None:
            self.mode = KeyboardMode.DONE
        self._set_query("")

    def _set_query(self, query: str) -> None:
        self.query = query[: limits.NAME_CHARACTERS]
        self.matches = rank_options(self.case.options, self.query) if self.case else []
        # With no query nothing is chosen, so that a second Enter can't label the next row.
        is_chosen = self.mode is KeyboardMode.SEARCH and self.query.strip() and self.matches
        self.cursor = 0 if is_chosen else None

    @property
    def is_typing(self) -> bool:
        return self.mode in (KeyboardMode.SEARCH, KeyboardMode.NAMING)

    @property
    def can_add(self) -> bool:
        return self.case is not None and self.case.field.kind == "choice"

    def type_text(self, text: str) -> None:
        if self.is_typing:
            self._set_query(self.query + text)

    def press(self, key: str, character: str | None = None) -> None:
        """Apply a key. `character` is what the key types, if that is printable."""
        letter = (character or "").lower()
        if self.is_closed:
            return
        if self.mode is KeyboardMode.CONFIRMING:
            self._confirm(letter)
        elif self.is_typing and character:
            self.type_text(character)
        elif self.is_typing and key in ("backspace", "ctrl+u"):
            self._set_query(self.query[:-1] if key == "backspace" else "")
        elif self.mode is KeyboardMode.NAMING:
            self._press_while_naming(key)
        elif letter in self.keys:
            self._answer(self.keys[letter])
        else:
            self._run_command(_LETTER_KEYS.get(letter, key))

    def _run_command(self, key: str) -> None:
        if key == CLOSE_KEY and self.query:
            self._set_query("")
        elif key == CLOSE_KEY or (key == "enter" and self.case is None):
            self.is_closed = True
        elif key == UNDO_KEY:
            undone = self.review.undo()
            self._begin_row(f"Took back: {self._given.pop()}" if undone else "Nothing to undo.")
        elif key == SKIP_KEY and self.case is not None:
            self._answer(None)
        elif key == ADD_KEY and self.can_add:
            self.mode, self.cursor, self.message = KeyboardMode.NAMING, None, ""
        elif key in ("up", "down") and self.matches:
            step, start = (1, -1) if key == "down" else (-1, 0)
            self.cursor = ((start if self.cursor is None else self.cursor) + step) % len(
                self.matches
            )
        elif key == "enter" and self.cursor is not None:
            self._answer(self.matches[self.cursor])
        elif key == "enter" and self.query:
            self.message = "No option matches, so this row has no label yet."

    def _press_while_naming(self, key: str) -> None:
        if key == CLOSE_KEY:
            self._begin_row("")
        elif key == "enter":
            try:
                option = self.review.find_option(self.query)
            except InputError as error:
                self.message = error.summary
                return
            if option is None:
                self.mode = KeyboardMode.CONFIRMING
            else:
                self._answer(option)

    def _confirm(self, letter: str) -> None:
        if letter == "y":
            self.review.answer_with_new_option(self.query)
            self._advance(self.query.strip())
        else:
            self._begin_row("No option was added.")

    def _answer(self, option: Option | None) -> None:
        self.review.answer(None if option is None else option.key)
        self._advance("skipped" if option is None else option.name)

    def _advance(self, given: str) -> None:
        self._given.append(given)
        self._begin_row(f"Last row: {given}")
