from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from decisiontool.stats import risk_control
from decisiontool.stats.inference import review_design
from decisiontool.stats.inference.drift import ErrorSeries, find_change
from decisiontool.stats.inference.partial_labels import PartialValues, ReviewSample


def partly_known(values, is_open, guess, chance=0.0, drawn=False, looks=1):
    n = len(values)
    drawn = np.broadcast_to(drawn, n) & is_open
    hidden = is_open & ~drawn
    return PartialValues(
        *(np.where(mask, end, values) for mask in (is_open, hidden) for end in (0.0, 1.0)),
        guess=np.where(is_open, guess, values),
        weight=np.ones(n),
        unit=np.arange(n),
        sample=ReviewSample(np.broadcast_to(chance, n), drawn, looks),
    )


@pytest.mark.parametrize(("ones", "n"), [(0, 10), (10, 10), (3, 40), (990, 1000)])
def test_known_values_get_the_clopper_pearson_interval(ones, n):
    values = PartialValues.from_known(1.0 * (np.arange(n) < ones), np.ones(n), np.arange(n))
    assert values.interval() == pytest.approx(tuple(binomtest(ones, n).proportion_ci()), abs=1e-9)


def test_open_rows_count_as_their_worst_case_whatever_the_guess():
    values = partly_known(np.ones(100), np.arange(100) < 20, guess=0.999)
    assert values.interval() == pytest.approx((binomtest(80, 100).proportion_ci().low, 1))


def test_a_sample_covers_with_a_guess_that_is_confidently_wrong():
    covered, widths = [], []
    for seed in range(300):
        random = np.random.default_rng(seed)
        is_open = random.random(1000) < 0.3
        values = 1.0 * (random.random(1000) < np.where(is_open, 0.6, 0.95))
        chance = np.where(random.random(1000) < 0.5, 0.1, 0.3)
        drawn = random.random(1000) < chance
        low, high = partly_known(values, is_open, 0.99, chance, drawn).interval()
        covered.append(low <= 0.3 * 0.6 + 0.7 * 0.95 <= high)
        widths.append(high - low)
    assert np.mean(covered) >= 0.94
    assert np.mean(widths) < 0.13  # The worst case is .34 wide.


def test_the_forecast_of_labels_is_near_what_they_achieve():
    random = np.random.default_rng(0)
    guess = random.uniform(0.5, 1, 4000)
    values, is_open = 1.0 * (random.random(4000) < guess), random.random(4000) < 0.4
    labels = review_design.count_labels_for_width(partly_known(values, is_open, guess), 0.4)
    chance = labels / is_open.sum()
    low, high = partly_known(
        values, is_open, guess, chance, random.random(4000) < chance
    ).interval()
    assert 0.035 < high - low < 0.055


def test_a_later_review_tops_up_the_rows_that_had_less_chance():
    chances = review_design.extend_chances(np.repeat([0.5, 0.0], 100), np.ones(200), 30)
    assert chances == pytest.approx(np.repeat([0.5, 0.3], 100))


def test_looking_often_widens_the_interval():
    random = np.random.default_rng(0)
    values = 1.0 * (random.random(2000) < 0.7)
    once = partly_known(values, np.full(2000, True), 0.7, 0.1, random.random(2000) < 0.1)
    often = replace(once, sample=replace(once.sample, looks=200))
    assert np.ptp(often.interval()) == pytest.approx(1.5 * np.ptp(once.interval()), rel=0.1)


def test_any_number_of_fits_together_use_no_more_than_the_chance_of_failure():
    spent = [risk_control.spend_delta(0.1, earlier, 3000, 0.05) for earlier in range(100_000)]
    assert 0.099 < sum(spent) <= 0.1


def test_drift_is_found_where_it_began_and_seldom_where_there_is_none():
    def find(rates, seed, copies=1):
        errors = 1.0 * (np.random.default_rng(seed).random(len(rates)) < rates)
        unit = np.repeat(np.arange(len(rates)), copies)
        return find_change([ErrorSeries(np.repeat(errors, copies))], unit, np.ones(len(unit)))

    assert np.mean([find(np.full(500, 0.1), seed, copies=3) > 0 for seed in range(200)]) <= 0.03
    starts = [find(np.repeat([0.1, 0.3], [700, 300]), seed) for seed in range(20)]
    assert np.median(np.abs(np.subtract(starts, 700))) < 15


def test_a_change_in_how_rows_are_sampled_is_not_drift():
    """The newer half keeps all hard rows but a tenth of the easy ones, with weights to match."""

    def find(seed, weighted):
        random = np.random.default_rng(seed)
        is_easy, is_new = random.random(4000) < 0.7, np.arange(4000) >= 1000
        chance = np.where(is_easy & is_new, 0.1, 1)
        kept = random.random(4000) < chance
        errors = 1.0 * (random.random(4000) < np.where(is_easy, 0.05, 0.4))[kept]
        weight = 1 / chance[kept] if weighted else np.ones(len(errors))
        return find_change([ErrorSeries(errors)], np.arange(len(errors)), weight) > 0

    assert np.mean([find(seed, True) for seed in range(100)]) <= 0.03 and find(0, False)


def test_three_late_errors_after_none_are_not_drift():
    errors = np.zeros(1000)
    errors[[945, 970, 990]] = 1
    assert find_change([ErrorSeries(errors, rises_only=True)], np.arange(1000), np.ones(1000)) == 0
