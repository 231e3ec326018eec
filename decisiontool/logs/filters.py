"""`--since`, `--until` and `--where`, and the rows that a command may then learn from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, TypeAlias

from decisiontool.context import Context, begin_read, note
from decisiontool.data import datetimes
from decisiontool.errors import InputError, build_unknown_error, format_count
from decisiontool.logs import settling
from decisiontool_store import counts, logs, row_filters
from decisiontool_store.row_filters import WHOLE_LOG, Scope
from decisiontool_store.sql import Db, utc_now
from decisiontool_store.tracking.runs import Run

TimeBound: TypeAlias = str | datetime | timedelta | None
"""A moment, or how long ago."""

WhereFilter: TypeAlias = Mapping[str, Any] | None
"""By key, a value to keep, or a list of them."""

DIAGNOSTICS_KEY = "scope"
"""In a run's diagnostics: the rows that it was made from."""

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
            None if given in (None, _ALL) else datetimes.parse_moment(given or "", flag, utc_now())
            for flag, given in (("--since", self.since), ("--until", self.until))
        )
        if first and last and first >= last:
            raise InputError(f"--since, {_shown(first)}, must come before --until, {_shown(last)}.")
        where = {
            key: list(map(str, value if isinstance(value, list | tuple | set) else [value]))
            for key, value in (self.where or {}).items()
        }
        return Scope(first, last, where)


ALL_ROWS = RowFilter()


def reject_filter(scope: Scope | None, instead: str) -> None:
    if scope is not None:
        raise InputError(
            f"--since, --until and --where choose among a log's rows, so they don't go with "
            f"{instead}."
        )


def check_key(db: Db, log: logs.Log, key: str) -> None:
    if not row_filters.has_key(db, log.log_id, key):
        known = [*row_filters.list_meta_keys(db, log.log_id), *row_filters.FILTER_COLUMNS]
        raise build_unknown_error(
            "field", key, known, "`log import --map meta=A+B` keeps columns as fields."
        )


def resolve_for_reading(context: Context, log: logs.Log, asked: Scope | None) -> Scope:
    """With the rows that haven't settled. Whatever the log's rule infers is stored first."""
    with begin_read(context) as db:
        for key in asked.where if asked else ():
            check_key(db, log, key)
    settling.store_inferred_outcomes(context, log)
    return asked or WHOLE_LOG


def resolve_for_learning(
    context: Context, log: logs.Log, asked: Scope | None, run: Run | None = None
) -> Scope:
    """Only settled rows. Unless others are asked for, they begin where the head's own did.

    Otherwise a head from the last month would be judged mostly on the year before it.
    """
    if (
        asked is None
        and run is not None
        and run.log_id == log.log_id
        and DIAGNOSTICS_KEY in run.diagnostics
    ):
        own = filter_from_json(run.diagnostics[DIAGNOSTICS_KEY])
        if (asked := Scope(own.since, None, own.where)) != WHOLE_LOG:
            note(context, f"Reading the rows {describe_filter(asked)}, as {run.name} did.")
    every = resolve_for_reading(context, log, asked)
    scope = replace(every, settled_before=settling.get_settled_before(log))
    with begin_read(context) as db:
        size, settled = (counts.count_rows(db, log.log_id, each) for each in (every, scope))
    if every != WHOLE_LOG and not size:
        raise InputError(f"The log {log.name} has no interaction {describe_filter(every)}.")
    if size and not settled:
        raise InputError(
            f"All {size:,} of these interactions are younger than the log's settling time, "
            f"{settling.format_settling_time(log)}. Wait, or shorten it with `decisiontool log settle`."
        )
    if size > settled:
        young = format_count(size - settled, "row")
        note(context, f"Leaving out {young} younger than {settling.format_settling_time(log)}.")
    settling.warn_if_delay_biased(context, log, scope)
    return scope


def filter_to_json(scope: Scope) -> dict[str, Any]:
    """As JSON, and empty for the whole log."""
    given = vars(scope).items()
    return {k: v.isoformat() if isinstance(v, datetime) else v for k, v in given if v}


def filter_from_json(table: Mapping[str, Any]) -> Scope:
    times = ("since", "until", "settled_before")
    own: dict[str, Any] = {key: datetime.fromisoformat(table[key]) for key in times if key in table}
    return Scope(**own, where=table.get("where", {}))


def describe_filter(scope: Scope) -> str:
    times = (("since", scope.since), ("before", scope.until))
    parts = [f"{word} {_shown(moment)}" for word, moment in times if moment]
    parts += [f"where {key} is {_either(values)}" for key, values in scope.where.items()]
    return " and ".join(parts)


def _either(values: Sequence[str]) -> str:
    return " or ".join(map(repr, values))


def _shown(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"
