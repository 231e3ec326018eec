"""Collects work from many threads, and does it in batches on background threads."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Job(Generic[T, R]):
    """An item of work, whose caller may cancel its future at any time before it is claimed."""

    item: T
    future: "Future[R]" = field(default_factory=Future)

    def claim(self) -> bool:
        """Prevent any later cancellation, and return whether the caller is still waiting."""
        return self.future.running() or self.future.set_running_or_notify_cancel()

    def finish(self, result: R | Exception) -> None:
        """Give the caller a result or an error, unless the job is cancelled or finished."""
        with suppress(InvalidStateError):
            if isinstance(result, Exception):
                self.future.set_exception(result)
            else:
                self.future.set_result(result)


class DynamicBatcher(Generic[T, R]):
    """Never waits for a batch to fill. A lone job starts at once, and batches form under load."""

    def __init__(
        self, work: Callable[[list[Job[T, R]]], None], max_size: int, threads: int = 1
    ) -> None:
        """`work` finishes each job or passes it on. If `work` raises, the whole batch fails."""
        self._work, self._max_size = work, max_size
        self._queue: SimpleQueue[Job[T, R] | None] = SimpleQueue()
        self._threads = [Thread(target=self._run, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job[T, R]) -> "Future[R]":
        self._queue.put(job)
        return job.future

    def close(self) -> None:
        """Finish the jobs that were submitted, and stop the threads."""
        self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _run(self) -> None:
        while self._run_batch():
            pass
        self._queue.put(None)  # None is the signal to stop, and the other threads need it too.

    def _run_batch(self) -> bool:
        """Wait for a batch and do it. Return False once the batcher is closed."""
        jobs = [self._queue.get()]
        with suppress(Empty):
            while len(jobs) < self._max_size:
                jobs.append(self._queue.get_nowait())
        if batch := [job for job in jobs if job and not job.future.cancelled()]:
            try:
                self._work(batch)
            except Exception as error:
                for job in batch:
                    job.finish(error)
        return all(jobs)
