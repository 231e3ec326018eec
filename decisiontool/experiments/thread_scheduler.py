"""Threads that take turns: one runs at a time, and gives way only while it waits for a cluster.

So the code that they run needn't be safe for threads, as torch's global generator isn't.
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
        self._turn, self._shared = Lock(), False
        self._subjects: defaultdict[Hashable, Lock] = defaultdict(Lock)
        self.stopping = Event()
        """Set after Ctrl-C, which only the main thread hears."""

    def run_all(self, work: Callable[[T], None], items: Iterable[T], at_once: int) -> None:
        def in_turn(item: T) -> None:
            with self._turn:
                if not self.stopping.is_set():
                    work(item)

        self._shared = True
        with ThreadPoolExecutor(at_once) as threads:
            try:
                list(threads.map(in_turn, items))
            finally:
                self.stopping.set()

    @contextmanager
    def yield_turn(self) -> Iterator[None]:
        if self._shared:
            self._turn.release()
        try:
            yield
        finally:
            if self._shared:
                self._turn.acquire()

    @contextmanager
    def lock_key(self, subject: Hashable) -> Iterator[None]:
        """No other thread works on `subject` meanwhile, even while this one gives way."""
        if not (lock := self._subjects[subject]).acquire(blocking=False):
            with self.yield_turn():
                lock.acquire()
        try:
            yield
        finally:
            lock.release()
