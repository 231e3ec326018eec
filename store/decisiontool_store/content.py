"""Stores states, questions and options. Each is stored once and shared by the rows that use it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from decisiontool_runtime.schema.stored_options import StoredOption, StoredQuestion, hash_content
from decisiontool_store import sql
from decisiontool_store.audit.events import record_event
from decisiontool_store.audit.tables import OPTION_KEY_SQL, RowSelection
from decisiontool_store.sql import Db


def intern(
    db: Db, questions: Sequence[StoredQuestion], states: Sequence[str | None], *, keep: bool = True
) -> dict[str, list[Any]]:
    """Store the new questions, and the new states too if `keep` is true.

    Return the `question_id` and `state_id` columns that refer to them.
    """
    question_ids = [question.question_id for question in questions]
    _add_questions(db, dict(zip(question_ids, questions, strict=True)))
    ids: dict[Any, str] = {state: hash_content(state) for state in states if state is not None}
    if ids and keep:
        with sql.stage_columns(db, {"content": list(ids), "state_id": list(ids.values())}):
            db.execute(
                "INSERT INTO states (state_id, content) "
                "SELECT state_id, content FROM staged ANTI JOIN states USING (state_id)"
            )
    return {"question_id": question_ids, "state_id": list(map(ids.get, states))}


def _add_questions(db: Db, distinct: Mapping[str, StoredQuestion]) -> None:
    if not distinct:
        return
    names = ("question_id", "kind", "instructions", "option_ids", "descriptions")
    rows = [(i, q.kind, q.instructions, q.option_ids, q.descriptions) for i, q in distinct.items()]
    with sql.stage_columns(db, sql.transpose_rows(rows, names)):
        db.execute(
            "INSERT INTO questions BY NAME "
            "SELECT * EXCLUDE (ordinal) FROM staged ANTI JOIN questions USING (question_id)"
        )


def read_questions(db: Db, ids: Collection[str]) -> dict[str, StoredQuestion]:
    rows = db.execute(
        "SELECT question_id, kind, instructions, option_ids, descriptions FROM questions "
        # One joined text binds far faster than a list of thousands.
        "WHERE question_id IN (SELECT unnest(string_split(?, ' ')))",
        [" ".join(ids)],
    ).fetchall()
    return {i: StoredQuestion(kind, text, tuple(o), d) for i, kind, text, o, d in rows}


def register_options(db: Db, log_id: int, after_seq: int) -> None:
    """Register the options that a log's interactions after `after_seq` offer.

    A new option is available from the first row that offers it. If a question's new options
    outnumber its old ones, they count as always available.
    """
    changed = sql.fetch_scalar(
        db,
        """
        CREATE OR REPLACE TEMP TABLE new_options AS FROM (
            WITH asked AS (
                SELECT question, question_id, min(coalesce(time, $now)) AS first_time,
                    bool_or(route IS NULL) AS usual
                FROM interactions WHERE log_id = $log AND seq > $after GROUP BY ALL
            ), existing AS (
                SELECT question, option_id, true AS old FROM options WHERE log_id = $log
            ), listed AS (
                SELECT question, option_id, bool_or(usual) AS usual, min(first_time) AS added_at
                FROM (
                    SELECT question, unnest(option_ids) AS option_id, usual, first_time
                    FROM asked JOIN questions USING (question_id)
                )
                GROUP BY question, option_id
            )
            SELECT $log AS log_id, question, option_id, option_id AS name, usual, added_at,
                CASE WHEN count(*) FILTER (old IS NULL) OVER (PARTITION BY question) <= n_old
                    THEN added_at END AS available_from
            FROM listed LEFT JOIN existing USING (question, option_id)
            LEFT JOIN (SELECT question, count(*) AS n_old FROM existing GROUP BY ALL)
                USING (question)
        ) offered ANTI JOIN options o
            ON o.log_id = $log AND o.question = offered.question
            AND o.option_id = offered.option_id AND o.usual >= offered.usual
        """,
        {"log": log_id, "after": after_seq, "now": sql.utc_now()},
    )
    if not changed:
        return
    rows = RowSelection(
        "options", f"{OPTION_KEY_SQL} IN (SELECT {OPTION_KEY_SQL} FROM new_options)"
    )
    with record_event(db, log_id, "options_offered", rows):
        db.execute(
            "MERGE INTO options USING new_options USING (log_id, question, option_id) "
            "WHEN MATCHED THEN UPDATE SET usual = true WHEN NOT MATCHED THEN INSERT BY NAME"
        )


def read_options(db: Db, log_id: int, *, only_changed: bool = False) -> list[StoredOption]:
    """Return a log's options.

    `only_changed` keeps only the options that were renamed or added late, and both sides of a
    merge.
    """
    changed = (
        "AND (name <> option_id OR len(former_names) > 0 OR available_from IS NOT NULL "
        "OR merged_into IS NOT NULL OR option_id IN (SELECT merged_into FROM options))"
    )
    source = f"options WHERE log_id = ? {changed if only_changed else ''} ORDER BY ALL"
    return sql.read_records(db, StoredOption, source, [log_id])


def save_option_descriptions(db: Db, log_id: int, options: Iterable[StoredOption]) -> None:
    """Add the options that the log lacks, and store every description that is not None."""
    rows = list(options)
    if not rows:
        return
    with (
        record_event(db, log_id, "options_described", RowSelection("options")),
        sql.stage_columns(db, sql.transpose_rows(rows, StoredOption._fields)),
    ):
        db.execute(
            "INSERT INTO options BY NAME "
            "SELECT * EXCLUDE (ordinal), $1 AS log_id, $2 AS added_at FROM staged "
            "ANTI JOIN (FROM options WHERE log_id = $1) USING (question, option_id)",
            [log_id, sql.utc_now()],
        )
        db.execute(
            "UPDATE options SET description = s.description FROM staged s "
            "WHERE log_id = ? AND options.question = s.question "
            "AND options.option_id = s.option_id AND s.description IS NOT NULL",
            [log_id],
        )


def read_salts(db: Db, states: Collection[str]) -> dict[str, str]:
    """Return the salt of each of these stored states."""
    by_id = {hash_content(state): state for state in states}
    with sql.stage_columns(db, {"state_id": list(by_id)}):
        rows = db.execute(
            "SELECT state_id, salt::TEXT FROM states SEMI JOIN staged USING (state_id)"
        )
        return {by_id[state_id]: salt for state_id, salt in rows.fetchall()}


def find_states_containing(db: Db, text: str, source: str = "states") -> list[str]:
    """Return the states that contain `text`. `source` is SQL that can narrow the table."""
    return sql.fetch_column(db, f"SELECT content FROM {source} WHERE contains(content, ?)", [text])
