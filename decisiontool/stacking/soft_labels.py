"""A soft label for every row, by expectation-maximisation.

A failure says only which option was wrong, and a pending row says less. Their labels are inferred
from similar rows. Every score below leaves the row's own label out, so the outcomes can say how
much each score deserves to be trusted.
"""

import numpy as np
from scipy.sparse import csr_array

from decisiontool.stacking.arrays import (
    NO_OPTION,
    Matrix,
    mask_logits,
    normalize,
    one_hot,
    softmax,
    spread_sample,
)
from decisiontool.stacking.combine import Prior, fit_weights
from decisiontool.stacking.examples import Examples
from decisiontool.stacking.linear import precision_matrix
from decisiontool.stats.scores import Flags

_ROUNDS = 6
_ROUNDS_PER_REFIT = 3
_MAX_ROWS_FOR_WEIGHTS = 1500

_PROPAGATION_STEPS = 12
_PROPAGATION_DECAY = 0.85
_RARE_OPTION_POWER = 0.6
_GUESS_WEIGHT = 0.02
_VOTE_SMOOTHING = 0.05
_MEAN_SHRINKAGE = 5
_LABEL_SMOOTHING = 0.2

_PRIORS = {
    "starting head": Prior(0.2, 0.5),
    "discriminant": Prior(0.05, 0.1),
    "neighbours": Prior(0.3, 0.5),
    "words": Prior(0.2, 0.5),
    "share": Prior(0.0, 0.5, None),
}


def suggestion_prior(options: int) -> Prior:
    """Before any outcome, a person's or another system's pick is taken to be right 3 times in 4."""
    return Prior(float(np.log(3 * max(options - 1, 1))), 2.0)


def infer_labels(examples: Examples, likelihood: Matrix, graph: "csr_array[np.float32]") -> Matrix:
    """[rows, K]: the chance that each option is right, given the state and all that was logged."""
    feedback, width = examples.feedback, likelihood.shape[1]
    mask, suggested = mask_logits(feedback.offered), one_hot(feedback.suggestion, width)
    priors = [*_PRIORS.values(), suggestion_prior(width)]
    guess = softmax(examples.base / 2 + priors[-1].mean * suggested + mask)
    labels = _propagate(examples, _posterior(guess, likelihood), likelihood, graph)

    centred = examples.features.embeddings - examples.features.embeddings.mean(axis=0)
    precision = precision_matrix(centred, labels)
    whitened = centred @ np.linalg.cholesky(precision)
    judged = spread_sample(np.flatnonzero(feedback.answered), _MAX_ROWS_FOR_WEIGHTS)
    for number in range(_ROUNDS):
        share = option_shares(labels, feedback.offered)
        scores = np.stack(
            [
                examples.base,
                _discriminant_scores(whitened, labels),
                np.log(graph @ labels + _VOTE_SMOOTHING * share / share.sum()),
                _word_scores(examples.features.words, labels),
                np.broadcast_to(np.log(share), labels.shape),
                suggested,
            ]
        )
        if number % _ROUNDS_PER_REFIT == 0:
            weights = fit_weights(
                scores[:, judged], priors, mask[judged], likelihood[judged], feedback.weight[judged]
            )
        labels = _posterior(softmax(np.tensordot(weights, scores, 1) + mask), likelihood)
    # No outcome can show an inferred label to be overconfident, so it is smoothed instead.
    vague = _posterior(option_shares(labels, feedback.offered), likelihood)
    smoothed: Matrix = labels + _LABEL_SMOOTHING * feedback.answered[:, None] * (vague - labels)
    return smoothed.astype(np.float32)


def option_shares(labels: Matrix, offered: Flags) -> Matrix:
    """[K]: how often each option is right where it is offered, smoothed."""
    return np.asarray((labels.sum(axis=0) + 1) / (offered.sum(axis=0) + len(offered.T)), np.float32)


def _posterior(chances: Matrix, likelihood: Matrix) -> Matrix:
    return normalize((chances + 1e-12) * likelihood)


def _propagate(
    examples: Examples, guess: Matrix, likelihood: Matrix, graph: "csr_array[np.float32]"
) -> Matrix:
    """The first labels: confirmed rows spread theirs along the graph, wherever outcomes allow.

    An option with few successes spreads further. Otherwise the options that the logger favours
    would take over the failures, and expectation-maximisation would keep that mistake.
    """
    confirmed = examples.feedback.confirmed != NO_OPTION
    confirmed |= ~examples.feedback.answered & (examples.feedback.suggestion != NO_OPTION)
    sources = guess * confirmed[:, None]
    counts = sources.sum(axis=0) + 1
    sources = sources * (counts.mean() / counts) ** _RARE_OPTION_POWER + _GUESS_WEIGHT * guess
    spread = sources
    for _ in range(_PROPAGATION_STEPS):
        spread = sources + _PROPAGATION_DECAY * (graph @ spread) * likelihood
    return _posterior(spread, likelihood)


def _leave_one_out(
    vectors: "Matrix | csr_array[np.float32]", labels: Matrix
) -> tuple[Matrix, Matrix]:
    """For the sum of each option's vectors without the row's own: its dot product with the row,
    and its squared length. Both are [rows, K]."""
    sums = vectors.T @ labels
    products = vectors @ sums
    own = labels * np.reshape((vectors * vectors).sum(axis=1), (-1, 1))
    return products - own, (sums * sums).sum(axis=0) - labels * (2 * products - own)


def _discriminant_scores(whitened: Matrix, labels: Matrix) -> Matrix:
    products, squares = _leave_one_out(whitened, labels)
    counts = labels.sum(axis=0) - labels + _MEAN_SHRINKAGE
    scores: Matrix = (products - squares / (2 * counts)) / counts
    return scores


def _word_scores(words: "csr_array[np.float32]", labels: Matrix) -> Matrix:
    """The cosine with each option's mean, scaled to about the size of the other scores."""
    products, squares = _leave_one_out(words, labels)
    scores: Matrix = 20 * products / np.sqrt(np.maximum(squares, 1))
    return scores
