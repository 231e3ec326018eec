"""The backups and exported heads that have been made of a workspace."""

from datetime import datetime
from typing import NamedTuple

from decisiontool_store import interactions
from decisiontool_store.sql import Db, insert_row, utc_now


class StoredCopy(NamedTuple):
    path: str
    run_id: str | None
    """None for a backup."""
    last_seq: int
    made_at: datetime


def add(db: Db, path: str, run_id: str | None = None) -> None:
    db.execute("DELETE FROM copies WHERE path = ?", [path])
    insert_row(
        db, "copies", StoredCopy(path, run_id, interactions.read_last_seq(db), utc_now())._asdict()
    )


def list_all(db: Db) -> list[StoredCopy]:
    rows = db.execute(
        f"SELECT {', '.join(StoredCopy._fields)} FROM copies ORDER BY made_at"
    ).fetchall()
    return [StoredCopy(*row) for row in rows]
