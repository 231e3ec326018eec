"""Stores a log's policies. Each version is written once and never changed."""

import hashlib
import json
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

from decisiontool_store.audit.events import record_event
from decisiontool_store.audit.tables import RowSelection
from decisiontool_store.sql import Db, fetch_scalar, insert_record, read_records, utc_now


@dataclass(frozen=True)
class Policy:
    version: int
    name: str
    run_id: str | None
    """The only head that may act under this policy, or None if any head may."""
    rules: str
    """The rules as JSON. `evidence` is JSON too."""
    evidence: str
    author: str
    reason: str
    created_at: datetime | None = None

    @cached_property
    def sha256(self) -> str:
        """The hash that each audit record holds.

        Version 1 is in use before it is stored, so its hash leaves out the author and the time.
        """
        parts = [self.version, self.name, self.run_id, self.rules, self.evidence, self.reason]
        if self.version > 1:
            parts += [self.author, str(self.created_at)]
        return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()


INITIAL_POLICY = Policy(1, "normal", None, "{}", "{}", "", "No rules.")


def read_by_version(db: Db, log_id: int | None) -> dict[int, Policy]:
    """Return a log's policies by version. Version 1 is included even if it isn't stored yet."""
    stored = read_records(db, Policy, "policies WHERE log_id = ? ORDER BY version", [log_id])
    return {policy.version: policy for policy in stored or [INITIAL_POLICY]}


def has_stored(db: Db, log_id: int) -> bool:
    return bool(fetch_scalar(db, "SELECT count(*) FROM policies WHERE log_id = ?", [log_id]))


def ensure_initial(db: Db, log_id: int, author: str) -> None:
    if not has_stored(db, log_id):
        _insert(db, log_id, replace(INITIAL_POLICY, author=author))


def add(db: Db, log_id: int, draft: Policy) -> Policy:
    """Store a policy under the next version number, and return it."""
    ensure_initial(db, log_id, draft.author)
    version = fetch_scalar(db, "SELECT max(version) + 1 FROM policies WHERE log_id = ?", [log_id])
    return _insert(db, log_id, replace(draft, version=version))


def _insert(db: Db, log_id: int, policy: Policy) -> Policy:
    policy = replace(policy, created_at=utc_now())
    rows = RowSelection("policies", "version = ?", [policy.version])
    with record_event(db, log_id, "policy_added", rows) as details:
        insert_record(db, "policies", policy, log_id=log_id)
        details.update(version=policy.version, run_id=policy.run_id, sha256=policy.sha256)
    return policy
