"""The experts: the simple models that are fitted to one set of rows, and later stacked."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool.stacking.arrays import mask_logits, one_hot
from decisiontool.stacking.examples import QuestionExamples
from decisiontool.stacking.linear import SoftmaxTargets, fit_discriminant, fit_softmax
from decisiontool.stacking.soft_labels import option_shares, suggestion_prior
from decisiontool.stacking.stack_weights import WeightPrior
from decisiontool.stacking.trees import fit_trees
from decisiontool_runtime.arrays import NO_OPTION, Matrix
from decisiontool_runtime.stack.boosted_trees import BoostedTrees
from decisiontool_runtime.stack.features import StateFeatures
from decisiontool_runtime.stack.linear_model import LinearModel

# Each entry is an inverse penalty C and a number of steps. The stack's weights mix the two
# strengths, which costs far less than a search over C.
_EMBEDDING_PATH = ((3.0, 6), (30.0, 12))
_WORD_PATH = ((1.0, 4), (10.0, 9))
_DISCRIMINANT_SCALE = 0.1
_BALANCE_POWER = 0.5
_RECENT_SHARE = 0.07
_RECENT_SMOOTHING = 20
_CONFUSION_SMOOTHING = 5

PRIORS = {
    "discriminant": WeightPrior(0.1, 0.3),
    "embeddings_strong_penalty": WeightPrior(0.2, 0.4),
    "embeddings": WeightPrior(0.4, 0.4),
    "words_strong_penalty": WeightPrior(0.1, 0.4),
    # Copies of a text share a fold, so recalling a common text never helps out of fold. The
    # minimum weight keeps that ability.
    "words": WeightPrior(0.4, 0.4, 0.15),
    "option_share": WeightPrior(0.0, 0.5, None),
    "recent_share": WeightPrior(0.0, 0.3),
}
"""The prior on each linear expert's weight, in the order of `Experts.linear`."""

TREES_PRIOR = WeightPrior(0.7, 0.5)


@dataclass(frozen=True)
class Experts:
    linear: Sequence[LinearModel]
    trees: BoostedTrees | None
    confusion: Matrix
    """[K, K]: the log ratio of how often the row's option is suggested when the column's is right,
    to how often it would be if the suggestions were equally accurate for every option.
    """

    def scores(self, features: StateFeatures) -> list[Matrix]:
        scores = [model.logits(features) for model in self.linear]
        return scores if self.trees is None else [*scores, self.trees.logits(features.table)]


def fit_experts(
    examples: QuestionExamples, labels: Matrix, likelihood: Matrix, age: Matrix | None
) -> Experts:
    """Fit every expert to the soft `labels` and the outcomes' `likelihood`, both [rows, K].

    `age` is how many rows lie between each row and the cases to answer, or None if rows have no
    times.
    """
    features, feedback = examples.features, examples.feedback
    mask, share = mask_logits(feedback.offered), option_shares(labels, feedback.offered)
    # Rare options count for more here, and the weight of `option_share` then sets the balance.
    weight = feedback.weight * (labels @ (labels.sum(axis=0) + 3) ** -_BALANCE_POWER)
    # A pending row's likelihood is flat, so its soft label stands in for it.
    evidence = likelihood
    if not feedback.answered.all():
        evidence = np.where(feedback.answered[:, None], likelihood, labels)
    targets = SoftmaxTargets(labels, mask, weight / weight.mean(), evidence)
    discriminant = fit_discriminant(features.embeddings, labels)
    linear = [
        LinearModel.weighted_sum([discriminant], [_DISCRIMINANT_SCALE]),
        *fit_softmax(features.embeddings, features.words[:, :0], targets, _EMBEDDING_PATH),
        *fit_softmax(features.embeddings[:, :0], features.words, targets, _WORD_PATH),
        LinearModel.constant(np.log(share) - np.log(share).mean()),
        LinearModel.constant(_fit_recent_shift(examples, labels, share, age)),
    ]
    suggested, trees = one_hot(feedback.suggestion, labels.shape[1]), None
    if features.table.shape[1]:
        # Soft labels come from the text, so the trees read the outcomes and picks themselves.
        bonus = np.exp(suggestion_prior(labels.shape[1]).mean * suggested)
        evidence = np.where(feedback.answered[:, None], likelihood, likelihood * bonus)
        trees = fit_trees(features.table, mask + np.log(share), evidence, feedback.weight)
    rows = feedback.suggestion != NO_OPTION
    return Experts(linear, trees, _fit_confusion(labels[rows], suggested[rows]))


def _fit_recent_shift(
    examples: QuestionExamples, labels: Matrix, share: Matrix, age: Matrix | None
) -> Matrix:
    """Return the log of each option's recent share over its share in the whole log."""
    if age is None:
        return np.zeros_like(share)
    weight = np.exp(-age / (_RECENT_SHARE * len(age))).astype(np.float32)
    right = weight @ labels + _RECENT_SMOOTHING * share
    shift: Matrix = np.log(right / (weight @ examples.feedback.offered + _RECENT_SMOOTHING) / share)
    return shift


def _fit_confusion(labels: Matrix, suggested: Matrix) -> Matrix:
    counts, size = suggested.T @ labels, labels.shape[1]
    accuracy = (np.trace(counts) + 1) / (counts.sum() + 2)
    uniform = np.where(np.eye(size, dtype=bool), accuracy, (1 - accuracy) / max(size - 1, 1))
    totals = counts.sum(axis=0) + _CONFUSION_SMOOTHING
    chances = (counts + _CONFUSION_SMOOTHING * uniform) / totals
    return np.asarray(np.log(chances / uniform), dtype=np.float32)
