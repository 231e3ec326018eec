"""The store's errors. It defines its own because it can't import the core package."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

SQLITE_TIMEOUT_SECONDS = 120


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
    with (
        translate_sqlite_errors(path, advice),
        closing(sqlite3.connect(path, timeout=SQLITE_TIMEOUT_SECONDS)) as db,
    ):
        yield db


@contextmanager
def translate_sqlite_errors(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        if "disk is full" in str(error):
            raise StoreError(describe_disk_full(path)) from error
        if "disk I/O" in str(error):
            advice = "Check that its disk has free space and can be written."
        raise StoreError(f"Can't use {path}: {error}. {advice}") from error
