"""Evaluations, and the per-record results from which every metric follows.

How well a head's auxiliary channels did on labelled texts.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, NamedTuple

from decisiontool_store import content
from decisiontool_store.content import StoredQuestion
from decisiontool_store.sql import Db, fetch_scalar, insert_row, stage_columns, utc_now

LABELLED, OFF_POLICY = KINDS = "labelled", "off-policy"


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    evaluation_id: str
    log_id: int | None
    run_id: str | None
    step: int | None
    name: str
    split: str
    kind: str
    data_sha256: str
    n: int
    summary: dict[str, Any]
    created_at: datetime = field(default_factory=utc_now)


_COLUMNS = [column.name for column in fields(Evaluation)]


def add(
    db: Db,
    evaluation: Evaluation,
    asked: Sequence[StoredQuestion],
    states: Sequence[str | None],
    columns: Mapping[str, Sequence[Any]],
) -> None:
    """Store an evaluation with its results, in place of an earlier one of the same thing."""
    same: tuple[str, ...] = ("log_id", "run_id", "step", "name", "kind")
    # A head is replaced on the same labels. Predictions are known only by their name, and an
    # estimate gives way to the next as its log grows.
    if evaluation.kind == LABELLED and (evaluation.run_id or any(states)):
        same += ("data_sha256",)
    earlier = "SELECT evaluation_id FROM evaluations WHERE " + " AND ".join(
        f"{name} IS NOT DISTINCT FROM ?" for name in same
    )
    for table in ("results", "evaluations"):
        db.execute(
            f"DELETE FROM {table} WHERE evaluation_id IN ({earlier})",
            [getattr(evaluation, name) for name in same],
        )
    number = fetch_scalar(db, "SELECT coalesce(max(number), 0) + 1 FROM evaluations")
    summary = json.loads(json.dumps(evaluation.summary), parse_constant=lambda _: None)  # No NaN.
    extra = {"number": number, "summary": json.dumps(summary)}
    insert_row(db, "evaluations", vars(evaluation) | extra)
    # A log's states are there already, unless they have been erased meanwhile.
    referring = content.intern(db, asked, states, keep=evaluation.kind == LABELLED)
    with stage_columns(db, {**columns, **referring}):
        db.execute(
            "INSERT INTO results BY NAME "
            "SELECT * RENAME (ordinal AS position), ? AS evaluation_id FROM staged",
            [evaluation.evaluation_id],
        )


def list_all(db: Db, log_id: int | None, kind: str = LABELLED) -> list[Evaluation]:
    """A log's evaluations and those that belong to no log, oldest first."""
    rows = db.execute(
        f"SELECT {', '.join(_COLUMNS)} FROM evaluations "
        "WHERE (log_id = ? OR log_id IS NULL) AND kind = ? ORDER BY number",
        [log_id, kind],
    ).fetchall()
    found = (dict(zip(_COLUMNS, row, strict=True)) for row in rows)
    return [Evaluation(**row | {"summary": json.loads(row["summary"])}) for row in found]


def read_results(db: Db, evaluation_id: str) -> dict[str, Any]:
    """The columns that metrics need, as NumPy arrays in the order evaluated."""
    return db.execute(
        "SELECT id, question, label, kind, predicted, gold, confidence, entropy, correct, brier, "
        "nll FROM results JOIN questions USING (question_id) WHERE evaluation_id = ? "
        "ORDER BY position",
        [evaluation_id],
    ).fetchnumpy()


def read_results_page(
    db: Db, evaluation_id: str, names: Sequence[str], start: int, size: int
) -> Any:
    """These columns of some of its results, as an Arrow table. `content` is the state."""
    own = "(FROM results WHERE evaluation_id = $1 AND position >= $2 AND position < $3)"
    states = "LEFT JOIN states USING (state_id)" if "content" in names else ""
    query = f"SELECT {', '.join(names)} FROM {own} {states} ORDER BY position"
    return db.sql(query, params=[evaluation_id, start, start + size]).to_arrow_table()


class StoredAnswer(NamedTuple):
    id: str
    question: str
    label: str
    asked: StoredQuestion
    state: str
    """JSON null for another model's predictions."""
    logits: list[float]
    predicted: str
    gold: str
    confidence: float
    defer_logit: float | None
    separate: bool | None


def read_answers(db: Db, evaluation_id: str) -> list[StoredAnswer]:
    """Each field as it was asked and answered, in the order evaluated."""
    rows = db.execute(
        "SELECT id, question, label, question_id, coalesce(content, 'null'), logits, predicted, "
        "gold, confidence, defer_logit, separate FROM results LEFT JOIN states USING (state_id) "
        "WHERE evaluation_id = ? ORDER BY position",
        [evaluation_id],
    ).fetchall()
    asked = content.read_questions(db, {row[3] for row in rows})
    return [StoredAnswer(i, name, label, asked[q], *rest) for i, name, label, q, *rest in rows]


class StoredValidation(NamedTuple):
    summary: dict[str, Any]
    vocabulary: list[list[int]]


def add_validation(db: Db, run_id: str, channel: str, validation: StoredValidation) -> None:
    number = fetch_scalar(db, "SELECT coalesce(max(number), 0) + 1 FROM validations")
    row = {"number": number, "run_id": run_id, "channel": channel, "created_at": utc_now()}
    insert_row(db, "validations", row | {k: json.dumps(v) for k, v in validation._asdict().items()})


def read_latest_validations(db: Db, run_id: str | None) -> dict[str, StoredValidation]:
    """By channel."""
    query = "SELECT channel, summary, vocabulary FROM validations WHERE run_id = ? ORDER BY number"
    rows = db.execute(query, [run_id]).fetchall()
    return {channel: StoredValidation(*map(json.loads, texts)) for channel, *texts in rows}
