"""`log outcome`: what became of an interaction, whenever that gets known."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from decisiontool.context import (
    Context,
    begin_read,
    begin_write,
    caution,
    get_or_create_log,
    resolve_log_name,
)
from decisiontool.data import cells
from decisiontool.data.datetimes import TimeParser, resolve_timezone
from decisiontool.data.logfiles import log_parser, rejects
from decisiontool.data.logfiles.log_parser import LogDialect, LogInput
from decisiontool.data.logfiles.outcome_cells import OutcomeParser
from decisiontool.data.table import InputTable
from decisiontool.errors import InputError, format_count, join_names
from decisiontool_store import logs, outcome_matching, outcomes
from decisiontool_store.names import OptionMismatchError
from decisiontool_store.outcome_matching import OutcomeMatcher
from decisiontool_store.outcomes import OutcomeEvent
from decisiontool_store.sql import ColumnBlock, Db, iter_blocks, utc_now


@dataclass(frozen=True)
class OutcomeImportResult:
    log: str
    rows: int
    added: int
    repeats: int
    """Outcomes that the log already had."""
    pending: int
    """Rows that said nothing yet."""
    orphans: int
    """Outcomes whose interaction hasn't arrived. They are kept until it does."""
    invalid: int = 0
    problems: Sequence[str] = ()
    rejects: str | None = None


def _says_something(event: OutcomeEvent) -> bool:
    return (event.outcome, event.correction, event.action) != (None, None, None)


def log_outcome(
    context: Context,
    /,
    id: str,
    outcome: bool | str | None = None,
    *,
    correction: str | None = None,
    action: str | None = None,
    question: str | None = None,
    label: str | None = None,
    time: datetime | str | None = None,
) -> OutcomeImportResult:
    """Record whether an action was right, or the right answer, or both."""
    try:
        event = parse_outcome_event(id, outcome, correction, action, question, label, time)
        name, addresser = _look_up(context, [event])
        event = addresser.match(event)
    except ValueError as error:
        raise InputError(f"Can't record an outcome for {id!r}: {error}.") from error
    added = _store(context, name, [event])
    orphans = _count_orphans(context, name, [event])
    return OutcomeImportResult(
        name, rows=1, added=added, repeats=1 - added, pending=0, orphans=orphans
    )


def parse_outcome_event(
    id: Any, outcome: Any, correction: Any, action: Any, question: Any, label: Any, time: Any
) -> OutcomeEvent:
    """One outcome as a person or a program gave it. Raises ValueError."""
    event = OutcomeEvent(
        *(cells.parse_name(id), cells.parse_text(question) or "", cells.parse_text(label) or ""),
        outcome=_outcome_word(outcome),
        correction=cells.parse_text(correction),
        action=cells.parse_text(action),
        event_time=TimeParser([time], "--time", None, resolve_timezone(None))(time) or utc_now(),
    )
    if not _says_something(event):
        raise ValueError("say right or wrong, or give --correction")
    return event


def _outcome_word(outcome: bool | str | None) -> bool | None:
    try:
        return OutcomeParser([], "the outcome")(outcome)
    except ValueError:
        raise ValueError(f"{outcome!r} is neither right nor wrong") from None


