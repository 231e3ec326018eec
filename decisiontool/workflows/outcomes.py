"""`log outcome`: what became of an interaction, whenever that gets known."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from decisiontool.data import cells, feedback_files, rejects
from decisiontool.data.asking import CellError, among
from decisiontool.data.feedback_files import Dialect, Source
from decisiontool.data.outcome_cells import OutcomeReader, side_of
from decisiontool.data.table import Table
from decisiontool.data.time_cells import TimeReader, zone_of
from decisiontool.errors import InputError, listed
from decisiontool.schema.records import DEFAULT_QUESTION, YES_NO
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import (
    Context,
    caution,
    log_to_write,
    reading,
    writable_log,
    writing,
)
from decisiontool_store import interactions, logs, outcomes
from decisiontool_store.interactions import Addressee
from decisiontool_store.outcomes import Outcome
from decisiontool_store.sql import now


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


class _Told(NamedTuple):
    id: str
    question: str | None
    label: str | None
    outcome: bool | None
    correction: str | None
    action: str | None
    time: datetime | None

    @property
    def says_something(self) -> bool:
        return (self.outcome, self.correction, self.action) != (None, None, None)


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
    """Record whether an action was right, or the right answer, or both.

    `action` is what was really done, if not what was logged. `time` defaults to now.
    """
    try:
        told = _Told(
            *(cells.name_of(id), cells.text_of(question), cells.text_of(label)),
            outcome=_outcome_word(outcome),
            correction=cells.text_of(correction),
            action=cells.text_of(action),
            time=TimeReader([time], "--time", None, zone_of(None))(time) or now(),
        )
        if not told.says_something:
            raise ValueError("say right or wrong, or give --correction")
        name, known, catalogue = _look_up(context, [told])
        event = _event(told, known.get(told.id, []), catalogue)
    except ValueError as error:
        raise InputError(f"Can't record an outcome for {id!r}: {error}.") from error
    added = _store(context, name, [event])
    orphans = _count_orphans(context, name, [event], known)
    return Recorded(name, rows=1, added=added, repeats=1 - added, pending=0, orphans=orphans)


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
    """Record a file's outcomes, or those of an iterable of dicts: all of them, or none.

    Each row has `id`, and any of `outcome`, `correction`, `action`, `question`, `label` and `time`.
    `dialect` is as for `import_log`.
    """
    how = Dialect(**dialect)
    rejects.check(rejects_file, source, skip_invalid)
    usual = feedback_files.OUTCOME_COLUMNS
    with feedback_files.opened(source, usual, ("id",), how, context.on_event) as file:
        table = file.table
        rows = {i: told for i, told in enumerate(_rows(table, how)) if i not in table.problems}
        speaking = {position: told for position, told in rows.items() if told.says_something}
        name, known, catalogue = _look_up(context, list(speaking.values()))
        events = []
        for position, told in speaking.items():
            try:
                events.append(_event(told, known.get(told.id, []), catalogue))
            except CellError as error:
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
        orphans=_count_orphans(context, name, events, known),
        invalid=len(table.problems),
        problems=table.problem_lines(),
        rejects=kept_in,
    )


def _rows(table: Table, how: Dialect) -> list[_Told]:
    if not table.mapping.keys() & {"outcome", "cost", "correction", "action"}:
        raise InputError(
            f"{table.origin} has no column for outcomes or corrections. Its columns are: "
            f"{listed(map(repr, table.header))}. Name one with --map outcome=COLUMN."
        )

    def question(value: Any) -> str | None:
        # In an exported log, this column holds the whole question and another holds its name.
        return None if isinstance(cells.nested(value), dict) else cells.text_of(value)

    names = zip(
        table.parsed("question_name", cells.text_of),
        table.parsed("question", question),
        strict=True,
    )
    waiting = feedback_files.still_open(table, how)
    rows = map(
        _Told,
        table.parsed("id", cells.name_of),
        [first or second for first, second in names],
        table.parsed("label", cells.text_of),
        feedback_files.outcomes_of(table, how),
        table.parsed("correction", cells.text_of),
        table.parsed("action", cells.text_of),
        feedback_files.times_of(table, "time", how),
    )
    return [row._replace(correction=None) if i in waiting else row for i, row in enumerate(rows)]


def _look_up(
    context: Context, rows: Sequence[_Told]
) -> tuple[str, dict[str, list[Addressee]], Catalogue]:
    with reading(context) as db:
        name = log_to_write(db, context)
        if (log := logs.named(db, name)) is None:
            return name, {}, Catalogue()
        known = interactions.addressees(db, log.log_id, {row.id for row in rows})
        return name, known, Catalogue.of(db, log.log_id)


def _event(told: _Told, fields: Sequence[Addressee], catalogue: Catalogue) -> Outcome:
    """Checked against its interaction, where that has arrived."""
    field = _addressee(told, fields, catalogue) if fields else None
    question = field.question if field else told.question or ""

    def key(name: str | None, column: str) -> str | None:
        if name is None:
            return None
        if field is None:
            if cells.is_nothing(name):
                return None
            return (
                side_of(name) if told.label else catalogue.key(question or DEFAULT_QUESTION, name)
            )
        keys = {option.name: option.key for option in catalogue.options(question, field.asked)}
        if field.label:
            keys = {side: side for side in YES_NO}
        return (
            None if cells.is_nothing(name) and name not in keys else keys[among(name, keys, column)]
        )

    correction, action = key(told.correction, "correction"), key(told.action, "action")
    taken = action or (field.action if field else None)
    if field is not None and taken is None and told.outcome is not None and correction is None:
        raise CellError("outcome", "no action was logged, so give the action or the correction")
    if why := feedback_files.contradiction(told.outcome, taken, correction):
        raise CellError("correction", why)
    label = field.label if field else told.label or ""
    return Outcome(told.id, question, label, told.outcome, correction, action, told.time)


def _addressee(told: _Told, fields: Sequence[Addressee], catalogue: Catalogue) -> Addressee:
    questions = list(dict.fromkeys(field.question for field in fields))
    if told.question is None and len(questions) > 1:
        raise CellError("question", f"it has several questions, so name one: {listed(questions)}")
    if told.question not in (None, *questions):
        raise CellError(
            "question", f"it has no question {told.question!r}, only {listed(questions)}"
        )
    by_label = {f.label: f for f in fields if f.question == (told.question or questions[0])}
    if "" in by_label:
        return by_label[""]
    first = next(iter(by_label.values()))
    options = catalogue.options(first.question, first.asked)
    labels = {option.name: option.key for option in options if option.key in by_label}
    if told.label is None:
        raise CellError("label", f"each label has its own outcome, so name one: {listed(labels)}")
    return by_label[labels[among(told.label, labels, "label")]]


def _store(context: Context, name: str, events: Sequence[Outcome]) -> int:
    if not events:
        return 0
    with writing(context) as db:
        log = writable_log(db, name)
        added = outcomes.append(db, log.log_id, events, dated_on_receipt=True)
        outcomes.address_orphans(db, log.log_id)  # One may have arrived since the look-up.
    return added


def _count_orphans(
    context: Context, name: str, events: Sequence[Outcome], known: dict[str, list[Addressee]]
) -> int:
    strays = [event.id for event in events if event.id not in known]
    if strays:
        caution(
            context,
            f"The log {name} has no interaction {listed(map(repr, strays), 3)} yet. "
            "Such outcomes are kept, and count once their interactions arrive.",
        )
    return len(strays)
