"""Records the backups and exported heads that have been made from a workspace."""

from datetime import datetime
from typing import NamedTuple

from decisiontool_store import interactions
from decisiontool_store.sql import Db, insert_record, read_records, utc_now


class StoredCopy(NamedTuple):
    path: str
    run_id: str | None
    """The exported head's run, or None for a backup."""
    last_seq: int
    made_at: datetime


def add(db: Db, path: str, run_id: str | None = None) -> None:
    db.execute("DELETE FROM copies WHERE path = ?", [path])
    insert_record(db, "copies", StoredCopy(path, run_id, interactions.read_last_seq(db), utc_now()))


def list_all(db: Db) -> list[StoredCopy]:
    return read_records(db, StoredCopy, "copies ORDER BY made_at")
