"""Opens the SQLite files beside the database, which serve work that can't wait for its lock."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from decisiontool_store.errors import StoreError, describe_disk_full


@contextmanager
def open_sqlite(path: Path, advice: str) -> Iterator[sqlite3.Connection]:
    """Open a file, and turn any SQLite error into a StoreError that ends with `advice`."""
    try:
        with closing(sqlite3.connect(path, timeout=120)) as db:
            yield db
    except sqlite3.Error as error:
        if "disk is full" in str(error):
            raise StoreError(describe_disk_full(path)) from error
        if "disk I/O" in str(error):
            advice = "Check that its disk has free space and can be written."
        raise StoreError(f"Can't use {path}: {error}. {advice}") from error
