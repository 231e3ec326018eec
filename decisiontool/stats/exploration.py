"""Rules that turn a head's probabilities into an action, and a forecast of what exploring gains."""

import math
from dataclasses import dataclass

from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.proportions import Z_95
from decisiontool_runtime.arrays import Floats, Ints


@dataclass(frozen=True)
class ExplorationForecast:
    """What exploring would give on a log of the current size, by the head's own probabilities."""

    share: float
    """The share of the cases that would be explored."""
    margin_following: float
    """The half-width of the accuracy's 95% interval, if explored cases took the head's answer."""
    margin_random: float
    """The half-width if explored cases took an option uniformly at random."""
    cost_random: float
    """The fall in the success rate that random options would bring."""


def forecast_exploration(
    rows: OffPolicyRows, sizes: Ints, share: float = 0.1
) -> ExplorationForecast:
    accuracy = rows.mean(rows.top_posterior)
    doubt = ~rows.agrees * rows.top_prior * (1 - rows.top_prior)

    def margin(chance: Floats | float) -> float:
        variance = accuracy * (1 - accuracy) + rows.mean(doubt * (1 / chance - 1))
        return min(Z_95 * math.sqrt(variance / len(rows)), 1.0)

    cost = share * rows.mean(rows.action_right.fill() - 1 / sizes)
    return ExplorationForecast(share, margin(share), margin(share / sizes), cost)
