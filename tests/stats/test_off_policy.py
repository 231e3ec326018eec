from dataclasses import replace

import numpy as np
import pytest
from estimators.bandits import ips, snips
from scipy.optimize import brentq
from scipy.stats import binom, chi2

from decisiontool.stats import flip_estimation, off_policy, off_policy_curves
from decisiontool.stats.empirical_likelihood import ImportanceSample
from decisiontool.stats.exploration import forecast_exploration
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import FlipRates, Observations, cross_fit_temperature


@pytest.fixture(scope="module")
def truth(draw_bandit_log):
    """The accuracy of the head, of the logger's actions, and of the logger's top option."""
    big = draw_bandit_log(10**6, n=200_000)
    head, top = ((each.argmax(axis=1) == big.gold).mean() for each in (big.head, big.logger))
    return head, big.right.mean(), top


def build_rows(*rows):
    """(action, outcome, propensity, correction), for a head that takes option 0 of three."""
    action, outcome, propensity, correction = map(np.array, zip(*rows, strict=True))
    observed = Observations(action, outcome.astype(float), np.ones(len(rows)))
    logged = LoggedArrays(observed, propensity.astype(float), correction, np.arange(len(rows)))
    return OffPolicyRows.from_logits(np.log(np.tile([0.6, 0.2, 0.2], (len(rows), 1))), logged)


def test_ips_and_snips_agree_with_vw_estimators(draw_bandit_log):
    drawn = draw_bandit_log(0)
    result = off_policy.estimate_all(OffPolicyRows.from_logits(drawn.head, drawn.logged))
    observed = drawn.logged.observed
    for name, reference in (("ips", ips.Estimator()), ("snips", snips.Estimator())):
        agrees = drawn.head.argmax(axis=1) == observed.action
        for row in zip(drawn.logged.propensity, observed.outcome, agrees, strict=True):
            reference.add_example(*map(float, row))
        assert result[name].value == pytest.approx(reference.get(), rel=1e-12)


def test_with_equal_weights_the_limits_are_the_binomials_likelihood_ratio_interval():
    scores = np.repeat([1.0, 0.0], [45, 5])
    sample = ImportanceSample(np.ones(50), 2.0, np.ones(50), np.arange(50))

    def excess(p):
        return 2 * (binom.logpmf(45, 50, 0.9) - binom.logpmf(45, 50, p)) - chi2.ppf(0.95, 1)

    assert sample.lower_bound(scores, (0, 0)) == pytest.approx(brentq(excess, 0.5, 0.9), abs=1e-4)
    assert sample.upper_bound(scores, (0, 2)) == pytest.approx(brentq(excess, 0.9, 0.999), abs=1e-4)


@pytest.mark.parametrize("scale", [1.0, 4.0])
def test_the_intervals_cover_and_the_estimate_is_close(draw_bandit_log, truth, scale):
    result = []
    for seed in range(60):
        drawn = draw_bandit_log(seed, n=600)
        result.append(
            off_policy.estimate_all(OffPolicyRows.from_logits(scale * drawn.head, drawn.logged))
        )
    expected = dict.fromkeys(("accuracy", "snips", "dr"), truth[0])
    for name, value in (expected | {"versus_logger": truth[0] - truth[1]}).items():
        assert sum(f[name].low <= value <= f[name].high for f in result) >= 55, name
    assert np.sqrt(np.mean([(f["accuracy"].value - truth[0]) ** 2 for f in result])) < 0.02
    assert np.mean([f["accuracy"].high - f["accuracy"].low for f in result]) < 0.14


def test_known_flip_rates_are_corrected_for(draw_bandit_log, truth):
    drawn = draw_bandit_log(0, n=30_000, flip=(0.3, 0.1))
    result = off_policy.estimate_all(
        OffPolicyRows.from_logits(drawn.head, drawn.logged, FlipRates(0.3, 0.1))
    )
    for name in ("accuracy", "ips", "snips", "dr"):
        assert result[name].value == pytest.approx(truth[0], abs=0.015), name
    assert result["versus_logger"].value == pytest.approx(truth[0] - truth[1], abs=0.015)


