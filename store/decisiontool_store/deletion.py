"""Removing runs and logs, with everything that only they used.

Erasing states, and the tombstones that keep them from coming back.

An erased interaction keeps its id, its action and its outcome, so counts and the audit chain hold.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from decisiontool_store.content import hash_content
from decisiontool_store.row_filters import ROW_TIME_SQL
from decisiontool_store.sql import (
    Db,
    fetch_scalar,
    insert_row,
    save_high_water_mark,
    stage_columns,
    utc_now,
)

_LOG_TABLES = (
    *("interactions", "outcomes", "options", "gold", "tombstones"),
    *("policies", "promotions", "audit", "logs"),
)


def remove_runs(db: Db, run_ids: Collection[str]) -> None:
    """Audit records keep the id and the weights' hash of a run that decided."""
    for run_id in run_ids:
        _remove_evaluations(db, "run_id", run_id)
        for table in ("run_rows", "checkpoints", "validations", "runs"):
            db.execute(f"DELETE FROM {table} WHERE run_id = ?", [run_id])
    db.execute(
        "DELETE FROM labelled_states WHERE NOT EXISTS "
        "(FROM runs WHERE runs.data_sha256 = labelled_states.data_sha256)"
    )
    remove_unused(db)


def remove_log(db: Db, log_id: int, run_ids: Collection[str]) -> None:
    save_high_water_mark(db, "interactions", "seq")
    save_high_water_mark(db, "outcomes", "arrival")
    _remove_evaluations(db, "log_id", log_id)
    for table in _LOG_TABLES:
        db.execute(f"DELETE FROM {table} WHERE log_id = ?", [log_id])
    remove_runs(db, run_ids)


def _remove_evaluations(db: Db, column: str, value: object) -> None:
    chosen = f"SELECT evaluation_id FROM evaluations WHERE {column} = ?"
    for table in ("results", "evaluations"):
        db.execute(f"DELETE FROM {table} WHERE evaluation_id IN ({chosen})", [value])


def remove_unused(db: Db) -> None:
    users = ("interactions", "gold", "results")
    for table, key, more in (("states", "state_id", ()), ("questions", "question_id", ("audit",))):
        unused = " EXCEPT ".join(f"SELECT {key} FROM {each}" for each in (table, *users, *more))
        db.execute(f"DELETE FROM {table} WHERE {key} IN ({unused})")


ID_DIGEST_SQL = "left(sha256(id), 32)"
"""In SQL, what `content_id` gives."""

_REWRITE_PENDING_KEY = "erased_since_rewrite"
_TEXTS_AT_ONCE = 20_000


@dataclass(frozen=True)
class ErasureRequest:
    log_id: int
    ids: Sequence[str] = ()
    subjects: Sequence[str] = ()
    """In any log."""
    before: datetime | None = None


class ErasurePlan(NamedTuple):
    interactions: int
    already_erased: int
    """Those that were erased before."""
    sharing: int
    """Others that lose their text, since it is the very same."""
    texts: int
    results: int
    first_seq: int | None
    run_ids: set[str]
    """The runs that any of it had a part in."""


