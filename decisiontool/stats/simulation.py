"""The simulated logger, and the noise on its outcomes."""

import numpy as np
from numpy.typing import NDArray

from decisiontool.stats.scores import Floats, Ints


def explore(
    probabilities: Floats, sizes: Ints, epsilon: float, uniforms: Floats
) -> tuple[Ints, Floats]:
    """Draw each row's action from (1 - epsilon) p + epsilon / K; give it with its propensity."""
    offered = np.arange(probabilities.shape[1]) < sizes[:, None]
    mixed = (1 - epsilon) * probabilities + epsilon * offered / sizes[:, None]
    cumulative = mixed.cumsum(axis=1)
    # Scaled by the total, so that rounding can't carry a draw past the last option.
    actions = (cumulative <= uniforms[:, None] * cumulative[:, -1:]).sum(axis=1)
    return actions, np.minimum(mixed[np.arange(len(actions)), actions], 1.0)


def flip(outcomes: NDArray[np.bool_], rate: float, uniforms: Floats) -> NDArray[np.bool_]:
    """Given the same uniforms, a row that flips at one rate flips at every higher one."""
    return outcomes ^ (uniforms < rate)
