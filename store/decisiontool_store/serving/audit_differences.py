"""Finds the rows that differ from what a log's audit events say."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from decisiontool_store import content, sql
from decisiontool_store.audit import events
from decisiontool_store.audit.tables import (
    CHAINED_TABLES,
    PartDigest,
    RowSelection,
    compute_digests,
)
from decisiontool_store.sql import Db

_CHANGE_TYPE = (
    '[{"table": "TEXT", "key": "TEXT", "before": "TEXT", "after": "TEXT", "rows": "INT"}]'
)


class _RecordedPart(NamedTuple):
    event: int
    """The last event that changed the part."""
    sha256: str | None
    """None if that event removed the part."""
    rows: int
    broken_at: int | None
    """The first event that found the part in another state than the events before had left it."""


def find_differences(db: Db, log_id: int) -> list[str]:
    """Return one sentence for each part of a table that differs from the log's events.

    A head that the log borrows from another log is checked against that log's events. This function
    trusts the events, so the caller must check their hashes.
    """
    differences = [*_compare_tables(db, log_id, CHAINED_TABLES), *_check_questions(db, log_id)]
    for other in _find_lending_logs(db, log_id):
        lent = _compare_tables(db, other, ("runs", "options", "validations"))
        differences += [f"{text} This log uses a head of the log that holds it." for text in lent]
    return differences


def check_rows(db: Db, log_id: int, selections: Sequence[RowSelection]) -> list[str]:
    """Do what `find_differences` does for only these rows. A part that is gone is not noticed."""
    found = compute_digests(db, log_id, selections)
    recorded = _read_recorded(db, log_id, {table for table, _ in found})
    sentences = (_describe(part, recorded.get(part), found[part]) for part in sorted(found))
    return list(filter(None, sentences))


def _compare_tables(db: Db, log_id: int, tables: Collection[str]) -> Iterator[str]:
    found = compute_digests(db, log_id, map(RowSelection, tables))
    recorded = _read_recorded(db, log_id, tables)
    for part in sorted(found.keys() | recorded.keys()):
        if sentence := _describe(part, recorded.get(part), found.get(part)):
            yield sentence


def _read_recorded(
    db: Db, log_id: int, tables: Collection[str]
) -> dict[tuple[str, str], _RecordedPart]:
    query = f"""
        WITH listed AS (
            SELECT number, unnest(from_json(try(changes::JSON), '{_CHANGE_TYPE}')) AS change
            FROM audit_events WHERE log_id = ? AND changes <> '[]'
        ), compared AS (
            SELECT number, change, change.before IS DISTINCT FROM lag(change.after)
                OVER (PARTITION BY change.table, change.key ORDER BY number) AS broken
            FROM listed WHERE list_contains(?::TEXT[], change.table) AND change.key IS NOT NULL
        )
        SELECT change.table, change.key, max(number), arg_max_null(change.after, number),
            coalesce(arg_max(change.rows, number), 0), min(number) FILTER (broken)
        FROM compared GROUP BY 1, 2
    """
    rows = db.execute(query, [log_id, list(tables)]).fetchall()
    return {(table, key): _RecordedPart(*values) for table, key, *values in rows}


def _describe(
    part: tuple[str, str], recorded: _RecordedPart | None, found: PartDigest | None
) -> str | None:
    """Say how a part differs from the events, or return None if it doesn't."""
    noun = CHAINED_TABLES[part[0]].noun.format(part[1])
    if recorded is None:
        return f"No event records {noun}."
    if recorded.broken_at is not None:
        return f"Something altered {noun} before event {recorded.broken_at:,}."
    if recorded.sha256 == (found and found.sha256):
        return None
    if found is None:
        verb = "deleted"
    elif found.rows == recorded.rows:
        verb = "altered"
    else:
        verb = "inserted a row into" if found.rows > recorded.rows else "deleted a row from"
    return f"Something {verb} {noun} after event {recorded.event:,}."


def _check_questions(db: Db, log_id: int) -> Iterator[str]:
    """Check the questions of the log's labels and evaluations, whose ids are their hashes."""
    query = """
        SELECT question_id FROM gold WHERE log_id = $1 UNION SELECT question_id FROM results
        SEMI JOIN (FROM evaluations WHERE log_id = $1 AND kind = 'labelled') USING (evaluation_id)
        ORDER BY 1
    """
    ids = sql.fetch_column(db, query, [log_id])
    questions = content.read_questions(db, ids)
    for key in ids:
        if key not in questions or questions[key].question_id != key:
            yield f"Something altered or deleted the question {key}, which labelled rows ask."


def _find_lending_logs(db: Db, log_id: int) -> list[int]:
    """Return the other logs that hold, or held, a run that this log uses or descends from."""
    query = f"""
        WITH RECURSIVE used(run_id) AS (
            FROM (
                SELECT run_id FROM audit WHERE log_id = $1
                UNION SELECT run_id FROM promotions WHERE log_id = $1
                UNION SELECT run_id FROM policies WHERE log_id = $1
                UNION SELECT run_id FROM evaluations WHERE log_id = $1
                UNION SELECT run_id FROM runs WHERE log_id = $1
            )
            UNION SELECT parent_id FROM runs JOIN used USING (run_id)
        )
        SELECT log_id FROM runs SEMI JOIN used USING (run_id) WHERE log_id <> $1
        UNION SELECT log_id FROM audit_events, used
        WHERE log_id <> $1 AND kind IN ('{events.BASELINE}', '{events.RUN_ADDED}')
            AND contains(changes, '"table":"runs","key":"' || run_id || '"')
        ORDER BY 1
    """
    return sql.fetch_column(db, query, [log_id])
