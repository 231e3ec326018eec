import numpy as np
import pytest
from scipy.stats import binomtest, entropy

from decisiontool.stats import diagnostics
from decisiontool.stats.proportions import estimate_share
from decisiontool.stats.scores import MetricInputs


def compute_metric(name, confidence, correct, flip=0.0, entropies=None):
    n = len(correct)
    zeros, ints = np.zeros(n), np.zeros(n, dtype=int)
    columns = map(np.array, (confidence, correct, zeros, zeros, entropies or zeros))
    results = MetricInputs(np.arange(n), ints, ints, *columns)
    return diagnostics.find_metric(name, flip)(results, np.ones((1, n)))[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mean_confidence", 0.7),
        ("channel_line", 0.2 + 0.6 * 0.75),
        ("channel_ece", (abs(0.9 - 0.5) + abs(0.5 - 0.8)) / 2),
        ("backward_ece", (abs(1.0 - 0.5) + abs(0.5 - 1.0)) / 2),
        ("mapped_ece", (abs(0.74 - 0.5) + abs(0.5 - 0.8)) / 2),
        ("kept_at_0.9", 0.5),
        ("accuracy_at_0.9", 0.5),
        ("accuracy_at_0.5", 0.75),
        ("kept_at_0.95", 0),
    ],
)
def test_metrics_by_hand(name, expected):
    assert compute_metric(name, [0.9, 0.9, 0.5, 0.5], [1, 0, 1, 1], 0.2) == pytest.approx(expected)


def test_entropy_can_rank_answers_otherwise_than_confidence():
    columns = ([0.6, 0.5], [0, 1], 0, [entropy(p, base=3) for p in ([3, 1, 1], [1, 1, 0])])
    assert compute_metric("aurc", *columns) == 0.75
    assert compute_metric("aurc_entropy", *columns) == 0.25
    assert [compute_metric(f"coverage_at_0.05{by}", *columns) for by in ("", "_entropy")] == [
        0,
        0.5,
    ]


@pytest.mark.parametrize(("count", "of"), [(0, 50), (2, 50), (50, 50), (66, 100), (1, 1)])
def test_the_wilson_interval_is_scipys(count, of):
    share, theirs = estimate_share(count, of), binomtest(count, of).proportion_ci(method="wilson")
    assert (share.low, share.high) == pytest.approx(tuple(theirs))


def test_the_best_criterion_is_minus_the_entropy_of_a_flip():
    assert diagnostics.best_log_likelihood(0.2) == pytest.approx(-entropy([0.2, 0.8]))
    assert diagnostics.best_log_likelihood(0) == 0