def test_the_reward_model_is_recalibrated_without_a_rows_own_outcome(draw_bandit_log):
    drawn = draw_bandit_log(0)
    logged = drawn.logged
    scaled = cross_fit_temperature(3 * drawn.head, logged.observed, logged.record, FlipRates())
    assert np.median(scaled / drawn.head) == pytest.approx(1, abs=0.2)
    outcome = logged.observed.outcome.copy()
    outcome[0] = 1 - outcome[0]
    changed = replace(logged.observed, outcome=outcome)
    again = cross_fit_temperature(3 * drawn.head, changed, logged.record, FlipRates())
    np.testing.assert_allclose(again[0], scaled[0], rtol=1e-9)
    assert not np.allclose(again[1], scaled[1], rtol=1e-6)


def test_the_bounds_by_hand():
    confirmed, refuted, other_confirmed, unknown = (0, 1), (0, 0), (1, 1), (1, 0)
    rows = [(*row, np.nan, -1) for row in (confirmed, refuted, other_confirmed, unknown, unknown)]
    assert off_policy.accuracy_bounds(build_rows(*rows)) == pytest.approx((1 / 5, 3 / 5))
    corrected = build_rows(*rows[:3], (*unknown, np.nan, 0), (*unknown, np.nan, 2))
    assert off_policy.accuracy_bounds(corrected) == pytest.approx((2 / 5, 2 / 5))
    assert off_policy.estimate_accuracy(corrected).value == pytest.approx(2 / 5)


def test_a_log_that_never_explored_gets_an_interval_no_narrower_than_its_bounds(draw_bandit_log):
    drawn = draw_bandit_log(0, rule="none")
    rows = OffPolicyRows.from_logits(drawn.head, drawn.logged)
    (low, high), result = off_policy.accuracy_bounds(rows), off_policy.estimate_accuracy(rows)
    actual = (rows.top == drawn.gold).mean()
    assert result.low < low < actual < high < result.high
    assert off_policy.estimate_all(rows)["dr"].high >= actual


def test_the_exploration_forecast_matches_a_log_that_explores(draw_bandit_log):
    def explored(seed):
        drawn, random = draw_bandit_log(seed, rule="none"), np.random.default_rng([seed, 1])
        usual, top = drawn.logged.observed.action, drawn.head.argmax(axis=1)
        action = np.where(random.random(2000) < 0.1, top, usual)
        propensity = np.where(usual == top, 1, np.where(action == top, 0.1, 0.9))
        observed = Observations(action, (action == drawn.gold).astype(float), np.ones(2000))
        rows = OffPolicyRows.from_logits(
            drawn.head, replace(drawn.logged, observed=observed, propensity=propensity)
        )
        return rows.mean(rows.doubly_robust())

    drawn = draw_bandit_log(0, rule="none")
    forecast = forecast_exploration(
        OffPolicyRows.from_logits(drawn.head, drawn.logged), np.full(2000, 6)
    )
    spread = np.std([explored(seed) for seed in range(25)])
    assert forecast.margin_following == pytest.approx(1.96 * spread, rel=0.35)
    assert forecast.margin_random > forecast.margin_following


def test_the_difference_of_two_heads(draw_bandit_log, truth):
    drawn = draw_bandit_log(0, n=5000)
    ours, theirs = (
        OffPolicyRows.from_logits(each, drawn.logged) for each in (drawn.head, drawn.logger)
    )
    gap = off_policy.estimate_difference(ours, theirs)
    assert 0 < gap.low < truth[0] - truth[2] < gap.high
    assert off_policy.estimate_difference(theirs, ours).high == pytest.approx(-gap.low)
    same = off_policy.estimate_difference(ours, ours)
    assert same.value == 0 < same.high == pytest.approx(-same.low)
    assert same.high < 0.001


def test_a_weight_counts_as_that_many_rows(draw_bandit_log):
    drawn = draw_bandit_log(0, n=300)
    times = np.random.default_rng(0).integers(1, 4, 300)
    rows, logged = np.repeat(np.arange(300), times), drawn.logged
    weighted = replace(logged, observed=replace(logged.observed, weight=times.astype(float)))
    repeated = LoggedArrays(logged.observed.take(rows), logged.propensity[rows], rows * 0 - 1, rows)
    first = off_policy.estimate_all(OffPolicyRows.from_logits(drawn.head, weighted))
    second = off_policy.estimate_all(OffPolicyRows.from_logits(drawn.head[rows], repeated))
    for name in ("ips", "snips"):
        assert first[name].value == pytest.approx(second[name].value)
    assert first["snips"].low == pytest.approx(second["snips"].low, abs=0.03)


