"""The drift test finds a fall in accuracy that the log's outcomes show only in part."""

import numpy as np

from decisiontool.stats import off_policy
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import Observations
from decisiontool_runtime.arrays import NO_OPTION, to_probabilities


def measure_alarm_rate(fall, draws):
    """The head is calibrated, except on a share `fall` of the newest 350 of 1,000 rows."""
    n, random, found = 1000, np.random.default_rng(0), []
    for _ in range(draws):
        gold = random.integers(5, size=n)
        logits = 2.5 * random.normal(2.5 * np.eye(5)[gold])
        action = (logits + random.normal(0, 3, logits.shape)).argmax(axis=1)
        gold = (gold + (random.random(n) < fall * (np.arange(n) >= 650))) % 5
        observed = Observations(action, 1.0 * (action == gold), np.ones(n))
        logged = LoggedArrays(observed, np.full(n, np.nan), np.full(n, NO_OPTION), np.arange(n))
        rows = OffPolicyRows.from_logits(logits, logged, one_right=False)
        found.append(off_policy.find_drift(rows, to_probabilities(logits).max(axis=1)) > 0)
    return np.mean(found)


def test_a_fall_is_found_and_a_stable_log_is_left_whole():
    assert measure_alarm_rate(0.15, 60) >= 0.93
    assert measure_alarm_rate(0, 60) <= 0.07
