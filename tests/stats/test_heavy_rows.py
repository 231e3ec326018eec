"""Weighted intervals cover where only a few explored rows judge the head's own answers."""

import numpy as np

from decisiontool.stats import off_policy
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import Observations
from decisiontool_runtime.arrays import NO_OPTION


def test_the_lead_over_the_logger_is_covered_with_about_four_heavy_rows():
    """The head always answers 0, and the logger prefers 1 on a tenth of the cases."""
    n, random, covered = 1000, np.random.default_rng(0), []
    logits, differs = np.tile([2.0, 0, 0, 0, 0], (n, 1)), np.arange(n) % 10 == 0
    truth = 0.9 * (0.9 - 0.76) + 0.1 * (0.6 - 0.36)  # The logger's rates are 0.8 p + 0.2 / 5.
    for _ in range(150):
        gold = 1 * (random.random(n) < np.where(differs, 0.4, 0.1))
        action = np.where(random.random(n) < 0.2, random.integers(5, size=n), differs)
        observed = Observations(action, 1.0 * (action == gold), np.ones(n))
        propensity = 0.04 + 0.8 * (action == differs)
        logged = LoggedArrays(observed, propensity, np.full(n, NO_OPTION), np.arange(n))
        gap = off_policy.estimate_logger_gap(OffPolicyRows.from_logits(logits, logged))
        covered.append(gap.low <= truth <= gap.high)
    assert np.mean(covered) >= 0.94
