"""Applies the numbered migrations. A store's format version is the last number applied."""

from collections.abc import Sequence
from functools import cache
from importlib import resources

import duckdb

from decisiontool_store.audit.events import record_baselines
from decisiontool_store.errors import StoreError
from decisiontool_store.sql import Db, fetch_scalar


@cache
def load_migrations() -> Sequence[str]:
    """Return the SQL of migrations 1, 2, ... in order."""
    folder = resources.files("decisiontool_store") / "migrations"
    files = sorted((f for f in folder.iterdir() if f.name.endswith(".sql")), key=lambda f: f.name)
    if [int(f.name[:4]) for f in files] != list(range(1, len(files) + 1)):
        raise StoreError("This installation's migrations are incomplete. Reinstall decisiontool.")
    return tuple(f.read_text(encoding="utf-8") for f in files)


def read_format_version(db: Db) -> int:
    try:
        return int(fetch_scalar(db, "SELECT coalesce(max(number), 0) FROM migrations"))
    except duckdb.CatalogException:
        return 0


def list_pending(db: Db, migrations: Sequence[str]) -> range:
    """Return the numbers of the migrations that the store lacks. Refuse a newer store."""
    version = read_format_version(db)
    if version > len(migrations):
        raise StoreError(
            f"This workspace has format {version}, and this decisiontool reads up to "
            f"{len(migrations)}. Upgrade decisiontool; the workspace is unchanged."
        )
    return range(version + 1, len(migrations) + 1)


def upgrade(db: Db, migrations: Sequence[str]) -> None:
    """Apply each pending migration in its own transaction, so a failure leaves a valid format."""
    for number in list_pending(db, migrations):
        db.begin()
        try:
            db.execute(
                "CREATE TABLE IF NOT EXISTS migrations "
                "(number INTEGER PRIMARY KEY, applied_at TIMESTAMP NOT NULL)"
            )
            db.execute(migrations[number - 1])
            db.execute("INSERT INTO migrations VALUES (?, timezone('UTC', now()))", [number])
            if number == len(load_migrations()):  # The digests need the newest schema.
                record_baselines(db)
        except BaseException:
            db.rollback()
            raise
        db.commit()
