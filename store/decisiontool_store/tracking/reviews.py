"""Stores reviews: the rows that a person was asked to label, their chances, and the answers.

An answer is saved at once, and can be changed until it is recorded. Recording turns it into a
correction, and raises the review's `cut` to match.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from decisiontool_runtime.schema.stored_options import StoredQuestion
from decisiontool_store import content, outcomes, sql
from decisiontool_store.audit.events import record_event
from decisiontool_store.audit.tables import RowSelection, select_review
from decisiontool_store.outcomes import OutcomeEvent
from decisiontool_store.sql import Db

WAITING, LABELLED, SKIPPED = "waiting", "labelled", "skipped"
TRAINING = "training"
"""The purpose of a review whose rows are picked by rank, and so are not a random sample."""

_RANDOM_REVIEWS = f"(FROM reviews WHERE log_id = $log AND purpose <> '{TRAINING}')"

DRAWN_ROWS_SQL = (
    f"(FROM review_rows SEMI JOIN {_RANDOM_REVIEWS} USING (log_id, number) WHERE recorded)"
)
"""The rows of log $log that a random review drew. A row is drawn once its answer is recorded."""

CHANCES_SQL = f"""(
    SELECT seq, least(max(cut * priority), 1) AS chance
    FROM review_frames JOIN {_RANDOM_REVIEWS} USING (log_id, number) WHERE cut > 0 GROUP BY seq
)"""
"""The chance that each row of log $log is in DRAWN_ROWS_SQL. Rows with no chance are left out."""


class Review(NamedTuple):
    number: int
    run_id: str
    purpose: str
    cut: float
    looks: int
    author: str
    created_at: datetime


class ReviewRow(NamedTuple):
    number: int
    position: int
    seq: int
    cut: float
    status: str = WAITING
    answer: str | None = None
    recorded: bool = False


class ListedField(NamedTuple):
    """A review's row, with its interaction's key, question and state."""

    number: int
    position: int
    recorded_answer: str | None
    id: str
    question: str
    label: str
    state: str
    """The stored state, or an empty string if it has been erased."""
    asked: StoredQuestion
    suggestion: None = None


class DrawnRow(NamedTuple):
    """A row that a random review drew, with what the log says about it apart from reviews."""

    outcome: bool | None
    correction: str | None
    inferred: bool
    reviews: Sequence[int]
    """The numbers of the reviews that showed the row."""


@dataclass(frozen=True)
class ReviewDraws:
    """The sample that a log's random reviews have drawn together. Rows are keyed by seq."""

    chance: Mapping[int, float] = field(default_factory=dict)
    drawn: Mapping[int, DrawnRow] = field(default_factory=dict)
    looks: Mapping[int, int] = field(default_factory=dict)
    """The looks of each review, by number."""


def list_all(db: Db, log_id: int) -> list[Review]:
    return sql.read_records(db, Review, "reviews WHERE log_id = ? ORDER BY number", [log_id])


def read_rows(db: Db, log_id: int) -> list[ReviewRow]:
    source = "review_rows WHERE log_id = ? ORDER BY number, position"
    return sql.read_records(db, ReviewRow, source, [log_id])


def read_listed_fields(db: Db, log_id: int) -> list[ListedField]:
    rows = db.execute(
        "SELECT number, position, if(recorded, answer, NULL), id, question, label, "
        "coalesce(content, ''), question_id "
        "FROM review_rows JOIN interactions USING (log_id, seq) LEFT JOIN states USING (state_id) "
        "WHERE log_id = ? ORDER BY number, position",
        [log_id],
    ).fetchall()
    questions = content.read_questions(db, {row[-1] for row in rows})
    return [ListedField._make((*row[:-1], questions[row[-1]], None)) for row in rows]


def read_draws(db: Db, log_id: int) -> ReviewDraws:
    looks = {review.number: review.looks for review in list_all(db, log_id) if review.looks}
    if not looks:
        return ReviewDraws()
    cte = outcomes.build_resolved_cte(
        f"seq IN (SELECT seq FROM {DRAWN_ROWS_SQL})",
        events=f"review IS NULL OR review NOT IN (SELECT number FROM {_RANDOM_REVIEWS})",
    )
    drawn = db.execute(
        f"{cte} SELECT seq, outcome, correction, inferred, list(number) "
        f"FROM resolved JOIN {DRAWN_ROWS_SQL} USING (seq) GROUP BY ALL",
        outcomes.bind_log(db, log_id),
    ).fetchall()
    chances = _read_chances(db, log_id)
    return ReviewDraws(chances, {seq: DrawnRow(*rest) for seq, *rest in drawn}, looks)


