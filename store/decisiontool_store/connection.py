"""The one way to open the store: under the workspace's lock, for one short transaction.

DuckDB lets two processes share a file only while both read, and fails rather than waits. The lock
file makes them queue. Hold a transaction only for SQL: never while reading stdin, writing stdout
or running a model, or `a | b` deadlocks.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

import duckdb
from filelock import FileLock, Timeout

from decisiontool_store import deletion, inbox, migrator
from decisiontool_store.errors import StoreBusyError, StoreError, describe_disk_full
from decisiontool_store.serving import inbox_flush
from decisiontool_store.sql import Db

DATABASE_FILE = "store.duckdb"
LOCK_FILE = "store.lock"
LOCK_TIMEOUT_SECONDS = 600
_RESERVE_BYTES = 1 << 20


@contextmanager
def transaction(
    workspace: Path, *, write: bool = False, wait: float = LOCK_TIMEOUT_SECONDS, drain: bool = True
) -> Iterator[Db]:
    """Commit if the block ends normally, and change nothing otherwise.

    A workspace that doesn't exist reads as empty, and is created by the first write. Decisions
    that wait in the inbox are moved in first, so every reader sees all that were acknowledged.
    A reader that needs none of them can pass `drain=False`, and then works on a full disk too.
    """
    if not write and not (workspace / DATABASE_FILE).exists():
        with _connect(":memory:") as db:
            migrator.upgrade(db, migrator.load_migrations())
            yield db
        return
    with _locked(workspace, wait), _open(workspace, write, drain) as db:
        db.begin()
        yield db
        db.commit()


def flush_batch(workspace: Path, most: int, wait: float) -> bool:
    """Move in at most that many of the decisions that wait; say whether there were any."""
    if not inbox.read_last_number(workspace):
        return False
    import pyarrow

    pyarrow.array([""])  # Its first call imports much, which nobody should have to wait for.
    with _locked(workspace, wait), _open(workspace, write=True, drain=False) as db:
        inbox_flush.flush_inbox(db, workspace, through=0, at_once=most)
    return True


def get_change_token(workspace: Path, name: str = DATABASE_FILE) -> list[tuple[int, int]]:
    """Changes with every write to the store, and can be read without the lock."""
    files = sorted(workspace.glob(f"{name}*"))
    with suppress(FileNotFoundError):
        return [(info.st_mtime_ns, info.st_size) for info in (file.stat() for file in files)]
    return []


@contextmanager
def bulk_transaction(workspace: Path) -> Iterator[Db]:
    """A write that could fill the disk, and gives the space back if it does.

    DuckDB keeps a failed write's blocks until its next commit, which itself needs a little room.
    """
    try:
        with ExitStack() as stack:
            with suppress(OSError):
                reserve = stack.enter_context(TemporaryFile(dir=workspace, buffering=0))
                reserve.write(os.urandom(_RESERVE_BYTES))
            yield stack.enter_context(transaction(workspace, write=True))
    except StoreBusyError:
        raise
    except StoreError:
        with suppress(StoreError), transaction(workspace, write=True, drain=False) as db:
            db.execute("INSERT OR REPLACE INTO workspace VALUES ('last_failed_write', now()::TEXT)")
        raise


@contextmanager
def lock_for_backup(workspace: Path) -> Iterator[list[str]]:
    """Hold the lock while the database is closed and whole in its one file; give its run ids.

    Only then can the file be copied: committed rows may otherwise live in its `.wal` alone, and a
    process that opens the file itself silently drops DuckDB's own lock.
    """
    with _locked(workspace, LOCK_TIMEOUT_SECONDS):
        with _open(workspace, write=True) as db:
            run_ids = [run_id for (run_id,) in db.execute("SELECT run_id FROM runs").fetchall()]
            db.execute("CHECKPOINT")
        yield run_ids


def rewrite_database(workspace: Path) -> None:
    """Replace the database by a copy that holds nothing of what was deleted."""
    with _locked(workspace, LOCK_TIMEOUT_SECONDS):
        path, draft = workspace / DATABASE_FILE, _fresh_draft(workspace / DATABASE_FILE)
        try:
            with _open(workspace, write=True) as db:
                db.execute("CHECKPOINT")
                name = db.execute("SELECT current_database()").fetchall()[0][0]
                db.execute(
                    f"ATTACH '{_quoted(draft)}' AS fresh; COPY FROM DATABASE {name} TO fresh"
                )
                db.execute("USE fresh")
                deletion.clear_rewrite_pending(db)
                db.execute("CHECKPOINT fresh")
            shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            _fresh_draft(path)


def _quoted(path: Path) -> str:
    return str(path).replace("'", "''")


def _fresh_draft(path: Path) -> Path:
    draft = path.with_name("new.duckdb")
    for leftover in (draft, draft.with_name(draft.name + ".wal")):
        leftover.unlink(missing_ok=True)
    return draft


@contextmanager
def _locked(workspace: Path, wait: float) -> Iterator[None]:
    try:
        workspace.mkdir(parents=True, exist_ok=True)
        with FileLock(workspace / LOCK_FILE, timeout=wait):
            yield
    except Timeout as error:
        raise StoreBusyError(
            f"Another process has held {workspace / LOCK_FILE} for {wait:g} s. "
            "Let it finish or stop it, then try again."
        ) from error
    except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException, OSError) as e:
        raise StoreError(_explain(workspace / DATABASE_FILE, e)) from e


def _explain(path: Path, error: Exception) -> str:
    text = str(error).splitlines()[0]
    if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error):
        return describe_disk_full(getattr(error, "filename", None) or path)
    if "lock" in text.lower() and isinstance(error, duckdb.IOException):
        return f"Another program has {path} open. Close it, then try again. ({text})"
    return f"Can't use the store {path}: {text}"


def _connect(target: str, **settings: str) -> Db:
    # Left on, DuckDB downloads extensions by itself, and draws progress bars on stdout.
    db = duckdb.connect(target, config={"autoinstall_known_extensions": "false", **settings})
    db.execute("SET enable_progress_bar = false")
    return db


@cache
def _engine(process: int) -> Db:
    """One for each process, since its threads don't survive a fork. It holds no file open."""
    return _connect(":memory:", temp_directory="")


