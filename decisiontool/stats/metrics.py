"""Evaluation metrics.

Each takes `counts` of shape [samples, fields], which says how often each field occurs in each
sample, and gives one value for each sample. A row of ones is the data as they are, so an estimate
and its bootstrap come from the same code.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from decisiontool.stats import selective
from decisiontool.stats.scores import Floats, Ints, Results

Metric: TypeAlias = Callable[[Results, Floats], Floats]

ECE_BINS = 15
RISK_LIMITS = (0.05, 0.1, 0.2)
BY_ENTROPY = "_entropy"
"""Ends the name of a selective metric that ranks by entropy, not by confidence."""


def mean(values: Floats, counts: Floats) -> Floats:
    result: Floats = counts @ values / counts.sum(axis=1)
    return result


def _totals(groups: Ints, weights: Floats, size: int) -> Floats:
    """[samples, size]: each sample's weights, summed by group."""
    return np.stack([np.bincount(groups, row, size) for row in weights]).astype(np.float64)


def confidence_bin(confidence: Floats) -> Ints:
    """Equal-width bins, with 1.0 in the last."""
    return np.minimum((confidence * ECE_BINS).astype(np.int64), ECE_BINS - 1)


def ece(results: Results, counts: Floats) -> Floats:
    return weighted_ece(results.confidence, results.correct, counts)


def weighted_ece(confidence: Floats, correct: Floats, counts: Floats) -> Floats:
    """The gap between confidence and accuracy in each bin, weighted by the bin's count."""
    gaps = counts * (correct - confidence)
    by_bin = _totals(confidence_bin(confidence), gaps, ECE_BINS)
    result: Floats = np.abs(by_bin).sum(axis=1) / counts.sum(axis=1)
    return result


def macro_f1(results: Results, counts: Floats) -> Floats:
    """The mean F1 of the classes that occur in a sample, as gold or as a prediction."""
    classes = int(max(results.gold.max(), results.predicted.max())) + 1
    hits = _totals(results.gold, counts * results.correct, classes)
    seen = _totals(results.gold, counts, classes) + _totals(results.predicted, counts, classes)
    result: Floats = (2 * hits / np.maximum(seen, 1)).sum(axis=1) / (seen > 0).sum(axis=1)
    return result


def _selective(rank: Callable[[Results], Floats], suffix: str) -> dict[str, Metric]:
    def coverage(results: Results, counts: Floats, limit: float) -> Floats:
        return selective.coverage_at(rank(results), results.correct, counts, limit)

    return {
        f"aurc{suffix}": lambda r, counts: selective.aurc(rank(r), r.correct, counts),
        **{f"coverage_at_{e}{suffix}": partial(coverage, limit=e) for e in RISK_LIMITS},
    }


METRICS: dict[str, Metric] = {
    "accuracy": lambda results, counts: mean(results.correct, counts),
    "macro_f1": macro_f1,
    "ece": ece,
    "brier": lambda results, counts: mean(results.brier, counts),
    "nll": lambda results, counts: mean(results.nll, counts),
    **_selective(lambda results: results.confidence, ""),
    # Negated, and not taken from 1, which would tie the entropies that are nearly 0.
    **_selective(lambda results: -results.entropy, BY_ENTROPY),
}

LOWER_IS_BETTER = frozenset({"ece", "brier", "nll", "aurc", f"aurc{BY_ENTROPY}"})
