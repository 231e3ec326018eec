"""Parses `--since`, `--until` and `--where`, and decides which rows a command may learn from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, TypeAlias

from decisiontool.context import Context
from decisiontool.data import datetimes
from decisiontool.errors import InputError, build_unknown_error, format_count
from decisiontool.logs import settling
from decisiontool_store import counts, logs, row_filters
from decisiontool_store.row_filters import WHOLE_LOG, Scope
from decisiontool_store.sql import Db, utc_now
from decisiontool_store.tracking.runs import Run

TimeBound: TypeAlias = str | datetime | timedelta | None
"""A point in time, or a duration that is counted back from now."""

WhereFilter: TypeAlias = Mapping[str, Any] | None
"""For each key, the value or list of values that a row must have."""

DIAGNOSTICS_KEY = "scope"
"""The key in a run's diagnostics that holds the filter its training rows were chosen by."""

_ALL = "all"


@dataclass(frozen=True)
class RowFilter:
    """Which of a log's rows a command reads, as the user gave it."""

    since: TimeBound = None
    until: TimeBound = None
    where: WhereFilter = None

    @cached_property
    def scope(self) -> Scope | None:
        """The filter as the store takes it, or None if nothing is given.

        It is parsed once, so a duration such as `7d` means the same moment throughout a command.
        """
        if self.since is None and self.until is None and not self.where:
            return None
        first, last = (
            None if value in (None, _ALL) else datetimes.parse_moment(value or "", flag, utc_now())
            for flag, value in (("--since", self.since), ("--until", self.until))
        )
        if first and last and first >= last:
            raise InputError(
                f"--since, {_format_time(first)}, must come before --until, {_format_time(last)}."
            )
        where = {
            key: list(map(str, value if isinstance(value, list | tuple | set) else [value]))
            for key, value in (self.where or {}).items()
        }
        return Scope(first, last, where)


ALL_ROWS = RowFilter()


def reject_filter(scope: Scope | None, instead: str) -> None:
    """Raise InputError if a filter was given together with the flag that `instead` names."""
    if scope is not None:
        raise InputError(
            f"--since, --until and --where choose among a log's rows, so they don't go with "
            f"{instead}."
        )


def check_key(db: Db, log: logs.Log, key: str) -> None:
    """Raise InputError unless the log's rows can be filtered or grouped by `key`."""
    if not row_filters.has_key(db, log.log_id, key):
        known = [*row_filters.list_meta_keys(db, log.log_id), *row_filters.FILTER_COLUMNS]
        raise build_unknown_error(
            "field", key, known, "`log import --map meta=A+B` keeps columns as fields."
        )


def check_keys(db: Db, log: logs.Log, scope: Scope) -> None:
    for key in scope.where:
        check_key(db, log, key)


def resolve_for_learning(
    context: Context, db: Db, log: logs.Log, requested: Scope | None, run: Run | None = None
) -> Scope:
    """Return the filter for training and estimates, which includes only settled rows.

    If no filter is requested, the `--since` and `--where` that `run` was trained with apply.
    Otherwise a head trained on the last month would be judged mostly on the year before it.
    `context` and `db` come from `settling.begin_settled_read`.
    """
    if requested is None and run is not None and run.log_id == log.log_id:
        trained = filter_from_json(run.diagnostics.get(DIAGNOSTICS_KEY, {}))
        if (requested := Scope(trained.since, None, trained.where)) != WHOLE_LOG:
            context.note(f"Reading the rows {describe_filter(requested)}, as {run.name} did.")
    matching = requested or WHOLE_LOG
    check_keys(db, log, matching)
    scope = replace(matching, settled_before=settling.get_settled_before(log))
    size, settled = (counts.count_rows(db, log.log_id, rows) for rows in (matching, scope))
    if matching != WHOLE_LOG and not size:
        raise InputError(f"The log {log.name} has no interaction {describe_filter(matching)}.")
    if size > settled:
        wait = datetimes.format_duration(timedelta(hours=settling.get_settling_hours(log) or 0))
        if not settled:
            raise InputError(
                f"All {size:,} of these interactions are younger than the log's settling time, "
                f"{wait}. Wait, or shorten it with `decisiontool log settle`."
            )
        context.note(f"Leaving out {format_count(size - settled, 'row')} younger than {wait}.")
    if bias := settling.describe_delay_bias(db, log, scope):
        context.caution(bias, "delay_bias")
    return scope


def filter_to_json(scope: Scope) -> dict[str, Any]:
    """Return the parts of the filter that are set, as JSON values. The whole log gives `{}`."""
    parts = vars(scope).items()
    return {k: v.isoformat() if isinstance(v, datetime) else v for k, v in parts if v}


def filter_from_json(table: Mapping[str, Any]) -> Scope:
    keys = ("since", "until", "settled_before")
    bounds: dict[str, Any] = {k: datetime.fromisoformat(table[k]) for k in keys if k in table}
    return Scope(**bounds, where=table.get("where", {}))


def describe_filter(scope: Scope) -> str:
    times = (("since", scope.since), ("before", scope.until))
    parts = [f"{word} {_format_time(moment)}" for word, moment in times if moment]
    for key, values in scope.where.items():
        parts.append(f"where {key} is {' or '.join(map(repr, values))}")
    return " and ".join(parts)


def _format_time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"
