from fractions import Fraction
from itertools import pairwise, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from decisiontool.stats import bootstrap
from decisiontool.stats.metrics import METRICS, confidence_bin
from decisiontool.stats.scores import MetricInputs, score_fields


def ranked(confidence, right, record=None):
    right = np.array(right, dtype=float)
    zeros = np.zeros(len(right))
    return MetricInputs(
        record=np.arange(len(right)) if record is None else np.array(record),
        predicted=(1 - right).astype(int),
        gold=zeros.astype(int),
        confidence=np.array(confidence, dtype=float),
        correct=right,
        brier=zeros,
        nll=zeros,
        entropy=zeros,
    )


def value(name, results):
    return METRICS[name](results, np.ones((1, len(results.record))))[0]


def random_results(seed, n=300, k=6):
    draw = np.random.default_rng(seed)
    p = draw.dirichlet(np.full(k, 0.6), n)
    gold = np.array([draw.choice(k, p=row) for row in p])
    s = score_fields(p, np.full(n, k), gold)
    return p, MetricInputs(
        np.arange(n), s.top, gold, s.confidence, s.correct, s.brier, s.nll, s.entropy
    )


@pytest.mark.parametrize("seed", range(3))
def test_metrics_agree_with_scikit_learn(seed):
    p, results = random_results(seed)
    gold, top = results.gold, p.argmax(axis=1)
    accuracy, confidence = calibration_curve(gold == top, p.max(axis=1), n_bins=15)
    sizes = np.histogram(p.max(axis=1), np.linspace(0, 1, 16))[0]
    expected = {
        "accuracy": reference.accuracy_score(gold, top),
        "macro_f1": reference.f1_score(gold, top, average="macro"),
        "nll": reference.log_loss(gold, p),
        "brier": reference.brier_score_loss(gold, p, scale_by_half=False),
        "ece": np.average(abs(accuracy - confidence), weights=sizes[sizes > 0]),
    }
    assert {name: value(name, results) for name in expected} == pytest.approx(expected)


def test_macro_f1_counts_a_class_that_is_only_predicted():
    gold, top = np.array([0, 0, 1, 1]), np.array([0, 2, 1, 1])
    results = MetricInputs(np.arange(4), top, gold, *[(gold == top) * 1.0] * 5)
    assert value("macro_f1", results) == pytest.approx((2 / 3 + 1 + 0) / 3)


def test_confidence_of_one_falls_in_the_last_bin():
    assert value("ece", ranked([0.96, 1.0], [1, 0])) == pytest.approx(0.48)


def test_probability_of_zero_falls_in_the_first_bin():
    assert confidence_bin(np.array([0.0, 0.5, 1.0])).tolist() == [0, 7, 14]


def test_ece_weights_bins_by_count():
    assert value("ece", ranked([0.9, 0.9, 0.9, 0.2], [1, 1, 1, 1])) == pytest.approx(0.275)


def test_ties_give_one_aurc_in_every_row_order():
    for rows in permutations([(0.9, 1), (0.9, 0), (0.6, 1), (0.6, 1)]):
        results = ranked(*zip(*rows, strict=True))
        assert value("aurc", results) == pytest.approx(19 / 48)
        assert value("coverage_at_0.05", results) == 0


few_rows = st.lists(
    st.tuples(st.sampled_from([0.3, 0.6, 1.0]), st.integers(0, 1)), min_size=1, max_size=6
)


@given(few_rows)
def test_aurc_is_the_mean_over_every_order_of_the_ties(rows):
    areas = []
    for order in permutations(rows):
        if all(a[0] >= b[0] for a, b in pairwise(order)):
            errors = np.cumsum([1 - right for _, right in order])
            areas.append(np.mean(errors / np.arange(1, len(rows) + 1)))
    assert value("aurc", ranked(*zip(*rows, strict=True))) == pytest.approx(np.mean(areas))


@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0, 1, 1, 1, 1, 1])), min_size=1),
    st.sampled_from(["0.05", "0.1", "0.2"]),
)
def test_coverage_is_that_of_the_best_threshold(rows, limit):
    kept = [[right for c, right in rows if c >= threshold] for threshold in range(1, 10)]
    allowed = [len(k) for k in kept if k.count(0) <= Fraction(limit) * len(k)]
    results = ranked([c / 10 for c, _ in rows], [right for _, right in rows])
    assert value(f"coverage_at_{limit}", results) == max(allowed, default=0) / len(rows)


def test_a_risk_exactly_at_the_limit_qualifies():
    assert value("coverage_at_0.05", ranked([0.9] * 60, [0] * 3 + [1] * 57)) == 1


@pytest.mark.parametrize("name", METRICS)
def test_counts_equal_repeating_the_rows(name):
    _, results = random_results(5, n=40)
    counts = np.random.default_rng(1).integers(0, 4, 40)
    repeated = results.take(np.repeat(np.arange(40), counts))
    assert METRICS[name](results, counts[None] * 1.0)[0] == pytest.approx(value(name, repeated))


def test_scores_by_hand():
    p = np.array([[0.5, 0.5, 0.0], [0.0, 0.75, 0.25], [1.0, 0.0, 0.0]])
    scores = score_fields(p, np.array([2, 3, 1]), np.array([1, 0, 0]))
    assert scores.top.tolist() == [0, 1, 0]
    assert scores.margin.tolist() == [0, 0.5, 1]
    assert scores.brier.tolist() == [0.5, 1.625, 0]
    assert scores.nll == pytest.approx([np.log(2), -np.log(1e-12), 0])
    assert scores.entropy == pytest.approx([1, 0.5623351 / np.log(3), 0])


def test_interval_covers_a_known_accuracy_about_95_times_in_100():
    draw = np.random.default_rng(0)
    covered = 0
    for _ in range(200):
        results = ranked([0.5] * 150, draw.random(150) < 0.7)
        estimate = bootstrap.estimate_metrics(results, ["accuracy"])["accuracy"]
        covered += estimate.low <= 0.7 <= estimate.high
    assert 180 <= covered <= 198


def test_a_records_fields_are_resampled_together():
    right = np.random.default_rng(0).random(100) < 0.5
    once = ranked([0.5] * 100, right)
    copies = ranked([0.5] * 400, right.repeat(4), np.arange(100).repeat(4))
    assert bootstrap.estimate_metrics(copies, ["accuracy"]) == bootstrap.estimate_metrics(
        once, ["accuracy"]
    )


def test_pairing_removes_the_noise_that_two_heads_share():
    right = np.arange(400) % 2
    better = np.where(np.arange(400) < 16, 1, right)
    first, second = ranked([0.5] * 400, better), ranked([0.5] * 400, right)
    gap = bootstrap.estimate_differences([first], [second], ["accuracy"])["accuracy"]
    # 8 of 400 rows differ, so the standard error is sqrt(.02 * .98 / 400) = .007.
    assert gap.value == pytest.approx(0.02)
    # Rows of a kind that the sample lacks may be 3.7 / 400 = .009 of all, which widens the margin.
    margin = np.hypot(1.96 * 0.007, 0.009)
    assert (gap.low, gap.high) == pytest.approx((0.02 - margin, 0.02 + margin), abs=0.003)


def test_one_record_has_no_interval():
    assert bootstrap.estimate_metrics(ranked([0.8], [1]))["accuracy"] == bootstrap.Estimate(
        1, None, None
    )
