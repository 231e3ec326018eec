"""A log's training rows, divided by question into the arrays that a stack is fitted to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.schema.records import Field, Record
from decisiontool.stacking.arrays import NO_OPTION, Matrix, StateFeatures
from decisiontool.stacking.examples import FeedbackArrays, QuestionExamples
from decisiontool.stacking.featurizer import Featurizer
from decisiontool.stacking.questions import FieldIndex, QuestionKey, StackQuestion
from decisiontool.stats.scores import Flags, Ints, log_softmax

# A question is stacked only if its options recur, since each option gets weights of its own.
_MIN_ROWS = 5
_MIN_OFFERS = 3
_MIN_RECURRING_SHARE = 0.8
_MAX_OPTIONS = 2000
_MIN_REWORDING_SHARE = 0.8

# An option that came late, and has next to no examples yet, is better known by its name.
_LATE_OPTION_SHARE = 0.2
_MIN_EXAMPLES = 3


@dataclass(frozen=True)
class QuestionRows:
    question: StackQuestion
    keys: frozenset[QuestionKey]
    """One for each of its wordings."""
    rows: Ints
    """Positions among all the fields."""
    columns: Ints
    """[rows, width]: the question's column for each option of a row, or NO_OPTION past the last."""

    def spread(self, values: np.typing.NDArray[np.generic]) -> np.typing.NDArray[np.generic]:
        """From [all fields, width] in each field's own order, to [rows, K] by column."""
        rows, places = np.nonzero(self.columns != NO_OPTION)
        table = np.zeros((len(self.rows), len(self.question.options)), dtype=values.dtype)
        table[rows, self.columns[rows, places]] = values[self.rows[rows], places]
        return table

    def gather(self, logits: Matrix, rows: Ints, width: int) -> Matrix:
        """The reverse of `spread` for the logits of some rows, with -inf past a field's options."""
        columns, table = self.columns[rows], np.full((len(rows), width), -np.inf, dtype=np.float32)
        taken = np.take_along_axis(logits, columns, axis=1)
        table[:, : columns.shape[1]] = np.where(columns == NO_OPTION, -np.inf, taken)
        return table

    def column_of(self, places: Ints) -> Ints:
        own = places[self.rows]
        return np.where(own == NO_OPTION, NO_OPTION, self.columns[np.arange(len(own)), own])


@dataclass(frozen=True)
class StackDataset:
    feedback: FeedbackArrays
    """For every field, with its options in its own order."""
    questions: list[QuestionRows]
    featurizer: Featurizer
    features: StateFeatures
    """For each record."""
    record_of: Ints

    @classmethod
    def from_records(
        cls, records: Sequence[Record], embeddings: Matrix, feedback: FeedbackArrays
    ) -> "StackDataset":
        index, questions = FieldIndex(records), []
        for wordings in _group_by_question(index):
            if len(wordings.rows) < _MIN_ROWS or not _recur(wordings.offers):
                continue
            rows = np.sort(wordings.rows)
            question = StackQuestion(wordings.keys[-1], sorted(wordings.offers))
            if len(np.unique(feedback.fold[rows])) > 1:
                columns = index.columns(question, rows)
                questions.append(QuestionRows(question, frozenset(wordings.keys), rows, columns))
        options = sum(len(each.question.options) for each in questions)
        return cls(
            feedback, questions, *Featurizer.fit(records, embeddings, options), index.record_index
        )

    @property
    def stacked(self) -> Flags:
        """Whether each field belongs to one of `questions`."""
        flags = np.zeros(len(self.record_of), dtype=bool)
        for each in self.questions:
            flags[each.rows] = True
        return flags

    def has_question(self, field: Field) -> bool:
        key = QuestionKey.from_field(field)
        return any(key in each.keys for each in self.questions)

    def build_examples(self, own: QuestionRows, base: Matrix) -> QuestionExamples:
        """`base` holds the starting head's logits for every field."""
        feedback = replace(
            self.feedback.take(own.rows),
            offered=own.spread(self.feedback.offered).astype(bool),
            action=own.column_of(self.feedback.action),
            correction=own.column_of(self.feedback.correction),
            suggestion=own.column_of(self.feedback.suggestion),
        )
        logs = log_softmax(np.where(feedback.offered, own.spread(base), -np.inf))
        records = self.record_of[own.rows]
        whole = np.array_equal(records, np.arange(len(self.features.embeddings)))
        features = self.features if whole else self.features.take(records)
        return QuestionExamples(
            features, np.where(feedback.offered, logs, 0).astype(np.float32), feedback
        )


@dataclass
class _QuestionWordings:
    """One question, oldest wording first, with its rows and how often each option was offered."""

    keys: list[QuestionKey]
    rows: list[int]
    offers: Counter[str]

    def is_reworded_as(self, later: "_QuestionWordings") -> bool:
        """Whether `later` took this question's place, with the same options under new instructions.

        Two options, such as yes and no, are too few to show that the question is still the same.
        """
        shared = len(self.offers.keys() & later.offers.keys())
        replaced = later.rows[0] >= self.rows[int(_MIN_REWORDING_SHARE * len(self.rows))]
        return replaced and shared >= max(3, _MIN_REWORDING_SHARE * len(later.offers))


def _group_by_question(index: FieldIndex) -> list[_QuestionWordings]:
    keys = list(map(QuestionKey.from_field, index.distinct))
    found = {key: _QuestionWordings([key], [], Counter()) for key in keys}
    own = [found[key] for key in keys]
    for row, place in enumerate(index.distinct_index.tolist()):
        own[place].rows.append(row)
    for each, field, times in zip(
        own, index.distinct, np.bincount(index.distinct_index), strict=True
    ):
        each.offers.update(dict.fromkeys(field.keys, int(times)))
    questions, newest = [], dict[tuple[str, str], _QuestionWordings]()
    for key, each in found.items():
        earlier = newest.get((key.name, key.subject))
        if earlier is not None and earlier.is_reworded_as(each):
            earlier.keys.append(key)
            earlier.rows += each.rows
            earlier.offers.update(each.offers)
        else:
            questions.append(each)
            newest[key.name, key.subject] = each
    return questions


def _recur(offers: Counter[str]) -> bool:
    recurring = sum(count for count in offers.values() if count >= _MIN_OFFERS)
    return len(offers) <= _MAX_OPTIONS and recurring >= _MIN_RECURRING_SHARE * offers.total()


def mask_late_options(question: StackQuestion, feedback: FeedbackArrays) -> StackQuestion:
    """The question as a head keeps it, with the options that it has hardly met marked as unseen."""
    offers, confirmed = feedback.offered.sum(axis=0), feedback.confirmed
    examples = np.bincount(confirmed[confirmed != NO_OPTION], minlength=len(offers))
    expected = feedback.offered.T @ (1 / feedback.offered.sum(axis=1))
    late = (offers < _LATE_OPTION_SHARE * np.median(offers)) | (offers < _MIN_OFFERS)
    late &= (examples < _MIN_EXAMPLES) & (expected < 4 * _MIN_EXAMPLES)
    options = [None if flag else key for key, flag in zip(question.options, late, strict=True)]
    return StackQuestion(question.key, options)
