"""Quick out-of-fold logits, from which flip rates are estimated before the real training."""

import numpy as np

from decisiontool.stacking.arrays import NO_OPTION, Matrix, mask_logits, one_hot, spread_sample
from decisiontool.stacking.combine import Prior, fit_weights
from decisiontool.stacking.examples import Examples
from decisiontool.stacking.linear import fit_discriminant
from decisiontool.stats.outcomes import Channel
from decisiontool.stats.scores import Ints

_MAX_TRAINING_ROWS = 10_000
_PRIORS = (Prior(0.5, 0.5), Prior(0.05, 0.1))
# Only the ranking of actions matters to the estimate, so any moderate rate serves here.
_ASSUMED_FLIPS = Channel(0.05, 0.05)


def quick_logits(examples: Examples, rows: Ints) -> Matrix:
    """[rows, K]: the starting head with a discriminant of the successes, for these answered rows.

    The starting head alone would do where options have telling names, but not where they have none.
    """
    feedback, held = examples.feedback, examples.take(rows)
    confirmed, learned = feedback.confirmed, np.zeros_like(held.base)
    for fold in np.unique(held.feedback.fold).tolist():
        others = np.flatnonzero((feedback.fold != fold) & (confirmed != NO_OPTION))
        others = spread_sample(others, _MAX_TRAINING_ROWS)
        labels = one_hot(confirmed[others], learned.shape[1])
        model = fit_discriminant(examples.features.embeddings[others], labels)
        own = held.feedback.fold == fold
        learned[own] = model.logits(held.features.take(own))
    scores, mask = np.stack([held.base, learned]), mask_logits(held.feedback.offered)
    likelihood = held.feedback.likelihood(_ASSUMED_FLIPS)
    weights = fit_weights(scores, _PRIORS, mask, likelihood, held.feedback.weight)
    return np.where(held.feedback.offered, np.tensordot(weights, scores, 1), -np.inf)
