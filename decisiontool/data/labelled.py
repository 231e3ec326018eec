"""Labelled rows: a state with its label, or with whole questions and their targets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from decisiontool.data import cells, field_columns
from decisiontool.data.columns import Columns
from decisiontool.data.examples import Asked, Example, asked_of, fields_for
from decisiontool.data.formats import Block
from decisiontool.data.states import MEDIA_COLUMNS, STATE_COLUMNS, states_of
from decisiontool.data.suggestions import suggestions_of
from decisiontool.data.table import Table
from decisiontool.errors import listed
from decisiontool.events import OnEvent, ignore
from decisiontool.schema import claims
from decisiontool.schema.records import DEFAULT_QUESTION, Structured, as_text
from decisiontool_store.names import among, fold

_TAGS = ("group", "source", "language", "meta")

USUAL = {
    "state": (*STATE_COLUMNS, *claims.EVIDENCE_KEYS, "sentence1"),
    "claim": (*claims.CLAIM_KEYS, "sentence2"),
    "label": (
        *("targets", "label", "gold", "intent", "category", "class", "queue", "target"),
        "gold_label",
    ),
    **MEDIA_COLUMNS,
    **{name: (name,) for name in ("options", "id", "questions", "question", "question_name")},
    **{name: (name,) for name in ("fields", "suggestion", *_TAGS)},
}
"""The column names that are recognised for each field, best first."""

_NO_CONSENSUS = "-"
"""How SNLI and MultiNLI mark a pair on which people didn't agree. It is left out."""


class Posed(list[Example]):
    """Rows that bring whole questions. Their splits are taken as meant, and are never mended."""


def columns_for(mapped: Mapping[str, str] | None, log_fields: Mapping[str, str]) -> Columns:
    return Columns(USUAL, mapped or {}, log_fields)


def examples_of(
    blocks: Iterable[Block],
    columns: Columns,
    origin: str,
    split: str,
    unpacked: Path | None = None,
    on_event: OnEvent = ignore,
) -> list[Example]:
    """A row with no id of its own is named by its split and its position, from 1."""
    table = Table(blocks, columns, ("state", "label"), origin)
    numbered = [f"{split}-{position}" for position in range(1, len(table) + 1)]
    table.field_types = columns.field_types(table.header, table.mapping, origin)
    given = field_columns.structured_rows(table, on_event)
    states, ids = states_of(table, given, unpacked=unpacked), table.parsed("id", cells.text_of)
    structured = [own or {} for own in given]
    named = table.mapping.keys() & {"questions", "question_name"}
    if named or any(map(cells.is_object, table.cells("question"))):
        ids = [own or n for own, n in zip(ids, numbered, strict=True)]
        return _posed(table, states, structured, ids)
    picks = table.parsed("suggestion", cells.id_of)
    labels, offers = table.parsed("label", cells.name_of), table.parsed("options", cells.options_of)
    for position, (label, options) in enumerate(zip(labels, offers, strict=True)):
        if label and options and fold(label) not in map(fold, options):
            table.reject(position, "options", f"the label {label!r} isn't among them")
    # An insurer's `claim` column is no hypothesis, so the labels have to be verdicts as well.
    verdicts = [label and claims.verdict_of(label) for label in labels]
    judged = "claim" in columns.mapped or 2 * sum(map(bool, verdicts)) > len(labels)
    if judged := judged and "claim" in table.mapping:
        states = list(map(claims.state_of, states, table.parsed("claim", _claim_of)))
        for position, label in enumerate(labels):
            if label and not verdicts[position] and label != _NO_CONSENSUS:
                table.reject(position, "label", f"{label!r} isn't yes, no or tbd")
        offered = claims.VERDICTS if claims.TBD in verdicts else (claims.YES, claims.NO)
        labels, offers = verdicts, [offered] * len(table)
        picks = [pick and (claims.verdict_of(pick) or pick) for pick in picks]
    for position, (pick, options) in enumerate(zip(picks, offers, strict=True)):
        try:
            picks[position] = among(pick, options, "suggestion") if pick and options else pick
        except ValueError as error:
            table.reject(position, "suggestion", str(error))
    # In a helpdesk's export, Group is a team.
    tags = _tags(table, [name for name in _TAGS if name in columns.mapped or name == "meta"])
    table.refuse_problems("Fix or remove them.")
    if None in ids or len(set(ids)) < len(ids):
        ids = numbered
    rows = zip(ids, states, labels, offers, structured, picks, tags, strict=True)
    return [
        Example(i, state, label, menu, structured=fields, suggestion=pick, **own)
        for i, state, label, menu, fields, pick, own in rows
        if label
    ]


