"""Adding decisions to their log and its hash chain.

A link's hash is the SHA-256 of the JSON list of its CHAINED columns, with no spaces and only ASCII,
so it covers the hash before it. The list ends with the suggestion, if the link has one. A state and
its fields enter only as a salted digest, which says nothing once the state and its salt are erased.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from decisiontool_store import content, interactions
from decisiontool_store.content import StoredQuestion
from decisiontool_store.inbox import InboxDecision, InboxField
from decisiontool_store.sql import Db, stage_columns

HASHED_COLUMNS = (
    *("link", "token", "id", "question", "label", "question_id", "state_digest"),
    *("run_id", "weights_sha256", "policy_version", "probabilities", "confidence", "threshold"),
    *("rule", "route", "action", "propensity", "auxiliary", "decided_at", "previous_hash"),
    *("policy_sha256", "tbd"),
)
STORED_COLUMNS = (*HASHED_COLUMNS, "suggestion", "hash")
GENESIS_HASH = "0" * 64


def _present(db: Db, table: str, column: str, log_id: int, values: Sequence[str]) -> set[str]:
    with stage_columns(db, {column: values}):
        rows = db.execute(
            f"SELECT {column} FROM staged "
            f"SEMI JOIN (FROM {table} WHERE log_id = ?) USING ({column})",
            [log_id],
        ).fetchall()
    return {value for (value,) in rows}


def append(db: Db, log_id: int, decisions: list[InboxDecision]) -> None:
    """Those that the chain has already are left out."""
    if not decisions:
        return
    drained = _present(db, "audit", "token", log_id, [d.token for d in decisions])
    decisions = [decision for decision in decisions if decision.token not in drained]
    if not decisions:
        return
    # An import can take an id between `decide`'s check and now. Both are kept, and told apart.
    taken = _present(db, "interactions", "id", log_id, [d.id for d in decisions])
    for place, decision in enumerate(decisions):
        if decision.id in taken:
            decisions[place] = replace(decision, id=f"{decision.id}~{decision.token}")
        taken.add(decision.id)
    rows = [(d, field, field.stored_question) for d in decisions for field in d.fields]
    interactions.append(db, log_id, (_interaction(*row) for row in rows))
    _chain(db, log_id, rows)


def _interaction(
    decision: InboxDecision, field: InboxField, asked: StoredQuestion
) -> interactions.NewInteraction:
    return interactions.NewInteraction(
        *(decision.id, field.question, field.label, asked, decision.state),
        action=field.action,
        propensity=field.propensity,
        recommendation=field.recommendation,
        route=field.route,
        run_id=decision.run_id,
        time=datetime.fromisoformat(decision.time),
        group_id=decision.group_id,
        subject=decision.subject,
        meta=decision.meta,
        suggestion=field.suggestion,
    )


def _chain(
    db: Db, log_id: int, rows: Sequence[tuple[InboxDecision, InboxField, StoredQuestion]]
) -> None:
    salts = content.read_salts(db, {decision.state for decision, _, _ in rows})
    link, previous = read_last_link(db, log_id)
    columns: dict[str, list[Any]] = {name: [] for name in STORED_COLUMNS}
    for decision, field, asked in rows:
        link += 1
        values = vars(decision) | vars(field)
        values |= {
            "link": link,
            "question_id": asked.question_id,
            "state_digest": _sha256(salts[decision.state] + decision.state),
            "decided_at": decision.time,
            "previous_hash": previous,
        }
        values["hash"] = previous = hash_link(values)
        for name, column in columns.items():
            column.append(values[name])
    with stage_columns(db, columns):
        db.execute(
            "INSERT INTO audit BY NAME SELECT * EXCLUDE (ordinal), ? AS log_id FROM staged",
            [log_id],
        )


def read_last_link(db: Db, log_id: int) -> tuple[int, str]:
    """Its number and its hash."""
    query = "SELECT link, hash FROM audit WHERE log_id = ? ORDER BY link DESC LIMIT 1"
    rows = db.execute(query, [log_id]).fetchall()
    return (rows[0][0], rows[0][1]) if rows else (0, GENESIS_HASH)


def hash_link(link: Mapping[str, Any]) -> str:
    # A link from a store of format 2 has neither of the last two.
    names: Sequence[str] = (
        HASHED_COLUMNS if link["policy_sha256"] is not None else HASHED_COLUMNS[:-2]
    )
    if link.get("suggestion") is not None:
        names = (*names, "suggestion")
    return _sha256(json.dumps([link[name] for name in names], separators=(",", ":")))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
