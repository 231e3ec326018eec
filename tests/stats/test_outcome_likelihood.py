import numpy as np
import pytest

from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.outcome_likelihood import (
    FlipRates,
    Observations,
    fit_temperature,
    log_likelihood,
)
from decisiontool.stats.verdicts import judge_across_seeds, judge_gain


def observed(actions, outcomes, weights=None):
    weights = np.ones(len(actions)) if weights is None else np.array(weights, dtype=float)
    return Observations(np.array(actions), np.array(outcomes, dtype=float), weights)


FOUR = np.array([[4.0, 0.0]] * 4)


def test_temperature_by_hand():
    fitted = fit_temperature(FOUR, observed([0] * 4, [1, 1, 1, 0]))
    assert fitted.value == pytest.approx(4 / np.log(3), rel=1e-6)
    assert not fitted.at_bound


@pytest.mark.parametrize(("outcome", "bound"), [(1, 0.05), (0, 20)])
def test_temperature_stops_at_a_bound_when_nothing_limits_it(outcome, bound):
    fitted = fit_temperature(FOUR, observed([0] * 4, [outcome] * 4))
    assert (fitted.value, fitted.at_bound) == (bound, True)


def test_a_weight_counts_as_that_many_rows():
    fitted = fit_temperature(FOUR[:2], observed([0, 0], [1, 0], [3, 1]))
    assert fitted.value == pytest.approx(4 / np.log(3), rel=1e-6)


@pytest.mark.parametrize("rate", [0, 0.2])
def test_a_known_temperature_is_recovered_despite_flips(rate):
    draw = np.random.default_rng(0)
    logits = draw.normal(0, 4, (20_000, 5))
    gold = (logits / 2.5 + draw.gumbel(size=logits.shape)).argmax(axis=1)
    actions = (logits + draw.gumbel(size=logits.shape)).argmax(axis=1)
    outcomes = (actions == gold) ^ (draw.random(len(gold)) < rate)
    fitted = fit_temperature(logits, observed(actions, outcomes), FlipRates(rate, rate))
    assert fitted.value == pytest.approx(2.5, rel=0.05)


def test_criterion_by_hand_with_an_absent_option():
    logits = np.array([[np.log(0.8), np.log(0.2), -np.inf], np.log([0.5, 0.3, 0.2])])
    expected = (np.log(0.8) + np.log(0.7)) / 2
    assert log_likelihood(logits, observed([0, 1], [1, 0])) == pytest.approx(expected)


def test_a_confident_failure_is_scored_exactly():
    assert log_likelihood(np.array([[60.0, 0.0]]), observed([0], [0])) == pytest.approx(-60)


def test_backward_correction_by_hand():
    corrected = FlipRates(0.2, 0.2).correct_backward(np.array([0.1, 0.5, 0.68, 0.9]))
    assert corrected == pytest.approx([0, 0.5, 0.8, 1])


HIGH, LOW, CLEAR = [0.9, 0.91, 0.92], [0.8, 0.81, 0.82], Estimate(0.1, 0.05, 0.15)


@pytest.mark.parametrize(
    ("first", "second", "gap", "lower_is_better", "expected"),
    [
        (HIGH, LOW, CLEAR, False, "better"),
        (HIGH, LOW, CLEAR, True, "worse"),
        (LOW, HIGH, Estimate(-0.1, -0.15, -0.05), False, "worse"),
        (LOW, HIGH, Estimate(-0.1, -0.15, -0.05), True, "better"),
        (HIGH[:2], LOW, CLEAR, False, "unresolved"),
        (HIGH, [0.7, 0.8, 0.9], CLEAR, False, "unresolved"),
        (HIGH, LOW, Estimate(0.1, 0.0, 0.2), False, "unresolved"),
    ],
)
def test_a_verdict_needs_seeds_ranges_and_interval(first, second, gap, lower_is_better, expected):
    assert (
        judge_across_seeds(first, second, gap, lower_is_better=lower_is_better).verdict == expected
    )


def test_verdict_on_two_given_heads():
    gains = [CLEAR, Estimate(-1, -2, -0.5), Estimate(1, -1, 2), Estimate(1, None, None)]
    assert [judge_gain(gain) for gain in gains] == ["better", "worse", "unresolved", "unresolved"]
