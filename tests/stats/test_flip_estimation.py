from dataclasses import astuple

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from decisiontool.stats.flip_estimation import FlipEvidence, estimate_flip_rates, flip_posterior
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates, Observations


def evidence(drawn, logits=None):
    logits = drawn.head if logits is None else logits
    return FlipEvidence(logits, drawn.logged.observed, drawn.logged.propensity)


@pytest.mark.parametrize("flip", [(0.1, 0.1), (0.3, 0.3), (0.3, 0.02), (0.0, 0.25)])
@pytest.mark.parametrize("scale", [0.3, 3.0])
def test_both_rates_are_found_however_the_head_is_calibrated(draw_bandit_log, flip, scale):
    drawn = draw_bandit_log(0, n=5000, flip=flip)
    result = estimate_flip_rates([evidence(drawn, scale * drawn.head)])
    assert result.detected
    assert astuple(result.flip_rates) == pytest.approx(flip, abs=0.025)


def test_the_intervals_hold_the_true_rates(draw_bandit_log):
    result = [
        estimate_flip_rates([evidence(draw_bandit_log(s, n=1000, flip=(0.25, 0.1)))])
        for s in range(30)
    ]
    assert sum(e.false_right.low <= 0.25 <= e.false_right.high for e in result) >= 26
    assert sum(e.false_wrong.low <= 0.1 <= e.false_wrong.high for e in result) >= 26
    assert max(e.false_wrong.high - e.false_wrong.low for e in result) < 0.1


def test_a_clean_log_has_no_flips(draw_bandit_log):
    result = [estimate_flip_rates([evidence(draw_bandit_log(seed))]) for seed in range(5)]
    assert all(each.flip_rates == NO_FLIPS and each.false_right.low == 0 for each in result)
    assert max(each.false_wrong.high for each in result) < 0.03


def test_a_heads_blunders_are_not_taken_for_flips(draw_bandit_log):
    drawn = draw_bandit_log(0, n=5000, epsilon=1.0)
    logits = drawn.head.copy()
    logits[:1500] = logits[1500:3000]  # These are confident answers to other states.
    assert estimate_flip_rates([evidence(drawn, logits)]).flip_rates == NO_FLIPS


def test_a_logger_that_knows_more_than_the_head_is_not_taken_for_flips(draw_bandit_log):
    drawn, random = draw_bandit_log(0, n=5000), np.random.default_rng(1)
    action = np.where(random.random(5000) < 0.8, drawn.gold, drawn.logger.argmax(axis=1))
    observed = Observations(action, (action == drawn.gold).astype(float), np.ones(5000))
    for propensity in (np.nan, 1.0):
        informed = FlipEvidence(drawn.logger, observed, np.full(5000, propensity))
        assert estimate_flip_rates([informed]) is None
        result = estimate_flip_rates([informed, evidence(draw_bandit_log(1, n=2000))])
        assert result.flip_rates == NO_FLIPS
        assert result.n == 2000


def test_a_head_that_knows_only_some_states_is_not_taken_for_flips(draw_bandit_log):
    drawn, random = draw_bandit_log(0, n=2000, k=4, epsilon=1.0), np.random.default_rng(1)
    known = random.random((2000, 1)) < 0.4
    logits = np.where(known, 2 * np.eye(4)[drawn.gold], 0) + random.normal(0, 0.4, (2000, 4))
    assert estimate_flip_rates([evidence(drawn, logits)]).flip_rates == NO_FLIPS


def test_two_heads_may_be_calibrated_differently(draw_bandit_log):
    first = draw_bandit_log(0, n=3000, flip=(0.2, 0.1))
    second = draw_bandit_log(1, n=3000, k=4, flip=(0.2, 0.1))
    result = estimate_flip_rates(
        [evidence(first, first.head / 5), evidence(second, second.head * 2)]
    )
    assert result.n == 6000
    assert astuple(result.flip_rates) == pytest.approx((0.2, 0.1), abs=0.025)


def test_the_chance_of_a_flip_ranks_flips_first_and_sums_to_their_number(draw_bandit_log):
    drawn = draw_bandit_log(0, n=5000, flip=(0.2, 0.1))
    chances, _ = flip_posterior([evidence(drawn)], FlipRates(0.2, 0.1))
    flipped = drawn.right != drawn.logged.observed.outcome
    assert roc_auc_score(flipped, chances) > 0.97
    assert chances.sum() == pytest.approx(flipped.sum(), rel=0.05)
