"""The baseline that a head must not lose to, and how logged outcomes compare two models."""

import numpy as np

from decisiontool.stacking.arrays import Matrix, mask_logits, one_hot
from decisiontool.stacking.examples import FeedbackArrays, QuestionExamples
from decisiontool.stacking.linear import LinearModel, SoftmaxTargets, fit_softmax
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.empirical_likelihood import standard_error
from decisiontool.stats.proportions import Z_95
from decisiontool.stats.scores import NO_OPTION, Ints

_C_AND_STEPS = (10.0, 15)
# With fewer independent rows than this, a normal interval is too narrow to give a verdict.
_MIN_UNITS = 20

RIGHT, UNKNOWN, WRONG = 1.0, 0.5, 0.0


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


def grade_picks(picks: Ints, feedback: FeedbackArrays) -> Matrix:
    """Grade each pick RIGHT or WRONG where the log settles it, and UNKNOWN elsewhere.

    Successes alone would favour a model that copies the logger, so failures count too.
    """
    failed = (feedback.outcome == 0) & (feedback.confirmed == NO_OPTION)
    other = np.where(feedback.offered.sum(axis=1) == 2, RIGHT, UNKNOWN)
    after_failure = np.where(picks == feedback.action, WRONG, other)
    return np.where(failed, after_failure, np.where(picks == feedback.confirmed, RIGHT, WRONG))


def estimate_lead(first: Matrix, second: Matrix, feedback: FeedbackArrays) -> Estimate:
    """Estimate the mean grade of the first logits' picks minus that of the second's.

    The logits are [rows, K], for rows that have outcomes. The 95% interval is paired.
    """
    ours, theirs = (grade_picks(logits.argmax(axis=1), feedback) for logits in (first, second))
    gaps, weights = (ours - theirs).astype(np.float64), feedback.weight.astype(np.float64)
    value = float(np.average(gaps, weights=weights))
    units, unit = np.unique(feedback.unit, return_inverse=True)
    if len(units) < _MIN_UNITS:
        return Estimate(value, None, None)
    margin = Z_95 * standard_error(gaps, weights, unit)
    return Estimate(value, value - margin, value + margin)
