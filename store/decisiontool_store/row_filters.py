"""Which of a log's interactions a command reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from decisiontool_store import outcomes
from decisiontool_store.sql import Db

ROW_TIME_SQL = "coalesce(time, received_at)"
"""A row with no time of its own is as old as its arrival."""

FILTER_COLUMNS = {
    "question": "question",
    "route": "route",
    "subject": "subject",
    "group": "group_id",
}
"""The keys of `where` that aren't in `meta`."""


@dataclass(frozen=True)
class Scope:
    since: datetime | None = None
    until: datetime | None = None
    """Exclusive."""
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By key, the values to keep."""
    settled_before: datetime | None = None
    seqs: tuple[int, int] | None = None
    """The first and the last."""

    def condition(self) -> tuple[str, dict[str, Any]]:
        tests = {
            "since": f"{ROW_TIME_SQL} >= $since",
            "until": f"{ROW_TIME_SQL} < $until",
            "settled_before": f"{ROW_TIME_SQL} < $settled_before",
            "seqs": "seq BETWEEN $seqs[1] AND $seqs[2]",
        }
        given = {name: value for name in tests if (value := getattr(self, name)) is not None}
        parts = [tests[name] for name in given]
        for place, (key, values) in enumerate(self.where.items()):
            value = FILTER_COLUMNS.get(key, f"lower(json_extract_string(meta, $key{place}))")
            parts.append(f"list_contains($values{place}, {value})")
            given[f"values{place}"] = [
                each if key in FILTER_COLUMNS else each.lower() for each in values
            ]
            given |= {} if key in FILTER_COLUMNS else {f"key{place}": _pointer(key)}
        return " AND ".join(parts) or "true", given

    def resolved(
        self, db: Db, log_id: int, cutoff: int | None = None
    ) -> tuple[str, dict[str, Any]]:
        """The start of a query on `resolved`, and its parameters."""
        condition, given = self.condition()
        start = outcomes.build_resolved_cte(condition) if given else outcomes.RESOLVED_CTE
        cutoff = outcomes.read_latest_arrival(db) if cutoff is None else cutoff
        return start, given | {"log": log_id, "cutoff": cutoff}


WHOLE_LOG = Scope()


def split_meta_key(key: str) -> list[str]:
    """`customer.plan` is a key inside another, and `meta.group` the `group` of `meta`."""
    return key.removeprefix("meta.").split(".")


def _pointer(key: str) -> str:
    return "".join("/" + each.replace("~", "~0").replace("/", "~1") for each in split_meta_key(key))


def has_key(db: Db, log_id: int, key: str) -> bool:
    query = "FROM interactions WHERE log_id = ? AND json_exists(meta, ?) LIMIT 1"
    return key in FILTER_COLUMNS or bool(db.execute(query, [log_id, _pointer(key)]).fetchall())


def list_meta_keys(db: Db, log_id: int) -> list[str]:
    """Those of the newest rows."""
    rows = db.execute(
        "SELECT DISTINCT unnest(json_keys(meta)) FROM (SELECT meta FROM interactions "
        "WHERE log_id = ? AND meta IS NOT NULL ORDER BY seq DESC LIMIT 1000) ORDER BY 1",
        [log_id],
    ).fetchall()
    return [key for (key,) in rows]
