"""Per-record probabilities with their labels, in a form that needs no store and no model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from decisiontool.data import traits
from decisiontool.policy.cases import Cases, Menu
from decisiontool.schema import claims
from decisiontool.schema.structured import unpack
from decisiontool.stats.scores import Flags, Floats, Ints, Results, chances, score, tbd_of
from decisiontool.workflows import policy_cases, results
from decisiontool_store.evaluations import Answer

Row: TypeAlias = dict[str, Any]
"""As `eval --predictions` reads it, with `confidence`, `tbd` and `trait`."""


def question_name(question: str, label: str) -> str:
    return f"{question}/{label}" if label else question


def rows_of(answers: Sequence[Answer]) -> list[Row]:
    found = []
    for each in answers:
        options = policy_cases.stored_menu(each.question, each.label, each.asked).options
        probabilities = chances(np.array([each.logits]), np.array([bool(each.separate)]))[0]
        state, instructions = unpack(each.state)[0] or "", json.loads(each.asked.instructions)
        defer = each.defer_logit
        found.append(
            {
                "id": each.id,
                "question": question_name(each.question, each.label),
                "probabilities": dict(zip(options, probabilities.tolist(), strict=True)),
                "label": each.gold,
                "confidence": each.confidence,
                "tbd": None if defer is None else float(tbd_of(np.array(defer))),
                "trait": traits.trait_of(state, instructions, each.gold),
            }
        )
    return found


@dataclass(frozen=True)
class Scored:
    rows: Sequence[Row]

    def column(self, key: str) -> list[Any]:
        return [row[key] for row in self.rows]

    @cached_property
    def menus(self) -> list[Menu]:
        return [Menu(row["question"], "", tuple(row["probabilities"])) for row in self.rows]

    @cached_property
    def padded(self) -> Floats:
        table = np.zeros((len(self.rows), max(len(menu.options) for menu in self.menus)))
        for line, each in zip(table, self.column("probabilities"), strict=True):
            line[: len(each)] = list(each.values())
        return table

    @cached_property
    def cases(self) -> Cases:
        numbers = (np.array(self.column(key), dtype=np.float64) for key in ("confidence", "tbd"))
        return Cases.of(self.menus, self.padded, *numbers)

    @cached_property
    def gold(self) -> Ints:
        pairs = zip(self.menus, self.column("label"), strict=True)
        return np.array([menu.options.index(label) for menu, label in pairs])

    @property
    def right(self) -> Flags:
        return np.asarray(self.cases.top == self.gold)

    @cached_property
    def tbd_place(self) -> Ints:
        """Of the option that says TBD, or -1."""
        places = (claims.tbd_place(menu.options) for menu in self.menus)
        return np.array([-1 if place is None else place for place in places])

    def classes(self, places: Ints, rows: Flags | None = None) -> list[tuple[str, str]]:
        """The question and the option at each row's place."""
        wanted = range(len(places)) if rows is None else np.flatnonzero(rows).tolist()
        return [(self.menus[i].question, self.menus[i].options[places[i]]) for i in wanted]

    @cached_property
    def results(self) -> Results:
        scores = score(self.padded, self.cases.sizes, self.gold)
        columns = vars(scores) | {key: self.column(key) for key in ("id", "question", "confidence")}
        predicted = [option for _, option in self.classes(scores.top)]
        named = {
            "label": [""] * len(self.rows),
            "gold": self.column("label"),
            "predicted": predicted,
        }
        return results.results_of(columns | named)
