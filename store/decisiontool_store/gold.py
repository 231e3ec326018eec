"""Stores data sets' labels. No query that reads a log's interactions joins this table."""

from collections.abc import Sequence
from typing import NamedTuple

from decisiontool_runtime.schema.stored_options import StoredQuestion
from decisiontool_store import content
from decisiontool_store.audit.events import record_event
from decisiontool_store.audit.tables import RowSelection
from decisiontool_store.sql import Db, stage_columns, transpose_rows

LOGGED_SPLIT = "logged"
"""The split that holds the labels of the log's own interactions."""


class GoldLabel(NamedTuple):
    id: str
    question: str
    label: str
    asked: StoredQuestion
    state: str
    answer: str
    soft_target: tuple[float, ...] | None = None
    source: str | None = None
    language: str | None = None
    group_id: str | None = None
    meta: str | None = None
    suggestion: str | None = None


def add(db: Db, log_id: int, split: str, rows: Sequence[GoldLabel]) -> None:
    if not rows:
        return
    columns = transpose_rows(rows, GoldLabel._fields)
    columns |= content.intern(db, columns.pop("asked"), columns.pop("state"))
    with (
        record_event(
            db, log_id, "labels_added", RowSelection("gold", "split = ?", [split])
        ) as details,
        stage_columns(db, columns),
    ):
        details.update(labels=len(rows))
        db.execute(
            "INSERT INTO gold BY NAME "
            "SELECT * RENAME (ordinal AS position), ? AS log_id, ? AS split FROM staged",
            [log_id, split],
        )


def count_by_split(db: Db, log_id: int) -> dict[str, int]:
    """Return the size of each labelled split."""
    query = "SELECT split, count(*) FROM gold WHERE log_id = ? GROUP BY split ORDER BY split"
    return dict(db.execute(query, [log_id]).fetchall())


def read(db: Db, log_id: int, split: str) -> list[GoldLabel]:
    rows = db.execute(
        "SELECT id, question, label, question_id, content, answer, soft_target, source, language, "
        "group_id, meta, suggestion FROM gold JOIN states USING (state_id) "
        "WHERE log_id = ? AND split = ? ORDER BY position",
        [log_id, split],
    ).fetchall()
    questions = content.read_questions(db, {row[3] for row in rows})
    return [
        GoldLabel(i, name, label, questions[q], state, answer, soft and tuple(soft), *tags)
        for i, name, label, q, state, answer, soft, *tags in rows
    ]
