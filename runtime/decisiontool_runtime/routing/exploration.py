"""Rules that draw an action from a head's probabilities."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from decisiontool_runtime.arrays import Flags, Floats, Ints, normalize_probabilities
from decisiontool_runtime.errors import InputError, build_unknown_error

NONE, EPSILON = "none", "epsilon"


def _greedy(p: Floats, uniform: Floats, epsilon: float) -> Floats:
    return np.where(np.arange(p.shape[1]) == p.argmax(axis=1)[:, None], 1.0, 0.0)


def _mix_uniform(p: Floats, uniform: Floats, epsilon: float) -> Floats:
    return (1 - epsilon) * p + epsilon * uniform


def _sharpened(p: Floats, uniform: Floats, epsilon: float) -> Floats:
    return _mix_uniform(p**2 / (p**2).sum(axis=1, keepdims=True), uniform, epsilon)


def _inverse_gap(p: Floats, uniform: Floats, epsilon: float) -> Floats:
    """Give each option 1 / (K + gamma (p_top - p)), and the top the rest (Abe and Long, 1999).

    gamma = K (1 - epsilon) / epsilon, so that an option with a gap of 1 gets epsilon / K.
    """
    top, gaps = _greedy(p, uniform, 0), p.max(axis=1, keepdims=True) - p
    others = (1 - top) * uniform * epsilon / (epsilon + (1 - epsilon) * gaps)
    result: Floats = others + top * (1 - others.sum(axis=1, keepdims=True))
    return result


RULES: dict[str, Callable[[Floats, Floats, float], Floats]] = {
    NONE: _greedy,
    EPSILON: _mix_uniform,
    "sharpened": _sharpened,
    "inverse-gap": _inverse_gap,
}


@dataclass(frozen=True)
class ExplorationRule:
    name: str
    epsilon: float
    """No option's chance falls below epsilon / K, except under `none`."""

    @classmethod
    def from_flags(cls, name: str, epsilon: float, flag: str) -> "ExplorationRule":
        """Check a command's flags and build the rule. `flag` is the command's name for epsilon."""
        if name not in RULES:
            raise build_unknown_error("rule", name, RULES)
        if not 0 <= epsilon <= 1:
            raise InputError(f"{flag} is {epsilon}, but must be from 0 to 1.")
        if name == "inverse-gap" and not epsilon:
            raise InputError(f"The rule inverse-gap needs {flag} above 0, such as 0.1.")
        return cls(name, float(epsilon))

    def action_probabilities(self, probabilities: Floats, sizes: Ints) -> Floats:
        uniform = (np.arange(probabilities.shape[1]) < sizes[:, None]) / sizes[:, None]
        return RULES[self.name](normalize_probabilities(probabilities), uniform, self.epsilon)

    def draw(
        self, probabilities: Floats, sizes: Ints, uniforms: Floats, allowed: Flags | None = None
    ) -> tuple[Ints, Floats]:
        """Return each row's action, drawn among the `allowed` options, and its propensity.

        `probabilities` and `allowed` are [rows, K]. `uniforms` holds a draw from [0, 1) for each
        row.
        """
        chances = self.action_probabilities(probabilities, sizes)
        if allowed is not None:
            chances = np.where(allowed, chances, 0)
            chances /= chances.sum(axis=1, keepdims=True)
        cumulative = chances.cumsum(axis=1)
        # Draws are scaled by the total, so that rounding can't carry one past the last option.
        actions = (cumulative <= uniforms[:, None] * cumulative[:, -1:]).sum(axis=1)
        return actions, np.minimum(chances[np.arange(len(actions)), actions], 1.0)
