"""A thread that takes work from many others, and does whatever has gathered in one go."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 0.5


class DynamicBatcher(Generic[T, R]):
    """It never waits for a batch to fill: a lone item starts at once, and load makes batches."""

    def __init__(
        self,
        work: Callable[[list[T]], Sequence[R | Exception]],
        most: int,
        when_idle: Callable[[], None] = lambda: None,
    ) -> None:
        """`work` gives each item its result or its error. `when_idle` must not raise."""
        self._work, self._most, self._when_idle = work, most, when_idle
        self._queue: SimpleQueue[tuple[T, Future[R]] | None] = SimpleQueue()
        self._thread = Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, item: T) -> "Future[R]":
        future: Future[R] = Future()
        self._queue.put((item, future))
        return future

    def close(self) -> None:
        """Finish what was submitted."""
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                taken = [self._queue.get(timeout=_IDLE_SECONDS)]
            except Empty:
                self._when_idle()
                continue
            while len(taken) < self._most and not self._queue.empty():
                taken.append(self._queue.get())
            if wanted := [x for x in taken if x and x[1].set_running_or_notify_cancel()]:
                self._settle(wanted)
            if None in taken:
                return

    def _settle(self, batch: Sequence[tuple[T, "Future[R]"]]) -> None:
        try:
            results = self._work([item for item, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
