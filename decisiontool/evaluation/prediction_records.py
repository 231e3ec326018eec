"""Converts stored rows to per-record predictions and labels that need no store and no model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from decisiontool.context import Context
from decisiontool.data import media_files
from decisiontool.data.datasets import error_tags
from decisiontool.evaluation import routing_cases
from decisiontool.evaluation.labelled import results
from decisiontool.stats.scores import MetricInputs, score_fields
from decisiontool_runtime.arrays import Flags, Floats, Ints, tbd_probability, to_probabilities
from decisiontool_runtime.heads.predictions import pad_rows
from decisiontool_runtime.routing.cases import Cases, OptionSet
from decisiontool_runtime.schema import claims
from decisiontool_runtime.schema.records import Content
from decisiontool_runtime.schema.stored_states import unpack_inline, unpack_state
from decisiontool_store.tracking.evaluations import StoredAnswer

PredictionRecord: TypeAlias = dict[str, Any]
"""A row as `eval --predictions` reads it, with the added keys `confidence`, `tbd` and `trait`."""


def format_question_name(question: str, label: str) -> str:
    return f"{question}/{label}" if label else question


def expand_state(context: Context, state: str) -> Content:
    """Return a stored state as a user should see it, with a path for each of its media files."""
    return media_files.expand_stored_paths(unpack_inline(state), context.media_folder)


def _build_record(row: StoredAnswer) -> PredictionRecord:
    options = routing_cases.build_stored_option_set(row.question, row.label, row.asked).options
    (probabilities,) = to_probabilities(np.array([row.logits]), np.array([bool(row.separate)]))
    state, instructions = unpack_state(row.state)[0] or "", json.loads(row.asked.instructions)
    defer = row.defer_logit
    return {
        "id": row.id,
        "question": format_question_name(row.question, row.label),
        "probabilities": dict(zip(options, probabilities.tolist(), strict=True)),
        "label": row.gold,
        "confidence": row.confidence,
        "tbd": None if defer is None else float(tbd_probability(np.array(defer))),
        "trait": error_tags.tag_difficulty(state, instructions, row.gold),
    }


def build_records(answers: Sequence[StoredAnswer]) -> list[PredictionRecord]:
    return list(map(_build_record, answers))


@dataclass(frozen=True)
class PredictionTable:
    """Presents prediction records as arrays, for metrics and for routing."""

    rows: Sequence[PredictionRecord]

    def column(self, key: str) -> list[Any]:
        return [row[key] for row in self.rows]

    @cached_property
    def option_sets(self) -> list[OptionSet]:
        return [OptionSet(row["question"], "", tuple(row["probabilities"])) for row in self.rows]

    @cached_property
    def padded_probabilities(self) -> Floats:
        return pad_rows([list(each.values()) for each in self.column("probabilities")])

    @cached_property
    def cases(self) -> Cases:
        numbers = (np.array(self.column(key), dtype=np.float64) for key in ("confidence", "tbd"))
        return Cases.from_padded(self.option_sets, self.padded_probabilities, *numbers)

    @cached_property
    def gold(self) -> Ints:
        pairs = zip(self.option_sets, self.column("label"), strict=True)
        return np.array([offered.options.index(label) for offered, label in pairs])

    @property
    def right(self) -> Flags:
        return np.asarray(self.cases.top == self.gold)

    @cached_property
    def tbd_index(self) -> Ints:
        """The index of each row's TBD option, or -1 if the row has none."""
        indices = (claims.find_tbd_index(offered.options) for offered in self.option_sets)
        return np.array([-1 if index is None else index for index in indices])

    def classes(self, indices: Ints, rows: Flags | None = None) -> list[tuple[str, str]]:
        """Return each row's question and its option at `indices`, for the chosen `rows` or all."""
        chosen = range(len(indices)) if rows is None else np.flatnonzero(rows).tolist()
        sets = self.option_sets
        return [(sets[i].question, sets[i].options[indices[i]]) for i in chosen]

    @cached_property
    def results(self) -> MetricInputs:
        scores = score_fields(self.padded_probabilities, self.cases.sizes, self.gold)
        columns = vars(scores) | {key: self.column(key) for key in ("id", "question", "confidence")}
        columns["predicted"] = [option for _, option in self.classes(scores.top)]
        columns |= {"label": [""] * len(self.rows), "gold": self.column("label")}
        return results.build_results(columns)
