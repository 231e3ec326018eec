"""Risk against coverage, when answers are accepted from the most confident down.

Answers of equal confidence are a tie group: a threshold takes all of them or none, and no figure
here depends on their order. `counts` is [samples, fields], as in `metrics`.

Evaluation metrics.

Each takes `counts` of shape [samples, fields], which says how often each field occurs in each
sample, and gives one value for each sample. A row of ones is the data as they are, so an estimate
and its bootstrap come from the same code.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from decisiontool.stats.scores import Floats, Ints, MetricInputs


def _tie_groups(confidence: Floats, correct: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """The size of each tie group and its errors, most confident first: two of [samples, groups]."""
    order = np.argsort(-confidence, kind="stable")
    starts = np.flatnonzero(np.diff(confidence[order], prepend=np.inf))
    sizes = counts.take(order, axis=1)
    errors = sizes * (1 - correct[order])
    if len(starts) == len(order):
        return sizes, errors
    return np.add.reduceat(sizes, starts, axis=1), np.add.reduceat(errors, starts, axis=1)


def aurc(confidence: Floats, correct: Floats, counts: Floats) -> Floats:
    """The mean over k of the error rate among the k most confident answers.

    A group of m answers with e errors, after k0 answers with e0 errors, has on average
    e0 + j e/m errors at its j-th member. Summing that over k0 + j gives
    e + (e0 - k0 e/m) (H(k0 + m) - H(k0)), where H is the harmonic number.
    """
    sizes, errors = _tie_groups(confidence, correct, counts)
    kept = sizes.cumsum(axis=1)
    harmonic = np.concatenate([[0.0], np.cumsum(1 / np.arange(1, int(kept.max()) + 1))])
    spans = np.diff(harmonic[kept.astype(np.int64)], axis=1, prepend=0.0)
    offsets = errors.cumsum(axis=1) - kept * errors / np.maximum(sizes, 1)
    result: Floats = (errors + offsets * spans).sum(axis=1) / kept[:, -1]
    return result


def coverage_at_risk(confidence: Floats, correct: Floats, counts: Floats, limit: float) -> Floats:
    """The largest share that some threshold keeps with an error rate of at most `limit`, or 0."""
    sizes, errors = _tie_groups(confidence, correct, counts)
    kept = sizes.cumsum(axis=1)
    # The slack keeps a rate that equals the limit from failing on rounding.
    within = errors.cumsum(axis=1) <= limit * kept + 1e-9
    result: Floats = (kept * within).max(axis=1) / kept[:, -1]
    return result


Metric: TypeAlias = Callable[[MetricInputs, Floats], Floats]

ECE_BINS = 15
RISK_LIMITS = (0.05, 0.1, 0.2)
ENTROPY_SUFFIX = "_entropy"
"""Ends the name of a selective metric that ranks by entropy, not by confidence."""


def count_weighted_mean(values: Floats, counts: Floats) -> Floats:
    result: Floats = counts @ values / counts.sum(axis=1)
    return result


def _totals(groups: Ints, weights: Floats, size: int) -> Floats:
    """[samples, size]: each sample's weights, summed by group."""
    return np.stack([np.bincount(groups, row, size) for row in weights]).astype(np.float64)


def confidence_bin(confidence: Floats) -> Ints:
    """Equal-width bins, with 1.0 in the last."""
    return np.minimum((confidence * ECE_BINS).astype(np.int64), ECE_BINS - 1)


def ece(results: MetricInputs, counts: Floats) -> Floats:
    return weighted_ece(results.confidence, results.correct, counts)


def weighted_ece(confidence: Floats, correct: Floats, counts: Floats) -> Floats:
    """The gap between confidence and accuracy in each bin, weighted by the bin's count."""
    gaps = counts * (correct - confidence)
    by_bin = _totals(confidence_bin(confidence), gaps, ECE_BINS)
    result: Floats = np.abs(by_bin).sum(axis=1) / counts.sum(axis=1)
    return result


def macro_f1(results: MetricInputs, counts: Floats) -> Floats:
    """The mean F1 of the classes that occur in a sample, as gold or as a prediction."""
    classes = int(max(results.gold.max(), results.predicted.max())) + 1
    hits = _totals(results.gold, counts * results.correct, classes)
    seen = _totals(results.gold, counts, classes) + _totals(results.predicted, counts, classes)
    result: Floats = (2 * hits / np.maximum(seen, 1)).sum(axis=1) / (seen > 0).sum(axis=1)
    return result


def _selective(rank: Callable[[MetricInputs], Floats], suffix: str) -> dict[str, Metric]:
    def coverage(results: MetricInputs, counts: Floats, limit: float) -> Floats:
        return coverage_at_risk(rank(results), results.correct, counts, limit)

    return {
        f"aurc{suffix}": lambda r, counts: aurc(rank(r), r.correct, counts),
        **{f"coverage_at_{e}{suffix}": partial(coverage, limit=e) for e in RISK_LIMITS},
    }


METRICS: dict[str, Metric] = {
    "accuracy": lambda results, counts: count_weighted_mean(results.correct, counts),
    "macro_f1": macro_f1,
    "ece": ece,
    "brier": lambda results, counts: count_weighted_mean(results.brier, counts),
    "nll": lambda results, counts: count_weighted_mean(results.nll, counts),
    **_selective(lambda results: results.confidence, ""),
    # Negated, and not taken from 1, which would tie the entropies that are nearly 0.
    **_selective(lambda results: -results.entropy, ENTROPY_SUFFIX),
}

LOWER_IS_BETTER = frozenset({"ece", "brier", "nll", "aurc", f"aurc{ENTROPY_SUFFIX}"})