def plan_erasure(db: Db, request: ErasureRequest) -> ErasurePlan:
    """Fill the temporary tables `asked_rows`, `doomed` (states) and `hit` (all that lose one).

    A person's text goes wherever it is. One that is merely old stays while a newer row has it.
    """
    given = {"log": request.log_id, "ids": list(request.ids), "subjects": list(request.subjects)}
    db.execute(
        f"""
        CREATE OR REPLACE TEMP TABLE asked_rows AS
        SELECT seq, log_id, id, state_id, personal FROM (
            SELECT *, (log_id = $log AND id IN (SELECT unnest($ids::TEXT[])))
                OR coalesce(subject IN (SELECT unnest($subjects::TEXT[])), false)
                OR (log_id, if(state_id IS NULL, {ID_DIGEST_SQL}, '')) IN (
                    SELECT (log_id, digest) FROM tombstones
                    WHERE subject IN (SELECT left(sha256(unnest($subjects::TEXT[])), 32))
                ) AS personal
            FROM interactions
        )
        WHERE personal OR (log_id = $log AND state_id IS NOT NULL AND {ROW_TIME_SQL} < $before::TIMESTAMP)
        """,
        given | {"before": request.before},
    )
    db.execute(
        """
        -- The same record, in another log.
        INSERT INTO asked_rows SELECT seq, log_id, id, state_id, true FROM interactions
        SEMI JOIN (FROM asked_rows WHERE personal) USING (id, state_id)
        ANTI JOIN asked_rows USING (seq);
        CREATE OR REPLACE TEMP TABLE doomed AS
        SELECT state_id FROM asked_rows WHERE personal AND state_id IS NOT NULL
        UNION (
            SELECT state_id FROM asked_rows WHERE state_id IS NOT NULL
            EXCEPT SELECT state_id FROM interactions ANTI JOIN asked_rows USING (seq)
            EXCEPT SELECT state_id FROM gold WHERE split <> 'logged'
        );
        CREATE OR REPLACE TEMP TABLE hit AS
        SELECT seq, log_id, id FROM asked_rows
        UNION SELECT seq, log_id, id FROM interactions SEMI JOIN doomed USING (state_id);
        """
    )
    counts = db.execute(
        """
        SELECT count(state_id), count(*) - count(state_id), (SELECT count(*) FROM hit) - count(*),
            (SELECT count(*) FROM doomed),
            (SELECT count(*) FROM results SEMI JOIN doomed USING (state_id)),
            (SELECT min(seq) FROM hit)
        FROM asked_rows
        """
    ).fetchall()[0]
    made = db.execute(
        """
        WITH RECURSIVE made AS (
            SELECT run_id, weights_sha256 FROM runs
            WHERE run_id IN (SELECT run_id FROM run_rows SEMI JOIN hit USING (seq))
                OR data_sha256 IN (
                    SELECT data_sha256 FROM labelled_states SEMI JOIN doomed USING (state_id))
            UNION
            SELECT runs.run_id, runs.weights_sha256 FROM runs, made
            WHERE runs.parent_id = made.run_id OR runs.weights_sha256 = made.weights_sha256
        )
        SELECT run_id FROM made
        """
    ).fetchall()
    return ErasurePlan._make((*counts, {run_id for (run_id,) in made}))


def find_unknown_ids(db: Db, request: ErasureRequest) -> list[str]:
    query = "SELECT unnest(?::TEXT[]) EXCEPT SELECT id FROM asked_rows WHERE log_id = ? ORDER BY 1"
    return [each for (each,) in db.execute(query, [list(request.ids), request.log_id]).fetchall()]


def iter_texts_to_erase(db: Db) -> Iterator[list[str]]:
    """As JSON, in parts. Use `db` for nothing else until they have all been read."""
    found = db.execute("SELECT content FROM states SEMI JOIN doomed USING (state_id)")
    while rows := found.fetchmany(_TEXTS_AT_ONCE):
        yield [text for (text,) in rows]


def find_kept_texts_containing(db: Db, text: str) -> list[str]:
    query = (
        "SELECT content FROM states ANTI JOIN doomed USING (state_id) WHERE contains(content, ?)"
    )
    return [state for (state,) in db.execute(query, [text]).fetchall()]


def list_affected_decisions(db: Db) -> list[tuple[int, str]]:
    """Of the decisions among them, each with its log."""
    query = "SELECT DISTINCT log_id, id FROM hit SEMI JOIN audit USING (log_id, id)"
    return db.execute(query).fetchall()


