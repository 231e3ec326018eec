"""A head's answers in the form that a policy reads, with one case for each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from decisiontool_runtime.arrays import NO_OPTION, Flags, Floats, Ints, deduplicate
from decisiontool_runtime.schema import claims


class OptionSet(NamedTuple):
    """A field's question and options."""

    question: str
    label: str
    """The label that the field asks about, or an empty string unless the question is independent.
    """
    options: tuple[str, ...]

    def rule_names(self, index: int) -> tuple[str, ...]:
        """Return the names by which a rule can refer to an option, most specific first."""
        option = self.options[index]
        return (f"{self.label}/{option}", self.label) if self.label else (option,)

    def find_option(self, name: str) -> int:
        """Return the named option's index, or NO_OPTION. A label alone names its side `true`."""
        if self.label:
            name = f"{name}/true" if name == self.label else name
        names = [self.rule_names(index)[0] for index in range(len(self.options))]
        return names.index(name) if name in names else NO_OPTION


class TopAnswer(NamedTuple):
    """A distinct top answer. Rules treat all the cases that have it alike."""

    question: str
    names: tuple[str, ...]
    is_tbd: bool


@dataclass(frozen=True)
class Cases:
    """A batch of answers. Every array is [cases], except for `probabilities`."""

    option_sets: Sequence[OptionSet]
    """The distinct option sets. `option_set_index` gives each case's."""
    option_set_index: Ints
    probabilities: Floats
    """All the cases' probabilities, concatenated. With padding, the rounding of a sum would depend
    on the width of the batch.
    """
    confidence: Floats
    tbd: Floats
    """The chance of "can't tell" against the top option, or NaN."""
    familiarity: Floats
    """How like the head's training states the case's state is, from 0 to 1, or NaN."""
    forced: Sequence[str | None] = ()
    """For each case, a rule that defers it whatever the policy says. Empty if no case has one."""
    auxiliary: Mapping[tuple[str, str], Floats] = field(default_factory=dict)
    """The probabilities of auxiliary labels, keyed by channel and label."""

    @classmethod
    def from_padded(
        cls,
        option_sets: Sequence[OptionSet],
        padded: Floats,
        confidence: Floats,
        tbd: Floats,
        familiarity: Floats | None = None,
    ) -> "Cases":
        """Build cases from each field's option set and its row of the [fields, K] `padded`."""
        distinct, index = deduplicate(option_sets)
        sizes = np.array([len(option_set.options) for option_set in option_sets])
        offered = np.arange(padded.shape[1]) < sizes[:, None]
        familiarity = np.full(len(sizes), np.nan) if familiarity is None else familiarity
        return cls(
            distinct, np.array(index, np.int64), padded[offered], confidence, tbd, familiarity
        )

    def __len__(self) -> int:
        return len(self.option_set_index)

    def take(self, rows: Flags) -> "Cases":
        return replace(
            self,
            option_set_index=self.option_set_index[rows],
            probabilities=self.probabilities[np.repeat(rows, self.sizes)],
            confidence=self.confidence[rows],
            tbd=self.tbd[rows],
            familiarity=self.familiarity[rows],
            forced=[rule for rule, selected in zip(self.forced, rows, strict=False) if selected],
            auxiliary={key: values[rows] for key, values in self.auxiliary.items()},
        )

    @cached_property
    def sizes(self) -> Ints:
        sizes = [len(option_set.options) for option_set in self.option_sets]
        return np.asarray(np.array(sizes)[self.option_set_index], dtype=np.int64)

    @cached_property
    def starts(self) -> Ints:
        """The offset of each case in `probabilities`."""
        return np.asarray(self.sizes.cumsum() - self.sizes, dtype=np.int64)

    @cached_property
    def top_probability(self) -> Floats:
        return np.maximum.reduceat(self.probabilities, self.starts)

    @cached_property
    def top(self) -> Ints:
        """The index of each case's top option. A tie goes to the first."""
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
        """Each case's entropy divided by ln K, so that it lies from 0 to 1."""
        totals = np.maximum(np.add.reduceat(self.probabilities, self.starts), 1e-300)
        p = self.probabilities / np.repeat(totals, self.sizes)  # Separate chances needn't sum to 1.
        nats = -np.add.reduceat(p * np.log(np.where(p > 0, p, 1)), self.starts)
        return np.clip(nats / np.log(np.maximum(self.sizes, 2)), 0, 1)

    @cached_property
    def top_answers(self) -> tuple[list[TopAnswer], Ints]:
        """The distinct top answers, and the index of each case's among them."""
        width = int(self.sizes.max(initial=1))
        codes, inverse = np.unique(self.option_set_index * width + self.top, return_inverse=True)
        answers = []
        for number, top in (divmod(code, width) for code in codes.tolist()):
            option_set = self.option_sets[number]
            is_tbd = claims.find_tbd_index(option_set.options) == top
            answers.append(TopAnswer(option_set.question, option_set.rule_names(top), is_tbd))
        distinct, indices = deduplicate(answers)
        return distinct, np.array(indices, dtype=np.int64)[inverse]

    def find_option(self, name: str, question: str) -> Ints:
        """Return the index of a question's option in each case, or NO_OPTION where it has none."""
        sets = self.option_sets
        indices = [x.find_option(name) if x.question == question else NO_OPTION for x in sets]
        return np.array(indices, dtype=np.int64)[self.option_set_index]

    def case_probabilities(self, case: int) -> Floats:
        return self.probabilities[self.starts[case] :][: self.sizes[case]]
