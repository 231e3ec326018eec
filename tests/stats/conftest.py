from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

from decisiontool.stats.exploration import Rule
from decisiontool.stats.outcomes import Observed
from decisiontool.stats.replay import Logged


@pytest.fixture(scope="session")
def world():
    """Draws a log, with the logits of its logger and of a better head. Both are calibrated."""

    def draw(seed, n=2000, k=6, flip=(0.0, 0.0), rule="epsilon", epsilon=0.2):
        random = np.random.default_rng(seed)
        gold = random.integers(k, size=n)
        logger, head = (s * (s * np.eye(k)[gold] + random.normal(size=(n, k))) for s in (2.0, 3.0))
        action, propensity = Rule(rule, epsilon).draw(
            softmax(logger, axis=1), np.full(n, k), random.random(n)
        )
        right = action == gold
        outcome = right ^ (random.random(n) < np.where(right, flip[1], flip[0]))
        observed = Observed(action, outcome.astype(float), np.ones(n))
        logged = Logged(observed, propensity, np.full(n, -1), np.arange(n))
        return SimpleNamespace(gold=gold, logger=logger, head=head, logged=logged, right=right)

    return draw