def erase(db: Db, request: ErasureRequest, marked: ErasurePlan) -> None:
    time = utc_now()
    db.execute(
        f"INSERT INTO tombstones BY NAME SELECT log_id, 'id' AS scope, digest, ? AS erased_at FROM "
        f"(SELECT DISTINCT log_id, {ID_DIGEST_SQL} AS digest FROM hit) "
        "ANTI JOIN (FROM tombstones WHERE scope = 'id') USING (log_id, digest)",
        [time],
    )
    db.execute(
        """
        UPDATE tombstones t SET subject = if(personal, NULL, left(sha256(own.subject), 32))
        FROM (
            SELECT a.log_id, left(sha256(a.id), 32) AS digest, bool_or(personal) AS personal,
                max(subject) AS subject
            FROM asked_rows a JOIN interactions USING (seq) GROUP BY ALL
        ) own WHERE t.scope = 'id' AND t.log_id = own.log_id AND t.digest = own.digest
        """
    )
    db.execute(
        # A run that was made with --where subject=NAME has that in its record.
        """
        UPDATE runs SET provenance = json_merge_patch(provenance, '{"command": ""}'),
            diagnostics = json_merge_patch(diagnostics, '{"scope": {"where": {"subject": [""]}}}')
        WHERE list_has_any(json_extract_string(diagnostics, '$.scope.where.subject[*]'), ?::TEXT[])
        """,
        [list(request.subjects)],
    )
    stones = [("subject", hash_content(subject), time) for subject in request.subjects]
    for scope, digest, through in stones + [("age", "", t) for t in [request.before] if t]:
        # A subject's is the workspace's, so that it blocks every log, and outlives each.
        log_id = request.log_id if scope == "age" else 0
        row = {"log_id": log_id, "scope": scope, "digest": digest, "through": through}
        insert_row(db, "tombstones", row | {"erased_at": time})
    db.execute(
        """
        UPDATE interactions SET state_id = NULL, subject = NULL, group_id = NULL, meta = NULL
            WHERE seq IN (SELECT seq FROM asked_rows);
        UPDATE interactions SET state_id = NULL WHERE state_id IN (FROM doomed);
        UPDATE gold SET state_id = NULL, group_id = NULL, meta = NULL
            WHERE state_id IN (FROM doomed);
        UPDATE results SET state_id = NULL WHERE state_id IN (FROM doomed);
        DELETE FROM labelled_states WHERE state_id IN (FROM doomed);
        """
    )
    remove_unused(db)
    if marked.first_seq is not None or request.subjects:
        db.execute("INSERT OR REPLACE INTO workspace VALUES (?, 'true')", [_REWRITE_PENDING_KEY])


def is_rewrite_pending(db: Db) -> bool:
    """DuckDB only marks a deleted row, so its bytes stay until the file is written anew."""
    return bool(
        fetch_scalar(db, "SELECT count(*) FROM workspace WHERE key = ?", [_REWRITE_PENDING_KEY])
    )


def clear_rewrite_pending(db: Db) -> None:
    db.execute("DELETE FROM workspace WHERE key = ?", [_REWRITE_PENDING_KEY])


def find_tombstoned_rows(
    db: Db,
    log_id: int,
    ids: Sequence[str | None],
    subjects: Sequence[str | None],
    times: Sequence[datetime | None],
) -> set[int]:
    """The places of the rows that a tombstone covers. A subject's later rows are new data."""
    if not fetch_scalar(db, "SELECT count(*) FROM tombstones WHERE log_id IN (0, ?)", [log_id]):
        return set()
    with stage_columns(db, {"id": ids, "subject": subjects, "time": times}):
        rows = db.execute(
            f"""
            WITH own AS (FROM tombstones WHERE log_id = $1), people AS (
                SELECT digest, max(through) AS through FROM tombstones WHERE scope = 'subject'
                GROUP BY ALL
            )
            SELECT ordinal FROM (SELECT * REPLACE (id::TEXT AS id, time::TIMESTAMP AS time)
                FROM staged) LEFT JOIN people ON digest = left(sha256(subject::TEXT), 32)
            WHERE coalesce(time <= through, through IS NOT NULL)
                OR time < (SELECT max(through) FROM own WHERE scope = 'age')
                OR {ID_DIGEST_SQL} IN (SELECT digest FROM own WHERE scope = 'id')
            """,
            [log_id],
        ).fetchall()
    return {place for (place,) in rows}
