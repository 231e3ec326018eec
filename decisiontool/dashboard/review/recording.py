"""Defines the base of the apps that show a review, which records the answers however it exits."""

import asyncio
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from textual.app import App

from decisiontool.errors import DecisionToolError

if TYPE_CHECKING:
    from decisiontool.review.session import ReviewSession

_EXIT_SIGNALLED = 128


class RecordingApp(App[None]):
    def __init__(self) -> None:
        super().__init__()
        self.reviews: list[ReviewSession] = []

    def run(self, **settings: Any) -> None:
        try:
            super().run(**settings)
        finally:
            self.record_answers()

    def on_load(self) -> None:
        # Neither Windows nor a thread other than the main one can have such handlers.
        with suppress(AttributeError, RuntimeError):
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, self._exit_on_signal, number)

    def _exit_on_signal(self, number: int) -> None:
        # After a hang-up the terminal is gone, and restoring it can fail. So record first.
        with suppress(DecisionToolError):  # `run` tries again, and reports the error.
            self.record_answers()
        self.exit(return_code=_EXIT_SIGNALLED + number)

    def record_answers(self) -> None:
        for review in self.reviews:
            review.finish()