def log_outcomes(
    context: Context,
    /,
    source: LogInput,
    *,
    skip_invalid: bool = False,
    rejects_file: str | Path | None = None,
    **dialect: Any,
) -> OutcomeImportResult:
    """Record the outcomes of a file, or of an iterable of dicts, in one transaction."""
    how = LogDialect(**dialect)
    rejects.check_rejects_path(rejects_file, source, skip_invalid)
    usual = log_parser.OUTCOME_COLUMNS
    with log_parser.open_log_file(source, usual, ("id",), how, context.on_event) as file:
        table = file.table
        rows = {i: told for i, told in enumerate(_rows(table, how)) if i not in table.problems}
        speaking = {position: told for position, told in rows.items() if _says_something(told)}
        name, addresser = _look_up(context, list(speaking.values()))
        events = []
        for position, told in speaking.items():
            try:
                events.append(addresser.match(told))
            except OptionMismatchError as error:
                table.reject(position, error.field, str(error))
        if not skip_invalid:
            table.raise_on_problems("Nothing was recorded. Fix them, or add --skip-invalid.")
        kept_in = rejects.write_rejects(file, rejects_file, source)
    added = _store(context, name, events)
    return OutcomeImportResult(
        log=name,
        rows=len(table),
        added=added,
        repeats=len(events) - added,
        pending=len(rows) - len(speaking),
        orphans=_count_orphans(context, name, events),
        invalid=len(table.problems),
        problems=table.format_problems(),
        rejects=kept_in,
    )


def _rows(table: InputTable, how: LogDialect) -> list[OutcomeEvent]:
    if not table.mapping.keys() & {"outcome", "cost", "correction", "action"}:
        raise InputError(
            f"{table.origin} has no column for outcomes or corrections. Its columns are: "
            f"{join_names(map(repr, table.header))}. Name one with --map outcome=COLUMN."
        )

    def name(value: Any) -> str:
        # In an exported log, `question` holds the whole question and another column its name.
        return "" if isinstance(cells.parse_nested(value), dict) else cells.parse_text(value) or ""

    names = zip(
        table.parse_field("question_name", name), table.parse_field("question", name), strict=True
    )
    waiting = log_parser.find_pending_rows(table, how)
    rows = map(
        OutcomeEvent,
        table.parse_field("id", cells.parse_name),
        [first or second for first, second in names],
        table.parse_field("label", name),
        log_parser.parse_outcomes(table, how),
        table.parse_field("correction", cells.parse_id),
        table.parse_field("action", cells.parse_id),
        log_parser.parse_times(table, "time", how),
    )
    return [row._replace(correction=None) if i in waiting else row for i, row in enumerate(rows)]


def _look_up(context: Context, events: Sequence[OutcomeEvent]) -> tuple[str, OutcomeMatcher]:
    with begin_read(context) as db:
        name = resolve_log_name(db, context)
        log = logs.find_by_name(db, name)
        return name, OutcomeMatcher.load(
            db, log.log_id if log else 0, {event.id for event in events}
        )


def _store(context: Context, name: str, events: Sequence[OutcomeEvent]) -> int:
    if not events:
        return 0
    with begin_write(context) as db:
        log = get_or_create_log(db, name)
        added, outranked = append_events(
            db, log.log_id, iter_blocks(events, OutcomeEvent._fields), dated_on_receipt=True
        )
    warn_if_superseded(context, outranked)
    return added


def append_events(
    db: Db, log_id: int, blocks: Iterable[ColumnBlock], *, dated_on_receipt: bool
) -> tuple[int, int]:
    """How many were new, and how many of those change nothing because a later one is on record."""
    before = outcomes.read_latest_arrival(db)
    added = outcomes.append_columns(db, log_id, blocks, dated_on_receipt)
    outcome_matching.match_early_outcomes(db, log_id)
    return added, outcomes.count_superseded(db, log_id, before) if added and before else 0


def warn_if_superseded(context: Context, outranked: int) -> None:
    if outranked:
        caution(
            context,
            f"{format_count(outranked, 'outcome')} changed nothing, since the log has a later one that "
            "says otherwise. To revise that, send the outcome with no time, or a later one, to "
            "`log outcome`.",
            "superseded_outcomes",
        )


def _count_orphans(context: Context, name: str, events: Sequence[OutcomeEvent]) -> int:
    strays = [event.id for event in events if event.status == outcomes.EARLY]
    if strays:
        caution(
            context,
            f"The log {name} has no interaction {join_names(map(repr, strays), 3)} yet. "
            "Such outcomes are kept, and count once their interactions arrive.",
            "orphan_outcomes",
        )
    return len(strays)
