"""Answers as a policy sees them, one for each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from decisiontool.schema import claims
from decisiontool.stats.scores import Flags, Floats, Ints


class OptionSet(NamedTuple):
    """What a field asks."""

    question: str
    label: str
    """Empty unless the question is independent."""
    options: tuple[str, ...]

    def rule_names(self, place: int) -> tuple[str, ...]:
        """What a rule may call this answer, the most exact name first."""
        option = self.options[place]
        return (f"{self.label}/{option}", self.label) if self.label else (option,)


class TopAnswer(NamedTuple):
    """A distinct top answer. Rules treat all the cases that have it alike."""

    question: str
    names: tuple[str, ...]
    is_tbd: bool


@dataclass(frozen=True)
class Cases:
    option_sets: Sequence[OptionSet]
    option_set_index: Ints
    probabilities: Floats
    """Every field's, end to end. Padding would let a batch's width change a sum's rounding."""
    confidence: Floats
    tbd: Floats
    """The chance of "can't tell" against the top option, or NaN."""
    forced: Sequence[str | None] = ()
    """A rule that defers a case before the policy is asked. Empty if there is none."""
    auxiliary: Mapping[tuple[str, str], Floats] = field(default_factory=dict)
    """By channel and label."""

    @classmethod
    def from_padded(
        cls, menus: Sequence[OptionSet], padded: Floats, confidence: Floats, tbd: Floats
    ) -> "Cases":
        """From a menu and a row of probabilities for each field."""
        distinct: dict[OptionSet, int] = {}
        menu_of = np.array([distinct.setdefault(m, len(distinct)) for m in menus], dtype=np.int64)
        sizes = np.array([len(menu.options) for menu in menus])
        offered = np.arange(padded.shape[1]) < sizes[:, None]
        return cls(list(distinct), menu_of, padded[offered], confidence, tbd)

    def __len__(self) -> int:
        return len(self.option_set_index)

    def take(self, rows: Flags) -> "Cases":
        return replace(
            self,
            option_set_index=self.option_set_index[rows],
            probabilities=self.probabilities[np.repeat(rows, self.sizes)],
            confidence=self.confidence[rows],
            tbd=self.tbd[rows],
            forced=[rule for rule, kept in zip(self.forced, rows, strict=False) if kept],
            auxiliary={key: values[rows] for key, values in self.auxiliary.items()},
        )

    @cached_property
    def sizes(self) -> Ints:
        sizes = [len(menu.options) for menu in self.option_sets]
        return np.asarray(np.array(sizes)[self.option_set_index], dtype=np.int64)

    @cached_property
    def starts(self) -> Ints:
        return np.asarray(self.sizes.cumsum() - self.sizes, dtype=np.int64)

    @cached_property
    def top_probability(self) -> Floats:
        return np.maximum.reduceat(self.probabilities, self.starts)

    @cached_property
    def top(self) -> Ints:
        """Ties go to the first."""
        best = np.flatnonzero(self.probabilities == np.repeat(self.top_probability, self.sizes))
        return best[np.searchsorted(best, self.starts)] - self.starts

    @cached_property
    def second_probability(self) -> Floats:
        others = self.probabilities.copy()
        others[self.starts + self.top] = 0
        return np.maximum.reduceat(others, self.starts)

    @property
    def margin(self) -> Floats:
        return self.top_probability - self.second_probability

    @cached_property
    def entropy(self) -> Floats:
        """Over ln K, so from 0 to 1."""
        totals = np.maximum(np.add.reduceat(self.probabilities, self.starts), 1e-300)
        p = self.probabilities / np.repeat(totals, self.sizes)  # Separate chances needn't sum to 1.
        nats = -np.add.reduceat(p * np.log(np.where(p > 0, p, 1)), self.starts)
        return np.clip(nats / np.log(np.maximum(self.sizes, 2)), 0, 1)

    @cached_property
    def top_answers(self) -> tuple[list[TopAnswer], Ints]:
        """The distinct top answers, and each case's."""
        width, distinct = int(self.sizes.max(initial=1)), dict[TopAnswer, int]()
        codes, code_of = np.unique(self.option_set_index * width + self.top, return_inverse=True)
        places = []
        for number, top in (divmod(code, width) for code in codes.tolist()):
            menu = self.option_sets[number]
            choice = TopAnswer(
                menu.question, menu.names(top), claims.find_tbd_index(menu.options) == top
            )
            places.append(distinct.setdefault(choice, len(distinct)))
        return list(distinct), np.array(places, dtype=np.int64)[code_of]

    def case_probabilities(self, case: int) -> Floats:
        return self.probabilities[self.starts[case] :][: self.sizes[case]]
