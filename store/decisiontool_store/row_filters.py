"""Selects which of a log's interactions a command reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from decisiontool_store import outcomes
from decisiontool_store.sql import Db, fetch_column

ROW_TIME_SQL = "coalesce(time, received_at)"
"""A row's time, or the time at which it arrived if it has none."""

FILTER_COLUMNS = {
    "question": "question",
    "route": "route",
    "subject": "subject",
    "group": "group_id",
}
"""The keys of `where` that name a column. Any other key is looked up in `meta`."""


@dataclass(frozen=True)
class Scope:
    since: datetime | None = None
    until: datetime | None = None
    """Rows at exactly this time are left out."""
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The values to keep, by key."""
    settled_before: datetime | None = None
    seqs: tuple[int, int] | None = None
    """The first and the last seq to keep."""

    def build_condition(self) -> tuple[str, dict[str, Any]]:
        """Return an SQL condition on `interactions`, and its named parameters."""
        bounds = [
            ("since", self.since, f"{ROW_TIME_SQL} >= $since"),
            ("until", self.until, f"{ROW_TIME_SQL} < $until"),
            ("settled_before", self.settled_before, f"{ROW_TIME_SQL} < $settled_before"),
            ("seqs", self.seqs, "seq BETWEEN $seqs[1] AND $seqs[2]"),
        ]
        parameters: dict[str, Any] = {name: value for name, value, _ in bounds if value is not None}
        tests = [test for name, _, test in bounds if name in parameters]
        for i, (key, values) in enumerate(self.where.items()):
            if key in FILTER_COLUMNS:
                tests.append(f"list_contains($values{i}, {FILTER_COLUMNS[key]})")
                parameters[f"values{i}"] = list(values)
            else:
                tests.append(
                    f"list_contains($values{i}, lower(json_extract_string(meta, $key{i})))"
                )
                parameters[f"values{i}"] = [value.lower() for value in values]
                parameters[f"key{i}"] = _to_json_pointer(key)
        return " AND ".join(tests) or "true", parameters

    def fetch(self, db: Db, log_id: int, query: str, **parameters: object) -> list[Any]:
        """Run a query that continues RESOLVED_CTE, with only this scope's rows in `resolved`."""
        condition, bounds = self.build_condition()
        cte = outcomes.build_resolved_cte(condition) if bounds else outcomes.RESOLVED_CTE
        bound = outcomes.bind_log(db, log_id, **bounds, **parameters)
        return db.execute(cte + query, bound).fetchall()


WHOLE_LOG = Scope()


def split_meta_key(key: str) -> list[str]:
    """Split a key into its path inside `meta`.

    `customer.plan` is a nested key. `meta.group` is the key `group` of `meta`, not the column.
    """
    return key.removeprefix("meta.").split(".")


def _to_json_pointer(key: str) -> str:
    return "".join("/" + part.replace("~", "~0").replace("/", "~1") for part in split_meta_key(key))


def has_key(db: Db, log_id: int, key: str) -> bool:
    query = "FROM interactions WHERE log_id = ? AND json_exists(meta, ?) LIMIT 1"
    return key in FILTER_COLUMNS or bool(
        db.execute(query, [log_id, _to_json_pointer(key)]).fetchall()
    )


def list_meta_keys(db: Db, log_id: int) -> list[str]:
    """Return the top-level keys of `meta` in the log's newest rows."""
    newest = "FROM interactions WHERE log_id = ? AND meta IS NOT NULL ORDER BY seq DESC LIMIT 1000"
    query = f"SELECT DISTINCT unnest(json_keys(meta)) FROM ({newest}) ORDER BY 1"
    return fetch_column(db, query, [log_id])