def test_the_curves_follow_those_that_labels_would_give(draw_bandit_log):
    drawn = draw_bandit_log(0, n=20_000)
    logits = 2 * drawn.logger + np.random.default_rng(1).normal(size=drawn.logger.shape)
    rows, p = OffPolicyRows.from_logits(logits, drawn.logged), np.exp(logits)
    confidence, right = p.max(axis=1) / p.sum(axis=1), logits.argmax(axis=1) == drawn.gold
    points = off_policy_curves.estimate_risk_coverage(rows, confidence)
    assert [round(point.coverage, 2) for point in points] == [k / 10 for k in range(1, 11)]
    for point in points:
        actual = 1 - right[confidence >= point.threshold].mean()
        assert point.risk.value == pytest.approx(actual, abs=0.01)
    top = off_policy_curves.estimate_calibration(rows, confidence)[-1]
    assert top.accuracy.value == pytest.approx(right[confidence >= 14 / 15].mean(), abs=0.01)
    gap = confidence.mean() - right.mean()  # It is overconfident in every bin.
    assert off_policy_curves.estimate_ece(rows, confidence).value == pytest.approx(gap, abs=0.015)


def test_several_right_options_are_noticed(draw_bandit_log):
    logged = draw_bandit_log(0).logged
    low, high = off_policy.count_right_options(logged)
    assert 0.5 < low < 1 < high < 1.5
    also = np.maximum(logged.observed.outcome, logged.observed.action == 0)
    several = replace(logged, observed=replace(logged.observed, outcome=also))
    assert off_policy.count_right_options(several).low > 1


def test_corrections_of_logged_failures_dont_bias_a_noisy_logs_interval(draw_bandit_log, truth):
    drawn = draw_bandit_log(0, n=20_000, rule="none", flip=(0.3, 0.0))
    correction = np.where(drawn.logged.observed.outcome == 0, drawn.gold, -1)
    logged = replace(drawn.logged, correction=correction)
    result = off_policy.estimate_accuracy(
        OffPolicyRows.from_logits(drawn.logger, logged, FlipRates(0.3, 0.0))
    )
    assert result.low < truth[2] < result.high < result.low + 0.03


def test_unknown_rows_leave_the_calibration_error_with_no_interval(draw_bandit_log):
    drawn = draw_bandit_log(0, rule="none")
    logits = 20 * np.random.default_rng(1).normal(size=drawn.head.shape)
    rows, confidence = OffPolicyRows.from_logits(logits, drawn.logged), np.ones(len(logits))
    result = off_policy_curves.estimate_ece(rows, confidence)
    assert (result.low, result.high) == (None, None)
    rows = OffPolicyRows.from_logits(logits, replace(drawn.logged, correction=drawn.gold))
    result = off_policy_curves.estimate_ece(rows, confidence)
    assert result.low < 1 - (rows.top == drawn.gold).mean() < result.high


def test_a_groups_rows_count_as_one_draw_even_when_all_agree():
    rows = build_rows(*[(0, 1, np.nan, -1)] * 200)
    assert off_policy.estimate_accuracy(rows).low > 0.98
    assert (
        off_policy.estimate_accuracy(
            replace(rows, right=replace(rows.right, unit=np.zeros(200, int)))
        ).low
        < 0.3
    )


def test_a_head_of_constant_confidence_is_neither_overrated_nor_taken_for_flips(draw_bandit_log):
    for seed in range(5):
        drawn = draw_bandit_log(seed, n=1000, k=10, epsilon=0.1)
        random = np.random.default_rng([seed, 1])
        top = (drawn.gold + (random.random(1000) < 0.2) * random.integers(1, 10, 1000)) % 10
        logits = np.log(np.where(np.eye(10)[top], 0.8, 0.2 / 9))
        result = off_policy.estimate_accuracy(OffPolicyRows.from_logits(logits, drawn.logged))
        assert result.value == pytest.approx((top == drawn.gold).mean(), abs=0.025)
        evidence = flip_estimation.FlipEvidence(
            logits, drawn.logged.observed, drawn.logged.propensity
        )
        assert not flip_estimation.estimate_flip_rates([evidence]).detected
