"""`log outcome`: what became of an interaction, whenever that gets known."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from decisiontool.data import cells, feedback_files, rejects
from decisiontool.data.feedback_files import Dialect, Source
from decisiontool.data.outcome_cells import OutcomeReader
from decisiontool.data.table import Table
from decisiontool.data.time_cells import TimeReader, zone_of
from decisiontool.errors import InputError, counted, listed
from decisiontool.workflows.context import (
    Context,
    caution,
    log_to_write,
    reading,
    writable_log,
    writing,
)
from decisiontool_store import addressing, logs, outcomes
from decisiontool_store.addressing import Addresser
from decisiontool_store.names import MismatchError
from decisiontool_store.outcomes import Outcome
from decisiontool_store.sql import Columns, Db, now, parts


@dataclass(frozen=True)
class Recorded:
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


def _says_something(event: Outcome) -> bool:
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
) -> Recorded:
    """Record whether an action was right, or the right answer, or both."""
    try:
        event = event_of(id, outcome, correction, action, question, label, time)
        name, addresser = _look_up(context, [event])
        event = addresser.address(event)
    except ValueError as error:
        raise InputError(f"Can't record an outcome for {id!r}: {error}.") from error
    added = _store(context, name, [event])
    orphans = _count_orphans(context, name, [event])
    return Recorded(name, rows=1, added=added, repeats=1 - added, pending=0, orphans=orphans)


def event_of(
    id: Any, outcome: Any, correction: Any, action: Any, question: Any, label: Any, time: Any
) -> Outcome:
    """One outcome as a person or a program gave it. Raises ValueError."""
    event = Outcome(
        *(cells.name_of(id), cells.text_of(question) or "", cells.text_of(label) or ""),
        outcome=_outcome_word(outcome),
        correction=cells.text_of(correction),
        action=cells.text_of(action),
        event_time=TimeReader([time], "--time", None, zone_of(None))(time) or now(),
    )
    if not _says_something(event):
        raise ValueError("say right or wrong, or give --correction")
    return event


def _outcome_word(outcome: bool | str | None) -> bool | None:
    try:
        return OutcomeReader([], "the outcome")(outcome)
    except ValueError:
        raise ValueError(f"{outcome!r} is neither right nor wrong") from None


def log_outcomes(
    context: Context,
    /,
    source: Source,
    *,
    skip_invalid: bool = False,
    rejects_file: str | Path | None = None,
    **dialect: Any,
) -> Recorded:
    """Record the outcomes of a file, or of an iterable of dicts, in one transaction."""
    how = Dialect(**dialect)
    rejects.check(rejects_file, source, skip_invalid)
    usual = feedback_files.OUTCOME_COLUMNS
    with feedback_files.opened(source, usual, ("id",), how, context.on_event) as file:
        table = file.table
        rows = {i: told for i, told in enumerate(_rows(table, how)) if i not in table.problems}
        speaking = {position: told for position, told in rows.items() if _says_something(told)}
        name, addresser = _look_up(context, list(speaking.values()))
        events = []
        for position, told in speaking.items():
            try:
                events.append(addresser.address(told))
            except MismatchError as error:
                table.reject(position, error.field, str(error))
        if not skip_invalid:
            table.refuse_problems("Nothing was recorded. Fix them, or add --skip-invalid.")
        kept_in = rejects.write(file, rejects_file, source)
    added = _store(context, name, events)
    return Recorded(
        log=name,
        rows=len(table),
        added=added,
        repeats=len(events) - added,
        pending=len(rows) - len(speaking),
        orphans=_count_orphans(context, name, events),
        invalid=len(table.problems),
        problems=table.problem_lines(),
        rejects=kept_in,
    )


def _rows(table: Table, how: Dialect) -> list[Outcome]:
    if not table.mapping.keys() & {"outcome", "cost", "correction", "action"}:
        raise InputError(
            f"{table.origin} has no column for outcomes or corrections. Its columns are: "
            f"{listed(map(repr, table.header))}. Name one with --map outcome=COLUMN."
        )

    def name(value: Any) -> str:
        # In an exported log, `question` holds the whole question and another column its name.
        return "" if isinstance(cells.nested(value), dict) else cells.text_of(value) or ""

    names = zip(table.parsed("question_name", name), table.parsed("question", name), strict=True)
    waiting = feedback_files.still_open(table, how)
    rows = map(
        Outcome,
        table.parsed("id", cells.name_of),
        [first or second for first, second in names],
        table.parsed("label", name),
        feedback_files.outcomes_of(table, how),
        table.parsed("correction", cells.id_of),
        table.parsed("action", cells.id_of),
        feedback_files.times_of(table, "time", how),
    )
    return [row._replace(correction=None) if i in waiting else row for i, row in enumerate(rows)]


def _look_up(context: Context, events: Sequence[Outcome]) -> tuple[str, Addresser]:
    with reading(context) as db:
        name = log_to_write(db, context)
        log = logs.named(db, name)
        return name, Addresser.of(db, log.log_id if log else 0, {event.id for event in events})


def _store(context: Context, name: str, events: Sequence[Outcome]) -> int:
    if not events:
        return 0
    with writing(context) as db:
        log = writable_log(db, name)
        added, outranked = append_events(
            db, log.log_id, parts(events, Outcome._fields), dated_on_receipt=True
        )
    warn_if_outranked(context, outranked)
    return added


def append_events(
    db: Db, log_id: int, blocks: Iterable[Columns], *, dated_on_receipt: bool
) -> tuple[int, int]:
    """How many were new, and how many of those change nothing because a later one is on record."""
    before = outcomes.cutoff(db)
    added = outcomes.append_columns(db, log_id, blocks, dated_on_receipt)
    addressing.settle(db, log_id)
    return added, outcomes.outranked(db, log_id, before) if added and before else 0


def warn_if_outranked(context: Context, outranked: int) -> None:
    if outranked:
        caution(
            context,
            f"{counted(outranked, 'outcome')} changed nothing, since the log has a later one that "
            "says otherwise. To revise that, send the outcome with no time, or a later one, to "
            "`log outcome`.",
        )


def _count_orphans(context: Context, name: str, events: Sequence[Outcome]) -> int:
    strays = [event.id for event in events if event.status == outcomes.EARLY]
    if strays:
        caution(
            context,
            f"The log {name} has no interaction {listed(map(repr, strays), 3)} yet. "
            "Such outcomes are kept, and count once their interactions arrive.",
        )
    return len(strays)
