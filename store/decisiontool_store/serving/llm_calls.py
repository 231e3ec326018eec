"""Reads what a log's audit records say about calls to a language model."""

from datetime import datetime
from typing import NamedTuple

from decisiontool_store import outcomes
from decisiontool_store.sql import Db, fetch_scalar, read_records

_SHAPE = """{
    "model": "TEXT", "check_share": "DOUBLE", "chance": "DOUBLE", "answer": "TEXT",
    "reason": "TEXT", "input_tokens": "BIGINT", "output_tokens": "BIGINT", "cost": "DOUBLE"
}"""

_CALLS = f"""(
    SELECT link, id, question, label, policy_version, run_id, decided_at, route,
        rule IN ('passed', 'explored', 'priced') AS head_acts, unnest(from_json(llm, '{_SHAPE}'))
    FROM audit WHERE log_id = $log AND llm IS NOT NULL
)"""


class CascadeField(NamedTuple):
    """A field that was decided in a cascade, whether or not it went to the model."""

    seq: int
    policy_version: int
    run_id: str
    head_acts: bool
    """Whether the policy let the head answer, so that any call was a check."""
    model: str
    check_share: float
    chance: float
    answer: str | None


def list_fields(db: Db, log_id: int) -> list[CascadeField]:
    query = f"""
        SELECT {", ".join(CascadeField._fields)} FROM {_CALLS}
        JOIN (SELECT id, question, label, seq FROM interactions WHERE log_id = $log)
            USING (id, question, label)
        ORDER BY link
    """
    return list(map(CascadeField._make, db.execute(query, {"log": log_id}).fetchall()))


def is_cascade(db: Db, log_id: int) -> bool:
    """Return whether the log's newest decision was made with a language model at hand."""
    query = "SELECT llm IS NOT NULL FROM audit WHERE log_id = ? ORDER BY link DESC LIMIT 1"
    return bool(fetch_scalar(db, query, [log_id]))


class Check(NamedTuple):
    """A field that the head could have answered, and that the model answered too."""

    id: str
    decided_at: datetime
    policy_version: int
    recommendation: str
    answer: str
    action: str | None
    outcome: bool | None
    correction: str | None


def list_checks(db: Db, log_id: int) -> list[Check]:
    query = f"""
        {outcomes.RESOLVED_CTE}
        SELECT {", ".join(Check._fields)} FROM {_CALLS} JOIN resolved USING (id, question, label)
        WHERE head_acts AND answer IS NOT NULL ORDER BY link
    """
    return list(map(Check._make, db.execute(query, outcomes.bind_log(db, log_id)).fetchall()))


class CallTotals(NamedTuple):
    """The totals of the fields that share a model, a route and a reason."""

    model: str
    route: str
    head_acts: bool
    reason: str | None
    fields: int
    answers: int
    priced: int
    """The number of calls with a known cost."""
    input_tokens: int
    output_tokens: int
    cost: float


def sum_calls(db: Db, log_id: int) -> list[CallTotals]:
    source = f"""(
        SELECT model, route, head_acts, reason, count(*) AS fields, count(answer) AS answers,
            count(cost) AS priced, coalesce(sum(input_tokens), 0) AS input_tokens,
            coalesce(sum(output_tokens), 0) AS output_tokens, coalesce(sum(cost), 0) AS cost
        FROM {_CALLS} GROUP BY ALL ORDER BY min(link)
    )"""
    return read_records(db, CallTotals, source, {"log": log_id})
