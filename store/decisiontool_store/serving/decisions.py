"""Reads a log's audit records, as links of the chain and as decisions with their outcomes."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from decisiontool_runtime.schema.stored_options import StoredQuestion
from decisiontool_store import content, outcomes
from decisiontool_store.serving import audit_chain
from decisiontool_store.sql import Db, convert_arrow_columns, fetch_column, read_records
from decisiontool_store.tracking import reviews

_WITH_OUTCOMES = f"""
{outcomes.RESOLVED_CTE}, decided AS (
    SELECT a.*, r.seq, r.group_id, r.action AS taken, r.outcome, r.correction
    FROM (FROM audit WHERE log_id = $log) a LEFT JOIN resolved r USING (id, question, label)
)
"""


def read_links(db: Db, log_id: int, after: int, through: int) -> list[dict[str, Any]]:
    """Return the stored columns of each link, in the form that `hash_link` takes."""
    names = audit_chain.STORED_COLUMNS
    source = "audit WHERE log_id = ? AND link > ? AND link <= ? ORDER BY link"
    result = db.execute(f"SELECT {', '.join(names)} FROM {source}", [log_id, after, through])
    rows = [dict(zip(names, row, strict=True)) for row in result.fetchall()]
    for row in rows:
        row["decided_at"] = row["decided_at"].isoformat(timespec="microseconds")
    return rows


def count_links(db: Db, log_id: int) -> int:
    return int(fetch_column(db, "SELECT count(*) FROM audit WHERE log_id = ?", [log_id])[0])


def find_first_unaudited(db: Db, log_id: int) -> str | None:
    """Return the id of the first decision that is in the log but not in the chain.

    Imported rows have no run, so they are not taken for decisions.
    """
    query = """
        SELECT id FROM (
            FROM interactions WHERE log_id = $1 AND route IS NOT NULL AND run_id IS NOT NULL
        ) ANTI JOIN (FROM audit WHERE log_id = $1) USING (id, question, label) ORDER BY seq LIMIT 1
    """
    return next(iter(fetch_column(db, query, [log_id])), None)


class DecisionOutcome(NamedTuple):
    """The state, action and outcome that the log now has for a decided field."""

    link: int
    state: str | None
    taken: str | None
    outcome: bool | None
    correction: str | None
    inferred: bool | None


def read_outcomes(db: Db, log_id: int, record_id: str) -> list[DecisionOutcome]:
    rows = db.execute(
        f"""
        {outcomes.build_resolved_cte("id = $id")}
        SELECT link, content, r.action, outcome, correction, inferred
        FROM (FROM audit WHERE log_id = $log AND id = $id)
        LEFT JOIN resolved r USING (id, question, label)
        LEFT JOIN (FROM states WHERE state_id IN (SELECT state_id FROM interactions))
            USING (state_id)
        ORDER BY link
        """,
        outcomes.bind_log(db, log_id, id=record_id),
    ).fetchall()
    return [DecisionOutcome(*row) for row in rows]


class DecisionListRow(NamedTuple):
    id: str
    decided_at: datetime
    policy_version: int
    route: str
    confidence: float
    rule: str
    action: str | None
    question: str


def list_recent(
    db: Db, log_id: int, id_part: str, run_ids: list[str], limit: int
) -> list[DecisionListRow]:
    """List the decisions in the newest `limit` audit records, newest first.

    Each decision is shown by its least confident deferred field, or by its least confident field if
    none was deferred.
    """
    source = f"""(
            SELECT link, {", ".join(DecisionListRow._fields)} FROM audit
            WHERE log_id = $1 AND contains(id, $2)
                AND (len($3::TEXT[]) = 0 OR list_contains($3::TEXT[], run_id))
            ORDER BY link DESC LIMIT $4
        )
        QUALIFY row_number() OVER (PARTITION BY id ORDER BY route DESC, confidence) = 1
        ORDER BY link DESC
    """
    return read_records(db, DecisionListRow, source, [log_id, id_part, run_ids, limit])


@dataclass(frozen=True)
class DecisionColumns:
    """Decisions as columns, oldest first, and their questions by question id."""

    columns: Mapping[str, Any]
    """Text is in lists and numbers in NumPy arrays. `probabilities` is flattened over fields."""
    asked: Mapping[str, StoredQuestion]


def read(db: Db, log_id: int, last: int | None, settled_before: datetime) -> DecisionColumns:
    """Return a log's decisions, or only the `last` ones. Unsettled decisions have no outcome."""
    names = (
        "id, question, label, question_id, run_id, rule, route, auxiliary, taken, policy_version, "
        "confidence, tbd, probabilities, if(decided_at < $settled, outcome, NULL) AS outcome, "
        "if(decided_at < $settled, correction, NULL) AS correction"
    )
    query = f"{_WITH_OUTCOMES} SELECT {names} FROM decided WHERE link > $after ORDER BY link"
    after = 0 if last is None else audit_chain.read_last_link(db, log_id)[0] - last
    parameters = outcomes.bind_log(db, log_id, settled=settled_before, after=after)
    table = db.sql(query, params=parameters).to_arrow_table()
    columns = convert_arrow_columns([table])
    return DecisionColumns(columns, content.read_questions(db, set(columns["question_id"])))


