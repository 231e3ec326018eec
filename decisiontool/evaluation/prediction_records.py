"""Per-record probabilities with their labels, in a form that needs no store and no model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from decisiontool.data.datasets import error_tags
from decisiontool.evaluation import routing_cases
from decisiontool.evaluation.labelled import results
from decisiontool.learning.predictions import pad_rows
from decisiontool.routing.cases import Cases, OptionSet
from decisiontool.schema import claims
from decisiontool.schema.stored_states import unpack_state
from decisiontool.stats.scores import (
    Flags,
    Floats,
    Ints,
    MetricInputs,
    score_fields,
    tbd_probability,
    to_probabilities,
)
from decisiontool_store.tracking.evaluations import StoredAnswer

PredictionRecord: TypeAlias = dict[str, Any]
"""As `eval --predictions` reads it, with `confidence`, `tbd` and `trait`."""


def format_question_name(question: str, label: str) -> str:
    return f"{question}/{label}" if label else question


def build_records(answers: Sequence[StoredAnswer]) -> list[PredictionRecord]:
    found = []
    for each in answers:
        options = routing_cases.build_stored_option_set(
            each.question, each.label, each.asked
        ).options
        probabilities = to_probabilities(np.array([each.logits]), np.array([bool(each.separate)]))[
            0
        ]
        state, instructions = unpack_state(each.state)[0] or "", json.loads(each.asked.instructions)
        defer = each.defer_logit
        found.append(
            {
                "id": each.id,
                "question": format_question_name(each.question, each.label),
                "probabilities": dict(zip(options, probabilities.tolist(), strict=True)),
                "label": each.gold,
                "confidence": each.confidence,
                "tbd": None if defer is None else float(tbd_probability(np.array(defer))),
                "trait": error_tags.tag_difficulty(state, instructions, each.gold),
            }
        )
    return found


@dataclass(frozen=True)
class PredictionTable:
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
        return np.array([menu.options.index(label) for menu, label in pairs])

    @property
    def right(self) -> Flags:
        return np.asarray(self.cases.top == self.gold)

    @cached_property
    def tbd_index(self) -> Ints:
        """Of the option that says TBD, or -1."""
        places = (claims.find_tbd_index(menu.options) for menu in self.option_sets)
        return np.array([-1 if place is None else place for place in places])

    def classes(self, places: Ints, rows: Flags | None = None) -> list[tuple[str, str]]:
        """The question and the option at each row's place."""
        wanted = range(len(places)) if rows is None else np.flatnonzero(rows).tolist()
        return [
            (self.option_sets[i].question, self.option_sets[i].options[places[i]]) for i in wanted
        ]

    @cached_property
    def results(self) -> MetricInputs:
        scores = score_fields(self.padded_probabilities, self.cases.sizes, self.gold)
        columns = vars(scores) | {key: self.column(key) for key in ("id", "question", "confidence")}
        predicted = [option for _, option in self.classes(scores.top)]
        named = {
            "label": [""] * len(self.rows),
            "gold": self.column("label"),
            "predicted": predicted,
        }
        return results.build_results(columns | named)
