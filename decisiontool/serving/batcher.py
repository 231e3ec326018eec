"""Collects work from many threads, and does it in batches on one background thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 0.5


class DynamicBatcher(Generic[T, R]):
    """Never waits for a batch to fill. A lone item starts at once, and batches form under load."""

    def __init__(
        self,
        work: Callable[[list[T]], Sequence[R | Exception]],
        max_size: int,
        on_idle: Callable[[], None] = lambda: None,
    ) -> None:
        """`work` returns a result or an error for each item. `on_idle` must not raise."""
        self._work, self._max_size, self._on_idle = work, max_size, on_idle
        self._queue: SimpleQueue[tuple[T, Future[R]] | None] = SimpleQueue()
        self._thread = Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, item: T) -> "Future[R]":
        future: Future[R] = Future()
        self._queue.put((item, future))
        return future

    def close(self) -> None:
        """Finish the items that were submitted, and stop the thread."""
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                items = [self._queue.get(timeout=_IDLE_SECONDS)]
            except Empty:
                self._on_idle()
                continue
            while len(items) < self._max_size and not self._queue.empty():
                items.append(self._queue.get())
            # Cancelled items are dropped. None is the signal to stop.
            if batch := [x for x in items if x and x[1].set_running_or_notify_cancel()]:
                self._process(batch)
            if None in items:
                return

    def _process(self, batch: Sequence[tuple[T, "Future[R]"]]) -> None:
        try:
            results = self._work([item for item, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