def read_acted_columns(db: Db, log_id: int) -> Mapping[str, Any]:
    """Return the fields on which a head's top option was taken, under any policy, oldest first.

    A language model's answers are among them if their policy's limit covers those too.

    Besides `seq`, `question`, `option` and `policy_version`, the columns are:

    - `unit`: the first link of the field's record, or of its group's decisions of one day.
    - `time`: when the field was decided, in microseconds since 1970.
    - `wrong`: 1 or 0, or NaN while the outcome is unknown.
    - `reported`: whether an outcome came from neither a review nor `--infer-right`.
    - `reviewed`: whether a review gave the right answer.
    - `chance`: the chance that a review drew the field, and `drawn`: whether one did.
    """
    query = f"""
        {_WITH_OUTCOMES}, sources AS (
            SELECT id, question, label, bool_or(review IS NULL AND NOT inferred) AS reported,
                bool_or(review IS NOT NULL) AS reviewed
            FROM ranked WHERE outcome IS NOT NULL OR correction IS NOT NULL GROUP BY ALL
        ), draws AS (
            SELECT DISTINCT seq, true AS drawn FROM {reviews.DRAWN_ROWS_SQL}
        )
        SELECT coalesce(seq, -1) AS seq, question, if(label = '', action, label) AS option,
            policy_version, epoch_us(decided_at) AS time,
            min(link) OVER (PARTITION BY coalesce(decided_at::DATE || group_id, ' ' || id)) AS unit,
            coalesce((CASE WHEN correction IS NOT NULL THEN correction <> action
                WHEN taken = action THEN NOT outcome WHEN outcome THEN true END)::DOUBLE, 'NaN')
                AS wrong,
            coalesce(reported, false) AS reported, coalesce(reviewed, false) AS reviewed,
            coalesce(chance, 0) AS chance, coalesce(drawn, false) AS drawn
        FROM decided LEFT JOIN sources USING (id, question, label)
        LEFT JOIN {reviews.CHANCES_SQL} USING (seq) LEFT JOIN draws USING (seq)
        WHERE len(probabilities) > 1 AND (
            rule IN ('passed', 'always') AND route = 'act' OR route = 'llm' AND policy_version IN (
                SELECT version FROM policies
                WHERE log_id = $log AND json_extract(rules, '$.llm_threshold') IS NOT NULL))
        ORDER BY link
    """
    return db.execute(query, outcomes.bind_log(db, log_id)).fetchnumpy()


def find_shadow_passes(db: Db, log_id: int) -> set[tuple[str, str, str]]:
    """Return the (id, question, label) of each shadow decision that no rule would have deferred."""
    query = (
        "SELECT id, question, label FROM audit "
        "WHERE log_id = ? AND route = 'shadow' AND rule = 'passed'"
    )
    return set(db.execute(query, [log_id]).fetchall())
