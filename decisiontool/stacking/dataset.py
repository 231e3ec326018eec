"""A log's training rows, divided by question into the arrays that a stack is fitted to."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.schema.records import Field, Record
from decisiontool.stacking.arrays import NO_OPTION, Features, Matrix
from decisiontool.stacking.examples import Examples, Feedback
from decisiontool.stacking.featurizer import Featurizer
from decisiontool.stacking.questions import FieldIndex, Question, QuestionKey
from decisiontool.stats.scores import Flags, Ints, log_softmax

# A question is stacked only if its options recur, since each option gets weights of its own.
_MIN_ROWS = 5
_MIN_OFFERS = 3
_MIN_RECURRING_SHARE = 0.8
_MAX_OPTIONS = 2000

# An option that came late, and has next to no examples yet, is better known by its name.
_LATE_OPTION_SHARE = 0.2
_MIN_EXAMPLES = 3


@dataclass(frozen=True)
class QuestionRows:
    question: Question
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
class Dataset:
    feedback: Feedback
    """For every field, with its options in its own order."""
    questions: list[QuestionRows]
    featurizer: Featurizer
    features: Features
    """For each record."""
    record_of: Ints

    @classmethod
    def of(cls, records: Sequence[Record], embeddings: Matrix, feedback: Feedback) -> "Dataset":
        index, grouped = FieldIndex(records), defaultdict(list)
        for place, field in enumerate(index.distinct):
            grouped[QuestionKey.of(field)].append(place)
        times, questions = np.bincount(index.distinct_of).tolist(), []
        for key, distinct in grouped.items():
            offers: Counter[str] = Counter()
            for place in distinct:
                offers.update(dict.fromkeys(index.distinct[place].keys, times[place]))
            if sum(times[place] for place in distinct) < _MIN_ROWS or not _recur(offers):
                continue
            rows, question = index.rows(distinct), Question(key, sorted(offers))
            if len(np.unique(feedback.fold[rows])) > 1:
                questions.append(QuestionRows(question, rows, index.columns(question, rows)))
        options = sum(len(each.question.options) for each in questions)
        return cls(
            feedback, questions, *Featurizer.fit(records, embeddings, options), index.record_of
        )

    @property
    def stacked(self) -> Flags:
        """Whether each field belongs to one of `questions`."""
        flags = np.zeros(len(self.record_of), dtype=bool)
        for each in self.questions:
            flags[each.rows] = True
        return flags

    def has_question(self, field: Field) -> bool:
        return QuestionKey.of(field) in {each.question.key for each in self.questions}

    def examples(self, own: QuestionRows, base: Matrix) -> Examples:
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
        return Examples(features, np.where(feedback.offered, logs, 0).astype(np.float32), feedback)


def _recur(offers: Counter[str]) -> bool:
    recurring = sum(count for count in offers.values() if count >= _MIN_OFFERS)
    return len(offers) <= _MAX_OPTIONS and recurring >= _MIN_RECURRING_SHARE * offers.total()


def without_late_options(question: Question, feedback: Feedback) -> Question:
    """The question as a head keeps it, with the options that it has hardly met marked as unseen."""
    offers, confirmed = feedback.offered.sum(axis=0), feedback.confirmed
    examples = np.bincount(confirmed[confirmed != NO_OPTION], minlength=len(offers))
    expected = feedback.offered.T @ (1 / feedback.offered.sum(axis=1))
    late = (offers < _LATE_OPTION_SHARE * np.median(offers)) | (offers < _MIN_OFFERS)
    late &= (examples < _MIN_EXAMPLES) & (expected < 4 * _MIN_EXAMPLES)
    options = [None if flag else key for key, flag in zip(question.options, late, strict=True)]
    return Question(question.key, options)
