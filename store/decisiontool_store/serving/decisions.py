"""Reading a log's audit records: as links of the chain, and as decisions with their outcomes."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from decisiontool_store import content, outcomes
from decisiontool_store.content import StoredQuestion
from decisiontool_store.deletion import ID_DIGEST_SQL
from decisiontool_store.serving import audit_chain
from decisiontool_store.sql import Db, convert_arrow_columns, fetch_scalar

_WITH_OUTCOMES = f"""
{outcomes.RESOLVED_CTE}, decided AS (
    SELECT a.*, r.group_id, r.action AS taken, r.outcome, r.correction
    FROM (FROM audit WHERE log_id = $log) a LEFT JOIN resolved r USING (id, question, label)
)
"""


def read_links(db: Db, log_id: int, after: int, through: int) -> list[dict[str, Any]]:
    """The chained columns and the hash, and whether the log and the stored state still agree."""
    columns = ", ".join(f"a.{name}" for name in audit_chain.STORED_COLUMNS)
    found = db.execute(
        f"""
        WITH a AS MATERIALIZED (FROM audit WHERE log_id = $1 AND link > $2 AND link <= $3),
        i AS MATERIALIZED (FROM interactions WHERE log_id = $1 AND id IN (SELECT id FROM a)),
        erased AS (SELECT digest FROM tombstones WHERE log_id = $1 AND scope = 'id')
        SELECT {columns},
            i.id IS NOT NULL AND (i.action, i.propensity, i.route, i.run_id, i.suggestion)
                IS NOT DISTINCT FROM (a.action, a.propensity, a.route, a.run_id, a.suggestion)
                AS log_agrees,
            coalesce(sha256(salt::TEXT || content) = state_digest,
                state_id IS NULL AND {ID_DIGEST_SQL} IN (FROM erased)) AS state_agrees
        FROM a LEFT JOIN i USING (id, question, label)
        LEFT JOIN (FROM states WHERE state_id IN (SELECT state_id FROM i)) USING (state_id)
        ORDER BY link
        """,
        [log_id, after, through],
    )
    names = [column[0] for column in found.description]
    rows = [dict(zip(names, row, strict=True)) for row in found.fetchall()]
    for row in rows:
        row["decided_at"] = row["decided_at"].isoformat(timespec="microseconds")
    return rows


def find_first_unaudited(db: Db, log_id: int) -> str | None:
    """The id of the first decision that the log has and the chain lacks. An import sets no run."""
    found: str | None = fetch_scalar(
        db,
        "SELECT id FROM (FROM interactions WHERE log_id = $1 "
        "AND route IS NOT NULL AND run_id IS NOT NULL) "
        "ANTI JOIN (FROM audit WHERE log_id = $1) USING (id, question, label) ORDER BY seq LIMIT 1",
        [log_id],
    )
    return found


class DecisionOutcome(NamedTuple):
    """What has become of a decided field."""

    link: int
    state: str | None
    taken: str | None
    outcome: bool | None
    correction: str | None


def read_outcomes(db: Db, log_id: int, record_id: str) -> list[DecisionOutcome]:
    rows = db.execute(
        f"""
        {outcomes.build_resolved_cte("id = $id")}
        SELECT link, content, r.action, outcome, correction
        FROM (FROM audit WHERE log_id = $log AND id = $id)
        LEFT JOIN resolved r USING (id, question, label)
        LEFT JOIN (FROM states WHERE state_id IN (SELECT state_id FROM interactions))
            USING (state_id)
        ORDER BY link
        """,
        {"log": log_id, "cutoff": outcomes.read_latest_arrival(db), "id": record_id},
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
    db: Db, log_id: int, words: str, run_ids: list[str], most: int
) -> list[DecisionListRow]:
    """Each decision once, by its least confident field of those deferred, or else of all."""
    rows = db.execute(
        f"""
        SELECT {", ".join(DecisionListRow._fields)} FROM (
            SELECT link, {", ".join(DecisionListRow._fields)} FROM audit
            WHERE log_id = $1 AND contains(id, $2)
                AND (len($3::TEXT[]) = 0 OR list_contains($3::TEXT[], run_id))
            ORDER BY link DESC LIMIT $4
        )
        QUALIFY row_number() OVER (PARTITION BY id ORDER BY route DESC, confidence) = 1
        ORDER BY link DESC
        """,
        [log_id, words, run_ids, most],
    ).fetchall()
    return [DecisionListRow(*row) for row in rows]


@dataclass(frozen=True)
class DecisionColumns:
    """Decisions, oldest first."""

    columns: Mapping[str, Any]
    """Lists, but NumPy arrays for the numbers. `probabilities` has every field's, end to end."""
    asked: Mapping[str, StoredQuestion]


def read(db: Db, log_id: int, last: int | None, settled_before: datetime) -> DecisionColumns:
    """All of a log's decisions, or the `last` few. Only settled ones have their outcomes."""
    names = (
        "id, question, label, question_id, run_id, rule, route, auxiliary, taken, policy_version, "
        "confidence, tbd, probabilities, if(decided_at < $settled, outcome, NULL) AS outcome, "
        "if(decided_at < $settled, correction, NULL) AS correction"
    )
    table: Any = db.sql(
        f"{_WITH_OUTCOMES} SELECT {names} FROM decided WHERE link > $after ORDER BY link",
        params={
            "log": log_id,
            "cutoff": outcomes.read_latest_arrival(db),
            "settled": settled_before,
            "after": 0 if last is None else audit_chain.read_last_link(db, log_id)[0] - last,
        },
    ).to_arrow_table()
    columns = convert_arrow_columns([table])
    return DecisionColumns(columns, content.read_questions(db, set(columns["question_id"])))


class ActedField(NamedTuple):
    """A field on which the head's top option was taken."""

    unit: str
    """Its record, or its group's decisions of one day."""
    question: str
    label: str
    option: str
    wrong: bool | None
    decided_at: datetime


def list_acted_fields(db: Db, log_id: int, policy_version: int) -> list[ActedField]:
    rows = db.execute(
        f"""
        {_WITH_OUTCOMES}
        SELECT coalesce(decided_at::DATE || group_id, ' ' || id), question, label, action,
            CASE WHEN correction IS NOT NULL THEN correction <> action
                WHEN taken = action THEN NOT outcome WHEN outcome THEN true END,
            decided_at
        FROM decided WHERE policy_version = $version AND rule IN ('passed', 'always')
            AND route = 'act' AND len(probabilities) > 1
        ORDER BY link
        """,
        {"log": log_id, "cutoff": outcomes.read_latest_arrival(db), "version": policy_version},
    ).fetchall()
    return [ActedField(*row) for row in rows]


def find_shadow_passes(db: Db, log_id: int) -> set[tuple[str, str, str]]:
    """The shadow decisions that no rule would have deferred, by id, question and label."""
    query = (
        "SELECT id, question, label FROM audit "
        "WHERE log_id = ? AND route = 'shadow' AND rule = 'passed'"
    )
    return set(db.execute(query, [log_id]).fetchall())
