"""Converts between the store's rows and the records that heads read.

The store refers to options by id. The catalog knows each option's current name, former names,
description and merges.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from decisiontool import provenance
from decisiontool.data.datasets import loader
from decisiontool.data.examples import Example
from decisiontool_runtime.deciding.option_resolver import (
    FieldRow,
    OptionResolver,
    make_stored_question,
)
from decisiontool_runtime.names import normalise_name
from decisiontool_runtime.schema.records import (
    DEFAULT_QUESTION,
    Field,
    Option,
    Record,
    encode_json,
)
from decisiontool_runtime.schema.stored_options import StoredOption, StoredQuestion
from decisiontool_runtime.schema.stored_states import pack_state, unpack_state
from decisiontool_store import content
from decisiontool_store.gold import GoldLabel
from decisiontool_store.interactions import Interaction
from decisiontool_store.sql import Db


def make_stored_choice(names: Iterable[str]) -> StoredQuestion:
    return make_stored_question("choice", None, [Option(name, name) for name in names])


def make_gold_labels(examples: Iterable[Example]) -> list[GoldLabel]:
    """Convert examples, whose options must already be assigned, to the store's gold labels."""
    examples = list(examples)
    questions: dict[tuple[object, ...], StoredQuestion] = {}
    cases = {(id(e.state), id(e.structured or None)): e for e in examples}
    texts = {key: pack_state(e.state, e.structured) for key, e in cases.items()}

    def encode_question(e: Example) -> StoredQuestion:
        # Descriptions may be unhashable, but examples with the same question share one object.
        key = (e.kind, encode_json(e.instructions), e.options, id(e.descriptions))
        if key not in questions:
            names = e.options or ()
            described = zip(names, e.descriptions or [None] * len(names), strict=True)
            options = [Option(name, name, text) for name, text in described]
            questions[key] = make_stored_question(e.kind, e.instructions, options)
        return questions[key]

    return [
        GoldLabel(
            id=e.id,
            question=e.question,
            label=e.item,
            asked=encode_question(e),
            state=texts[id(e.state), id(e.structured or None)],
            answer=e.label,
            soft_target=e.soft,
            source=e.source or None,
            language=e.language or None,
            group_id=next(iter(e.groups), None),
            meta=e.meta,
            suggestion=e.suggestion,
        )
        for e in examples
    ]


def hash_gold_labels(rows: Iterable[GoldLabel]) -> str:
    return provenance.hash_rows(
        (r.id, r.question, r.label, r.asked.question_id, r.state, r.answer, *(r.soft_target or ()))
        + ((r.suggestion,) if r.suggestion else ())
        for r in rows
    )


R = TypeVar("R", bound=FieldRow)


class GroupedRows(NamedTuple, Generic[R]):
    records: list[Record]
    rows: list[R]
    """The row for each of the records' fields, in the same order."""

    @property
    def fields(self) -> list[Field]:
        return [field for record in self.records for field in record.fields]


class OptionCatalog(OptionResolver):
    """A log's options, applied to its stored rows and to labelled examples."""

    def __init__(self, options: Iterable[StoredOption] = ()) -> None:
        super().__init__(options)
        self._remapped: dict[tuple[object, ...], StoredQuestion] = {}

    @classmethod
    def load(cls, db: Db, log_id: int | None) -> "OptionCatalog":
        return cls(() if log_id is None else content.read_options(db, log_id))

    def list_option_ids(self, question: str) -> list[str]:
        """Return the ids of the log's own options, including retired and merged ones."""
        return [option.option_id for option in self._list_usual_options(question)]

    def get_aliases(self, question: str) -> dict[str, str]:
        """Map every normalised name, past or present, of each renamed option to its id."""
        renamed = (o for o in self._options.values() if o.question == question and o.former_names)
        return {normalise_name(name): o.option_id for o in renamed for name in o.names}

    def get_ids_by_name(self) -> dict[str, str]:
        """Map every normalised name that the log knows to its option's id, following merges."""
        options = (o for o in self._options.values() if o.question == DEFAULT_QUESTION)
        ordered = sorted(options, key=lambda option: option.usual)
        return {
            normalise_name(name): o.merged_into or o.option_id for o in ordered for name in o.names
        }

    def remap_examples(self, examples: list[Example]) -> list[Example]:
        """Replace option names by the log's ids, so that what a head learns carries over."""
        ids = self.get_ids_by_name()
        return loader.respell_labels(examples, ids) if ids else examples

    def remap_interaction(self, row: Interaction) -> Interaction:
        """Return the row with merged options treated as one.

        If its action or correction is one of the log's options but wasn't offered, that option is
        added to the row's question.
        """
        stored, question = row.asked, row.question
        named = (row.action, row.correction, row.recommendation, row.suggestion)
        if stored.kind != "choice":
            return row
        if not self._merges and all(key is None or key in stored.option_ids for key in named[:2]):
            return row
        remapped = (key and self._merges.get((question, key), key) for key in named)
        action, correction, pick, suggestion = remapped
        extra = [k for k in (action, correction) if k and (question, k) in self._options]
        if (key := (question, stored.question_id, *extra)) not in self._remapped:
            self._remapped[key] = self._remap_question(question, stored, extra)
        was_merged = (
            sum(self._merges.get((question, k), k) == action for k in stored.option_ids) > 1
        )
        return row._replace(
            asked=self._remapped[key],
            action=action,
            correction=correction,
            recommendation=pick,
            suggestion=suggestion,
            # The chance of taking any of the merged options was never logged.
            propensity=None if was_merged and row.propensity != 1 else row.propensity,
        )

    def _remap_question(
        self, question: str, stored: StoredQuestion, extra: Sequence[str]
    ) -> StoredQuestion:
        described = dict(zip(stored.option_ids, json.loads(stored.descriptions), strict=True))
        keys = (self._merges.get((question, key), key) for key in (*stored.option_ids, *extra))
        options = [Option(key, key, described.get(key)) for key in dict.fromkeys(keys)]
        remapped = make_stored_question("choice", json.loads(stored.instructions), options)
        return self._remapped.setdefault((remapped.question_id,), remapped)

    def group_rows(self, rows: Iterable[R]) -> GroupedRows[R]:
        """Group rows with the same id and state into records, in order of first appearance."""
        groups: dict[tuple[str, str], list[R]] = {}
        for row in rows:
            groups.setdefault((row.id, row.state), []).append(row)
        records = [
            self.build_record(members, *unpack_state(state))
            for (_, state), members in groups.items()
        ]
        return GroupedRows(records, [row for members in groups.values() for row in members])
