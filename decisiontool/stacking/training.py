"""Trains a stack for every question of a log, and estimates the log's flip rates beforehand."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import count

import numpy as np

from decisiontool.stacking.arrays import mask_logits, one_hot, subsample_rows
from decisiontool.stacking.cross_fit import CrossFitPlan
from decisiontool.stacking.dataset import StackDataset, mask_late_options
from decisiontool.stacking.examples import QuestionExamples
from decisiontool.stacking.linear import fit_discriminant
from decisiontool.stacking.stack import Stack, fit_stack
from decisiontool.stacking.stack_weights import WeightPrior, fit_weights
from decisiontool.stats import flip_estimation
from decisiontool.stats.empirical_likelihood import is_explored
from decisiontool.stats.outcome_likelihood import FlipRates, Observations
from decisiontool_runtime.arrays import NO_OPTION, Flags, Floats, Ints, Matrix
from decisiontool_runtime.stack.bundle import StackBundle, get_tensor_prefix
from decisiontool_runtime.stack.familiarity import StateClusters
from decisiontool_runtime.stack.featurizer import Featurizer
from decisiontool_runtime.stack.questions import StackQuestion

_MAX_TRAINING_ROWS = 10_000
_PRIORS = (WeightPrior(0.5, 0.5), WeightPrior(0.05, 0.1))
# Only the ranking of actions matters to the estimate, so any moderate rate serves here.
_ASSUMED_FLIPS = FlipRates(0.05, 0.05)


def _fit_quick_logits(examples: QuestionExamples, rows: Ints) -> Matrix:
    """Return cheap out-of-fold logits, [rows, K], from which flip rates can be estimated.

    They combine the starting head with a discriminant fitted to the successes. The starting head
    alone would be enough only where the options have meaningful names.
    """
    feedback, holdout = examples.feedback, examples.take(rows)
    confirmed, learned = feedback.confirmed, np.zeros_like(holdout.base)
    for fold in np.unique(holdout.feedback.fold).tolist():
        others = np.flatnonzero((feedback.fold != fold) & (confirmed != NO_OPTION))
        others = subsample_rows(others, _MAX_TRAINING_ROWS)
        labels = one_hot(confirmed[others], learned.shape[1])
        model = fit_discriminant(examples.features.embeddings[others], labels)
        in_fold = holdout.feedback.fold == fold
        learned[in_fold] = model.logits(holdout.features.take(in_fold))
    scores, mask = np.stack([holdout.base, learned]), mask_logits(holdout.feedback.offered)
    likelihood = holdout.feedback.likelihood(_ASSUMED_FLIPS)
    weights = fit_weights(scores, _PRIORS, mask, likelihood, holdout.feedback.weight)
    return np.where(holdout.feedback.offered, np.tensordot(weights, scores, 1), -np.inf)


@dataclass(frozen=True)
class StackingResult:
    questions: list[StackQuestion]
    stacks: list[Stack]
    logits: Matrix
    """[fields, K]: out-of-fold logits, for the fields where `out_of_fold` is true."""
    out_of_fold: Flags
    baseline_logits: Matrix
    has_baseline: Flags
    """Whether `baseline_logits` has an answer for each field."""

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
    """Train each question's stack.

    `base` holds the starting head's logits, which must be out of fold if it was trained on these
    rows.
    """
    logits, baseline, has_baseline = base.copy(), base.copy(), np.zeros(len(base), dtype=bool)
    done, total = count(1), len(dataset.questions) * (folds + 1)
    word_columns, questions, stacks = dataset.featurizer.vocabulary.word_columns, [], []
    for question in dataset.questions:
        examples = dataset.build_examples(question, base)
        likelihood = examples.feedback.likelihood(flips)
        plan = CrossFitPlan(examples, likelihood, folds, timed, word_columns)
        stack = fit_stack(plan, lambda: on_progress(next(done), total))
        rows = question.rows[stack.rows]
        logits[rows] = question.gather(stack.logits, stack.rows, base.shape[1])
        baseline[rows] = question.gather(stack.baseline_logits, stack.rows, base.shape[1])
        has_baseline[rows] = True
        questions.append(mask_late_options(question.question, examples.feedback))
        stacks.append(stack)
    out_of_fold = has_baseline | (~dataset.stacked & (dataset.feedback.fold >= 0))
    return StackingResult(questions, stacks, logits, out_of_fold, baseline, has_baseline)


def estimate_flips(
    dataset: StackDataset, base: Matrix, propensity: Floats
) -> flip_estimation.FlipRateEstimate | None:
    """Estimate the rates at which outcomes are logged wrongly, or None if no row was explored."""
    feedback, logits = dataset.feedback, base.copy()
    usable = feedback.answered & (feedback.fold >= 0) & is_explored(propensity)
    rows = subsample_rows(np.flatnonzero(usable), flip_estimation.MAX_ESTIMATION_ROWS)
    for question in dataset.questions:
        if len(indices := np.flatnonzero(np.isin(question.rows, rows))):
            quick = _fit_quick_logits(dataset.build_examples(question, base), indices)
            logits[question.rows[indices]] = question.gather(quick, indices, base.shape[1])
    outcome, weight = (x[rows].astype(np.float64) for x in (feedback.outcome, feedback.weight))
    observed = Observations(feedback.action[rows], outcome, weight)
    return flip_estimation.estimate_flip_rates(
        [flip_estimation.FlipEvidence(logits[rows], observed, propensity[rows])]
    )


def build_bundle(
    featurizer: Featurizer, result: StackingResult, clusters: StateClusters | None
) -> StackBundle:
    """Collect everything that a stacked head needs to answer."""
    parts = {"vocabulary": vars(featurizer.vocabulary), "schema": vars(featurizer.schema)}
    if clusters is not None:
        parts["clusters"] = asdict(clusters)
    for question, stack in enumerate(result.stacks):
        for fold, model in [(None, stack.model), *enumerate(stack.fold_models)]:
            parts[get_tensor_prefix(question, fold)] = model.to_tensors()
    tensors = {f"{part}.{k}": v for part, arrays in parts.items() for k, v in arrays.items()}
    return StackBundle(result.questions, {k: np.array(v, order="C") for k, v in tensors.items()})
