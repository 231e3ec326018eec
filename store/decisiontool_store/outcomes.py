"""Stores outcome events, and defines the rule that resolves a field's events into one outcome."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from decisiontool_store import sql
from decisiontool_store.audit.events import record_event
from decisiontool_store.audit.tables import select_outcomes_after
from decisiontool_store.sql import ColumnBlock, Db

MATCHED, EARLY, MISMATCHED = "matched", "early", "mismatched"


class OutcomeEvent(NamedTuple):
    id: str
    question: str
    """This may be empty until the event is matched."""
    label: str
    outcome: bool | None
    correction: str | None = None
    action: str | None = None
    event_time: datetime | None = None
    judged: str | None = None
    """The action that `outcome` is about, which is set when the event is matched."""
    status: str = EARLY
    inferred: bool = False


# `resolved` holds the interactions of log $log, with their outcomes as of arrival $cutoff.
# The latest event time wins, then the latest arrival, and a null never overwrites a value.
# A correction alone implies the outcome, and is dropped if a later outcome contradicts it.
# An outcome and a propensity each belong to one action, so they are dropped once an event names
# another action. A correction between two options that have been merged counts as right.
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
), merges AS (
    SELECT question, option_id, coalesce(merged_into, option_id) AS target
    FROM main.options WHERE log_id = $log
), merged_pairs AS (
    SELECT a.question, a.option_id AS final_action, b.option_id AS corrected, true AS same
    FROM merges a JOIN merges b USING (question, target) WHERE a.option_id <> b.option_id
), resolved AS (
    SELECT * EXCLUDE (action, propensity, reported, corrected, final_action, same),
        final_action AS action,
        CASE WHEN final_action = action THEN propensity END AS propensity,
        CASE WHEN final_action IS NOT NULL
            THEN coalesce(same, reported, corrected = final_action) END AS outcome,
        CASE WHEN same THEN final_action WHEN coalesce(reported = (corrected = final_action), true)
            THEN corrected END AS correction
    FROM joined LEFT JOIN merged_pairs USING (question, final_action, corrected)
)
"""


def build_resolved_cte(condition: str, events: str = "true") -> str:
    """Return RESOLVED_CTE for only the interactions that meet a condition, which is far quicker.

    `events` is a condition on the outcome events that count.
    """
    narrowed = f"""
        WITH interactions AS MATERIALIZED (
            FROM main.interactions WHERE log_id = $log AND {condition}
        ), outcomes AS (
            FROM main.outcomes SEMI JOIN interactions USING (log_id, id) WHERE {events}
        ),
    """
    return narrowed + RESOLVED_CTE.replace("WITH", "", 1)


def read_latest_arrival(db: Db) -> int:
    """Return the newest arrival number. Used as a cutoff later, it gives today's outcomes."""
    return sql.read_high_water_mark(db, "outcomes", "arrival")


def bind_log(db: Db, log_id: int, **parameters: object) -> dict[str, Any]:
    """Return `parameters` with those of RESOLVED_CTE: the log, and by default the latest cutoff."""
    if parameters.get("cutoff") is None:
        parameters["cutoff"] = read_latest_arrival(db)
    return parameters | {"log": log_id}


def append(
    db: Db,
    log_id: int,
    events: Iterable[OutcomeEvent],
    *,
    dated_on_receipt: bool,
    review: int | None = None,
) -> int:
    """Add the events that are neither empty nor repeats, and return how many were added.

    An event with no time of its own is dated now if `dated_on_receipt`. Otherwise it stays undated
    and loses to every dated event, so that an old export can't undo a revision. `review` is the
    number of the review that the events came from.
    """
    blocks = sql.iter_blocks(events, OutcomeEvent._fields)
    return append_columns(db, log_id, blocks, dated_on_receipt, review)


def append_columns(
    db: Db,
    log_id: int,
    blocks: Iterable[ColumnBlock],
    dated_on_receipt: bool,
    review: int | None = None,
) -> int:
    """Do what `append` does for blocks of OutcomeEvent's columns, which is quicker in bulk."""
    default_time = sql.utc_now() if dated_on_receipt else None
    rows = select_outcomes_after(read_latest_arrival(db))
    with record_event(db, log_id, "outcomes_reported", rows) as details:
        added = sum(_append(db, log_id, block, default_time, review) for block in blocks)
        details.update(outcomes=added, review=review)
    return added


def _append(
    db: Db, log_id: int, block: ColumnBlock, default_time: datetime | None, review: int | None
) -> int:
    with sql.stage_columns(db, sql.drop_duplicates(block, OutcomeEvent._fields, keep_last=True)):
        added = sql.fetch_scalar(
            db,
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
                s.stated IS NOT NULL AS time_stated, $now AS received_at,
                $review::INTEGER AS review
            FROM sent s ANTI JOIN known k
                ON s.id = k.id AND s.question = k.question AND s.label = k.label
                AND s.inferred = k.inferred
                AND s.outcome IS NOT DISTINCT FROM k.outcome
                AND s.correction IS NOT DISTINCT FROM k.correction
                AND s.action IS NOT DISTINCT FROM k.action
                AND s.stated IS NOT DISTINCT FROM k.stated
            """,
            bind_log(db, log_id, now=sql.utc_now(), default_time=default_time, review=review),
        )
    return int(added)


def count_orphans(db: Db, log_id: int) -> int:
    """Count the fields that have an outcome but no matching interaction."""
    query = (
        "SELECT count(DISTINCT (id, question, label)) FROM outcomes "
        "WHERE log_id = ? AND status <> ?"
    )
    return int(sql.fetch_scalar(db, query, [log_id, MATCHED]))


def count_superseded(db: Db, log_id: int, after: int) -> int:
    """Count the events since arrival `after` that lose to an earlier, conflicting arrival."""
    query = f"""
        {build_resolved_cte("id IN (SELECT id FROM main.outcomes WHERE arrival > $after)")}
        SELECT count(DISTINCT new.arrival)
        FROM ranked new JOIN ranked old USING (id, question, label)
        WHERE new.arrival > $after AND old.arrival <= $after AND old.rank > new.rank
            AND (old.outcome <> new.outcome OR old.correction <> new.correction)
    """
    return int(sql.fetch_scalar(db, query, bind_log(db, log_id, after=after)))
