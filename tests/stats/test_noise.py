import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from decisiontool.stats import flip_estimation
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates, Observations


def witness(drawn, logits=None):
    logits = drawn.head if logits is None else logits
    return flip_estimation.FlipEvidence(logits, drawn.logged.observed, drawn.logged.propensity)


@pytest.mark.parametrize("flip", [(0.1, 0.1), (0.3, 0.3), (0.3, 0.02), (0.0, 0.25)])
@pytest.mark.parametrize("boldness", [0.3, 3.0])
def test_both_rates_are_found_however_the_head_is_calibrated(draw_bandit_log, flip, boldness):
    drawn = draw_bandit_log(0, n=8000, flip=flip)
    found = flip_estimation.estimate_flip_rates([witness(drawn, boldness * drawn.head)])
    assert found.detected
    assert tuple(vars(found.flip_rates).values()) == pytest.approx(flip, abs=0.025)


def test_the_intervals_hold_the_true_rates(draw_bandit_log):
    found = [
        flip_estimation.estimate_flip_rates([witness(draw_bandit_log(s, n=1000, flip=(0.25, 0.1)))])
        for s in range(30)
    ]
    assert sum(e.false_right.low <= 0.25 <= e.false_right.high for e in found) >= 26
    assert sum(e.false_wrong.low <= 0.1 <= e.false_wrong.high for e in found) >= 26
    assert max(e.false_wrong.high - e.false_wrong.low for e in found) < 0.1


def test_a_clean_log_has_none(draw_bandit_log):
    found = [
        flip_estimation.estimate_flip_rates([witness(draw_bandit_log(seed))]) for seed in range(5)
    ]
    assert all(each.flip_rates == NO_FLIPS and each.false_right.low == 0 for each in found)
    assert max(each.false_wrong.high for each in found) < 0.03


def test_a_heads_blunders_are_not_taken_for_flips(draw_bandit_log):
    drawn = draw_bandit_log(0, n=5000, epsilon=1.0)
    logits = drawn.head.copy()
    logits[:1500] = logits[1500:3000]  # Sure of itself, about another state.
    assert flip_estimation.estimate_flip_rates([witness(drawn, logits)]).flip_rates == NO_FLIPS


def test_a_logger_that_knows_more_than_the_head_is_not_taken_for_flips(draw_bandit_log):
    drawn, random = draw_bandit_log(0, n=5000), np.random.default_rng(1)
    action = np.where(random.random(5000) < 0.8, drawn.gold, drawn.logger.argmax(axis=1))
    observed = Observations(action, (action == drawn.gold).astype(float), np.ones(5000))
    for propensity in (np.nan, 1.0):
        informed = flip_estimation.FlipEvidence(drawn.logger, observed, np.full(5000, propensity))
        assert flip_estimation.estimate_flip_rates([informed]) is None
        found = flip_estimation.estimate_flip_rates([informed, witness(draw_bandit_log(1, n=2000))])
        assert (found.flip_rates, found.n) == (NO_FLIPS, 2000)


def test_a_head_that_knows_only_some_states_is_not_taken_for_flips(draw_bandit_log):
    drawn, random = draw_bandit_log(0, n=2000, k=4, epsilon=1.0), np.random.default_rng(1)
    known = random.random((2000, 1)) < 0.4
    logits = np.where(known, 2 * np.eye(4)[drawn.gold], 0) + random.normal(0, 0.4, (2000, 4))
    assert flip_estimation.estimate_flip_rates([witness(drawn, logits)]).flip_rates == NO_FLIPS


def test_two_witnesses_may_be_calibrated_differently(draw_bandit_log):
    first, second = (
        draw_bandit_log(0, n=3000, flip=(0.2, 0.1)),
        draw_bandit_log(1, n=3000, k=4, flip=(0.2, 0.1)),
    )
    found = flip_estimation.estimate_flip_rates(
        [witness(first, first.head / 5), witness(second, second.head * 2)]
    )
    assert (found.n, *vars(found.flip_rates).values()) == pytest.approx((6000, 0.2, 0.1), abs=0.025)


def test_the_chance_of_a_flip_ranks_flips_first_and_sums_to_their_number(draw_bandit_log):
    drawn = draw_bandit_log(0, n=5000, flip=(0.2, 0.1))
    chances, _ = flip_estimation.flip_posterior([witness(drawn)], FlipRates(0.2, 0.1))
    flipped = drawn.right != drawn.logged.observed.outcome
    assert roc_auc_score(flipped, chances) > 0.97
    assert chances.sum() == pytest.approx(flipped.sum(), rel=0.05)
