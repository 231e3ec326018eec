"""A log's policies. Each version is written once and never changed."""

import hashlib
import json
from dataclasses import dataclass, fields, replace
from datetime import datetime

from decisiontool_store.sql import Db, fetch_scalar, insert_row, utc_now


@dataclass(frozen=True)
class Policy:
    version: int
    name: str
    run_id: str | None
    """The only head that may act under it, if it belongs to one."""
    rules: str
    """JSON, like `evidence`."""
    evidence: str
    author: str
    reason: str
    created_at: datetime | None = None

    @property
    def sha256(self) -> str:
        """Each audit record holds it. The first policy is in use before anyone is its author."""
        parts = [self.version, self.name, self.run_id, self.rules, self.evidence, self.reason]
        parts += [self.author, str(self.created_at)] * (self.version > 1)
        return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()


INITIAL_POLICY = Policy(1, "normal", None, "{}", "{}", "", "No rules.")

_COLUMNS = ", ".join(column.name for column in fields(Policy))


def read_by_version(db: Db, log_id: int | None) -> dict[int, Policy]:
    """By version. The first is there even before anything has had to store it."""
    query = f"SELECT {_COLUMNS} FROM policies WHERE log_id = ? ORDER BY version"
    found = [Policy(*row) for row in db.execute(query, [log_id]).fetchall()]
    return {policy.version: policy for policy in found or [INITIAL_POLICY]}


def has_stored(db: Db, log_id: int) -> bool:
    return bool(fetch_scalar(db, "SELECT count(*) FROM policies WHERE log_id = ?", [log_id]))


def ensure_initial(db: Db, log_id: int, author: str) -> None:
    if not has_stored(db, log_id):
        _insert(db, log_id, replace(INITIAL_POLICY, author=author))


def add(db: Db, log_id: int, draft: Policy) -> Policy:
    """Store it under the next number."""
    ensure_initial(db, log_id, draft.author)
    version = fetch_scalar(db, "SELECT max(version) + 1 FROM policies WHERE log_id = ?", [log_id])
    return _insert(db, log_id, replace(draft, version=version))


def _insert(db: Db, log_id: int, policy: Policy) -> Policy:
    policy = replace(policy, created_at=utc_now())
    insert_row(db, "policies", vars(policy) | {"log_id": log_id})
    return policy
