"""Outcomes that follow from a log's settling time, and how outcomes fill in as rows age."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from decisiontool_store import outcomes
from decisiontool_store.row_filters import ROW_TIME_SQL, Scope
from decisiontool_store.sql import Db, save_high_water_mark, utc_now

# The first test passes over nearly all of a long log without resolving it.
_SILENT = f"""
{
    outcomes.build_resolved_cte(f'''{ROW_TIME_SQL} < $before AND (id, question, label) NOT IN (
        SELECT (id, question, label) FROM main.outcomes WHERE log_id = $log AND status = 'matched'
            AND (outcome IS NOT NULL OR correction IS NOT NULL))''')
}, silent AS (FROM resolved WHERE action IS NOT NULL)
"""


def has_unreported_rows(db: Db, log_id: int, before: datetime) -> bool:
    given = {"log": log_id, "cutoff": outcomes.read_latest_arrival(db), "before": before}
    return bool(db.execute(f"{_SILENT} FROM silent LIMIT 1", given).fetchall())


def infer_right(db: Db, log_id: int, before: datetime) -> int:
    """Count as right each action from `before` that nobody has said anything of."""
    added = db.execute(
        f"""
        INSERT INTO outcomes BY NAME {_SILENT}
        SELECT $cutoff + row_number() OVER (ORDER BY seq) AS arrival, log_id, id, question, label,
            true AS outcome, action AS judged, 'matched' AS status, true AS inferred,
            false AS time_stated, $now AS received_at
        FROM silent
        """,
        {
            "log": log_id,
            "cutoff": outcomes.read_latest_arrival(db),
            "before": before,
            "now": utc_now(),
        },
    ).fetchall()
    return int(added[0][0])


def delete_inferred(db: Db, log_id: int, since: datetime) -> int:
    """Drop what was inferred about the rows from `since` on."""
    save_high_water_mark(db, "outcomes", "arrival")
    gone = db.execute(
        "DELETE FROM outcomes WHERE log_id = $1 AND inferred "
        f"AND id IN (SELECT id FROM interactions WHERE log_id = $1 AND {ROW_TIME_SQL} >= $2)",
        [log_id, since],
    ).fetchall()
    return int(gone[0][0])


class AgeBucket(NamedTuple):
    hours: float
    """The most by which these rows are older than the newest."""
    oldest: datetime
    right: int
    wrong: int
    pending: int


def count_by_age(db: Db, log_id: int, scope: Scope, hours: Sequence[float]) -> list[AgeBucket]:
    """The rows on which something was done, youngest first. `hours` are the steps' upper ends."""
    start, given = scope.resolved(db, log_id)
    rows = db.execute(
        f"""
        {start}, aged AS (
            SELECT outcome, time, epoch(max(time) OVER () - time) / 3600 AS age
            FROM resolved WHERE action IS NOT NULL AND time IS NOT NULL
        )
        SELECT hours, min(time), count(*) FILTER (outcome), count(*) FILTER (NOT outcome),
            count(*) FILTER (outcome IS NULL)
        FROM aged ASOF JOIN (SELECT unnest($hours::DOUBLE[]) AS hours) ON age < hours
        GROUP BY hours ORDER BY hours
        """,
        given | {"hours": list(hours)},
    ).fetchall()
    return [AgeBucket(*row) for row in rows]
