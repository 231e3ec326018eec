"""Which head is live in a log, and under which policy. Both histories are append-only."""

from typing import NamedTuple

from decisiontool_store.sql import Db, insert_row, now, scalar

FIRST_POLICY = 1


class Promotion(NamedTuple):
    number: int
    run_id: str | None
    """None for the untrained head."""


def standing(db: Db, log_id: int) -> list[Promotion]:
    """The promotions that no rollback has undone, oldest first. The last one is live."""
    rows = db.execute(
        "SELECT number, run_id, restores FROM promotions WHERE log_id = ? ORDER BY number", [log_id]
    ).fetchall()
    stack: list[Promotion] = []
    for number, run_id, restores in rows:
        if restores is None:
            stack.append(Promotion(number, run_id))
        else:
            stack = [each for each in stack if each.number <= restores]
    return stack


def live_id(db: Db, log_id: int) -> str | None:
    stack = standing(db, log_id)
    return stack[-1].run_id if stack else None


def add(
    db: Db, log_id: int, run_id: str | None, author: str, reason: str, restores: int | None = None
) -> None:
    number = scalar(db, "SELECT count(*) + 1 FROM promotions WHERE log_id = ?", [log_id])
    row = {
        "log_id": log_id,
        "number": number,
        "run_id": run_id,
        "policy_version": ensure_policy(db, log_id, author),
        "restores": restores,
    }
    insert_row(db, "promotions", row | {"author": author, "reason": reason, "created_at": now()})


def policy_version(db: Db, log_id: int) -> int | None:
    """The live policy, or None before the log's first decision or promotion."""
    found = scalar(
        db,
        "SELECT coalesce("
        "(SELECT arg_max(policy_version, number) FROM promotions WHERE log_id = $1), "
        "(SELECT min(version) FROM policies WHERE log_id = $1))",
        [log_id],
    )
    return None if found is None else int(found)


def ensure_policy(db: Db, log_id: int, author: str) -> int:
    """The live policy. A log's first has no rules, so it always acts."""
    if (version := policy_version(db, log_id)) is not None:
        return version
    row = {"log_id": log_id, "version": FIRST_POLICY, "name": "normal", "rules": "{}"}
    about = {"evidence": "{}", "author": author, "reason": "Always act.", "created_at": now()}
    insert_row(db, "policies", row | about)
    return FIRST_POLICY
