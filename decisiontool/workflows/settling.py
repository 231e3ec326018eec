"""`log settle`: how long a log's outcomes take to arrive, and what silence after that means."""

import math
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from decisiontool.data import periods
from decisiontool.errors import InputError, counted
from decisiontool.stats import delays
from decisiontool.workflows.context import (
    Context,
    caution,
    find_log,
    log_to_write,
    note,
    reading,
    writable_log,
    writing,
)
from decisiontool_store import counts, logs, settling
from decisiontool_store.scopes import EVERYTHING, Scope
from decisiontool_store.sql import Db, now

OFF = "off"

_HOURS, _INFER = "settling_hours", "infer_right"
_AGES = (1, 6, 12, *(24 * days for days in (1, 2, 3, 4, 5, 7, 10, 14, 21, 30, 60, 90)), math.inf)
_HARDLY_ANY, _MANY_PENDING, _FEWEST_OUTCOMES = 0.05, 0.2, 20


@dataclass(frozen=True)
class Settling:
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
) -> Settling:
    """Set or show how long the log waits for outcomes before a row is used for learning."""
    if infer_right and time in (None, OFF):
        raise InputError(
            "--infer-right needs a settling time, as in `log settle 3d --infer-right`."
        )
    withdrawn = 0
    if time is None:
        with reading(context) as db:
            log = find_log(db, context)
    else:
        length = None if time == OFF else periods.length_of(time, "`log settle`")
        with writing(context) as db:
            log = _with_rule(db, writable_log(db, log_to_write(db, context)), length, infer_right)
            kept_before = horizon(log) if infer_right else None
            withdrawn = settling.withdraw(db, log.log_id, kept_before or datetime.min)
    catch_up(context, log)
    with reading(context) as db:
        young, inferred = unsettled(db, log, EVERYTHING), counts.totals(db, log.log_id).inferred
    return Settling(log.name, hours(log), _INFER in log.settings, young, inferred, withdrawn)


def _with_rule(db: Db, log: logs.Log, length: timedelta | None, infer_right: bool) -> logs.Log:
    if log.simulated:
        raise InputError(f"The log {log.name} is simulated, so all its outcomes are there at once.")
    settings = {key: value for key, value in log.settings.items() if key not in (_HOURS, _INFER)}
    if length is not None:
        settings |= {_HOURS: length.total_seconds() / 3600} | (
            {_INFER: True} if infer_right else {}
        )
    logs.change_settings(db, log, settings)
    return replace(log, settings=settings)


def hours(log: logs.Log) -> float | None:
    return log.settings.get(_HOURS)


def text(log: logs.Log) -> str:
    return periods.text_of(timedelta(hours=hours(log) or 0))


def horizon(log: logs.Log) -> datetime | None:
    """The rows from before this have settled."""
    return None if (own := hours(log)) is None else now() - timedelta(hours=own)


def unsettled(db: Db, log: logs.Log, scope: Scope) -> int:
    if (before := horizon(log)) is None:
        return 0
    return counts.size(db, log.log_id, replace(scope, since=max(before, scope.since or before)))


def catch_up(context: Context, log: logs.Log) -> None:
    if _INFER not in log.settings or (before := horizon(log)) is None:
        return
    with reading(context) as db:
        if not settling.has_silent(db, log.log_id, before):
            return
    with writing(context) as db:
        added = settling.infer_right(db, log.log_id, before)
    note(context, f"Counting {counted(added, 'settled row')} with no complaint as right.")


def skew(db: Db, log: logs.Log, scope: Scope) -> str | None:
    """Why the outcomes of these rows give a wrong picture, if they look it."""
    ages = [] if log.simulated else settling.by_age(db, log.log_id, scope, _AGES)
    steps = [delays.Tally(age.right, age.wrong, age.pending) for age in ages]
    right, wrong, pending = (sum(step[place] for step in steps) for place in range(3))
    if (
        wrong >= _FEWEST_OUTCOMES
        and right < _HARDLY_ANY * wrong
        and pending > _MANY_PENDING * (wrong + pending)
    ):
        return (
            "Hardly any success is reported, so every figure is too low. If no complaint within "
            "some days means right, say so: `decisiontool log settle 3d --infer-right`."
        )
    if (found := delays.skew(steps)) is None:
        return None
    oldest = ages[found.steps - 1].oldest
    days = max(1, math.ceil((now() - oldest) / timedelta(days=1)))
    stale = days > 2 * math.ceil(ages[found.steps - 1].hours / 24) + (hours(log) or 0) / 24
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


def warn_if_skewed(context: Context, log: logs.Log, scope: Scope) -> None:
    with reading(context) as db:
        found = skew(db, log, scope)
    if found is not None:
        caution(context, found)
