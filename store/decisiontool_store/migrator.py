"""Numbered migrations. A store's format version is the number of the last one applied."""

from collections.abc import Sequence
from importlib import resources

import duckdb

from decisiontool_store.errors import StoreError


def load_migrations() -> list[str]:
    """The SQL of migrations 1, 2, ... in order."""
    folder = resources.files("decisiontool_store") / "migrations"
    files = sorted((f for f in folder.iterdir() if f.name.endswith(".sql")), key=lambda f: f.name)
    if [int(f.name[:4]) for f in files] != list(range(1, len(files) + 1)):
        raise StoreError("This installation's migrations are incomplete. Reinstall decisiontool.")
    return [f.read_text(encoding="utf-8") for f in files]


def read_format_version(db: duckdb.DuckDBPyConnection) -> int:
    try:
        return int(db.execute("SELECT coalesce(max(number), 0) FROM migrations").fetchall()[0][0])
    except duckdb.CatalogException:
        return 0


def is_current(db: duckdb.DuckDBPyConnection, migrations: Sequence[str]) -> bool:
    """Whether nothing is left to apply. A store from a newer release is refused."""
    found = read_format_version(db)
    if found > len(migrations):
        raise StoreError(
            f"This workspace has format {found}, and this decisiontool reads up to "
            f"{len(migrations)}. Upgrade decisiontool; the workspace is unchanged."
        )
    return found == len(migrations)


def upgrade(db: duckdb.DuckDBPyConnection, migrations: Sequence[str]) -> None:
    """Apply what is missing, one transaction each, so that a failure leaves a whole format."""
    if is_current(db, migrations):
        return
    for number in range(read_format_version(db) + 1, len(migrations) + 1):
        db.begin()
        try:
            db.execute(
                "CREATE TABLE IF NOT EXISTS migrations "
                "(number INTEGER PRIMARY KEY, applied_at TIMESTAMP NOT NULL)"
            )
            db.execute(migrations[number - 1])
            db.execute("INSERT INTO migrations VALUES (?, timezone('UTC', now()))", [number])
        except BaseException:
            db.rollback()
            raise
        db.commit()