def _claim_of(cell: object) -> str:
    return as_text(cells.state_of(cell))


def _tags(table: Table, names: Iterable[str]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name in names:
        values = table.parsed(name, cells.meta_of if name == "meta" else cells.text_of)
        for tags, value in zip(found, values, strict=True):
            if value is not None:
                tags |= {"groups": (value,)} if name == "group" else {name: value}
    return found


def _posed(
    table: Table, states: list[Any], structured: Sequence[Structured], ids: list[str]
) -> Posed:
    found, firsts, asked = Posed(), dict[str, int](), dict[tuple[str, str, str], int]()
    columns = map(table.cells, ("questions", "question", "question_name", "options", "label"))
    picks = table.cells("suggestion")
    for position, (tags, *row) in enumerate(zip(_tags(table, _TAGS), *columns, strict=True)):
        record, tags = ids[position], tags | {"structured": structured[position]}
        try:
            own = [Example(record, states[position], **each, **tags) for each in _fields(*row)]
        except ValueError as error:
            table.reject(position, None, str(error))
            continue
        try:
            own = _with_suggestions(own, picks[position])
        except ValueError as error:
            table.reject(position, "suggestion", str(error))
        first = firsts.setdefault(record, position)
        again = [asked.setdefault((record, e.question, e.item), position) for e in own]
        if (states[first], structured[first]) != (states[position], structured[position]):
            table.reject(position, "id", f"row {table.numbers[first]} has it, and another state")
        elif (earlier := min(again, default=position)) != position:
            table.reject(position, "id", f"row {table.numbers[earlier]} has it, and this question")
        found += own
    table.refuse_problems("Fix or remove them.")
    return found


def _with_suggestions(record: list[Example], cell: Any) -> list[Example]:
    if cells.is_no_name(cell) or not record:
        return record
    menus = {e.question: (e.kind, e.options or ()) for e in record}
    picked = suggestions_of(cells.nested(cell) if cells.is_object(cell) else cell, menus)
    return [replace(e, suggestion=picked.get((e.question, e.item))) for e in record]


def _fields(
    questions: Any, question: Any, name: Any, options: Any, target: Any
) -> Iterator[dict[str, Any]]:
    if questions is not None:
        return fields_of(questions, target)
    if question is None and (names := cells.options_of(options)):
        question = {"type": "choice", "criteria": dict.fromkeys(names)}
    name = cells.text_of(name) or DEFAULT_QUESTION
    return fields_of({name: question}, {name: target})


def fields_of(questions: Any, targets: Any) -> Iterator[dict[str, Any]]:
    """Of questions and targets by name. One with no target is left out. Raises ValueError."""
    questions, targets = cells.nested(questions), cells.nested(targets)
    if not (isinstance(questions, Mapping) and isinstance(targets, Mapping)):
        raise ValueError("its questions and its targets must each be an object, by name")
    if not (given := {name: own for name, own in targets.items() if own is not None}):
        raise ValueError("it has no target")
    if strays := [name for name in given if questions.get(name) is None]:
        raise ValueError(f"it has a target but no question for {listed(map(repr, strays), 3)}")
    for name in (name for name in questions if name in given):
        try:
            own, named = questions[name], {"question": cells.name_of(name)}
            for field in fields_for(own if isinstance(own, Asked) else asked_of(own), given[name]):
                yield field | named
        except ValueError as error:
            raise ValueError(f"question {name!r}: {error}") from None
