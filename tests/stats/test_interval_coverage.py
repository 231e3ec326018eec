"""Seeded simulations of how often the intervals of labelled metrics hold the population's value."""

from collections import Counter

import numpy as np
import pytest

from decisiontool.stats import bootstrap
from decisiontool.stats.metrics import METRICS
from decisiontool.stats.proportions import bound_share
from decisiontool.stats.scores import MetricInputs, score_fields
from decisiontool_runtime.arrays import log_softmax

NAMES = ["accuracy", "macro_f1", "ece", "brier", "nll", "aurc", "coverage_at_0.05"]


def draw_heads(size, skill, sharpness, classes=4):
    """Returns two heads' results. At a sharpness of 1, the first head is calibrated."""
    random = np.random.default_rng(0)
    gold = random.integers(classes, size=size)
    signal = random.normal(size=(size, classes)) + skill * np.eye(classes)[gold]
    heads = []
    for seen in (signal, signal + 0.3 * random.normal(size=signal.shape)):
        p = np.exp(log_softmax(seen * skill * sharpness))
        s = score_fields(p, np.full(size, classes), gold)
        columns = s.confidence, s.correct, s.brier, s.nll, s.entropy
        heads.append(MetricInputs(np.arange(size), s.top, gold, *columns))
    return heads


def measure_coverage(n, skill, sharpness, draws):
    heads = draw_heads(max(n * draws, 50_000), skill, sharpness)
    ones, covered = np.ones((1, len(heads[0].record))), Counter()
    truth, other = ({name: METRICS[name](h, ones)[0] for name in NAMES} for h in heads)
    for rows in np.arange(n * draws).reshape(draws, n):
        first, second = (head.take(rows) for head in heads)
        for name, x in bootstrap.estimate_metrics(first, NAMES).items():
            covered[name] += x.low <= truth[name] <= x.high
        for name, x in bootstrap.estimate_differences([first], [second], NAMES).items():
            covered[f"{name} gap"] += x.low <= truth[name] - other[name] <= x.high
    return {name: count / draws for name, count in covered.items()}


@pytest.mark.parametrize(("n", "skill", "sharpness"), [(10, 2.5, 1), (40, 3, 2)])
def test_small_samples_of_an_accurate_head_are_covered(monkeypatch, n, skill, sharpness):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 60)
    coverage = measure_coverage(n, skill, sharpness, draws=60)
    assert min(coverage.values()) >= 0.9, coverage


def test_heads_that_never_disagree_may_still_differ():
    head = draw_heads(10, 9, 1)[0]
    gap = bootstrap.estimate_differences([head], [head], ["accuracy"])["accuracy"]
    # Both are right on every row, and Clopper and Pearson's low end for 10 of 10 is .6915.
    assert (gap.low, gap.high) == pytest.approx((-0.3085, 0.3085), abs=1e-4)


def test_a_shares_interval_covers_unknown_rows_and_counts_copies_once():
    values = np.array([1.0] * 2 + [0.0] * 6 + [np.nan] * 2)
    share = bound_share(np.tile(values, 3), np.tile(np.arange(10), 3))
    assert (share.count, share.of) == (6, 24)
    # These are Wilson's low end for 2 of 10, and his high end for 4 of 10.
    assert (share.low, share.high) == pytest.approx((0.0567, 0.6873), abs=1e-4)
