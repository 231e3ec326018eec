"""Records which runs make up each study."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from decisiontool_store.sql import Db, utc_now


@dataclass(frozen=True)
class SweepCellState:
    profile: str
    draw: int
    flip: float
    n: int | None
    learner: str
    variant: str
    seed: int | None
    status: Literal["done", "skipped", "pending", "failed"]
    """A `skipped` cell was already finished. A dry run or a failed gate leaves cells `pending`."""
    log: str | None
    run: str | None
    run_id: str | None
    error: str | None


@dataclass(frozen=True)
class StoredStudy:
    name: str
    definition: dict[str, Any]
    cells: list[SweepCellState]
    splits: dict[str, dict[str, str]]
    """The hash of each split's rows, for each draw of the log."""


def save(db: Db, study: StoredStudy) -> None:
    parts = map(json.dumps, (study.definition, list(map(asdict, study.cells)), study.splits))
    db.execute(
        "INSERT OR REPLACE INTO studies VALUES (?, ?, ?, ?, ?)", [study.name, *parts, utc_now()]
    )


def list_all(db: Db) -> list[StoredStudy]:
    """Return all studies, with the most recently run last."""
    rows = db.execute("SELECT name, definition, cells, splits FROM studies ORDER BY ran_at")
    decoded = ((name, *map(json.loads, parts)) for name, *parts in rows.fetchall())
    return [
        StoredStudy(name, definition, [SweepCellState(**cell) for cell in cells], splits)
        for name, definition, cells, splits in decoded
    ]
