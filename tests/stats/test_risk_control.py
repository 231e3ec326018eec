import warnings

import numpy as np
import pytest
from mapie.risk_control import BinaryClassificationController
from scipy.stats import binom
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

from decisiontool.stats import domain_similarity, monitoring, risk_control, task_metrics
from decisiontool.stats.inference.risk_curve import RiskCurve


def curve(confidence, wrong, weight=None, unit=None):
    n = len(wrong)
    weight, unit = np.ones(n) if weight is None else weight, np.arange(n) if unit is None else unit
    return RiskCurve.from_errors(np.array(confidence, float), np.array(wrong, float), weight, unit)


def falling(n):
    return np.linspace(0.99, 0.5, n)


@pytest.mark.parametrize(("n", "needed"), [(1, 44), (10, 35), (44, 1)])
def test_a_threshold_needs_45_error_free_rows(n, needed):
    sample = curve(falling(n), np.zeros(n))
    assert risk_control.find_threshold(sample, 0.05, 0.1) is None
    assert risk_control.count_extra_rows_needed(sample, 0.05, 0.1) == needed


def test_from_45_on_every_error_free_sample_is_taken_whole():
    for n in (*range(45, 260), 5000):
        assert risk_control.find_threshold(curve(falling(n), np.zeros(n)), 0.05, 0.1) == 0.5, n


def test_errors_among_the_most_confident_dont_end_the_search():
    wrong = np.arange(2000) < 6
    assert risk_control.find_threshold(curve(falling(2000), wrong), 0.05, 0.1) == 0.5


def test_no_number_of_rows_helps_a_head_that_is_wrong_too_often():
    sample = curve(falling(1000), np.arange(1000) % 5 == 0)
    assert risk_control.find_threshold(sample, 0.05, 0.1) is None
    assert risk_control.count_extra_rows_needed(sample, 0.05, 0.1) is None


def test_p_values_are_binomial_and_ties_stay_together():
    sample = curve([0.9] * 50 + [0.6] * 30, [1] + [0] * 49 + [1] * 4 + [0] * 26)
    assert sample.thresholds.tolist() == [0.9, 0.6]
    assert sample.p_values(0.1) == pytest.approx(binom.cdf([1, 5], [50, 80], 0.1))


def test_copies_of_a_row_count_once():
    wrong = np.random.default_rng(0).random(100) < 0.2
    thrice = curve(np.repeat(falling(100), 3), np.repeat(wrong, 3), unit=np.repeat(range(100), 3))
    assert thrice.size == pytest.approx(np.arange(1, 101))


def test_error_free_pairs_count_as_one_row_each():
    def find(pairs):
        sample = curve(falling(2 * pairs), np.zeros(2 * pairs), unit=np.repeat(range(pairs), 2))
        return risk_control.find_threshold(sample, 0.05, 0.1)

    assert (find(44), find(45), find(50)) == (None, 0.5, 0.5)


def test_the_limit_is_broken_in_at_most_a_tenth_of_draws_and_coverage_matches_mapie():
    # Confidence is uniform on (0.5, 1), with an error rate of 0.4 (1 - c). So the risk from t up
    # is 0.2 (1 - t), which passes 0.05 below t = 0.75.
    ours, theirs = [], []
    for seed in range(500):
        random = np.random.default_rng(seed)
        c = random.uniform(0.5, 1, 1000)
        wrong = random.random(1000) < 0.4 * (1 - c)
        ours.append(risk_control.find_threshold(curve(c, wrong), 0.05, 0.1) or 1)
        if seed < 60:
            peer = BinaryClassificationController(
                lambda x: np.c_[1 - x[:, 0], x[:, 0]], "precision", 0.95, 0.9
            )
            with warnings.catch_warnings(action="ignore"):
                peer.calibrate(c[:, None], 1 - wrong)
            theirs.append(peer.best_predict_param or 1)
    assert 0.02 < np.mean(np.array(ours) < 0.75) <= 0.1 + 2 * np.sqrt(0.09 / 500)
    assert np.mean(ours[:60]) < np.mean(theirs)


def test_the_conformal_cutoff_is_the_usual_order_statistic():
    chances = np.arange(1, 20) / 20
    assert risk_control.conformal_cutoff(chances, np.ones(19), 0.1) == 0.1  # floor(20 x 0.1) = 2
    assert risk_control.conformal_cutoff(chances, np.ones(19), 0.04) is None


def test_watching_after_every_answer_rarely_raises_a_false_alarm():
    def alarms(rates, seed):
        errors = (np.random.default_rng(seed).random(len(rates)) < rates).astype(float)
        return monitoring.log_wealth(errors, np.ones(len(rates)), 0.05) >= np.log(20)

    assert np.mean([alarms(np.full(3000, 0.05), seed).any() for seed in range(300)]) <= 0.05
    # The overall rate is about 0.013, so only a test that starts afresh can see the last 200.
    late = np.repeat([0.01, 0.3], [20_000, 200])
    assert all(alarms(late, seed)[-200:].any() for seed in range(10))


def test_the_wealth_of_a_fair_game_averages_one():
    outcomes = np.array(np.meshgrid(*[[0.0, 1.0]] * 5)).reshape(5, -1).T
    chances = np.where(outcomes, 0.2, 0.8).prod(axis=1)
    wealth = np.exp([monitoring.log_wealth(each, np.ones(5), 0.2) for each in outcomes])
    assert chances @ wealth == pytest.approx(np.ones(5))


def test_auroc_and_class_scores_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    scores, targets = random.integers(6, size=80) / 6, random.choice([0, 1, np.nan], 80)
    known = ~np.isnan(targets)
    assert task_metrics.auroc(scores, targets, np.ones((1, 80))) == pytest.approx(
        [roc_auc_score(targets[known], scores[known])]
    )
    gold, predicted = random.integers(4, size=(2, 60)).tolist()
    result = [vars(each) for _, each in sorted(task_metrics.score_classes(gold, predicted).items())]
    expected = precision_recall_fscore_support(gold, predicted)
    for key, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [each[key] for each in result] == pytest.approx(values)


def test_a_domain_is_like_itself_at_any_size_and_unlike_another():
    def sample(words, n, seed):
        random = np.random.default_rng(seed)
        return domain_similarity.count_words([" ".join(random.choice(words, 8)) for _ in range(n)])

    ours = [f"w{i}" for i in range(60)]
    theirs = [f"w{i}" for i in range(30, 90)]
    assert domain_similarity.word_similarity(
        sample(ours, 2000, 0), sample(ours, 60, 1)
    ) == pytest.approx(1, abs=0.05)
    assert domain_similarity.word_similarity(sample(ours, 2000, 0), sample(theirs, 2000, 1)) < 0.6
