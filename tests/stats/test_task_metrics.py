import numpy as np
import pytest
from sklearn import metrics

from decisiontool.stats import task_metrics


def test_errors_of_levels_by_hand():
    p = np.array([[0.2, 0.5, 0.3], [0.4, 0.6, 0.0]])
    sizes, gold = np.array([3, 2]), np.array([2, 0])
    expected = [(0.2**2 + 0.7**2) / 2, 0.6**2]
    assert task_metrics.ranked_probability_score(p, sizes, gold) == pytest.approx(expected)
    assert task_metrics.absolute_level_error(p, gold) == pytest.approx([0.9, 0.6])


def test_average_precision_is_scikit_learns_with_ties_and_counts():
    random = np.random.default_rng(0)
    scores, counts = random.random(200).round(1), random.integers(3, size=(4, 200)).astype(float)
    positive = random.random(200) < scores / 2
    expected = [metrics.average_precision_score(positive, scores, sample_weight=w) for w in counts]
    assert task_metrics.average_precision(scores, positive, counts) == pytest.approx(expected)
    assert np.isnan(task_metrics.average_precision(scores, positive & False, counts)).all()
