"""Records which runs make up each study."""

import json
from dataclasses import dataclass
from typing import Any

from decisiontool_store.sql import Db, utc_now


@dataclass(frozen=True)
class StoredStudy:
    name: str
    definition: dict[str, Any]
    cells: list[dict[str, Any]]
    splits: dict[str, dict[str, str]]
    """The hash of each split's rows, for each draw of the log."""


def save(db: Db, study: StoredStudy) -> None:
    parts = map(json.dumps, (study.definition, study.cells, study.splits))
    db.execute(
        "INSERT OR REPLACE INTO studies VALUES (?, ?, ?, ?, ?)", [study.name, *parts, utc_now()]
    )


def list_all(db: Db) -> list[StoredStudy]:
    """Return all studies, with the most recently run last."""
    rows = db.execute("SELECT name, definition, cells, splits FROM studies ORDER BY ran_at")
    return [StoredStudy(name, *map(json.loads, parts)) for name, *parts in rows.fetchall()]
