"""Changes and counts a log's options. The rows that name an option are never rewritten."""

from datetime import datetime

from decisiontool_runtime.schema.stored_options import StoredOption
from decisiontool_store.audit.events import record_event
from decisiontool_store.audit.tables import OPTION_KEY_SQL, RowSelection
from decisiontool_store.row_filters import Scope
from decisiontool_store.sql import Db


def update(db: Db, log_id: int, option: StoredOption, **columns: object) -> None:
    assignments = ", ".join(f"{name} = ?" for name in columns)
    key = [option.question, option.option_id]
    rows = RowSelection("options", f"{OPTION_KEY_SQL} = ?", ["/".join(key)])
    with record_event(db, log_id, "option_changed", rows) as details:
        db.execute(
            f"UPDATE options SET {assignments} WHERE log_id = ? AND question = ? AND option_id = ?",
            [*columns.values(), log_id, *key],
        )
        details.update({name: value for name, value in columns.items() if name != "description"})


def set_available_from(db: Db, log_id: int, dates: dict[tuple[str, str], datetime]) -> None:
    """Store when each option became available. `dates` is keyed by question and option id."""
    for (question, key), time in dates.items():
        update(db, log_id, StoredOption(question, key, key, None), available_from=time)


def count_confirmations(db: Db, log_id: int, scope: Scope) -> dict[tuple[str, str], int]:
    """Count the rows on which each option or label is known to be right, by question and id."""
    query = """
        , confirmed AS (
            SELECT question, label, coalesce(correction, if(outcome, action, NULL)) AS answer
            FROM resolved
        )
        SELECT question, coalesce(merged_into, option_id), count(*)
        FROM (
            SELECT question, if(label = '', answer, label) AS option_id FROM confirmed
            WHERE if(label = '', answer IS NOT NULL, answer = 'true')
        )
        JOIN (FROM options WHERE log_id = $log) USING (question, option_id) GROUP BY ALL
    """
    return {(question, key): count for question, key, count in scope.fetch(db, log_id, query)}


def read_question_kinds(db: Db, log_id: int) -> dict[str, set[str]]:
    """Return the types that each question has been asked as, by question name."""
    rows = db.execute(
        "SELECT question, list(DISTINCT kind) FROM questions JOIN (SELECT DISTINCT question, "
        "question_id FROM interactions WHERE log_id = ?) USING (question_id) GROUP BY ALL",
        [log_id],
    ).fetchall()
    return {question: set(kinds) for question, kinds in rows}
