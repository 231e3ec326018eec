"""What has happened in a log, read in parts so that the store is never held for long."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, timedelta

from decisiontool.context import Context, begin_read
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.schema.records import DEFAULT_QUESTION
from decisiontool_store import connection, counts, inbox, logs
from decisiontool_store.serving import decisions
from decisiontool_store.serving.decisions import DecisionListRow

_ROWS_PER_PAGE = 25_000
_ROW_BUCKETS = 20
_LARGE_BACKLOG = 200
_MAX_FLUSHES, _DECISIONS_PER_FLUSH = 50, 100


@dataclass(frozen=True)
class ActivityTotals:
    name: str
    right: int
    wrong: int
    pending: int
    deferred: int
    interactions: int

    @property
    def success_rate(self) -> float | None:
        return self.right / (self.right + self.wrong) if self.right or self.wrong else None

    @property
    def pending_share(self) -> float:
        return self.pending / max(self.interactions, 1)


@dataclass(frozen=True)
class LogActivity:
    total: ActivityTotals
    unit: str
    """Of `over_time`: day, week, month or year, or `rows` where times are missing or too close."""
    over_time: list[ActivityTotals]
    by_option: list[ActivityTotals]


def get_change_token(context: Context) -> object:
    """Changes when the store does, or when decisions reach its inbox."""
    own = (
        connection.get_change_token(context.path),
        connection.get_change_token(context.path, inbox.INBOX_FILE),
    )
    return *own, inbox.is_recently_written(context.path)


def flush_backlog(context: Context) -> None:
    """Move waiting decisions into the store, a few at a time. The rest wait for the next call.

    A `decide` that works in bulk moves its own in, and is left to it until it pauses.
    """
    if (
        inbox.is_recently_written(context.path)
        and inbox.count_entries(context.path) > _LARGE_BACKLOG
    ):
        return
    for _ in range(_MAX_FLUSHES):
        if not connection.flush_batch(context.path, _DECISIONS_PER_FLUSH, context.lock_timeout):
            return


def read_activity(context: Context, log: logs.Log) -> LogActivity:
    with begin_read(context) as db:
        span, catalogue = counts.read_span(db, log.log_id), OptionCatalog.load(db, log.log_id)
    cells = []
    stretch = -(-span.size // _ROW_BUCKETS)
    done = 0
    for after in range(span.first_seq - 1, span.last_seq, _ROWS_PER_PAGE):
        with begin_read(context) as db:
            page = counts.count_activity(
                db, log.log_id, (after, after + _ROWS_PER_PAGE), done, stretch
            )
        cells += page
        done += sum(cell.interactions for cell in page)
    days = sorted({cell.day for cell in cells if cell.day is not None})
    timed = sum(cell.interactions for cell in cells if cell.day is not None)
    unit = (
        counts.choose_period_unit((days[-1] - days[0]).days)
        if len(days) > 1 and 2 * timed > done
        else "rows"
    )
    sums: defaultdict[tuple[str, object], Counter[str]] = defaultdict(Counter)
    for cell in cells:
        when = (
            cell.row_bucket * stretch + 1 if unit == "rows" else cell.day and _start(cell.day, unit)
        )
        for key in (("all", ""), ("time", when), ("option", _title(catalogue, cell))):
            sums[key].update({name: getattr(cell, name) for name in _COUNTED})

    def tallies(kind: str) -> list[ActivityTotals]:
        keys = sorted(key for key in sums if key[0] == kind and key[1] is not None)
        return [
            ActivityTotals(str(key[1]), *(sums[key][name] for name in _COUNTED)) for key in keys
        ]

    (total,) = tallies("all") or [ActivityTotals("", 0, 0, 0, 0, 0)]
    by_option = sorted(tallies("option"), key=lambda each: -each.interactions)
    return LogActivity(total, unit, tallies("time"), by_option)


_COUNTED = ("right", "wrong", "pending", "deferred", "interactions")


def _title(catalogue: OptionCatalog, cell: counts.ActivityCount) -> str | None:
    if cell.action is None:
        return None
    own = catalogue.find_option(cell.question, cell.action)
    keys = (cell.label, (own and own.merged_into) or cell.action)
    question = cell.question * (cell.question != DEFAULT_QUESTION)
    return " / ".join(
        filter(None, [question, *(catalogue.get_name(cell.question, k) for k in keys)])
    )


def _start(day: date, unit: str) -> date:
    starts = {"week": day - timedelta(day.weekday()), "month": day.replace(day=1)}
    return day.replace(month=1, day=1) if unit == "year" else starts.get(unit, day)


def list_recent_decisions(
    context: Context, log: logs.Log, words: str, run_ids: Collection[str], most: int
) -> list[DecisionListRow]:
    """The newest whose id holds `words`, and that one of these heads made, if any are named."""
    with begin_read(context) as db:
        found = decisions.list_recent(db, log.log_id, words.strip(), list(run_ids), most)
        name = OptionCatalog.load(db, log.log_id).get_name
    return [
        each._replace(action=each.action and name(each.question, each.action)) for each in found
    ]
