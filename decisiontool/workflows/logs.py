"""`log list`, `log use` and `log stats`."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from decisiontool.errors import unknown
from decisiontool.workflows.context import Context, caution, find_log, reading, writing
from decisiontool_store import counts, gold, logs, outcomes, runs


@dataclass(frozen=True)
class LogSummary:
    name: str
    current: bool
    simulated: bool
    interactions: int
    runs: int
    settings: dict[str, Any]
    created_at: datetime


@dataclass(frozen=True)
class OptionStats:
    question: str
    label: str | None
    option: str
    offered: int
    taken: int
    right: int
    wrong: int
    success_rate: float | None


@dataclass(frozen=True)
class LogStats:
    log: str
    simulated: bool
    interactions: int
    right: int
    wrong: int
    pending: int
    orphan_outcomes: int
    """Outcomes whose interaction hasn't arrived."""
    corrections: int
    success_rate: float | None
    with_propensity: int
    min_propensity: float | None
    max_propensity: float | None
    options: list[OptionStats]
    splits: dict[str, int]


def list_logs(context: Context, /) -> list[LogSummary]:
    """Every log in the workspace, oldest first."""
    with reading(context) as db:
        current = logs.current(db)
        return [
            LogSummary(
                name=log.name,
                current=log == current,
                simulated=log.simulated,
                interactions=counts.size(db, log.log_id),
                runs=sum(run.kind != "start" for run in runs.every(db, log.log_id)),
                settings=log.settings,
                created_at=log.created_at.replace(tzinfo=UTC),
            )
            for log in logs.every(db)
        ]


def use_log(context: Context, /, name: str) -> None:
    """Make a log the one that commands use by default."""
    with reading(context) as db:
        known = {log.name: log for log in logs.every(db)}
    if name not in known:
        raise unknown("log", name, known)
    with writing(context) as db:
        logs.make_current(db, known[name])


def log_stats(context: Context, /) -> LogStats:
    """What the log holds, overall and by option."""
    with reading(context) as db:
        log = find_log(db, context)
        totals = counts.totals(db, log.log_id)
        by_option = counts.by_option(db, log.log_id)
        orphans = outcomes.orphans(db, log.log_id)
        splits = gold.splits(db, log.log_id)
    if not totals.corrections:
        warn_if_one_sided(context, totals.right, totals.wrong)
    return LogStats(
        log=log.name,
        simulated=log.simulated,
        orphan_outcomes=orphans,
        success_rate=_rate(totals.right, totals.wrong),
        options=[
            OptionStats(
                *(row.question, row.label or None, row.option),
                *(row.offered, row.taken, row.right, row.wrong),
                success_rate=_rate(row.right, row.wrong),
            )
            for row in by_option
        ],
        splits={split: size for split, size in splits.items() if split != gold.LOGGED},
        **totals._asdict(),
    )


def _rate(right: int, wrong: int) -> float | None:
    return right / (right + wrong) if right + wrong else None


def warn_if_one_sided(context: Context, right: int, wrong: int) -> None:
    if right and not wrong:
        caution(
            context,
            f"All {right:,} outcomes are right. With only successes, a head can't learn where the "
            "logger goes wrong or how confident to be, and will be overconfident. Check that "
            "failures are being logged.",
        )
    if wrong and not right:
        caution(
            context,
            f"All {wrong:,} outcomes are wrong. With only failures, a head can rule options out, "
            "but can't learn which one is right or how confident to be. Check that successes are "
            "being logged.",
        )