@contextmanager
def _read_only(path: Path) -> Iterator[Db]:
    """Attaching a file to a running engine takes 3 ms, and starting an engine on it 40."""
    name, literal = f"store_{secrets.token_hex(8)}", _quoted(path)
    engine = _engine(os.getpid())
    try:
        with engine.cursor() as db:
            db.execute("SET enable_progress_bar = false")
            db.execute(f"ATTACH '{literal}' AS {name} (TYPE duckdb, READ_ONLY); USE {name}")
            yield db
    finally:
        try:
            with engine.cursor() as db:
                db.execute(f"DETACH DATABASE IF EXISTS {name}")
        except duckdb.Error:
            # A damaged file can stop the whole engine. Closing it lets go of the file too.
            _engine.cache_clear()
            engine.close()


@contextmanager
def _open(workspace: Path, write: bool, drain: bool = True) -> Iterator[Db]:
    path, migrations = workspace / DATABASE_FILE, migrator.load_migrations()
    if not path.exists():
        _create(path, migrations)
    waiting = inbox.read_last_number(workspace) if drain else 0
    if not write and not waiting:
        with _read_only(path) as db:
            if migrator.is_current(db, migrations):
                yield db
                return
    with _connect(str(path)) as db:
        migrator.upgrade(db, migrations)
        if waiting:
            inbox_flush.flush_inbox(db, workspace, through=waiting)
        yield db


def _create(path: Path, migrations: Sequence[str]) -> None:
    """Build beside the final name: a file killed before its header is written never opens."""
    draft = _fresh_draft(path)
    with _connect(str(draft)) as db:
        migrator.upgrade(db, migrations)
        db.execute("CHECKPOINT")
    draft.replace(path)
