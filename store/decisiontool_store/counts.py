"""Counts over a log, made in SQL so that they stay quick at a million rows."""

from datetime import date
from typing import Any, NamedTuple

from decisiontool_store import outcomes
from decisiontool_store.row_filters import WHOLE_LOG, Scope
from decisiontool_store.sql import Db

_RATE = "sum(weight * outcome::INTEGER) / sum(weight) FILTER (outcome IS NOT NULL)"


class LogTotals(NamedTuple):
    interactions: int
    right: int
    wrong: int
    pending: int
    corrections: int
    with_propensity: int
    min_propensity: float | None
    max_propensity: float | None
    success_rate: float | None
    """Weighted, where rows have weights."""
    deferred: int
    shadowed: int
    inferred: int
    """Of those that are right."""
    erased: int


class OptionCount(NamedTuple):
    question: str
    label: str
    option: str
    offered: int
    taken: int
    right: int
    wrong: int
    success_rate: float | None


class PeriodCount(NamedTuple):
    start: date
    interactions: int
    right: int
    wrong: int
    pending: int
    success_rate: float | None


def count_totals(db: Db, log_id: int, scope: Scope = WHOLE_LOG) -> LogTotals:
    start, given = scope.resolved(db, log_id)
    row = db.execute(
        f"""
        {start}
        SELECT count(*), count(*) FILTER (outcome), count(*) FILTER (NOT outcome),
            count(*) FILTER (outcome IS NULL AND correction IS NULL), count(correction),
            count(propensity), min(propensity), max(propensity),
            {_RATE}, count(*) FILTER (route = 'defer'), count(*) FILTER (route = 'shadow'),
            count(*) FILTER (inferred), count(*) - count(state_id)
        FROM resolved
        """,
        given,
    ).fetchall()[0]
    return LogTotals(*row)


def count_by_option(db: Db, log_id: int, scope: Scope = WHOLE_LOG) -> list[OptionCount]:
    """Every option that was offered, most often taken first, with those merged into it."""
    start, given = scope.resolved(db, log_id)
    rows = db.execute(
        f"""
        {start}, own AS (FROM options WHERE log_id = $log), asked AS (
            SELECT question, label, question_id, count(*) AS times FROM resolved GROUP BY ALL
        ), offered AS (
            SELECT question, label, option_id, sum(times) AS offered FROM (
                SELECT DISTINCT question, label, question_id, times,
                    coalesce(merged_into, option_id) AS option_id
                FROM (
                    SELECT question, label, question_id, times,
                        unnest(if(kind = 'independent', ['false', 'true'], option_ids)) AS option_id
                    FROM asked JOIN questions USING (question_id)
                ) LEFT JOIN own USING (question, option_id)
            )
            GROUP BY ALL
        ), tried AS (
            SELECT question, label, coalesce(merged_into, action) AS option_id, count(*) AS taken,
                count(*) FILTER (outcome) AS hits, count(*) FILTER (NOT outcome) AS misses,
                {_RATE} AS rate
            FROM (SELECT *, action AS option_id FROM resolved)
            LEFT JOIN own USING (question, option_id) GROUP BY ALL
        )
        SELECT question, label, coalesce(name, option_id) AS option, offered,
            coalesce(taken, 0) AS times_taken, coalesce(hits, 0), coalesce(misses, 0), rate
        FROM offered LEFT JOIN tried USING (question, label, option_id)
        LEFT JOIN own USING (question, option_id)
        ORDER BY question, label, times_taken DESC, option
        """,
        given,
    ).fetchall()
    return [OptionCount(*row) for row in rows]


def count_by_period(
    db: Db, log_id: int, scope: Scope = WHOLE_LOG
) -> tuple[str | None, list[PeriodCount]]:
    """The rows that have a time, by the finest unit that gives about a screenful of periods."""
    days = _over_rows(db, log_id, scope, "date_diff('day', min(time), max(time))")
    if days is None:
        return None, []
    unit, (start, given) = choose_period_unit(days), scope.resolved(db, log_id)
    rows = db.execute(
        f"""
        {start}
        SELECT date_trunc('{unit}', time)::DATE AS start, count(*), count(*) FILTER (outcome),
            count(*) FILTER (NOT outcome),
            count(*) FILTER (outcome IS NULL AND correction IS NULL), {_RATE}
        FROM resolved WHERE time IS NOT NULL GROUP BY start ORDER BY start
        """,
        given,
    ).fetchall()
    return unit, [PeriodCount(*row) for row in rows]


def _over_rows(db: Db, log_id: int, scope: Scope, figure: str) -> Any:
    condition, given = scope.condition()
    query = f"SELECT {figure} FROM interactions WHERE log_id = $log AND {condition}"
    return db.execute(query, given | {"log": log_id}).fetchall()[0][0]


def choose_period_unit(days: int) -> str:
    return "day" if days < 15 else "week" if days < 105 else "month" if days < 730 else "year"


class LogSpan(NamedTuple):
    size: int
    first_seq: int
    last_seq: int


def read_span(db: Db, log_id: int) -> LogSpan:
    query = (
        "SELECT count(*), coalesce(min(seq), 1), coalesce(max(seq), 0) FROM interactions "
        "WHERE log_id = ?"
    )
    return LogSpan(*db.execute(query, [log_id]).fetchall()[0])


class ActivityCount(NamedTuple):
    """Counts that add up across pages."""

    day: date | None
    row_bucket: int
    question: str
    label: str
    action: str | None
    right: int
    wrong: int
    pending: int
    deferred: int
    interactions: int


def count_activity(
    db: Db, log_id: int, seqs: tuple[int, int], before: int, stretch: int
) -> list[ActivityCount]:
    """Of the rows after the first seq, up to the second. `before` rows of the log precede them."""
    rows = db.execute(
        f"""
        {outcomes.build_resolved_cte("seq > $after AND seq <= $through")}
        SELECT time::DATE, (place + $before - 1) // $stretch,
            question, label, action,
            count(*) FILTER (outcome), count(*) FILTER (NOT outcome),
            count(*) FILTER (outcome IS NULL AND correction IS NULL),
            count(*) FILTER (route = 'defer'), count(*)
        FROM (SELECT *, row_number() OVER (ORDER BY seq) AS place FROM resolved) GROUP BY ALL
        """,
        {
            "log": log_id,
            "cutoff": outcomes.read_latest_arrival(db),
            "before": before,
            "stretch": stretch,
        }
        | {"after": seqs[0], "through": seqs[1]},
    ).fetchall()
    return [ActivityCount(*row) for row in rows]


def count_rows(db: Db, log_id: int, scope: Scope = WHOLE_LOG) -> int:
    return int(_over_rows(db, log_id, scope, "count(*)"))
