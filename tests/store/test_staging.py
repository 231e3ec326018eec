import subprocess
import sys
from datetime import datetime
from math import inf, nan

import duckdb
import numpy as np
import pytest

from decisiontool_store.sql import fetch_column, stage_columns


def bury(value, filler):
    """Returns a long column in which a sample is unlikely to find the value."""
    return [filler] * 5001 + [value] + [filler] * 5000


@pytest.mark.parametrize(
    "values",
    [
        [],
        [None, None],
        ["1e3", "", None, "é😀\0", "2020-01-01"],
        [True, None, False],
        [0, None, 2**62 + 1],
        [0.1, nan, None, -inf, 5e-324],
        [datetime(2026, 1, 2, 3, 4, 5, 6), None],
        [[0.1, nan, -inf], None, []],
        [[], ["a", 'b"\\é'], None],
        bury("text", None),
        bury(datetime(2026, 1, 2), None),
        bury([0.5], None),
        bury([0.5], []),
        bury(["a"], []),
        bury(2**40, 1),
    ],
    ids=lambda values: ascii(values[len(values) // 2 :][:1]),
)
def test_values_come_back_unchanged(values):
    with duckdb.connect() as db, stage_columns(db, {"x": values}):
        found = fetch_column(db, "SELECT x FROM staged ORDER BY ordinal")
    assert list(map(repr, found)) == list(map(repr, values))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (bury(0.5, 1), bury(0.5, 1.0)),
        (bury([0.5], [1]), bury([0.5], [1.0])),
        ([np.int64(3), None], [3, None]),
        ([np.True_, None], [True, None]),
        (np.array([0.5, 1, nan, 2], np.float32)[::2], [0.5, nan]),
        (list(np.array([[0.5, 2], [nan, 3]], np.float32).T), [[0.5, nan], [2.0, 3.0]]),
    ],
    ids=range(6),
)
def test_numbers_of_other_types_keep_their_value(values, expected):
    with duckdb.connect() as db, stage_columns(db, {"x": values}):
        found = fetch_column(db, "SELECT x FROM staged ORDER BY ordinal")
    assert list(map(repr, found)) == list(map(repr, expected))


def test_staging_imports_neither_pandas_nor_arrow():
    program = """
import datetime, sys, duckdb
from decisiontool_store.sql import stage_columns
db = duckdb.connect()
with stage_columns(db, {"a": ["x"], "b": [[0.5]], "c": [None], "d": [datetime.datetime.now()]}):
    db.execute("FROM staged").fetchall()
print(*{"pandas", "pyarrow"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
