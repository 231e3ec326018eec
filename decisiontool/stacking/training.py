"""Quick out-of-fold logits, from which flip rates are estimated before the real training.

Training a stack for every question of a log.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from decisiontool.stacking.arrays import NO_OPTION, Matrix, mask_logits, one_hot, subsample_rows
from decisiontool.stacking.cross_fit import CrossFitPlan
from decisiontool.stacking.dataset import StackDataset, mask_late_options
from decisiontool.stacking.examples import QuestionExamples
from decisiontool.stacking.linear import fit_discriminant
from decisiontool.stacking.questions import StackQuestion
from decisiontool.stacking.stack import Stack, fit_stack
from decisiontool.stacking.stack_weights import WeightPrior, fit_weights
from decisiontool.stats import flip_estimation
from decisiontool.stats.outcome_likelihood import FlipRates, Observations
from decisiontool.stats.scores import Flags, Floats, Ints

_MAX_TRAINING_ROWS = 10_000
_PRIORS = (WeightPrior(0.5, 0.5), WeightPrior(0.05, 0.1))
# Only the ranking of actions matters to the estimate, so any moderate rate serves here.
_ASSUMED_FLIPS = FlipRates(0.05, 0.05)


def fit_quick_logits(examples: QuestionExamples, rows: Ints) -> Matrix:
    """[rows, K]: the starting head with a discriminant of the successes, for these answered rows.

    The starting head alone would do where options have telling names, but not where they have none.
    """
    feedback, held = examples.feedback, examples.take(rows)
    confirmed, learned = feedback.confirmed, np.zeros_like(held.base)
    for fold in np.unique(held.feedback.fold).tolist():
        others = np.flatnonzero((feedback.fold != fold) & (confirmed != NO_OPTION))
        others = subsample_rows(others, _MAX_TRAINING_ROWS)
        labels = one_hot(confirmed[others], learned.shape[1])
        model = fit_discriminant(examples.features.embeddings[others], labels)
        own = held.feedback.fold == fold
        learned[own] = model.logits(held.features.take(own))
    scores, mask = np.stack([held.base, learned]), mask_logits(held.feedback.offered)
    likelihood = held.feedback.likelihood(_ASSUMED_FLIPS)
    weights = fit_weights(scores, _PRIORS, mask, likelihood, held.feedback.weight)
    return np.where(held.feedback.offered, np.tensordot(weights, scores, 1), -np.inf)


@dataclass(frozen=True)
class StackingResult:
    questions: list[StackQuestion]
    stacks: list[Stack]
    logits: Matrix
    """[fields, K]: out-of-fold logits, where `judged` is true."""
    out_of_fold: Flags
    baseline_logits: Matrix
    has_baseline: Flags
    """Where `baseline_logits` has an answer."""

    @property
    def needs_fine_tuning(self) -> bool:
        """Whether fine-tuning the encoder has a chance of helping, on any question."""
        return not all(stack.encoder_suffices for stack in self.stacks)

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each expert, for the question that has the most rows."""
        return max(self.stacks, key=lambda stack: len(stack.rows)).weights if self.stacks else {}


def fit_stacks(
    dataset: StackDataset,
    base: Matrix,
    flips: FlipRates,
    folds: int,
    timed: bool,
    on_progress: Callable[[int, int], None],
) -> StackingResult:
    """`base` holds the starting head's logits, which must be out of fold if it saw these rows."""
    logits, plain, compared = base.copy(), base.copy(), np.zeros(len(base), dtype=bool)
    done, total = count(1), len(dataset.questions) * (folds + 1)
    word_columns, questions, stacks = dataset.featurizer.vocabulary.word_columns, [], []
    for own in dataset.questions:
        examples = dataset.build_examples(own, base)
        plan = CrossFitPlan(
            examples, examples.feedback.likelihood(flips), folds, timed, word_columns
        )
        stack = fit_stack(plan, lambda: on_progress(next(done), total))
        rows = own.rows[stack.rows]
        logits[rows] = own.gather(stack.logits, stack.rows, base.shape[1])
        plain[rows] = own.gather(stack.baseline_logits, stack.rows, base.shape[1])
        compared[rows] = True
        questions.append(mask_late_options(own.question, examples.feedback))
        stacks.append(stack)
    judged = compared | (~dataset.stacked & (dataset.feedback.fold >= 0))
    return StackingResult(questions, stacks, logits, judged, plain, compared)


def estimate_flips(
    dataset: StackDataset, base: Matrix, propensity: Floats
) -> flip_estimation.FlipRateEstimate | None:
    """The rates at which outcomes are logged wrongly, or None if no row was explored."""
    feedback, logits = dataset.feedback, base.copy()
    usable = feedback.answered & (feedback.fold >= 0) & flip_estimation.is_explored(propensity)
    rows = subsample_rows(np.flatnonzero(usable), flip_estimation.MAX_ESTIMATION_ROWS)
    for own in dataset.questions:
        if len(places := np.flatnonzero(np.isin(own.rows, rows))):
            quick = fit_quick_logits(dataset.build_examples(own, base), places)
            logits[own.rows[places]] = own.gather(quick, places, base.shape[1])
    outcome, weight = (
        each[rows].astype(np.float64) for each in (feedback.outcome, feedback.weight)
    )
    observed = Observations(feedback.action[rows], outcome, weight)
    return flip_estimation.estimate_flip_rates(
        [flip_estimation.FlipEvidence(logits[rows], observed, propensity[rows])]
    )
