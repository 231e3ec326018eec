"""Small helpers for the modules that speak SQL."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

import duckdb

Db: TypeAlias = duckdb.DuckDBPyConnection
T = TypeVar("T")

ROWS_PER_STATEMENT = 200_000
"""Bulk writes go in parts of this size, within one transaction, to bound their memory."""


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
    return {name: list(map(itemgetter(i), rows)) for i, name in enumerate(names)}


def parts(rows: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(rows)
    while part := list(islice(remaining, ROWS_PER_STATEMENT)):
        yield part
