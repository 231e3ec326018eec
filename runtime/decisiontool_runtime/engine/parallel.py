"""Spreads model runs over the processor's cores, with one text or pair in each run."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

before_run: ContextVar[Callable[[], None] | None] = ContextVar("before_run", default=None)
"""Called before each run. A server raises from it to drop the work of a client that has gone."""


@cache
def count_threads() -> int:
    """Return `OMP_NUM_THREADS` if it is set, and otherwise the cores that this process may use."""
    if (setting := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(setting):
        return int(setting)
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@cache
def _get_pool(process: int) -> ThreadPoolExecutor:
    """Return the pool of this process. A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(count_threads() - 1, "decisiontool-engine")


def map_runs(run: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `run` of each item, in order. `run` should release the interpreter's lock.

    The calling thread works too, so a short call never waits for a pool that a long call holds.
    """
    results: list[Any] = [None] * len(items)
    waiting, hook = list(reversed(range(len(items)))), before_run.get()

    def work() -> None:
        try:
            while True:
                try:
                    index = waiting.pop()
                except IndexError:
                    return
                if hook is not None:
                    hook()
                results[index] = run(items[index])
        finally:
            waiting.clear()  # After an error or Ctrl-C, the other threads stop too.

    extra = min(count_threads(), len(items)) - 1
    helpers = [_get_pool(os.getpid()).submit(work) for _ in range(extra)]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return results
