"""The SQLite files beside the database, for work that can't wait for its lock."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from decisiontool_store.errors import StoreError, describe_disk_full


def connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=120)


@contextmanager
def translate_errors(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        if "disk is full" in str(error):
            raise StoreError(describe_disk_full(path)) from error
        if "disk I/O" in str(error):
            advice = "Check that its disk has free space and can be written."
        raise StoreError(f"Can't use {path}: {error}. {advice}") from error