def _read_chances(db: Db, log_id: int) -> dict[int, float]:
    """Return the chance that each row was drawn and is still there to be read, by seq.

    An erasure may favour the rows that a reviewer saw. The other rows' chances then fall in
    proportion, or they would claim a sample that is gone.
    """
    query = f"""
        WITH frame AS (
            SELECT seq, chance, seq IN (SELECT seq FROM {DRAWN_ROWS_SQL}) AS drawn,
                state_id IS NOT NULL AS kept
            FROM {CHANCES_SQL} JOIN (FROM interactions WHERE log_id = $log) USING (seq)
        ), shares AS (
            SELECT avg(kept::INT) FILTER (drawn) AS of_drawn,
                1 - coalesce(sum(chance) FILTER (NOT kept), 0) / sum(chance) AS expected
            FROM frame WHERE chance < 1
        )
        SELECT seq, if(chance < 1 AND of_drawn < expected, chance * of_drawn / expected, chance)
        FROM frame, shares
    """
    return dict(db.execute(query, {"log": log_id}).fetchall())


def list_spans(db: Db, log_id: int) -> list[tuple[int, int]]:
    """Return the first and last seq that each random review could draw, oldest review first."""
    query = (
        "SELECT min(seq), max(seq) FROM review_frames WHERE log_id = ? "
        "GROUP BY number ORDER BY number"
    )
    return db.execute(query, [log_id]).fetchall()


def add(
    db: Db, log_id: int, draft: Review, frame: Mapping[int, float], listed: Mapping[int, float]
) -> int:
    """Store a review and return its number.

    `frame` has the priority of every row that could be drawn. `listed` has the rows to label, in
    order, each with its `cut`. Both are keyed by seq.
    """
    number = max((review.number for review in list_all(db, log_id)), default=0) + 1
    with record_event(db, log_id, "review_added", *select_review(number)) as details:
        sql.insert_record(db, "reviews", draft._replace(number=number), log_id=log_id)
        if frame:
            with sql.stage_columns(db, {"seq": list(frame), "priority": list(frame.values())}):
                query = "INSERT INTO review_frames SELECT ?, ?, seq, priority FROM staged"
                db.execute(query, [log_id, number])
        with sql.stage_columns(db, {"seq": list(listed), "cut": list(listed.values())}):
            query = (
                "INSERT INTO review_rows SELECT ?, ?, ordinal, seq, cut, ?, NULL, false FROM staged"
            )
            db.execute(query, [log_id, number, WAITING])
        details.update(review=number, purpose=draft.purpose)
    return number


def save_answers(db: Db, log_id: int, number: int, answers: Mapping[int, str | None]) -> None:
    """Save an option's id, or None for a skip, by position. A skip never replaces a correction."""
    # Only a change to a recorded answer makes an event.
    rows = RowSelection("review_rows", "number = ?", [number])
    with record_event(db, log_id, "review_answer_changed", rows) as details:
        with sql.stage_columns(db, {"position": list(answers), "given": list(answers.values())}):
            db.execute(
                """
                UPDATE review_rows r
                SET answer = given, recorded = false,
                    status = if(given IS NULL, $skipped, $labelled)
                FROM staged
                WHERE log_id = $log AND number = $number AND r.position = staged.position
                    AND NOT (recorded AND coalesce(given::TEXT, answer) IS NOT DISTINCT FROM answer)
                """,
                {"log": log_id, "number": number, "skipped": SKIPPED, "labelled": LABELLED},
            )
        details.update(review=number)


def withdraw_answers(db: Db, log_id: int, number: int, position: int) -> None:
    """Undo the answers from `position` on, except those that have been recorded."""
    db.execute(
        "UPDATE review_rows SET status = ?, answer = NULL "
        "WHERE log_id = ? AND number = ? AND position >= ? AND NOT recorded",
        [WAITING, log_id, number, position],
    )


def record_answers(db: Db, log_id: int, number: int, *, watched: bool) -> None:
    """Turn a review's saved answers into corrections.

    If `watched`, the reviewer saw the interval after each answer, so each one counts as a look.
    """
    keys, bound = "log_id = $log AND number = $number", {"log": log_id, "number": number}
    unrecorded = f"{keys} AND status <> '{WAITING}' AND NOT recorded"
    rows = db.execute(
        "SELECT id, question, label, answer FROM review_rows JOIN interactions USING (log_id, seq) "
        f"WHERE {unrecorded} ORDER BY position",
        bound,
    ).fetchall()
    if not rows:
        return
    now = sql.utc_now()
    events = (
        OutcomeEvent(row_id, question, label, None, answer, event_time=now, status=outcomes.MATCHED)
        for row_id, question, label, answer in rows
        if answer is not None
    )
    outcomes.append(db, log_id, events, dated_on_receipt=True, review=number)
    with record_event(db, log_id, "review_recorded", *select_review(number)) as details:
        db.execute(f"UPDATE review_rows SET recorded = true WHERE {unrecorded}", bound)
        db.execute(
            f"UPDATE reviews SET looks = looks + $looks, "
            f"cut = (SELECT max(cut) FROM review_rows WHERE {keys} AND recorded) WHERE {keys}",
            bound | {"looks": len(rows) if watched else 1},
        )
        details.update(review=number, answers=len(rows))
