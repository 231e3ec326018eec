"""Fits the weights of several sets of logits to logged outcomes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from decisiontool.stacking.arrays import softmax
from decisiontool_runtime.arrays import Matrix

# This floor keeps one outcome that no model could have predicted from flattening every answer.
_MIN_LIKELIHOOD = 1e-5


class WeightPrior(NamedTuple):
    """A normal prior on a weight. It determines the weight where outcomes are few."""

    mean: float
    sd: float
    minimum: float | None = 0.0


def fit_weights(
    scores: Matrix,
    priors: Sequence[WeightPrior],
    offset: Matrix,
    likelihood: Matrix,
    weight: Matrix,
) -> Matrix:
    """Return the w at which softmax(offset + sum of w[j] scores[j]) best explains the outcomes.

    `scores` is [J, rows, K]. `offset` and `likelihood` are [rows, K], and `weight` is [rows].
    Fitting the weights' sizes as well as their ratios calibrates the result.
    """
    from scipy.optimize import minimize  # It is slow to import, and prediction doesn't need it.

    means, sds = np.array([(prior.mean, prior.sd) for prior in priors]).T
    if not len(weight):
        return np.asarray(means, dtype=np.float32)
    flat = scores.reshape(len(scores), -1)
    # The search converges in a few steps once every weight has about the same curvature.
    scale = np.sqrt(0.1 * scores.var(axis=2) @ weight + sds**-2.0)

    def objective(point: Matrix) -> tuple[float, Matrix]:
        weights = point / scale
        chances = softmax((weights.astype(np.float32) @ flat).reshape(offset.shape) + offset)
        agreeing = chances * likelihood
        explained = agreeing.sum(axis=1, keepdims=True)
        row_weight = weight[:, None] / (explained + _MIN_LIKELIHOOD)
        errors = (chances * explained - agreeing) * row_weight
        loss = -weight @ np.log(explained[:, 0] + _MIN_LIKELIHOOD, dtype=np.float64)
        distances = (weights - means) / sds
        return loss + distances @ distances / 2, (flat @ errors.ravel() + distances / sds) / scale

    bounds = [
        (None if prior.minimum is None else prior.minimum * size, None)
        for prior, size in zip(priors, scale, strict=True)
    ]
    result = minimize(
        objective, means * scale, jac=True, bounds=bounds, options={"maxiter": 40, "ftol": 1e-5}
    )
    return np.asarray(result.x / scale, dtype=np.float32)
