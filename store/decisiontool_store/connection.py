"""The one way to open the store: under the workspace's lock, for one short transaction.

DuckDB lets two processes share a file only while both read, and fails rather than waits. The lock
file makes them queue. Hold a transaction only for SQL: never while reading stdin, writing stdout
or running a model, or `a | b` deadlocks.
"""

import errno
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

import duckdb
from filelock import FileLock, Timeout

from decisiontool_store import migrate
from decisiontool_store.errors import StoreError

Db: TypeAlias = duckdb.DuckDBPyConnection

DATABASE = "store.duckdb"
LOCK = "store.lock"
LOCK_WAIT_SECONDS = 600


@contextmanager
def transaction(workspace: Path, *, write: bool = False) -> Iterator[Db]:
    """Commit if the block ends normally, and change nothing otherwise.

    A workspace that doesn't exist reads as empty, and is created by the first write.
    """
    path = workspace / DATABASE
    try:
        if workspace.exists() and not workspace.is_dir():
            raise StoreError(f"The workspace {workspace} is a file. Name a folder.")
        if not write and not path.exists():
            with _connect(":memory:") as db:
                migrate.upgrade(db, migrate.bundled())
                yield db
            return
        workspace.mkdir(parents=True, exist_ok=True)
        with FileLock(workspace / LOCK, timeout=LOCK_WAIT_SECONDS), _open(path, write) as db:
            db.begin()
            yield db
            db.commit()
    except Timeout as error:
        raise StoreError(
            f"Another process has held {workspace / LOCK} for {LOCK_WAIT_SECONDS} s. "
            "Let it finish or stop it, then try again."
        ) from error
    except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException, OSError) as e:
        raise StoreError(_explain(path, e)) from e


def _explain(path: Path, error: Exception) -> str:
    text = str(error).splitlines()[0]
    if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in text:
        return f"The disk that holds {path} is full. Free some space and run the command again."
    if "lock" in text.lower() and isinstance(error, duckdb.IOException):
        return f"Another program has {path} open. Close it, then try again. ({text})"
    return f"Can't use the store {path}: {text}"


def _connect(target: str, read_only: bool = False) -> Db:
    # Left on, DuckDB downloads extensions by itself, and draws progress bars on stdout.
    db = duckdb.connect(
        target, read_only=read_only, config={"autoinstall_known_extensions": "false"}
    )
    db.execute("SET enable_progress_bar = false")
    return db


@contextmanager
def _open(path: Path, write: bool) -> Iterator[Db]:
    migrations = migrate.bundled()
    if not path.exists():
        _create(path, migrations)
    if not write:
        with _connect(str(path), read_only=True) as db:
            if migrate.is_current(db, migrations):
                yield db
                return
    with _connect(str(path)) as db:
        migrate.upgrade(db, migrations)
        yield db


def _create(path: Path, migrations: Sequence[str]) -> None:
    """Build beside the final name: a file killed before its header is written never opens."""
    draft = path.with_name("new.duckdb")
    for leftover in (draft, draft.with_name(draft.name + ".wal")):
        leftover.unlink(missing_ok=True)
    with _connect(str(draft)) as db:
        migrate.upgrade(db, migrations)
        db.execute("CHECKPOINT")
    draft.replace(path)


def now() -> datetime:
    """UTC without a zone, as the store keeps times."""
    return datetime.now(UTC).replace(tzinfo=None)


def scalar(db: Db, sql: str, parameters: Sequence[object] = ()) -> Any:
    """The first column of the first row, or None."""
    rows = db.execute(sql, parameters).fetchall()
    return rows[0][0] if rows else None


def insert_row(db: Db, table: str, values: Mapping[str, object]) -> None:
    marks = ", ".join("?" * len(values))
    db.execute(f"INSERT INTO {table} ({', '.join(values)}) VALUES ({marks})", list(values.values()))


@contextmanager
def staged(db: Db, columns: Mapping[str, Sequence[Any]]) -> Iterator[None]:
    """Offer columns to SQL as the view `staged`, with each row's index in `ordinal`.

    One statement over Arrow columns is about twenty times as fast as `executemany`.
    """
    import pyarrow as pa  # Only writers pay for this import.

    table = pa.table(dict(columns))
    db.register("staged", table.append_column("ordinal", pa.array(range(len(table)), pa.int64())))
    yield
    db.unregister("staged")


def transposed(rows: Sequence[tuple[Any, ...]], names: Sequence[str]) -> dict[str, list[Any]]:
    return {name: [row[i] for row in rows] for i, name in enumerate(names)}
