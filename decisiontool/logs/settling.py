"""`log settle`: how long a log's outcomes take to arrive, and what silence after that means."""

import math
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from decisiontool.context import (
    Context,
    begin_read,
    begin_write,
    caution,
    find_log,
    get_or_create_log,
    note,
    resolve_log_name,
)
from decisiontool.data import datetimes
from decisiontool.errors import InputError, format_count
from decisiontool.stats import outcome_delays
from decisiontool_store import counts, logs, settling
from decisiontool_store.row_filters import WHOLE_LOG, Scope
from decisiontool_store.sql import Db, utc_now

OFF = "off"

_HOURS, _INFER = "settling_hours", "infer_right"
_AGE_BUCKET_HOURS = (
    1,
    6,
    12,
    *(24 * days for days in (1, 2, 3, 4, 5, 7, 10, 14, 21, 30, 60, 90)),
    math.inf,
)
_MIN_RIGHT_TO_WRONG_RATIO, _MAX_PENDING_SHARE, _MIN_OUTCOMES = 0.05, 0.2, 20


@dataclass(frozen=True)
class SettlingResult:
    log: str
    settling_hours: float | None
    infer_right: bool
    unsettled: int
    """The interactions that are younger than that."""
    inferred: int
    """Those that count as right only by the rule."""
    withdrawn: int = 0
    """Inferred outcomes that this change took back."""


def settle(
    context: Context, /, time: str | timedelta | None = None, *, infer_right: bool = False
) -> SettlingResult:
    """Set or show how long the log waits for outcomes before a row is used for learning."""
    if infer_right and time in (None, OFF):
        raise InputError(
            "--infer-right needs a settling time, as in `log settle 3d --infer-right`."
        )
    withdrawn = 0
    if time is None:
        with begin_read(context) as db:
            log = find_log(db, context)
    else:
        length = None if time == OFF else datetimes.parse_duration(time, "`log settle`")
        with begin_write(context) as db:
            log = _with_rule(
                db, get_or_create_log(db, resolve_log_name(db, context)), length, infer_right
            )
            kept_before = get_settled_before(log) if infer_right else None
            withdrawn = settling.delete_inferred(db, log.log_id, kept_before or datetime.min)
    store_inferred_outcomes(context, log)
    with begin_read(context) as db:
        young, inferred = (
            count_unsettled(db, log, WHOLE_LOG),
            counts.count_totals(db, log.log_id).inferred,
        )
    return SettlingResult(
        log.name, get_settling_hours(log), _INFER in log.settings, young, inferred, withdrawn
    )


def _with_rule(db: Db, log: logs.Log, length: timedelta | None, infer_right: bool) -> logs.Log:
    if log.simulated:
        raise InputError(f"The log {log.name} is simulated, so all its outcomes are there at once.")
    settings = {key: value for key, value in log.settings.items() if key not in (_HOURS, _INFER)}
    if length is not None:
        settings |= {_HOURS: length.total_seconds() / 3600} | (
            {_INFER: True} if infer_right else {}
        )
    logs.update_settings(db, log, settings)
    return replace(log, settings=settings)


def get_settling_hours(log: logs.Log) -> float | None:
    return log.settings.get(_HOURS)


def format_settling_time(log: logs.Log) -> str:
    return datetimes.format_duration(timedelta(hours=get_settling_hours(log) or 0))


def get_settled_before(log: logs.Log) -> datetime | None:
    """The rows from before this have settled."""
    return None if (own := get_settling_hours(log)) is None else utc_now() - timedelta(hours=own)


def count_unsettled(db: Db, log: logs.Log, scope: Scope) -> int:
    if (before := get_settled_before(log)) is None:
        return 0
    return counts.count_rows(
        db, log.log_id, replace(scope, since=max(before, scope.since or before))
    )


def store_inferred_outcomes(context: Context, log: logs.Log) -> None:
    if _INFER not in log.settings or (before := get_settled_before(log)) is None:
        return
    with begin_read(context) as db:
        if not settling.has_unreported_rows(db, log.log_id, before):
            return
    with begin_write(context) as db:
        added = settling.infer_right(db, log.log_id, before)
    note(context, f"Counting {format_count(added, 'settled row')} with no complaint as right.")


def describe_delay_bias(db: Db, log: logs.Log, scope: Scope) -> str | None:
    """Why the outcomes of these rows give a wrong picture, if they look it."""
    ages = [] if log.simulated else settling.count_by_age(db, log.log_id, scope, _AGE_BUCKET_HOURS)
    steps = [outcome_delays.AgeGroupCounts(age.right, age.wrong, age.pending) for age in ages]
    right, wrong, pending = (sum(step[place] for step in steps) for place in range(3))
    if (
        wrong >= _MIN_OUTCOMES
        and right < _MIN_RIGHT_TO_WRONG_RATIO * wrong
        and pending > _MAX_PENDING_SHARE * (wrong + pending)
    ):
        return (
            "Hardly any success is reported, so every figure is too low. If no complaint within "
            "some days means right, say so: `decisiontool log settle 3d --infer-right`."
        )
    if (found := outcome_delays.detect_skew(steps)) is None:
        return None
    oldest = ages[found.steps - 1].oldest
    days = max(1, math.ceil((utc_now() - oldest) / timedelta(days=1)))
    stale = (
        days > 2 * math.ceil(ages[found.steps - 1].hours / 24) + (get_settling_hours(log) or 0) / 24
    )
    remedy = (
        f"Import newer outcomes, or add --until {oldest:%Y-%m-%d}. From then on, a settling time "
        "(`decisiontool log settle`) keeps such rows out."
        if stale
        else f"A settling time keeps such rows out: `decisiontool log settle {days}d`."
    )
    late, early = (
        ("Successes", "failures") if found.young < found.old else ("Failures", "successes")
    )
    return (
        f"{late} seem to arrive later than {early}, which biases every figure: of the outcomes so "
        f"far for rows since {oldest:%Y-%m-%d}, {found.young:.0%} are right, against "
        f"{found.old:.0%} for older rows. {remedy}"
    )


def warn_if_delay_biased(context: Context, log: logs.Log, scope: Scope) -> None:
    with begin_read(context) as db:
        found = describe_delay_bias(db, log, scope)
    if found is not None:
        caution(context, found, "delay_bias")
