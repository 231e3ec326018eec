"""Files of interactions and of outcomes: which columns they have, and what their cells mean."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeAlias

from decisiontool.data import cells, field_columns, files
from decisiontool.data.asking import Form, Known, forms_of
from decisiontool.data.columns import Columns
from decisiontool.data.formats import Block, Row, blocks_of
from decisiontool.data.media import Copies
from decisiontool.data.outcome_cells import OutcomeReader, key_of
from decisiontool.data.states import MEDIA_COLUMNS, STATE_COLUMNS, states_of
from decisiontool.data.table import Table
from decisiontool.data.time_cells import TimeReader, zone_of
from decisiontool.errors import InputError
from decisiontool.events import OnEvent, ignore
from decisiontool.schema.records import Content
from decisiontool.schema.structured import pack
from decisiontool_store.names import MismatchError, check_agreement, fold

Source: TypeAlias = str | Path | Iterable[Mapping[str, Any]]
"""A file's path, `-` for standard input, or the rows themselves."""

_SHARED = {
    "id": (
        "id",
        "event_id",
        "eventid",
        "interaction_id",
        "request_id",
        "ticket_id",
        "conversation_id",
    ),
    "action": (
        "action",
        "chosen",
        "chosen_action",
        "choice",
        "decision",
        "routed_to",
        "prediction",
        "predicted",
        "picked",
        "selected",
    ),
    "outcome": (
        "outcome",
        "reward",
        "correct",
        "is_correct",
        "was_correct",
        "right",
        "success",
        "result",
        "feedback",
        "click",
        "clicked",
    ),
    "cost": ("cost",),
    "correction": ("correction", "corrected", "corrected_to", "correct_action", "correct_label"),
    "time": ("time", "timestamp", "datetime", "date", "created_at", "created", "created_time"),
    "status": (),
}
_EASILY_MISTAKEN = (
    *("question", "recommendation", "route", "group", "subject", "weight", "meta", "inferred"),
)

INTERACTION_COLUMNS: dict[str, Sequence[str]] = {
    "id": _SHARED["id"],
    "state": STATE_COLUMNS,
    **MEDIA_COLUMNS,
    "fields": ("fields",),
    "options": ("options", "choices", "candidates", "actions"),
    **_SHARED,
    "propensity": (
        "propensity",
        "propensity_score",
        "probability",
        "prob",
        "action_prob",
        "pscore",
    ),
    "outcome_time": ("outcome_time",),
    **{name: (name,) for name in ("question_name", "label", "suggestion", *_EASILY_MISTAKEN)},
}
OUTCOME_COLUMNS: dict[str, Sequence[str]] = {
    **_SHARED,
    "time": ("outcome_time", *_SHARED["time"][:4]),
    "question_name": ("question_name",),
    "question": ("question",),
    "label": ("label",),
}

_IDENTIFYING = {"id", "state", "fields", "action", "time", "options", "question", "question_name"}

ROUTES = ("act", "defer", "shadow")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What the user has said about a file."""

    format: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    right: Sequence[str] = ()
    wrong: Sequence[str] = ()
    pending: Sequence[str] = ()
    pending_if: Mapping[str, Sequence[str]] = field(default_factory=dict)
    date_order: str | None = None
    timezone: str | None = None


@dataclass(frozen=True)
class Opened:
    table: Table
    rows: Callable[[], Iterable[Row]]
    """Reads the rows again, with all their columns."""
    flat: bool
    """Whether its cells are those of a spreadsheet."""


def stem_of(source: Source) -> str | None:
    """A file's name without its suffixes. Standard input and rows in memory have none."""
    if isinstance(source, str | Path) and str(source) != files.STREAM:
        return files.stem(Path(source))
    return None


@contextmanager
def opened(
    source: Source,
    usual: Mapping[str, Sequence[str]],
    required: Sequence[str],
    dialect: Dialect,
    on_event: OnEvent,
    options: Sequence[str] = (),
    log_fields: Mapping[str, str] | None = None,
    named_fields: Mapping[str, str] | None = None,
) -> Iterator[Opened]:
    if len(dialect.pending_if) > 1:
        raise InputError("--pending-if takes one column.")
    zone_of(dialect.timezone)
    mapped = {**dialect.columns, **dict(zip(["status"], dialect.pending_if, strict=False))}
    columns = Columns(usual, mapped, log_fields, named_fields)
    if not isinstance(source, str | Path):
        rows = [Row(number, dict(values)) for number, values in enumerate(source, 1)]
        yield Opened(
            _table(blocks_of(rows), columns, required, "the input"), lambda: rows, flat=False
        )
        return
    with files.opened(
        source,
        columns.expected,
        format=dialect.format,
        encoding=dialect.encoding,
        on_event=on_event,
        options=options,
    ) as (reader, reading):
        table = _table(reader.blocks(reading), columns, required, reading.origin)
        flat = reader.suffixes[0] in (".csv", ".tsv", ".xlsx")
        yield Opened(table, lambda: reader.read(replace(reading, on_event=ignore)), flat)


def _table(
    blocks: Iterable[Block], columns: Columns, required: Sequence[str], origin: str
) -> Table:
    table = Table(blocks, columns, required, origin)
    unwanted = {"outcome"} if "cost" in columns.mapped else set()
    if "outcome" in table.mapping:
        unwanted.add("cost")
    if "state" in required:
        unwanted |= _misleading(table)
    for name in unwanted - columns.mapped.keys():
        table.mapping.pop(name, None)
    table.field_types = columns.field_types(table.header, table.mapping, origin)
    return table


