"""Each row's nearest rows, by meaning and by words.

A soft label for every row, by expectation-maximisation.

A failure says only which option was wrong, and a pending row says less. Their labels are inferred
from similar rows. Every score below leaves the row's own label out, so the outcomes can say how
much each score deserves to be trusted.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from decisiontool.stacking.arrays import (
    NO_OPTION,
    Matrix,
    StateFeatures,
    mask_logits,
    normalize,
    one_hot,
    softmax,
    subsample_rows,
)
from decisiontool.stacking.examples import QuestionExamples
from decisiontool.stacking.linear import precision_matrix
from decisiontool.stacking.stack_weights import WeightPrior, fit_weights
from decisiontool.stats.scores import Flags, Ints

_NEIGHBOURS = 15
# Twice as many are found, so that enough remain when a fold is left out.
_CANDIDATES = 2 * _NEIGHBOURS
_SHARPNESS = 10
_MUTUAL_BONUS = 3
_WORD_SHARE = 0.2
_SKETCH_SIZE = 384
_ROWS_PER_PRODUCT = 1000


@dataclass(frozen=True)
class NearestNeighbours:
    """Both members are [rows, candidates], with the most similar first."""

    rows: Ints
    similarity: Matrix

    @classmethod
    def find(cls, features: StateFeatures) -> "NearestNeighbours":
        """Time grows with the square of the number of rows, so give it one pool at a time."""
        vectors = np.hstack(
            [(1 - _WORD_SHARE) ** 0.5 * features.embeddings, _WORD_SHARE**0.5 * _sketch(features)]
        )
        count, found = min(_CANDIDATES, len(vectors) - 1), []
        for start in range(0, len(vectors), _ROWS_PER_PRODUCT):
            distance = -vectors[start : start + _ROWS_PER_PRODUCT] @ vectors.T
            np.fill_diagonal(distance[:, start:], np.inf)
            nearest = np.argpartition(distance, count, axis=1)[:, :count]
            order = np.take_along_axis(distance, nearest, axis=1).argsort(axis=1, kind="stable")
            nearest = np.take_along_axis(nearest, order, axis=1)
            found.append((nearest, -np.take_along_axis(distance, nearest, axis=1)))
        rows, similarity = map(np.concatenate, zip(*found, strict=True))
        return cls(rows, similarity)

    def build_graph(self, kept: Ints) -> "csr_array[np.float32]":
        """[kept, kept]: the weight of each row's neighbours among the rows that are kept.

        Links count in both directions, and count most where they are mutual.
        """
        place = np.full(len(self.rows), -1)
        place[kept] = np.arange(len(kept))
        columns, similarity = place[self.rows[kept]], self.similarity[kept]
        linked = (columns >= 0) & ((columns >= 0).cumsum(axis=1) <= _NEIGHBOURS)
        weights = normalize(np.exp(_SHARPNESS * (similarity - similarity[:, :1])) * linked)
        links = weights[linked], (np.nonzero(linked)[0], columns[linked])
        directed = csr_array(links, shape=(len(kept), len(kept)))
        graph = csr_array(directed + directed.T + _MUTUAL_BONUS * (directed * directed.T).sqrt())
        graph.data /= np.repeat(graph.sum(axis=1), np.diff(graph.indptr))
        return graph


def _sketch(features: StateFeatures) -> Matrix:
    """A count sketch of the words. Its dot products are close to theirs, and far quicker."""
    size, random = features.words.shape[1], np.random.default_rng(0)
    signs = random.choice(np.array([-1, 1], dtype=np.float32), size)
    places = np.arange(size), random.integers(_SKETCH_SIZE, size=size)
    sketch = features.words @ csr_array((signs, places), shape=(size, _SKETCH_SIZE))
    return np.asarray(sketch.toarray())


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
    "starting head": WeightPrior(0.2, 0.5),
    "discriminant": WeightPrior(0.05, 0.1),
    "neighbours": WeightPrior(0.3, 0.5),
    "words": WeightPrior(0.2, 0.5),
    "share": WeightPrior(0.0, 0.5, None),
}


def suggestion_prior(options: int) -> WeightPrior:
    """Before any outcome, a person's or another system's pick is taken to be right 3 times in 4."""
    return WeightPrior(float(np.log(3 * max(options - 1, 1))), 2.0)


def infer_labels(
    examples: QuestionExamples, likelihood: Matrix, graph: "csr_array[np.float32]"
) -> Matrix:
    """[rows, K]: the chance that each option is right, given the state and all that was logged."""
    feedback, width = examples.feedback, likelihood.shape[1]
    mask, suggested = mask_logits(feedback.offered), one_hot(feedback.suggestion, width)
    priors = [*_PRIORS.values(), suggestion_prior(width)]
    guess = softmax(examples.base / 2 + priors[-1].mean * suggested + mask)
    labels = _propagate(examples, _posterior(guess, likelihood), likelihood, graph)

    centred = examples.features.embeddings - examples.features.embeddings.mean(axis=0)
    precision = precision_matrix(centred, labels)
    whitened = centred @ np.linalg.cholesky(precision)
    judged = subsample_rows(np.flatnonzero(feedback.answered), _MAX_ROWS_FOR_WEIGHTS)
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
    examples: QuestionExamples, guess: Matrix, likelihood: Matrix, graph: "csr_array[np.float32]"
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
