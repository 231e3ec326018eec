"""Divides a log's training rows by question into the arrays that a stack is fitted to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stacking.arrays import to_scipy
from decisiontool.stacking.examples import FeedbackArrays, QuestionExamples
from decisiontool_runtime.arrays import NO_OPTION, Flags, Ints, Matrix, log_softmax
from decisiontool_runtime.schema.records import Field, Record
from decisiontool_runtime.stack.features import StateFeatures
from decisiontool_runtime.stack.featurizer import Featurizer
from decisiontool_runtime.stack.questions import FieldIndex, QuestionKey, StackQuestion

# A question is stacked only if its options recur, since each option gets weights of its own.
_MIN_ROWS = 5
_MIN_OFFERS = 3
_MIN_RECURRING_SHARE = 0.8
_MAX_OPTIONS = 2000
_MIN_REWORDING_SHARE = 0.8

# An option that was added late, and has almost no examples, is better predicted from its name.
_LATE_OPTION_SHARE = 0.2
_MIN_EXAMPLES = 3


@dataclass(frozen=True)
class QuestionRows:
    """The fields of a log that ask one question, and how their options map to its columns."""

    question: StackQuestion
    keys: frozenset[QuestionKey]
    """One key for each wording of the question."""
    rows: Ints
    """The positions of the question's fields among all the log's fields."""
    columns: Ints
    """[rows, width]: the question's column for each option of a row, or NO_OPTION past the last."""

    def spread(self, values: np.typing.NDArray[np.generic]) -> np.typing.NDArray[np.generic]:
        """Convert [all fields, width], in each field's option order, to [rows, K] by column."""
        rows, indices = np.nonzero(self.columns != NO_OPTION)
        table = np.zeros((len(self.rows), len(self.question.options)), dtype=values.dtype)
        table[rows, self.columns[rows, indices]] = values[self.rows[rows], indices]
        return table

    def gather(self, logits: Matrix, rows: Ints, width: int) -> Matrix:
        """Undo `spread` for the logits of some rows, with -inf past each field's options."""
        columns, table = self.columns[rows], np.full((len(rows), width), -np.inf, dtype=np.float32)
        taken = np.take_along_axis(logits, columns, axis=1)
        table[:, : columns.shape[1]] = np.where(columns == NO_OPTION, -np.inf, taken)
        return table

    def to_columns(self, indices: Ints) -> Ints:
        """Convert an option index for every field to a column for each of this question's rows."""
        chosen = indices[self.rows]
        columns = self.columns[np.arange(len(chosen)), chosen]
        return np.where(chosen == NO_OPTION, NO_OPTION, columns)


@dataclass(frozen=True)
class StackDataset:
    feedback: FeedbackArrays
    """The feedback on every field, with options in the field's own order."""
    questions: list[QuestionRows]
    featurizer: Featurizer
    features: StateFeatures
    """The features of each record."""
    record_index: Ints

    @classmethod
    def from_records(
        cls, records: Sequence[Record], embeddings: Matrix, feedback: FeedbackArrays
    ) -> "StackDataset":
        index, questions = FieldIndex(records), []
        for wordings in _group_by_question(index):
            if len(wordings.rows) < _MIN_ROWS or not _has_recurring_options(wordings.offers):
                continue
            rows = np.sort(wordings.rows)
            question = StackQuestion(wordings.keys[-1], sorted(wordings.offers))
            if len(np.unique(feedback.fold[rows])) > 1:
                columns = index.columns(question, rows)
                questions.append(QuestionRows(question, frozenset(wordings.keys), rows, columns))
        options = sum(len(question.question.options) for question in questions)
        featurizer, features = Featurizer.fit(records, embeddings, options)
        features = replace(features, words=to_scipy(features.words))
        return cls(feedback, questions, featurizer, features, index.record_index)

    @property
    def stacked(self) -> Flags:
        """Whether each field belongs to one of `questions`."""
        flags = np.zeros(len(self.record_index), dtype=bool)
        for question in self.questions:
            flags[question.rows] = True
        return flags

    def has_question(self, field: Field) -> bool:
        key = QuestionKey.from_field(field)
        return any(key in question.keys for question in self.questions)

    def build_examples(self, question: QuestionRows, base: Matrix) -> QuestionExamples:
        """Build one question's arrays. `base` holds the starting head's logits for every field."""
        feedback = replace(
            self.feedback.take(question.rows),
            offered=question.spread(self.feedback.offered).astype(bool),
            action=question.to_columns(self.feedback.action),
            correction=question.to_columns(self.feedback.correction),
            suggestion=question.to_columns(self.feedback.suggestion),
        )
        logs = log_softmax(np.where(feedback.offered, question.spread(base), -np.inf))
        records = self.record_index[question.rows]
        whole = np.array_equal(records, np.arange(len(self.features.embeddings)))
        features = self.features if whole else self.features.take(records)
        logs = np.where(feedback.offered, logs, 0).astype(np.float32)
        return QuestionExamples(features, logs, feedback)


@dataclass
class _QuestionWordings:
    """One question, oldest wording first, with its rows and how often each option was offered."""

    keys: list[QuestionKey]
    rows: list[int]
    offers: Counter[str]

    def is_reworded_as(self, later: "_QuestionWordings") -> bool:
        """Whether `later` replaced this question, with the same options under new instructions.

        Two options, such as yes and no, are too few to show that the question is still the same.
        """
        shared = len(self.offers.keys() & later.offers.keys())
        replaced = later.rows[0] >= self.rows[int(_MIN_REWORDING_SHARE * len(self.rows))]
        return replaced and shared >= max(3, _MIN_REWORDING_SHARE * len(later.offers))


def _group_by_question(index: FieldIndex) -> list[_QuestionWordings]:
    keys = list(map(QuestionKey.from_field, index.distinct))
    by_key = {key: _QuestionWordings([key], [], Counter()) for key in keys}
    groups = [by_key[key] for key in keys]
    for row, number in enumerate(index.distinct_index.tolist()):
        groups[number].rows.append(row)
    counts = np.bincount(index.distinct_index)
    for group, field, times in zip(groups, index.distinct, counts, strict=True):
        group.offers.update(dict.fromkeys(field.keys, int(times)))
    questions, newest = [], dict[tuple[str, str], _QuestionWordings]()
    for key, group in by_key.items():
        earlier = newest.get((key.name, key.subject))
        if earlier is not None and earlier.is_reworded_as(group):
            earlier.keys.append(key)
            earlier.rows += group.rows
            earlier.offers.update(group.offers)
        else:
            questions.append(group)
            newest[key.name, key.subject] = group
    return questions


def _has_recurring_options(offers: Counter[str]) -> bool:
    recurring = sum(count for count in offers.values() if count >= _MIN_OFFERS)
    return len(offers) <= _MAX_OPTIONS and recurring >= _MIN_RECURRING_SHARE * offers.total()


def mask_late_options(question: StackQuestion, feedback: FeedbackArrays) -> StackQuestion:
    """Return the question with its late, barely observed options marked as unseen."""
    offers, confirmed = feedback.offered.sum(axis=0), feedback.confirmed
    examples = np.bincount(confirmed[confirmed != NO_OPTION], minlength=len(offers))
    expected = feedback.offered.T @ (1 / feedback.offered.sum(axis=1))
    late = (offers < _LATE_OPTION_SHARE * np.median(offers)) | (offers < _MIN_OFFERS)
    late &= (examples < _MIN_EXAMPLES) & (expected < 4 * _MIN_EXAMPLES)
    options = [None if flag else key for key, flag in zip(question.options, late, strict=True)]
    return StackQuestion(question.key, options)
