"""Where decisions and outcomes are made durable without the store's lock, until they move in."""

import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from decisiontool_store.content import StoredQuestion
from decisiontool_store.errors import StoreError
from decisiontool_store.sqlite_files import connect, translate_errors

INBOX_FILE = "inbox.sqlite"
MAX_RECEIPTS = 100_000
"""Retries come soon, and a reply can take kilobytes."""

_QUIET_SECONDS = 5
_CHARACTERS_AT_ONCE = 64 << 20

_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (
    number INTEGER PRIMARY KEY AUTOINCREMENT, log_id INTEGER NOT NULL, decision TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS entries_by_id ON entries (json_extract(decision, '$.id'));
CREATE TABLE IF NOT EXISTS receipts (
    number INTEGER PRIMARY KEY AUTOINCREMENT, log_id INTEGER NOT NULL, id TEXT NOT NULL,
    digest TEXT NOT NULL, reply TEXT NOT NULL, UNIQUE (log_id, id)
);
CREATE TABLE IF NOT EXISTS removed_logs (log_id INTEGER PRIMARY KEY);
"""


@dataclass(frozen=True)
class InboxField:
    """Options are given by id. `asked` holds the arguments of a StoredQuestion."""

    question: str
    label: str
    asked: tuple[str, str, Sequence[str], str]
    probabilities: list[float]
    confidence: float
    recommendation: str
    rule: str
    route: str
    action: str | None
    propensity: float | None
    threshold: float | None = None
    tbd: float | None = None
    suggestion: str | None = None

    @property
    def stored_question(self) -> StoredQuestion:
        kind, instructions, option_ids, descriptions = self.asked
        return _shared(kind, instructions, tuple(option_ids), descriptions)


# Most decisions repeat a question, which then works out its id only once.
_shared = lru_cache(maxsize=64)(StoredQuestion)


@dataclass(frozen=True)
class InboxDecision:
    """`state`, `meta` and `auxiliary` are JSON, and `time` is ISO 8601 in UTC with no zone."""

    token: str
    id: str
    state: str
    time: str
    run_id: str
    weights_sha256: str
    policy_version: int
    fields: list[InboxField]
    group_id: str | None = None
    subject: str | None = None
    meta: str | None = None
    policy_sha256: str | None = None
    auxiliary: str = "{}"


@dataclass(frozen=True)
class InboxOutcome:
    """An outcome as its sender wrote it. `time` is as for a decision."""

    id: str
    question: str
    label: str
    outcome: bool | None
    correction: str | None
    action: str | None
    time: str


InboxEntry = InboxDecision | InboxOutcome


class Receipt(NamedTuple):
    """The reply under an id that a caller chose, kept so that a retry gets the same."""

    digest: str
    reply: Any


_UNREPEATABLE_RECEIPT = Receipt("", None)
"""For an id that is taken, and whose reply can't be given again. No request has its digest."""


@contextmanager
def _opened(workspace: Path) -> Iterator[sqlite3.Connection]:
    path = workspace / INBOX_FILE
    advice = "It holds decisions that aren't in the store yet, so don't delete it."
    with translate_errors(path, advice), closing(connect(path)) as db:
        db.isolation_level = None
        # SQLite's rollback journal, not WAL: it needs no shared memory, which a full disk can't
        # give, and processes that create the file at once simply wait for each other.
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = ON")
        db.executescript(_SCHEMA)
        yield db


@contextmanager
def _adding(workspace: Path, log_id: int) -> Iterator[sqlite3.Connection]:
    with _opened(workspace) as db:
        db.execute("BEGIN IMMEDIATE")
        if db.execute("SELECT 1 FROM removed_logs WHERE log_id = ?", (log_id,)).fetchone():
            raise StoreError("The log has been removed, so nothing more can be decided into it.")
        yield db
        db.execute("COMMIT")


def _add(db: sqlite3.Connection, log_id: int, entry: InboxEntry) -> None:
    values = (log_id, to_json(_compact(entry)).decode())
    db.execute("INSERT INTO entries (log_id, decision) VALUES (?, ?)", values)


def _compact(entry: InboxEntry) -> Any:
    """A field that asks what the one before it does, as each label's does, leaves that out."""
    if isinstance(entry, InboxOutcome) or len(entry.fields) == 1:
        return entry
    fields = [vars(entry.fields[0])] + [
        vars(field) | ({"asked": None} if field.asked == before.asked else {})
        for before, field in pairwise(entry.fields)
    ]
    return vars(entry) | {"fields": fields}


def append_decisions(
    workspace: Path, log_id: int, entries: Sequence[tuple[InboxDecision, Receipt | None]]
) -> list[Receipt | None]:
    """Make decisions durable. One whose id has a receipt is left out, and gets that receipt."""
    earlier: list[Receipt | None] = []
    with _adding(workspace, log_id) as db:
        for decision, receipt in entries:
            known = receipt and (_receipt(db, log_id, decision.id) or _waits(db, log_id, decision))
            earlier.append(known)
            if known:
                continue
            if receipt:
                values = (log_id, decision.id, receipt.digest, to_json(receipt.reply).decode())
                db.execute("INSERT INTO receipts VALUES (NULL, ?, ?, ?, ?)", values)
            _add(db, log_id, decision)
        db.execute(
            "DELETE FROM receipts WHERE number <= (SELECT max(number) FROM receipts) - ?",
            (MAX_RECEIPTS,),
        )
    return earlier


def append_outcomes(workspace: Path, log_id: int, reports: Sequence[InboxOutcome]) -> None:
    """Make outcomes durable."""
    with _adding(workspace, log_id) as db:
        for each in reports:
            _add(db, log_id, each)


def _receipt(db: sqlite3.Connection, log_id: int, record_id: str) -> Receipt | None:
    query = "SELECT digest, reply FROM receipts WHERE log_id = ? AND id = ?"
    row = db.execute(query, (log_id, record_id)).fetchone()
    return None if row is None else Receipt(row[0], from_json(row[1]))


def _waits(db: sqlite3.Connection, log_id: int, decision: InboxDecision) -> Receipt | None:
    """An id that we made up has no receipt, and nobody else knows of it until it is moved in."""
    query = (
        "SELECT 1 FROM entries WHERE json_extract(decision, '$.id') = ? AND log_id = ? "
        "AND json_type(decision, '$.fields') IS NOT NULL"
    )
    return _UNREPEATABLE_RECEIPT if db.execute(query, (decision.id, log_id)).fetchone() else None


def has_receipt(workspace: Path, log_id: int, record_id: str) -> bool:
    with _opened(workspace) as db:
        return _receipt(db, log_id, record_id) is not None


def read_last_number(workspace: Path) -> int:
    """The number of the last entry that waits, or 0."""
    if not (workspace / INBOX_FILE).exists():
        return 0
    with _opened(workspace) as db:
        return int(db.execute("SELECT coalesce(max(number), 0) FROM entries").fetchone()[0])


def read_oldest(workspace: Path, limit: int) -> list[tuple[int, int, InboxEntry]]:
    """Each with its number and its log's id. Of large ones, it gives fewer."""
    rows, size = [], 0
    with _opened(workspace) as db, closing(db.cursor()) as cursor:
        for row in cursor.execute("SELECT * FROM entries ORDER BY number LIMIT ?", (limit,)):
            rows.append(row)
            if (size := size + len(row[2])) > _CHARACTERS_AT_ONCE:
                break
    return [(number, log_id, _entry(text)) for number, log_id, text in rows]


def find_entries(workspace: Path, log_id: int, ids: Collection[str]) -> list[InboxEntry]:
    """The entries that wait under these ids, oldest first."""
    with _opened(workspace) as db:
        rows = db.execute(
            "SELECT decision FROM entries WHERE json_extract(decision, '$.id') "
            "IN (SELECT value FROM json_each(?)) AND log_id = ? ORDER BY number",
            (to_json(list(ids)).decode(), log_id),
        ).fetchall()
    return [_entry(text) for (text,) in rows]


def _entry(text: str) -> InboxEntry:
    values = from_json(text)
    if "fields" not in values:
        return InboxOutcome(**values)
    asked = None
    for field in values["fields"]:
        field["asked"] = asked = field["asked"] or asked
        field.pop("auxiliary", None)  # Format 2 kept an empty one there.
    values["fields"] = [InboxField(**field) for field in values["fields"]]
    return InboxDecision(**values)


def discard(workspace: Path, through: int) -> None:
    with _opened(workspace) as db:
        db.execute("DELETE FROM entries WHERE number <= ?", (through,))


def close_log(workspace: Path, log_id: int) -> None:
    """Drop a removed log's receipts, and stop any `decide` that is still writing to it."""
    with _opened(workspace) as db:
        db.execute("INSERT OR IGNORE INTO removed_logs VALUES (?)", (log_id,))
        db.execute("DELETE FROM receipts WHERE log_id = ?", (log_id,))


def clear_receipts(workspace: Path, decisions: Sequence[tuple[int, str]]) -> None:
    """Blank the receipts of these, each given by its log and its id. They stay, to refuse a retry
    that comes before its server has learned that the store has the id."""
    if decisions and (workspace / INBOX_FILE).exists():
        with _opened(workspace) as db:
            db.execute("BEGIN IMMEDIATE")
            query = "UPDATE receipts SET digest = '', reply = 'null' WHERE log_id = ? AND id = ?"
            db.executemany(query, decisions)
            db.execute("COMMIT")


def is_recently_written(workspace: Path) -> bool:
    """Whether it was written in the last few seconds."""
    path = workspace / INBOX_FILE
    return path.exists() and time.time() - path.stat().st_mtime < _QUIET_SECONDS


def count_entries(workspace: Path) -> int:
    if not (workspace / INBOX_FILE).exists():
        return 0
    with _opened(workspace) as db:
        return int(db.execute("SELECT count(*) FROM entries").fetchone()[0])
