"""Runs a sweep's cells in threads, of which only one executes at a time.

A cell calls `train`, `correct`, `simulate` and `evaluate`, which send tasks to Ray from deep in
their call stacks, and a later task depends on an earlier one's result. The tasks therefore can't be
listed in advance. Instead each cell gets a thread, which blocks until its task returns, so that
several cells can have a task on the cluster at once.

That code isn't thread-safe: it seeds torch's global generator, for example. So a thread must hold
one shared lock (its turn) to execute, and releases the lock only while it waits.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event, Lock
from typing import TypeVar

T = TypeVar("T")


class ThreadScheduler:
    def __init__(self) -> None:
        self._turn = Lock()
        self._key_locks: defaultdict[Hashable, Lock] = defaultdict(Lock)
        self.stopping = Event()
        """Tells the threads to stop, since only the main thread receives Ctrl-C."""

    def run_all(self, work: Callable[[T], None], items: Iterable[T], max_threads: int) -> None:
        """Call `work` on every item, and return when all of the calls have finished."""

        def run_in_turn(item: T) -> None:
            with self._turn:
                if not self.stopping.is_set():
                    work(item)

        with ThreadPoolExecutor(max_threads) as threads:
            try:
                list(threads.map(run_in_turn, items))
            finally:
                self.stopping.set()

    @contextmanager
    def yield_turn(self) -> Iterator[None]:
        """Let other threads execute while this one waits. Only `run_all`'s threads may call it."""
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()

    @contextmanager
    def lock_key(self, key: Hashable) -> Iterator[None]:
        """Keep other threads from working on `key`, even while this thread yields its turn."""
        if not (lock := self._key_locks[key]).acquire(blocking=False):
            with self.yield_turn():
                lock.acquire()
        try:
            yield
        finally:
            lock.release()
