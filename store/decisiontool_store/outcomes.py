"""Outcome events, and the rule that turns a field's events into its outcome."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from decisiontool_store.sql import Db, now, parts, scalar, staged, transposed


class Outcome(NamedTuple):
    id: str
    question: str
    label: str
    outcome: bool | None
    correction: str | None = None
    action: str | None = None
    event_time: datetime | None = None
    inferred: bool = False


# The interactions of log $log with their outcomes as they stood at arrival $cutoff.
# The latest event time wins, then the latest arrival, and a null never overwrites. A correction
# alone implies the outcome; one that a later outcome contradicts is dropped. A propensity belongs
# to the logged action, so it is unknown once an event names another.
RESOLVED = """
WITH events AS (
    SELECT *, (NOT inferred, coalesce(event_time, TIMESTAMP '-infinity'), arrival) AS rank
    FROM outcomes WHERE log_id = $log AND arrival <= $cutoff
), latest AS (
    SELECT id, question, label,
        arg_max_null(outcome, rank)
            FILTER (outcome IS NOT NULL OR correction IS NOT NULL) AS reported,
        arg_max(correction, rank) AS corrected,
        arg_max(action, rank) AS taken,
        max(event_time) FILTER (outcome IS NOT NULL OR correction IS NOT NULL) AS outcome_time
    FROM events GROUP BY ALL
), joined AS (
    SELECT i.*, reported, corrected, outcome_time, coalesce(taken, i.action) AS final_action
    FROM (FROM interactions WHERE log_id = $log) i LEFT JOIN latest USING (id, question, label)
), resolved AS (
    SELECT * EXCLUDE (action, propensity, reported, corrected, final_action),
        final_action AS action,
        CASE WHEN final_action = action THEN propensity END AS propensity,
        CASE WHEN final_action IS NOT NULL
            THEN coalesce(reported, corrected = final_action) END AS outcome,
        CASE WHEN coalesce(reported = (corrected = final_action), true)
            THEN corrected END AS correction
    FROM joined
)
"""


_FOLDED = r"regexp_replace(lower({}), '[\s_-]+', '_', 'g')"


def cutoff(db: Db) -> int:
    """The newest arrival. Reading at this cut-off later gives the outcomes as they are now."""
    return int(scalar(db, "SELECT coalesce(max(arrival), 0) FROM outcomes"))


def append(db: Db, log_id: int, events: Iterable[Outcome], *, dated_on_receipt: bool) -> int:
    """Add the events that say something and are not repeats; give their count.

    An event with no time of its own is dated now if `dated_on_receipt`. Otherwise it stays
    undated and loses to every dated one, so that an old export can't undo a revision.
    """
    default_time = now() if dated_on_receipt else None
    return sum(_append(db, log_id, part, default_time) for part in parts(events))


def _append(db: Db, log_id: int, events: Sequence[Outcome], default_time: datetime | None) -> int:
    with staged(db, transposed(events, Outcome._fields)):
        added = db.execute(
            """
            INSERT INTO outcomes BY NAME
            WITH sent AS (
                SELECT id, question, label, outcome::BOOLEAN AS outcome,
                    correction::TEXT AS correction, action::TEXT AS action, inferred,
                    event_time::TIMESTAMP AS stated, max(ordinal) AS ordinal
                FROM staged
                WHERE outcome IS NOT NULL OR correction IS NOT NULL OR action IS NOT NULL
                GROUP BY ALL
            ), known AS (
                SELECT *, CASE WHEN time_stated THEN event_time END AS stated
                FROM outcomes WHERE log_id = $log
            )
            SELECT s.* EXCLUDE (stated, ordinal), $log AS log_id,
                $cutoff + row_number() OVER (ORDER BY s.ordinal) AS arrival,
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
                "cutoff": cutoff(db),
                "now": now(),
                "default_time": default_time,
            },
        ).fetchall()
    return int(added[0][0])


def address_orphans(db: Db, log_id: int) -> None:
    """Complete the outcomes that came before their interactions, and so couldn't be checked.

    One that named no question gets its interaction's only one, and options get their ids.
    """
    db.execute(
        """
        UPDATE outcomes SET question = sole.question
        FROM (
            SELECT id, min(question) AS question FROM interactions
            WHERE log_id = $log
                AND id IN (SELECT id FROM outcomes WHERE log_id = $log AND question = '')
            GROUP BY id HAVING count(DISTINCT question) = 1
        ) sole
        WHERE log_id = $log AND outcomes.question = '' AND outcomes.id = sole.id
        """,
        {"log": log_id},
    )
    for column in ("correction", "action"):
        db.execute(
            f"""
            UPDATE outcomes SET {column} = meant.option_id
            FROM (
                SELECT question, written, min(option_id) AS option_id
                FROM (
                    SELECT DISTINCT question, {column} AS written FROM outcomes
                    WHERE log_id = $log AND {column} IS NOT NULL
                ) JOIN (FROM options WHERE log_id = $log) USING (question)
                WHERE {_FOLDED.format("name")} = {_FOLDED.format("written")}
                    OR (lower(written), option_id) IN (('yes', 'true'), ('no', 'false'))
                GROUP BY ALL HAVING count(*) = 1 AND min(option_id) <> written
            ) meant
            WHERE log_id = $log AND outcomes.question = meant.question AND {column} = written
            """,
            {"log": log_id},
        )


def orphans(db: Db, log_id: int) -> int:
    """How many fields have an outcome but no interaction yet."""
    return int(
        scalar(
            db,
            "SELECT count(DISTINCT (id, question, label)) FROM (FROM outcomes WHERE log_id = $1) "
            "ANTI JOIN (FROM interactions WHERE log_id = $1) USING (id, question, label)",
            [log_id],
        )
    )
