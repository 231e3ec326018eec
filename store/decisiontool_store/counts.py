"""Counts a log's rows and outcomes in SQL, which stays quick at a million rows."""

from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

from decisiontool_store import outcomes
from decisiontool_store.row_filters import WHOLE_LOG, Scope
from decisiontool_store.sql import Db, fetch_scalar

_SUCCESS_RATE = "sum(weight * outcome::INTEGER) / sum(weight) FILTER (outcome IS NOT NULL)"
_RIGHT_WRONG_PENDING = (
    "count(*) FILTER (outcome), count(*) FILTER (NOT outcome), "
    "count(*) FILTER (outcome IS NULL AND correction IS NULL)"
)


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
    """The share of outcomes that are right, weighted if the rows have weights."""
    deferred: int
    shadowed: int
    inferred: int
    """How many of the right outcomes were inferred instead of reported."""
    erased: int


@dataclass(frozen=True)
class OptionStats:
    question: str
    label: str | None
    option: str
    offered: int
    taken: int
    right: int
    wrong: int
    success_rate: float | None


@dataclass(frozen=True)
class PeriodStats:
    start: date
    interactions: int
    right: int
    wrong: int
    pending: int
    success_rate: float | None


def count_totals(db: Db, log_id: int, scope: Scope = WHOLE_LOG) -> LogTotals:
    query = f"""
        SELECT count(*), {_RIGHT_WRONG_PENDING}, count(correction),
            count(propensity), min(propensity), max(propensity),
            {_SUCCESS_RATE}, count(*) FILTER (route = 'defer'), count(*) FILTER (route = 'shadow'),
            count(*) FILTER (inferred), count(*) - count(state_id)
        FROM resolved
    """
    return LogTotals(*scope.fetch(db, log_id, query)[0])


def count_by_option(db: Db, log_id: int, scope: Scope = WHOLE_LOG) -> list[OptionStats]:
    """Count each option that was offered, most often taken first.

    A merged option is counted with the option that it was merged into.
    """
    query = f"""
        , catalog AS (FROM options WHERE log_id = $log), asked AS (
            SELECT question, label, question_id, count(*) AS times FROM resolved GROUP BY ALL
        ), offered AS (
            SELECT question, label, option_id, sum(times) AS offered FROM (
                SELECT DISTINCT question, label, question_id, times,
                    coalesce(merged_into, option_id) AS option_id
                FROM (
                    SELECT question, label, question_id, times,
                        unnest(if(kind = 'independent', ['false', 'true'], option_ids)) AS option_id
                    FROM asked JOIN questions USING (question_id)
                ) LEFT JOIN catalog USING (question, option_id)
            )
            GROUP BY ALL
        ), tried AS (
            SELECT question, label, coalesce(merged_into, action) AS option_id, count(*) AS taken,
                count(*) FILTER (outcome) AS hits, count(*) FILTER (NOT outcome) AS misses,
                {_SUCCESS_RATE} AS rate
            FROM (SELECT *, action AS option_id FROM resolved)
            LEFT JOIN catalog USING (question, option_id) GROUP BY ALL
        )
        SELECT question, label, coalesce(name, option_id) AS option, offered,
            coalesce(taken, 0) AS times_taken, coalesce(hits, 0), coalesce(misses, 0), rate
        FROM offered LEFT JOIN tried USING (question, label, option_id)
        LEFT JOIN catalog USING (question, option_id)
        ORDER BY question, label, times_taken DESC, option
    """
    rows = scope.fetch(db, log_id, query)
    return [OptionStats(question, label or None, *rest) for question, label, *rest in rows]


def count_by_period(
    db: Db, log_id: int, scope: Scope = WHOLE_LOG
) -> tuple[str | None, list[PeriodStats]]:
    """Count the rows that have a time by period, and return the unit with the counts."""
    days = _aggregate(db, log_id, scope, "date_diff('day', min(time), max(time))")
    if days is None:
        return None, []
    unit = choose_period_unit(days)
    query = f"""
        SELECT date_trunc('{unit}', time)::DATE AS start, count(*),
            {_RIGHT_WRONG_PENDING}, {_SUCCESS_RATE}
        FROM resolved WHERE time IS NOT NULL GROUP BY start ORDER BY start
    """
    return unit, [PeriodStats(*row) for row in scope.fetch(db, log_id, query)]


def _aggregate(db: Db, log_id: int, scope: Scope, aggregate: str) -> Any:
    condition, parameters = scope.build_condition()
    query = f"SELECT {aggregate} FROM interactions WHERE log_id = $log AND {condition}"
    return fetch_scalar(db, query, parameters | {"log": log_id})


def choose_period_unit(days: int) -> str:
    """Return the finest unit that splits this many days into about a screenful of periods."""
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
    """Counts for one page of a log. They can be summed across pages."""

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
    db: Db, log_id: int, seqs: tuple[int, int], before: int, bucket_size: int
) -> list[ActivityCount]:
    """Count the rows after `seqs[0]` and up to `seqs[1]`, by day, bucket of rows and action.

    `before` is the number of rows in the log before this page.
    """
    query = f"""
        {outcomes.build_resolved_cte("seq > $after AND seq <= $through")}
        SELECT time::DATE, (position + $before - 1) // $size, question, label, action,
            {_RIGHT_WRONG_PENDING}, count(*) FILTER (route = 'defer'), count(*)
        FROM (SELECT *, row_number() OVER (ORDER BY seq) AS position FROM resolved) GROUP BY ALL
    """
    parameters = {"after": seqs[0], "through": seqs[1], "before": before, "size": bucket_size}
    rows = db.execute(query, outcomes.bind_log(db, log_id, **parameters)).fetchall()
    return [ActivityCount(*row) for row in rows]


def count_rows(db: Db, log_id: int, scope: Scope = WHOLE_LOG) -> int:
    return int(_aggregate(db, log_id, scope, "count(*)"))


def has_choice_question(db: Db, log_id: int) -> bool:
    query = """SELECT EXISTS (FROM interactions JOIN questions USING (question_id)
        WHERE log_id = ? AND kind = 'choice')"""
    return bool(fetch_scalar(db, query, [log_id]))
