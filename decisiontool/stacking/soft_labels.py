"""Infers a soft label for every row, by expectation-maximisation over similar rows.

A failure says only which option was wrong, and a pending row says even less, so their labels are
inferred from similar rows. Every score here leaves the row's own label out, so the outcomes can
show how far to trust each score.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from decisiontool.stacking import arrays
from decisiontool.stacking.arrays import SparseMatrix
from decisiontool.stacking.examples import QuestionExamples
from decisiontool.stacking.linear import precision_matrix
from decisiontool.stacking.stack_weights import WeightPrior, fit_weights
from decisiontool_runtime.arrays import NO_OPTION, Flags, Ints, Matrix
from decisiontool_runtime.stack.features import StateFeatures

_NEIGHBOURS = 15
# Twice as many candidates are found, so that enough neighbours remain when a fold is left out.
_CANDIDATES = 2 * _NEIGHBOURS
_SHARPNESS = 10
_MUTUAL_BONUS = 3
_WORD_SHARE = 0.2
_SKETCH_SIZE = 384
_ROWS_PER_PRODUCT = 1000


@dataclass(frozen=True)
class NearestNeighbours:
    """Each row's nearest rows by embedding and words, as [rows, candidates], most similar first."""

    rows: Ints
    similarity: Matrix

    @classmethod
    def find(cls, features: StateFeatures) -> "NearestNeighbours":
        """Find the neighbours. Time is quadratic in the rows, so pass one pool at a time."""
        vectors = np.hstack(
            [(1 - _WORD_SHARE) ** 0.5 * features.embeddings, _WORD_SHARE**0.5 * _sketch(features)]
        )
        count, blocks = min(_CANDIDATES, len(vectors) - 1), []
        for start in range(0, len(vectors), _ROWS_PER_PRODUCT):
            distance = -vectors[start : start + _ROWS_PER_PRODUCT] @ vectors.T
            np.fill_diagonal(distance[:, start:], np.inf)
            nearest = np.argpartition(distance, count, axis=1)[:, :count]
            order = np.take_along_axis(distance, nearest, axis=1).argsort(axis=1, kind="stable")
            nearest = np.take_along_axis(nearest, order, axis=1)
            blocks.append((nearest, -np.take_along_axis(distance, nearest, axis=1)))
        rows, similarity = map(np.concatenate, zip(*blocks, strict=True))
        return cls(rows, similarity)

    def build_graph(self, subset: Ints) -> SparseMatrix:
        """Return [subset, subset]: the weight of each row's neighbours within the subset.

        Links count in both directions, and count most where they are mutual.
        """
        position = np.full(len(self.rows), -1)
        position[subset] = np.arange(len(subset))
        columns, similarity = position[self.rows[subset]], self.similarity[subset]
        linked = (columns >= 0) & ((columns >= 0).cumsum(axis=1) <= _NEIGHBOURS)
        weights = arrays.normalize(np.exp(_SHARPNESS * (similarity - similarity[:, :1])) * linked)
        links = weights[linked], (np.nonzero(linked)[0], columns[linked])
        directed = csr_array(links, shape=(len(subset), len(subset)))
        graph = csr_array(directed + directed.T + _MUTUAL_BONUS * (directed * directed.T).sqrt())
        graph.data /= np.repeat(graph.sum(axis=1), np.diff(graph.indptr))
        return graph


def _sketch(features: StateFeatures) -> Matrix:
    """Return a count sketch of the words, whose dot products are close to theirs and far faster."""
    size, random = features.words.shape[1], np.random.default_rng(0)
    signs = random.choice(np.array([-1, 1], dtype=np.float32), size)
    indices = np.arange(size), random.integers(_SKETCH_SIZE, size=size)
    sketch = features.words @ csr_array((signs, indices), shape=(size, _SKETCH_SIZE))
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

_PRIORS = (
    WeightPrior(0.2, 0.5),  # The starting head.
    WeightPrior(0.05, 0.1),  # The discriminant.
    WeightPrior(0.3, 0.5),  # The neighbours' votes.
    WeightPrior(0.2, 0.5),  # The words.
    WeightPrior(0.0, 0.5, None),  # The options' shares.
)


def suggestion_prior(options: int) -> WeightPrior:
    """Return the prior that a person's or another system's pick is right 3 times in 4."""
    return WeightPrior(float(np.log(3 * max(options - 1, 1))), 2.0)


def infer_labels(examples: QuestionExamples, likelihood: Matrix, graph: SparseMatrix) -> Matrix:
    """Return [rows, K]: the chance that each option is right, given the state and the log."""
    feedback, width = examples.feedback, likelihood.shape[1]
    mask = arrays.mask_logits(feedback.offered)
    suggested = arrays.one_hot(feedback.suggestion, width)
    priors = [*_PRIORS, suggestion_prior(width)]
    guess = arrays.softmax(examples.base / 2 + priors[-1].mean * suggested + mask)
    labels = _propagate(examples, _posterior(guess, likelihood), likelihood, graph)

    centred = examples.features.embeddings - examples.features.embeddings.mean(axis=0)
    precision = precision_matrix(centred, labels)
    whitened = centred @ np.linalg.cholesky(precision)
    rows = arrays.subsample_rows(np.flatnonzero(feedback.answered), _MAX_ROWS_FOR_WEIGHTS)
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
                scores[:, rows], priors, mask[rows], likelihood[rows], feedback.weight[rows]
            )
        labels = _posterior(arrays.softmax(np.tensordot(weights, scores, 1) + mask), likelihood)
    # No outcome can show an inferred label to be overconfident, so it is smoothed instead.
    prior = _posterior(option_shares(labels, feedback.offered), likelihood)
    smoothed: Matrix = labels + _LABEL_SMOOTHING * feedback.answered[:, None] * (prior - labels)
    return smoothed.astype(np.float32)


def option_shares(labels: Matrix, offered: Flags) -> Matrix:
    """Return [K]: the smoothed rate at which each option is right where it is offered."""
    return np.asarray((labels.sum(axis=0) + 1) / (offered.sum(axis=0) + len(offered.T)), np.float32)


def _posterior(chances: Matrix, likelihood: Matrix) -> Matrix:
    return arrays.normalize((chances + 1e-12) * likelihood)


def _propagate(
    examples: QuestionExamples, guess: Matrix, likelihood: Matrix, graph: SparseMatrix
) -> Matrix:
    """Return initial labels, by spreading confirmed labels along the graph where outcomes allow.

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


def _leave_one_out(vectors: "Matrix | SparseMatrix", labels: Matrix) -> tuple[Matrix, Matrix]:
    """Return the dot product with the row, and the squared length, of each leave-one-out sum.

    An option's sum adds up the vectors of all the other rows, weighted by their labels. Both
    results are [rows, K].
    """
    sums = vectors.T @ labels
    products = vectors @ sums
    self_term = labels * np.reshape((vectors * vectors).sum(axis=1), (-1, 1))
    return products - self_term, (sums * sums).sum(axis=0) - labels * (2 * products - self_term)


def _discriminant_scores(whitened: Matrix, labels: Matrix) -> Matrix:
    products, squares = _leave_one_out(whitened, labels)
    counts = labels.sum(axis=0) - labels + _MEAN_SHRINKAGE
    scores: Matrix = (products - squares / (2 * counts)) / counts
    return scores


def _word_scores(words: SparseMatrix, labels: Matrix) -> Matrix:
    """Return each row's cosine with each option's mean, scaled to match the other scores."""
    products, squares = _leave_one_out(words, labels)
    scores: Matrix = 20 * products / np.sqrt(np.maximum(squares, 1))
    return scores