def _misleading(table: Table) -> set[str]:
    """In a helpdesk's export, Group is a team and Subject a headline.

    Such names mean what they mean to us only where the state and the action have our names too.
    """
    names = {name: table.mapping.get(name, [name]) for name in ("state", "action")}
    ours = all(list(map(fold, columns)) == [name] for name, columns in names.items())
    misleading = set() if ours else set(_EASILY_MISTAKEN)
    if not ours and "suggestion" in table.mapping:  # It may be a customer's free text.
        actions, picks = (
            {fold(str(cell)) for cell in table.cells(name) if cell is not None}
            for name in ("action", "suggestion")
        )
        misleading |= set() if actions & picks else {"suggestion"}
    if "question" in table.mapping and any(map(cells.is_object, table.cells("question"))):
        return misleading - {"question"}
    return misleading | {"label"}


def outcomes_of(table: Table, dialect: Dialect) -> list[bool | None]:
    name = "cost" if "cost" in table.mapping else "outcome"
    reader = OutcomeReader(
        table.cells(name),
        table.where(name),
        is_cost=name == "cost",
        right=dialect.right,
        wrong=dialect.wrong,
        pending=dialect.pending,
    )
    waiting = still_open(table, dialect)
    outcomes = table.parsed(name, reader, skip=waiting)
    return [None if position in waiting else each for position, each in enumerate(outcomes)]


def still_open(table: Table, dialect: Dialect) -> set[int]:
    """The rows that `--pending-if` names. Whatever they say of their outcome isn't final."""
    values = {key_of(value) for given in dialect.pending_if.values() for value in given}
    statuses = ["" if cell is None else str(cell) for cell in table.cells("status") if values]
    marked = {status for status in set(statuses) if key_of(status) in values}
    return {position for position, status in enumerate(statuses) if status in marked}


def times_of(table: Table, name: str, dialect: Dialect) -> list[datetime | None]:
    zone = zone_of(dialect.timezone, " ".join(table.mapping.get(name, [])))
    reader = TimeReader(table.cells(name), table.where(name), dialect.date_order, zone)
    return table.parsed(name, reader)


@dataclass(frozen=True)
class Interactions:
    """One entry for each of the table's rows. Those of its bad rows mean nothing."""

    id: list[str]
    state: list[str]
    """With its structured fields, as the store keeps it."""
    form: list[Form | None]
    propensity: list[float | None]
    outcome: list[bool | None]
    time: list[datetime | None]
    outcome_time: list[datetime | None]
    route: list[str | None]
    weight: list[float]
    group: list[str | None]
    subject: list[str | None]
    meta: list[str | None]
    inferred: list[bool]


def interactions_of(
    table: Table,
    dialect: Dialect,
    options: Mapping[str, Content | None],
    known: Known,
    copies: Copies,
    on_event: OnEvent = ignore,
) -> Interactions:
    structured = field_columns.structured_rows(table, on_event)
    states = states_of(table, structured, copies.named, table.outcome_only)
    for position, own in enumerate(structured):  # In place, since a second list doubles the memory.
        states[position] = pack(states[position], own or {})
    found = Interactions(
        id=table.parsed("id", cells.id_of),
        state=states,
        form=forms_of(table, options, known),
        propensity=table.parsed("propensity", cells.propensity_of),
        outcome=outcomes_of(table, dialect),
        time=times_of(table, "time", dialect),
        outcome_time=times_of(table, "outcome_time", dialect),
        route=table.parsed("route", _route),
        weight=table.parsed("weight", cells.weight_of),
        group=table.parsed("group", cells.text_of),
        subject=table.parsed("subject", cells.text_of),
        meta=table.parsed("meta", cells.meta_of),
        inferred=table.parsed("inferred", lambda cell: key_of(cell or "") in ("true", "1", "yes")),
    )
    for position in still_open(table, dialect):
        if (form := found.form[position]) is not None:
            found.form[position] = form._replace(correction=None)
    _check(table, found)
    _fill_ids(table, found)
    return found


def _route(value: Any) -> str | None:
    route = cells.text_of(value)
    if route is not None and route not in ROUTES:
        raise ValueError(
            f"{route!r} isn't act, defer or shadow. Ignore the column with --map route="
        )
    return route


def _check(table: Table, found: Interactions) -> None:
    rows = zip(found.form, found.outcome, found.route, found.propensity, strict=True)
    for position, (form, outcome, route, propensity) in enumerate(rows):
        if form is None or position in table.outcome_only:
            continue
        if form.action is None:
            if outcome is not None or (form.correction is None and route in (None, "act")):
                table.reject(position, "action", "it is empty")
            found.propensity[position] = None
        elif route == "defer" and propensity is not None:
            table.reject(position, "propensity", "a deferred case has no propensity")
        elif form.correction is not None:
            try:
                check_agreement(outcome, form.action, form.correction)
            except MismatchError as error:
                table.reject(position, error.field, str(error))


def _fill_ids(table: Table, found: Interactions) -> None:
    """A row with no id is named by what it asked and did, and by how often that came before.

    Never by its outcome, which changes from one export to the next.
    """
    occurrences: dict[str, int] = {}
    for position, (own, form) in enumerate(zip(found.id, found.form, strict=True)):
        if own is None and form is not None:
            parts = (
                found.state[position],
                form.ask.identity,
                fold(form.label),
                fold(form.action or ""),
                found.time[position],
            )
            digest = hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()[:20]
            occurrences[digest] = occurrence = occurrences.get(digest, 0) + 1
            found.id[position] = f"{digest}-{occurrence}"
            if position in table.problems and not table.faults[position] & _IDENTIFYING:
                # Alone in a file of rejects, the row would be counted as the first of its kind.
                table.made_ids[position] = found.id[position]
