"""The store's errors. It defines its own because it can't import the core package."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path


class StoreError(Exception):
    """The store can't be opened or written. The message is fit to show to a user."""


class StoreBusyError(StoreError):
    """Another process held the lock for longer than the caller would wait."""


def describe_disk_full(path: object) -> str:
    return (
        f"The disk that holds {path} is full. Whatever was stored before is safe: "
        "free some space, and run the command again."
    )


@contextmanager
def open_sqlite(path: Path, advice: str) -> Iterator[sqlite3.Connection]:
    """Open a SQLite file, and turn any of its errors into a StoreError that ends with `advice`."""
    try:
        with closing(sqlite3.connect(path, timeout=120)) as db:
            yield db
    except sqlite3.Error as error:
        if "disk is full" in str(error):
            raise StoreError(describe_disk_full(path)) from error
        if "disk I/O" in str(error):
            advice = "Check that its disk has free space and can be written."
        raise StoreError(f"Can't use {path}: {error}. {advice}") from error
