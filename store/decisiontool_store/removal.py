"""Removes runs and logs, with the rows that only they refer to."""

from collections.abc import Collection

from decisiontool_store.sql import Db, save_high_water_mark
from decisiontool_store.tracking import evaluations

_LOG_TABLES = (
    "interactions outcomes options gold tombstones policies promotions audit reviews review_frames "
    "review_rows risk_tests logs"
)


def remove_runs(db: Db, run_ids: Collection[str]) -> None:
    """Delete runs and their results. Audit records keep each run's id and weights hash."""
    for run_id in run_ids:
        evaluations.remove(db, run_id=run_id)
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
    evaluations.remove(db, log_id=log_id)
    for table in _LOG_TABLES.split():
        db.execute(f"DELETE FROM {table} WHERE log_id = ?", [log_id])
    remove_runs(db, run_ids)


def remove_unused(db: Db) -> None:
    """Delete the states and questions that no row refers to."""
    users = ("interactions", "gold", "results")
    for table, key, more in (("states", "state_id", ()), ("questions", "question_id", ("audit",))):
        unused = " EXCEPT ".join(f"SELECT {key} FROM {user}" for user in (table, *users, *more))
        db.execute(f"DELETE FROM {table} WHERE {key} IN ({unused})")
