"""Small helpers for the modules that speak SQL."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice
from operator import itemgetter
from typing import Any, TypeAlias

import duckdb

Db: TypeAlias = duckdb.DuckDBPyConnection
ColumnBlock: TypeAlias = dict[str, list[Any]]

ROWS_PER_STATEMENT = 200_000
"""Bulk writes go in parts of this size, within one transaction, to bound their memory."""


def utc_now() -> datetime:
    """UTC without a zone, as the store keeps times."""
    return datetime.now(UTC).replace(tzinfo=None)


def fetch_scalar(db: Db, sql: str, parameters: Sequence[object] = ()) -> Any:
    """The first column of the first row, or None."""
    rows = db.execute(sql, parameters).fetchall()
    return rows[0][0] if rows else None


def read_high_water_mark(db: Db, table: str, column: str) -> int:
    """The highest number that the column ever held. Runs refer to these, so none is used twice."""
    return int(
        fetch_scalar(
            db,
            f"SELECT greatest(0, (SELECT max({column}) FROM {table}), "
            "(SELECT value::BIGINT FROM workspace WHERE key = ?))",
            [f"highest_{column}"],
        )
    )


def save_high_water_mark(db: Db, table: str, column: str) -> None:
    """Call before deleting rows."""
    values = [f"highest_{column}", str(read_high_water_mark(db, table, column))]
    db.execute("INSERT OR REPLACE INTO workspace VALUES (?, ?)", values)


def insert_row(db: Db, table: str, values: Mapping[str, object]) -> None:
    marks = ", ".join("?" * len(values))
    db.execute(f"INSERT INTO {table} ({', '.join(values)}) VALUES ({marks})", list(values.values()))


@contextmanager
def stage_columns(db: Db, columns: Mapping[str, Sequence[Any]]) -> Iterator[None]:
    """Offer columns to SQL as the view `staged`, with each row's index in `ordinal`.

    One statement over Arrow columns is about twenty times as fast as `executemany`.
    """
    # Only writers pay for these imports.
    import numpy as np
    import pyarrow as pa

    table = pa.table(dict(columns))
    db.register("staged", table.append_column("ordinal", pa.array(np.arange(len(table)))))
    yield
    db.unregister("staged")


def convert_arrow_columns(tables: Sequence[Any]) -> dict[str, Any]:
    """Arrow tables' columns, joined. Numbers and booleans become NumPy arrays, with NaN for null;
    lists of numbers one array, end to end; and texts lists. Arrow's own way would import pandas."""
    import numpy as np
    import pyarrow as pa

    def plain(column: Any) -> Any:
        if pa.types.is_string(column.type):
            return column.to_pylist()
        if pa.types.is_list(column.type):
            column = column.flatten()
        if column.null_count or pa.types.is_boolean(column.type) or not len(column):
            return np.array(column.to_pylist(), dtype=np.float64)
        return np.from_dlpack(column)

    table = pa.concat_tables(tables)
    return {name: plain(table[name].combine_chunks()) for name in table.column_names}


def transpose_rows(rows: Sequence[tuple[Any, ...]], names: Sequence[str]) -> ColumnBlock:
    return {name: list(map(itemgetter(i), rows)) for i, name in enumerate(names)}


def iter_blocks(rows: Iterable[tuple[Any, ...]], names: Sequence[str]) -> Iterator[ColumnBlock]:
    """Rows as blocks of columns."""
    remaining = iter(rows)
    while part := list(islice(remaining, ROWS_PER_STATEMENT)):
        yield transpose_rows(part, names)


def drop_duplicates(
    columns: ColumnBlock, key: Sequence[str], *, keep_last: bool = False
) -> ColumnBlock:
    """`key` must include `id`, by which the usual case, with no repeats, is told quickly."""
    size = len(columns["id"])
    if len(set(columns["id"])) == size:
        return columns
    keys = list(zip(*(columns[name] for name in key), strict=True))
    kept = sorted({keys[i]: i for i in range(size)[:: 1 if keep_last else -1]}.values())
    return {name: [column[i] for i in kept] for name, column in columns.items()}
