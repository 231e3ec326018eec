"""Data goes to stdout; progress, notes and errors go to stderr."""

import os
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from decisiontool.escaping import escape_controls
from decisiontool.events import Caution, Event, Progress
from decisiontool.report.blocks import PageBlock

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

_SECONDS_BETWEEN_LINES = 30
_UNLIMITED_WIDTH = 10_000


def print_message(
    text: str, prefix: str = "", style: str = "", details: Iterable[str] = ()
) -> None:
    """One message on stderr, with any further lines indented under it."""
    body = "\n  ".join(map(escape_controls, [text, *details]))
    if not sys.stderr.isatty():
        print(prefix + body, file=sys.stderr, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    Console(stderr=True).print(Text.assemble((prefix, style), body))


def print_result(result: object, blocks: Iterable[PageBlock], as_json: bool) -> None:
    if as_json:
        from decisiontool.report.render import serialization

        sys.stdout.buffer.write(serialization.to_json(result).encode())
        sys.stdout.buffer.flush()
    else:
        sys.stdout.write(render_text(blocks, for_terminal=sys.stdout.isatty()))
        sys.stdout.flush()


def render_text(blocks: Iterable[PageBlock], *, for_terminal: bool) -> str:
    """A pipe or a file gets every column, unless COLUMNS asks for fewer."""
    from rich.console import Console

    from decisiontool.report.render import terminal

    width = None if for_terminal or "COLUMNS" in os.environ else _UNLIMITED_WIDTH
    console = Console(width=width, force_terminal=for_terminal)
    with console.capture() as captured:
        terminal.print_blocks(blocks, console)
    return "".join(line.rstrip() + "\n" for line in captured.get().splitlines())


class EventPrinter:
    """Shows events: with a progress bar on a terminal, and a line now and then elsewhere."""

    def __init__(self) -> None:
        self._bar: Bar | None = None
        self._task: str | None = None
        self._began = self._printed = 0.0
        self._first = 0

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Progress):
            self.close()
            print_message(event.text, "Warning: " * isinstance(event, Caution), "bold yellow")
        elif event.done >= event.total:
            self.close()
        else:
            if event.task != self._task:
                self._begin(event)
            self._advance(event)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = self._task = None

    def _begin(self, event: Progress) -> None:
        self.close()
        self._task, self._first = event.task, event.done
        self._began = self._printed = time.monotonic()
        if sys.stderr.isatty():
            self._bar = _bar()
            self._bar.add_task(event.task, total=event.total, completed=event.done, detail="")
            self._bar.start()

    def _advance(self, event: Progress) -> None:
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=event.done, detail=event.detail)
        elif now - self._printed >= _SECONDS_BETWEEN_LINES and event.done > self._first:
            self._printed = now
            left = (now - self._began) / (event.done - self._first) * (event.total - event.done)
            print_message(
                f"{event.task}: {event.done:,} of {event.total:,}, about {left:,.0f} s left."
            )


def _bar() -> "Bar":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True),
        progress.TextColumn("left  {task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
