"""Rules for turning a head's probabilities into an action, and what exploring is worth."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from decisiontool.errors import InputError, build_unknown_error
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.proportions import Z_95
from decisiontool.stats.scores import Flags, Floats, Ints, normalize_probabilities

NONE, EPSILON = "none", "epsilon"


def _none(p: Floats, uniform: Floats, epsilon: float) -> Floats:
    return np.where(np.arange(p.shape[1]) == p.argmax(axis=1)[:, None], 1.0, 0.0)


def _epsilon(p: Floats, uniform: Floats, epsilon: float) -> Floats:
    return (1 - epsilon) * p + epsilon * uniform


def _sharpened(p: Floats, uniform: Floats, epsilon: float) -> Floats:
    return _epsilon(p**2 / (p**2).sum(axis=1, keepdims=True), uniform, epsilon)


def _inverse_gap(p: Floats, uniform: Floats, epsilon: float) -> Floats:
    """1 / (K + gamma (p_top - p)), and the rest to the top option (Abe and Long, 1999).

    gamma = K (1 - epsilon) / epsilon, so that a hopeless option gets epsilon / K here too.
    """
    top, gaps = _none(p, uniform, 0), p.max(axis=1, keepdims=True) - p
    others = (1 - top) * uniform * epsilon / (epsilon + (1 - epsilon) * gaps)
    result: Floats = others + top * (1 - others.sum(axis=1, keepdims=True))
    return result


RULES: dict[str, Callable[[Floats, Floats, float], Floats]] = {
    NONE: _none,
    EPSILON: _epsilon,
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
        """`flag` is what the command calls epsilon."""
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
        """Each row's action among those `allowed`, and its propensity."""
        chances = self.action_probabilities(probabilities, sizes)
        if allowed is not None:
            chances = np.where(allowed, chances, 0)
            chances /= chances.sum(axis=1, keepdims=True)
        cumulative = chances.cumsum(axis=1)
        # Scaled by the total, so that rounding can't carry a draw past the last option.
        actions = (cumulative <= uniforms[:, None] * cumulative[:, -1:]).sum(axis=1)
        return actions, np.minimum(chances[np.arange(len(actions)), actions], 1.0)


@dataclass(frozen=True)
class ExplorationForecast:
    """A forecast, from the head's own probabilities, for as many rows as there are now."""

    share: float
    """Of the cases that would be explored."""
    margin_following: float
    """Half the 95% interval's width, if those cases took the head's answer."""
    margin_random: float
    """The same if they took any option at random."""
    cost_random: float
    """The fall in the success rate that random options would bring."""


def forecast_exploration(
    replay: OffPolicyRows, sizes: Ints, share: float = 0.1
) -> ExplorationForecast:
    accuracy = replay.mean(replay.top_posterior)
    doubt = ~replay.agrees * replay.top_prior * (1 - replay.top_prior)

    def margin(chance: Floats | float) -> float:
        variance = accuracy * (1 - accuracy) + replay.mean(doubt * (1 / chance - 1))
        return min(Z_95 * math.sqrt(variance / len(replay)), 1.0)

    cost = share * replay.mean(replay.flip_rates.debias(replay.outcome) - 1 / sizes)
    return ExplorationForecast(share, margin(share), margin(share / sizes), cost)
