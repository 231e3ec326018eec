"""Defines the slider that sets a threshold with the mouse."""

import bisect
from dataclasses import dataclass

from rich.text import Text
from textual.events import MouseDown, MouseMove, MouseScrollDown, MouseScrollUp, MouseUp
from textual.message import Message
from textual.reactive import reactive
from textual.widget import Widget

from decisiontool.policies.manual_thresholds import THRESHOLD_STEPS, get_step, step_threshold

_LEFT, _RIGHT = "defer \u25c2 ", " \u25b8 act"


class Slider(Widget):
    ALLOW_SELECT = False

    value = reactive(0.0)

    @dataclass
    class Moved(Message):
        value: float

    @property
    def _length(self) -> int:
        return max(self.size.width - len(_LEFT + _RIGHT), 2)

    def render(self) -> Text:
        step = min(bisect.bisect_left(THRESHOLD_STEPS, self.value), len(THRESHOLD_STEPS) - 1)
        knob = round(step / (len(THRESHOLD_STEPS) - 1) * (self._length - 1))
        track = ("\u254c" * knob, "dim"), ("\u2588", "bold"), "\u2501" * (self._length - knob - 1)
        return Text.assemble((_LEFT, "dim"), *track, _RIGHT)

    def on_mouse_down(self, event: MouseDown) -> None:
        self.capture_mouse()
        self._move_to(event.screen_x)

    def on_mouse_move(self, event: MouseMove) -> None:
        if self.app.mouse_captured is self:
            self._move_to(event.screen_x)

    def on_mouse_up(self, event: MouseUp) -> None:
        self.release_mouse()

    def on_mouse_scroll_up(self, event: MouseScrollUp) -> None:
        self.post_message(self.Moved(step_threshold(self.value, 1)))

    def on_mouse_scroll_down(self, event: MouseScrollDown) -> None:
        self.post_message(self.Moved(step_threshold(self.value, -1)))

    def _move_to(self, column: int) -> None:
        share = (column - self.content_region.x - len(_LEFT)) / (self._length - 1)
        self.post_message(self.Moved(get_step(share * (len(THRESHOLD_STEPS) - 1))))
