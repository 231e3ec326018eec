"""Simulates which way one REINFORCE step would move the gold logit, for each reward.

A group of actions is drawn from (1 - epsilon) p + epsilon / K. Each pushes its own log-probability
by (p / propensity) (R - the group's mean R), with the reward held constant.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from decisiontool_runtime.arrays import Floats, Ints
from decisiontool_runtime.routing.exploration import EPSILON, ExplorationRule

_TINY = np.finfo(np.float64).tiny

# Rewards that are mathematically equal can differ by this much through rounding.
_ROUNDING = 1e-12

REWARDS: dict[str, Callable[[Floats, Floats, Floats], Floats]] = {
    "reinforce-brier": lambda r, q, rest: 1 - (r - q) ** 2,
    "reinforce-log": lambda r, q, rest: np.log(np.maximum(np.where(r == 1, q, rest), _TINY)),
    "reinforce-outcome": lambda r, q, rest: r,
    "reinforce-r-minus-p": lambda r, q, rest: r - q,
}
"""Each takes the outcome, the action's probability, and the other options' total probability."""


@dataclass(frozen=True)
class GoldLogitShift:
    """The shares of questions whose gold logit falls, rises or stays, after one group each."""

    reward: str
    kind: str
    n: int
    lowered: float
    raised: float
    unchanged: float
    identical: float
    """The share that is unchanged because every action of the group was the same."""
    equal_rewards: float
    """The share that is unchanged because different actions earned the same reward."""
    expected: float
    """The exact expected change in the gold logit, per unit of learning rate."""


def compute_rewards(name: str, p: Floats, gold: Ints) -> Floats:
    """Return the reward that each option would earn, as [questions, K]."""
    right = (np.arange(p.shape[1]) == gold[:, None]).astype(np.float64)
    return REWARDS[name](right, p, p @ (1 - np.eye(p.shape[1])))


def expected_change(rewards: Floats, p: Floats, gold: Ints, group_size: int) -> Floats:
    """Return (1 - 1/G) p[y] sum over a of p[a] (R[y] - R[a]), for gold y and group size G."""
    rows = np.arange(len(gold))
    gaps = (p * (rewards[rows, gold][:, None] - rewards)).sum(axis=1)
    change: Floats = (1 - 1 / group_size) * p[rows, gold] * gaps
    return change


def simulate_logit_shifts(
    p: Floats, sizes: Ints, gold: Ints, kinds: list[str], group_size: int, epsilon: float
) -> list[GoldLogitShift]:
    """Simulate a step for each reward, overall and by kind. All rewards use the same draws."""
    uniforms = np.random.default_rng(0).random((group_size, len(gold)))
    draws = [ExplorationRule(EPSILON, epsilon).draw(p, sizes, row) for row in uniforms]
    actions, propensities = (np.stack(column, axis=1) for column in zip(*draws, strict=True))
    weights = np.take_along_axis(p, actions, axis=1) / propensities
    slopes = (actions == gold[:, None]) - p[np.arange(len(gold)), gold][:, None]
    identical = np.ptp(actions, axis=1) == 0
    parts = {kind: np.array(kinds) == kind for kind in sorted(set(kinds))}
    if len(parts) > 1:
        parts = {"all": np.ones(len(gold), dtype=bool)} | parts
    shifts = []
    for name in REWARDS:
        table = compute_rewards(name, p, gold)
        earned = np.take_along_axis(table, actions, axis=1)
        equal = np.ptp(earned, axis=1) <= _ROUNDING
        advantages = np.where(equal[:, None], 0, earned - earned.mean(axis=1, keepdims=True))
        change = (weights * advantages * slopes).mean(axis=1)
        expected = expected_change(table, p, gold, group_size)
        figures = (change < 0, change > 0, change == 0, identical, equal & ~identical, expected)
        shifts += [
            GoldLogitShift(name, kind, int(rows.sum()), *(float(x[rows].mean()) for x in figures))
            for kind, rows in parts.items()
        ]
    return shifts
