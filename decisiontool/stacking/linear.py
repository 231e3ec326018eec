"""Linear models of soft labels: softmax regression and linear discriminant analysis."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from decisiontool.stacking.arrays import SparseMatrix
from decisiontool_runtime.arrays import Matrix
from decisiontool_runtime.stack.linear_model import LinearModel

_LBFGS_MEMORY = 4
_TOLERANCE = 1e-4
_BIAS_PENALTY = 0.1
_COVARIANCE_SHRINKAGE = 0.3

Objective: TypeAlias = Callable[[Matrix], tuple[float, Matrix]]


@dataclass(frozen=True)
class SoftmaxTargets:
    """The targets that a softmax regression is fitted to. Every array has one entry per row."""

    labels: Matrix
    """[rows, K]: soft labels."""
    mask: Matrix
    """[rows, K]: from `mask_logits`."""
    weight: Matrix
    likelihood: Matrix | None = None
    """[rows, K]. If given, half of the loss is the likelihood of the logged outcomes themselves,
    so that a regression can overrule a soft label."""

    def loss(self, logits: Matrix) -> tuple[float, Matrix]:
        """Return the weighted loss and its gradient in the logits. This overwrites `logits`."""
        logits += self.mask
        logits -= logits.max(axis=1, keepdims=True)
        losses = -np.einsum("ij,ij->i", self.labels, logits)
        chances = np.exp(logits, out=logits)
        total = chances.sum(axis=1)
        losses += np.log(total)
        chances /= total[:, None]
        target = self.labels
        if self.likelihood is not None:
            target = chances * self.likelihood
            explained = np.maximum(target.sum(axis=1), 1e-20)
            losses = (losses - np.log(explained)) / 2
            target /= explained[:, None]
            target += self.labels
            target /= 2
        chances -= target
        chances *= self.weight[:, None]
        return float(self.weight @ losses), chances


def fit_softmax(
    dense: Matrix,
    sparse: SparseMatrix,
    targets: SoftmaxTargets,
    path: Sequence[tuple[float, int]],
) -> Iterator[LinearModel]:
    """Yield a softmax regression for each (C, steps) in `path`, warm-started from the last.

    C is the inverse strength of the L2 penalty, as in scikit-learn. Either block of features may
    have no columns. Rotating the dense block to its principal axes, and scaling each weight by its
    curvature, lets L-BFGS finish in a dozen steps where scikit-learn takes a hundred.
    """
    (rows, options), size = targets.labels.shape, dense.shape[1]
    mean = dense.mean(axis=0)
    centred = dense - mean
    variances, axes = np.linalg.eigh(centred.T @ centred)
    squares = np.bincount(sparse.indices, 2 * sparse.data**2, sparse.shape[1])
    curvature = min(0.2, 0.4 / options) * np.concatenate([variances.clip(0), squares, [rows]])
    weights = np.zeros((len(curvature), options), dtype=np.float32)
    offered = targets.weight @ (targets.mask == 0)
    weights[-1] = np.log((targets.weight @ targets.labels + 0.5) / (offered + 0.5))
    weights[-1] -= weights[-1].mean()

    for inverse_strength, steps in path:
        penalty = np.full((len(weights), 1), 1 / inverse_strength, dtype=np.float32)
        penalty[-1] = _BIAS_PENALTY
        scale = (curvature[:, None] + penalty).astype(np.float32) ** -0.5

        def objective(
            point: Matrix, scale: Matrix = scale, penalty: Matrix = penalty
        ) -> tuple[float, Matrix]:
            scaled = point * scale
            logits = sparse @ scaled[size:-1] + scaled[-1]
            if size:
                logits += centred @ (axes @ scaled[:size])
            loss, errors = targets.loss(logits)
            gradient = penalty * scaled
            loss += float(np.vdot(gradient, scaled)) / 2
            gradient[:size] += axes.T @ (centred.T @ errors)
            gradient[size:-1] += sparse.T @ errors
            gradient[-1] += errors.sum(axis=0)
            gradient *= scale
            return loss, gradient

        weights = _lbfgs(objective, weights / scale, steps) * scale
        rotated = axes @ weights[:size]
        yield LinearModel(rotated, weights[size:-1], weights[-1] - mean @ rotated)


def _lbfgs(objective: Objective, point: Matrix, steps: int) -> Matrix:
    """Minimise in float32. SciPy's L-BFGS uses float64, and is several times slower here."""
    loss, gradient = objective(point)
    history: deque[tuple[Matrix, Matrix, float]] = deque(maxlen=_LBFGS_MEMORY)
    for _ in range(steps):
        direction, shares = -gradient, []
        for move, change, product in reversed(history):
            shares.append(np.vdot(move, direction) / product)
            direction -= shares[-1] * change
        if history:
            _, change, product = history[-1]
            direction *= product / np.vdot(change, change)
        for (move, change, product), share in zip(history, reversed(shares), strict=True):
            direction += (share - np.vdot(change, direction) / product) * move
        for _ in range(20):
            candidate = point + direction
            new_loss, new_gradient = objective(candidate)
            if new_loss <= loss + 1e-4 * np.vdot(gradient, direction):
                break
            direction *= 0.3
        else:
            return point
        change = new_gradient - gradient
        if (product := float(np.vdot(direction, change))) > 1e-12:
            history.append((direction, change, product))
        if loss - new_loss < _TOLERANCE * abs(loss):
            return candidate
        point, loss, gradient = candidate, new_loss, new_gradient
    return point


def precision_matrix(centred: Matrix, labels: Matrix) -> Matrix:
    """Return the inverse within-option covariance, shrunk towards a multiple of the identity."""
    sums = labels.T @ centred
    means = sums / (labels.sum(axis=0) + 1)[:, None]
    within = (centred.T @ centred - means.T @ sums) / max(len(centred), 1)
    size = len(within)
    spherical = (np.trace(within) / max(size, 1) + 1e-6) * np.eye(size, dtype=np.float32)
    shrunk = (1 - _COVARIANCE_SHRINKAGE) * within + _COVARIANCE_SHRINKAGE * spherical
    return np.linalg.inv(shrunk).astype(np.float32)


def fit_discriminant(dense: Matrix, labels: Matrix) -> LinearModel:
    """Fit a linear discriminant with equal priors. Its logits are far too confident to use raw."""
    mean = dense.sum(axis=0) / max(len(dense), 1)
    centred = dense - mean
    means = labels.T @ centred / (labels.sum(axis=0) + 1)[:, None]
    weights = precision_matrix(centred, labels) @ means.T
    bias = -(means * weights.T).sum(axis=1) / 2 - mean @ weights
    return LinearModel(weights, weights[:0], bias)
