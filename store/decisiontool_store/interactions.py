"""A log's interactions: appending them, and reading them with their outcomes."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from decisiontool_store import content, outcomes
from decisiontool_store.connection import Db, now, scalar, staged, transposed
from decisiontool_store.content import StoredQuestion


class NewInteraction(NamedTuple):
    """One field. `state` and `meta` are JSON texts; `action` is an option's id."""

    id: str
    question: str
    label: str
    asked: StoredQuestion
    state: str
    action: str | None
    propensity: float | None = None
    recommendation: str | None = None
    route: str | None = None
    run_id: str | None = None
    weight: float = 1.0
    time: datetime | None = None
    group_id: str | None = None
    subject: str | None = None
    meta: str | None = None


class Interaction(NamedTuple):
    """One field with its resolved outcome, which is None while pending."""

    seq: int
    id: str
    question: str
    label: str
    asked: StoredQuestion
    state: str
    action: str | None
    propensity: float | None
    outcome: bool | None
    correction: str | None
    weight: float
    time: datetime | None
    group_id: str | None
    subject: str | None
    meta: str | None


def append(db: Db, log_id: int, rows: Sequence[NewInteraction]) -> int:
    """Add the rows whose key is new to the log, in order; give their count."""
    if not rows:
        return 0
    columns = transposed(rows, NewInteraction._fields)
    columns |= content.intern(db, columns.pop("asked"), columns.pop("state"))
    # Runs refer to rows by seq, so one that a removed log freed must not be given out again.
    last = scalar(
        db,
        "SELECT greatest((SELECT max(seq) FROM interactions), (SELECT max(seq) FROM run_rows), 0)",
    )
    with staged(db, columns):
        added = db.execute(
            """
            INSERT INTO interactions BY NAME
            SELECT * EXCLUDE (ordinal), $log AS log_id, $now AS received_at,
                $last + row_number() OVER (ORDER BY ordinal) AS seq
            FROM (
                FROM staged
                ANTI JOIN (FROM interactions WHERE log_id = $log) USING (id, question, label)
                QUALIFY ordinal = min(ordinal) OVER (PARTITION BY id, question, label)
            )
            ORDER BY seq
            """,
            {"log": log_id, "last": last, "now": now()},
        ).fetchall()
    content.register_options(db, log_id, last)
    return int(added[0][0])


def read(
    db: Db, log_id: int, *, cutoff: int | None = None, answered: bool = False
) -> list[Interaction]:
    """A log, oldest first, with outcomes as they stood at `cutoff`. Erased rows are left out."""
    rows = db.execute(
        f"""
        {outcomes.RESOLVED}
        SELECT seq, id, question, label, question_id, content, action, propensity, outcome,
            correction, weight, time, group_id, subject, meta
        FROM resolved JOIN states USING (state_id)
        WHERE NOT $answered OR outcome IS NOT NULL OR correction IS NOT NULL
        ORDER BY coalesce(time, received_at), seq
        """,
        {
            "log": log_id,
            "cutoff": outcomes.cutoff(db) if cutoff is None else cutoff,
            "answered": answered,
        },
    ).fetchall()
    asked = content.questions(db, {row[4] for row in rows})
    return [Interaction._make((*row[:4], asked[row[4]], *row[5:])) for row in rows]
