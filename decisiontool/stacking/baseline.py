"""The baseline that a head must not lose to, and how logged outcomes compare two models."""

from dataclasses import dataclass

import numpy as np

from decisiontool.stacking.arrays import mask_logits, one_hot
from decisiontool.stacking.examples import FeedbackArrays, QuestionExamples
from decisiontool.stacking.linear import SoftmaxTargets, fit_softmax
from decisiontool.stats import bootstrap
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.empirical_likelihood import standard_error
from decisiontool.stats.proportions import Z_95
from decisiontool_runtime.arrays import NO_OPTION, Flags, Ints, Matrix, RowArrays
from decisiontool_runtime.stack.linear_model import LinearModel

_C_AND_STEPS = (10.0, 15)
# With fewer independent rows than this, a normal interval is too narrow to give a verdict.
_MIN_UNITS = 20

RIGHT, UNKNOWN, WRONG = 1.0, 0.5, 0.0


@dataclass(frozen=True)
class OutcomeSupport(RowArrays):
    """What a log's outcomes may be taken to show about its cases."""

    one_right: Flags
    """[rows]: whether exactly one of the row's options is right."""
    random_outcomes: bool
    """Whether the rows with outcomes stand for the pending rows too."""
    missing_share: float
    """The share of the log's cases that have no outcome and aren't among the rows."""


def fit_baseline(examples: QuestionExamples, word_columns: int) -> LinearModel:
    """Fit a class-balanced logistic regression to the successes, on embeddings and TF-IDF words.

    This is what a user could write in ten lines of scikit-learn. A correction counts as a success.
    """
    confirmed, width = examples.feedback.confirmed, examples.base.shape[1]
    rows = np.flatnonzero(confirmed != NO_OPTION)
    if not len(rows):
        return LinearModel.constant(np.zeros(width, dtype=np.float32))
    counts = np.bincount(confirmed[rows])
    weight = len(rows) / (np.count_nonzero(counts) * counts[confirmed[rows]])
    mask = mask_logits(examples.feedback.offered[rows])
    targets = SoftmaxTargets(one_hot(confirmed[rows], width), mask, weight.astype(np.float32))
    # The words alone have length 1 / sqrt(2), and scikit-learn's TF-IDF has length 1.
    words = examples.features.words[rows][:, :word_columns] * np.float32(2**0.5)
    (model,) = fit_softmax(examples.features.embeddings[rows], words, targets, [_C_AND_STEPS])
    return LinearModel(model.embeddings, model.words * 2**0.5, model.bias)


def grade_picks(picks: Ints, feedback: FeedbackArrays, one_right: Flags | bool = True) -> Matrix:
    """Grade each pick RIGHT or WRONG where the log settles it, and UNKNOWN elsewhere.

    Successes alone would favour a model that copies the logger, so failures count too. Without
    `one_right`, an outcome says nothing about the other options.
    """
    failed = (feedback.outcome == 0) & (picks == feedback.action)
    confirmed = feedback.confirmed != NO_OPTION
    by_elimination = (feedback.outcome == 0) & (feedback.offered.sum(axis=1) == 2)
    return np.select(
        [picks == feedback.confirmed, failed, confirmed & one_right, by_elimination & one_right],
        [RIGHT, WRONG, WRONG, RIGHT],
        UNKNOWN,
    )


def estimate_lead(first: Matrix, second: Matrix, feedback: FeedbackArrays) -> Estimate:
    """Estimate the mean grade of the first logits' picks minus that of the second's.

    The logits are [rows, K], for rows that have outcomes. The paired interval is of that grade
    on such rows, which serves to choose between models. `bound_lead` covers the accuracy.
    """
    ours, theirs = (grade_picks(logits.argmax(axis=1), feedback) for logits in (first, second))
    gaps, weights = (ours - theirs).astype(np.float64), feedback.weight.astype(np.float64)
    value = float(np.average(gaps, weights=weights))
    units, unit = np.unique(feedback.unit, return_inverse=True)
    if len(units) < _MIN_UNITS:
        return Estimate(value, None, None)
    margin = Z_95 * standard_error(gaps, weights, unit)
    return Estimate(value, value - margin, value + margin)


def bound_lead(
    first: Matrix, second: Matrix, feedback: FeedbackArrays, support: OutcomeSupport
) -> tuple[float, float] | None:
    """Return a 95% interval for the first logits' accuracy minus the second's, over all cases.

    The rows may be pending. Where the picks differ, an unknown grade counts against the first
    model at the low end, and for it at the high end. Returns None if there are too few units.
    """
    rows = feedback.answered | (not support.random_outcomes)
    picks = first[rows].argmax(axis=1), second[rows].argmax(axis=1)
    feedback, one_right = feedback.take(rows), support.one_right[rows]
    units, unit = np.unique(feedback.unit, return_inverse=True)
    if len(units) < _MIN_UNITS:
        return None
    ours, theirs = (grade_picks(pick, feedback, one_right) for pick in picks)
    weight, differ, ends = feedback.weight.astype(np.float64), picks[0] != picks[1], []
    for sign, gaps in (
        (-1, np.floor(ours) - np.ceil(theirs)),
        (1, np.ceil(ours) - np.floor(theirs)),
    ):
        values = (gaps * differ).astype(np.float64)
        mean = float(np.average(values, weights=weight))
        absent = bootstrap.bound_absent_share(len(units)) * abs(sign - mean)
        end = mean + sign * np.hypot(Z_95 * standard_error(values, weight, unit), absent)
        ends.append(float(np.clip(end + support.missing_share * (sign - end), -1, 1)))
    return ends[0], ends[1]
