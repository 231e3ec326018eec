"""Labelled rows: a state with its label, or with whole questions and their targets.

Examples as the rows of a file: a state, its questions and their targets.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from decisiontool.data import cells, structured_fields
from decisiontool.data.columns import ColumnMatcher
from decisiontool.data.examples import (
    DatasetQuestion,
    Example,
    has_numeric_levels,
    parse_dataset_question,
    parse_target,
)
from decisiontool.data.formats import Block
from decisiontool.data.state_columns import MEDIA_COLUMNS, STATE_COLUMNS, parse_states
from decisiontool.data.suggestion_cells import parse_suggestions
from decisiontool.data.table import InputTable
from decisiontool.errors import join_names
from decisiontool.events import OnEvent, ignore_event
from decisiontool.schema import claims
from decisiontool.schema.questions import build_question
from decisiontool.schema.records import DEFAULT_QUESTION, Option, Structured, as_text
from decisiontool_store.names import match_name, normalise_name

_TAGS = ("group", "source", "language", "meta")

LABELLED_COLUMNS = {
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


class ExplicitQuestionExamples(list[Example]):
    """Rows that bring whole questions. Their splits are taken as meant, and are never mended."""


def build_column_matcher(
    mapped: Mapping[str, str] | None, log_fields: Mapping[str, str]
) -> ColumnMatcher:
    return ColumnMatcher(LABELLED_COLUMNS, mapped or {}, log_fields)


def parse_examples(
    blocks: Iterable[Block],
    columns: ColumnMatcher,
    origin: str,
    split: str,
    unpacked: Path | None = None,
    on_event: OnEvent = ignore_event,
) -> list[Example]:
    """A row with no id of its own is named by its split and its position, from 1."""
    table = InputTable(blocks, columns, ("state", "label"), origin)
    numbered = [f"{split}-{position}" for position in range(1, len(table) + 1)]
    table.field_types = columns.match_field_types(table.header, table.mapping, origin)
    given = structured_fields.parse_structured_rows(table, on_event)
    states, ids = (
        parse_states(table, given, unpacked=unpacked),
        table.parse_field("id", cells.parse_text),
    )
    structured = [own or {} for own in given]
    named = table.mapping.keys() & {"questions", "question_name"}
    if named or any(map(cells.is_object, table.cells("question"))):
        ids = [own or n for own, n in zip(ids, numbered, strict=True)]
        return _posed(table, states, structured, ids)
    picks = table.parse_field("suggestion", cells.parse_id)
    labels, offers = (
        table.parse_field("label", cells.parse_name),
        table.parse_field("options", cells.parse_options),
    )
    for position, (label, options) in enumerate(zip(labels, offers, strict=True)):
        if label and options and normalise_name(label) not in map(normalise_name, options):
            table.reject(position, "options", f"the label {label!r} isn't among them")
    # An insurer's `claim` column is no hypothesis, so the labels have to be verdicts as well.
    verdicts = [label and claims.parse_verdict(label) for label in labels]
    judged = "claim" in columns.mapped or 2 * sum(map(bool, verdicts)) > len(labels)
    if judged := judged and "claim" in table.mapping:
        states = list(map(claims.build_claim_state, states, table.parse_field("claim", _claim_of)))
        for position, label in enumerate(labels):
            if label and not verdicts[position] and label != _NO_CONSENSUS:
                table.reject(position, "label", f"{label!r} isn't yes, no or tbd")
        offered = claims.VERDICTS if claims.TBD in verdicts else (claims.YES, claims.NO)
        labels, offers = verdicts, [offered] * len(table)
        picks = [pick and (claims.parse_verdict(pick) or pick) for pick in picks]
    for position, (pick, options) in enumerate(zip(picks, offers, strict=True)):
        try:
            picks[position] = match_name(pick, options, "suggestion") if pick and options else pick
        except ValueError as error:
            table.reject(position, "suggestion", str(error))
    # In a helpdesk's export, Group is a team.
    tags = _tags(table, [name for name in _TAGS if name in columns.mapped or name == "meta"])
    table.raise_on_problems("Fix or remove them.")
    if None in ids or len(set(ids)) < len(ids):
        ids = numbered
    rows = zip(ids, states, labels, offers, structured, picks, tags, strict=True)
    return [
        Example(i, state, label, menu, structured=fields, suggestion=pick, **own)
        for i, state, label, menu, fields, pick, own in rows
        if label
    ]


def _claim_of(cell: object) -> str:
    return as_text(cells.parse_state(cell))


def _tags(table: InputTable, names: Iterable[str]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name in names:
        values = table.parse_field(name, cells.parse_meta if name == "meta" else cells.parse_text)
        for tags, value in zip(found, values, strict=True):
            if value is not None:
                tags |= {"groups": (value,)} if name == "group" else {name: value}
    return found


def _posed(
    table: InputTable, states: list[Any], structured: Sequence[Structured], ids: list[str]
) -> ExplicitQuestionExamples:
    found, firsts, asked = (
        ExplicitQuestionExamples(),
        dict[str, int](),
        dict[tuple[str, str, str], int](),
    )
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
            table.reject(
                position, "id", f"row {table.row_numbers[first]} has it, and another state"
            )
        elif (earlier := min(again, default=position)) != position:
            table.reject(
                position, "id", f"row {table.row_numbers[earlier]} has it, and this question"
            )
        found += own
    table.raise_on_problems("Fix or remove them.")
    return found


def _with_suggestions(record: list[Example], cell: Any) -> list[Example]:
    if cells.is_missing_name(cell) or not record:
        return record
    menus = {e.question: (e.kind, e.options or ()) for e in record}
    picked = parse_suggestions(cells.parse_nested(cell) if cells.is_object(cell) else cell, menus)
    return [replace(e, suggestion=picked.get((e.question, e.item))) for e in record]


def _fields(
    questions: Any, question: Any, name: Any, options: Any, target: Any
) -> Iterator[dict[str, Any]]:
    if questions is not None:
        return parse_targets(questions, target)
    if question is None and (names := cells.parse_options(options)):
        question = {"type": "choice", "criteria": dict.fromkeys(names)}
    name = cells.parse_text(name) or DEFAULT_QUESTION
    return parse_targets({name: question}, {name: target})


def parse_targets(questions: Any, targets: Any) -> Iterator[dict[str, Any]]:
    """Of questions and targets by name. One with no target is left out. Raises ValueError."""
    questions, targets = cells.parse_nested(questions), cells.parse_nested(targets)
    if not (isinstance(questions, Mapping) and isinstance(targets, Mapping)):
        raise ValueError("its questions and its targets must each be an object, by name")
    if not (given := {name: own for name, own in targets.items() if own is not None}):
        raise ValueError("it has no target")
    if strays := [name for name in given if questions.get(name) is None]:
        raise ValueError(f"it has a target but no question for {join_names(map(repr, strays), 3)}")
    for name in (name for name in questions if name in given):
        try:
            own, named = questions[name], {"question": cells.parse_name(name)}
            for field in parse_target(
                own if isinstance(own, DatasetQuestion) else parse_dataset_question(own),
                given[name],
            ):
                yield field | named
        except ValueError as error:
            raise ValueError(f"question {name!r}: {error}") from None


class ExampleSerialiser:
    def __init__(self) -> None:
        self._last: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {}

    def serialise(self, fields: Sequence[Example]) -> tuple[dict[str, Any], dict[str, Any]]:
        """One record's questions and targets, by name."""
        questions, targets = {}, {}
        for name, same in groupby(fields, key=lambda example: example.question):
            own = list(same)
            questions[name], targets[name] = self._question(own[0]), _target(own)
        return questions, targets

    def _question(self, example: Example) -> dict[str, Any]:
        """Most rows ask what the one before did."""
        key = (example.kind, example.instructions, example.options, example.descriptions)
        if self._last.get(example.question, ((),))[0] != key:
            names = example.options or ()
            described = zip(names, example.descriptions or [None] * len(names), strict=True)
            options = [Option(name, name, text) for name, text in described]
            dumped = build_question(example.kind, example.instructions, options).model_dump()
            self._last[example.question] = key, {k: v for k, v in dumped.items() if v is not None}
        return self._last[example.question][1]


def _target(fields: Sequence[Example]) -> Any:
    first = fields[0]
    if first.kind == "independent":
        return {each.item: _yes(each) for each in fields}
    if first.kind == "noul":
        return _yes(first)
    if has_numeric_levels(first.kind, first.descriptions or ()):
        return list(first.soft or (int(name == first.label) for name in first.options or ()))
    if first.soft is not None:
        return dict(zip(first.options or (), first.soft, strict=True))
    return int(first.label) if first.kind == "score" else first.label


def _yes(example: Example) -> bool | float:
    return example.label == "true" if example.soft is None else example.soft[1]
