"""Outcome events, and the rule that turns a field's events into its outcome."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from decisiontool_store.sql import (
    ColumnBlock,
    Db,
    drop_duplicates,
    fetch_scalar,
    iter_blocks,
    read_high_water_mark,
    stage_columns,
    utc_now,
)

MATCHED, EARLY, MISMATCHED = "matched", "early", "mismatched"


class OutcomeEvent(NamedTuple):
    id: str
    question: str
    """May be '' in an event that isn't matched yet."""
    label: str
    outcome: bool | None
    correction: str | None = None
    action: str | None = None
    event_time: datetime | None = None
    judged: str | None = None
    status: str = EARLY
    inferred: bool = False


# The interactions of log $log with their outcomes as they stood at arrival $cutoff.
# The latest event time wins, then the latest arrival, and a null never overwrites. A correction
# alone implies the outcome; one that a later outcome contradicts is dropped. An outcome and a
# propensity each belong to one action, so they go once an event names another. A correction from
# one option to another that it has been merged with says that the action was right.
RESOLVED_CTE = """
WITH ranked AS (
    SELECT *, (NOT inferred, coalesce(event_time, TIMESTAMP '-infinity'), arrival) AS rank
    FROM outcomes WHERE log_id = $log AND arrival <= $cutoff AND status = 'matched'
), overrides AS (
    SELECT id, question, label, arg_max(action, rank) AS taken
    FROM ranked WHERE action IS NOT NULL GROUP BY ALL
), events AS (
    SELECT * REPLACE (CASE WHEN taken IS NULL OR taken = judged THEN outcome END AS outcome)
    FROM ranked LEFT JOIN overrides USING (id, question, label)
), latest AS (
    SELECT id, question, label, taken,
        arg_max_null(outcome, rank)
            FILTER (outcome IS NOT NULL OR correction IS NOT NULL) AS reported,
        arg_max(correction, rank) AS corrected,
        arg_max(inferred, rank) FILTER (outcome IS NOT NULL OR correction IS NOT NULL) AS assumed,
        max(event_time) FILTER (outcome IS NOT NULL OR correction IS NOT NULL) AS outcome_time
    FROM events GROUP BY ALL
), joined AS (
    SELECT i.*, reported, corrected, outcome_time, coalesce(assumed, false) AS inferred,
        coalesce(taken, i.action) AS final_action
    FROM (FROM interactions WHERE log_id = $log) i LEFT JOIN latest USING (id, question, label)
), heirs AS (
    SELECT question, option_id, coalesce(merged_into, option_id) AS heir FROM main.options
    WHERE log_id = $log
), reunited AS (
    SELECT a.question, a.option_id AS final_action, b.option_id AS corrected, true AS same
    FROM heirs a JOIN heirs b USING (question, heir) WHERE a.option_id <> b.option_id
), resolved AS (
    SELECT * EXCLUDE (action, propensity, reported, corrected, final_action, same),
        final_action AS action,
        CASE WHEN final_action = action THEN propensity END AS propensity,
        CASE WHEN final_action IS NOT NULL
            THEN coalesce(same, reported, corrected = final_action) END AS outcome,
        CASE WHEN same THEN final_action WHEN coalesce(reported = (corrected = final_action), true)
            THEN corrected END AS correction
    FROM joined LEFT JOIN reunited USING (question, final_action, corrected)
)
"""


def build_resolved_cte(condition: str) -> str:
    """RESOLVED for only the interactions that meet a condition, which is far quicker."""
    some = f"""
        WITH interactions AS MATERIALIZED (
            FROM main.interactions WHERE log_id = $log AND {condition}
        ), outcomes AS (FROM main.outcomes SEMI JOIN interactions USING (log_id, id)),
    """
    return some + RESOLVED_CTE.replace("WITH", "", 1)


def read_latest_arrival(db: Db) -> int:
    """The newest arrival. Reading at this cut-off later gives the outcomes as they are now."""
    return read_high_water_mark(db, "outcomes", "arrival")


def append(db: Db, log_id: int, events: Iterable[OutcomeEvent], *, dated_on_receipt: bool) -> int:
    """Add the events that say something and are not repeats; give their count.

    An event with no time of its own is dated now if `dated_on_receipt`. Otherwise it stays
    undated and loses to every dated one, so that an old export can't undo a revision.
    """
    return append_columns(db, log_id, iter_blocks(events, OutcomeEvent._fields), dated_on_receipt)


def append_columns(
    db: Db, log_id: int, blocks: Iterable[ColumnBlock], dated_on_receipt: bool
) -> int:
    """The same for blocks of Outcome's columns, which is quicker in bulk."""
    default_time = utc_now() if dated_on_receipt else None
    return sum(_append(db, log_id, block, default_time) for block in blocks)


def _append(db: Db, log_id: int, block: ColumnBlock, default_time: datetime | None) -> int:
    with stage_columns(db, drop_duplicates(block, OutcomeEvent._fields, keep_last=True)):
        added = db.execute(
            """
            INSERT INTO outcomes BY NAME
            WITH sent AS (
                SELECT id, question, label, outcome::BOOLEAN AS outcome,
                    correction::TEXT AS correction, action::TEXT AS action, inferred, status,
                    judged::TEXT AS judged,
                    event_time::TIMESTAMP AS stated, ordinal
                FROM staged
                WHERE outcome IS NOT NULL OR correction IS NOT NULL OR action IS NOT NULL
            ), known AS (
                SELECT *, CASE WHEN time_stated THEN event_time END AS stated
                FROM outcomes WHERE log_id = $log
            )
            SELECT s.* EXCLUDE (stated, ordinal), $log AS log_id,
                $cutoff + s.ordinal + 1 AS arrival,
                coalesce(s.stated, $default_time::TIMESTAMP) AS event_time,
                s.stated IS NOT NULL AS time_stated, $now AS received_at
            FROM sent s ANTI JOIN known k
                ON s.id = k.id AND s.question = k.question AND s.label = k.label
                AND s.inferred = k.inferred
                AND s.outcome IS NOT DISTINCT FROM k.outcome
                AND s.correction IS NOT DISTINCT FROM k.correction
                AND s.action IS NOT DISTINCT FROM k.action
                AND s.stated IS NOT DISTINCT FROM k.stated
            """,
            {
                "log": log_id,
                "cutoff": read_latest_arrival(db),
                "now": utc_now(),
                "default_time": default_time,
            },
        ).fetchall()
    return int(added[0][0])


def count_orphans(db: Db, log_id: int) -> int:
    """How many fields have an outcome that fits no interaction."""
    query = (
        "SELECT count(DISTINCT (id, question, label)) FROM outcomes "
        "WHERE log_id = ? AND status <> ?"
    )
    return int(fetch_scalar(db, query, [log_id, MATCHED]))


def count_superseded(db: Db, log_id: int, after: int) -> int:
    """How many events since arrival `after` lose to an earlier arrival that says otherwise."""
    query = f"""
        {build_resolved_cte("id IN (SELECT id FROM main.outcomes WHERE arrival > $after)")}
        SELECT count(DISTINCT new.arrival)
        FROM ranked new JOIN ranked old USING (id, question, label)
        WHERE new.arrival > $after AND old.arrival <= $after AND old.rank > new.rank
            AND (old.outcome <> new.outcome OR old.correction <> new.correction)
    """
    parameters = {"log": log_id, "cutoff": read_latest_arrival(db), "after": after}
    return int(db.execute(query, parameters).fetchall()[0][0])
