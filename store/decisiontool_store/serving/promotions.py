"""Which head is live in a log, and under which policy. The history is append-only."""

import secrets
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from decisiontool_store.serving import policies
from decisiontool_store.sql import Db, fetch_scalar, insert_row, utc_now

_STAMP = "live.stamp"


class Promotion(NamedTuple):
    """A switch of the head, of the policy, or of both."""

    number: int
    run_id: str | None
    """None for the untrained head."""
    policy_version: int
    restores: int | None = None
    """For a rollback, the number of the switch that it returns to."""
    author: str = ""
    reason: str = ""
    created_at: datetime | None = None


INITIAL_PROMOTION = Promotion(0, None, policies.INITIAL_POLICY.version)


def read_history(db: Db, log_id: int | None) -> list[Promotion]:
    query = (
        f"SELECT {', '.join(Promotion._fields)} FROM promotions WHERE log_id = ? ORDER BY number"
    )
    return [Promotion(*row) for row in db.execute(query, [log_id]).fetchall()]


def list_in_effect(db: Db, log_id: int | None) -> list[Promotion]:
    """The switches that no rollback has undone, from ORIGINAL on. The last one is live."""
    stack = [INITIAL_PROMOTION]
    for each in read_history(db, log_id):
        if each.restores is None:
            stack.append(each)
        else:
            stack = [earlier for earlier in stack if earlier.number <= each.restores]
    return stack


def get_live_run_id(db: Db, log_id: int) -> str | None:
    return list_in_effect(db, log_id)[-1].run_id


def get_live_policy(db: Db, log_id: int | None) -> policies.Policy:
    return policies.read_by_version(db, log_id)[list_in_effect(db, log_id)[-1].policy_version]


def add(db: Db, workspace: Path, log_id: int, switch: Promotion) -> None:
    policies.ensure_initial(db, log_id, switch.author)
    number = fetch_scalar(db, "SELECT count(*) + 1 FROM promotions WHERE log_id = ?", [log_id])
    row = switch._replace(number=number, created_at=utc_now())._asdict()
    insert_row(db, "promotions", row | {"log_id": log_id})
    update_change_stamp(workspace)


def update_change_stamp(workspace: Path) -> None:
    """Call it under the lock: whoever sees the stamp and then takes the lock sees the change."""
    (workspace / _STAMP).write_text(secrets.token_hex(8), encoding="ascii")


def read_change_stamp(workspace: Path) -> bytes:
    """Changes with every switch and every change of options, and can be read without the lock."""
    try:
        return (workspace / _STAMP).read_bytes()
    except FileNotFoundError:
        return b""
