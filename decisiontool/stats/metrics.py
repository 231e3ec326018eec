"""Metrics of accuracy, calibration and selective prediction.

Each metric takes `counts` of shape [samples, fields], which says how often each field occurs in
each sample, and returns one value for each sample. A row of ones is the original data, so an
estimate and its bootstrap come from the same code.

Selective metrics accept answers from the most confident down. Answers of equal confidence form a
tie group, which a threshold takes whole, so no metric depends on the order of the rows.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from decisiontool.stats.scores import MetricInputs
from decisiontool_runtime.arrays import Flags, Floats, Ints

Metric: TypeAlias = Callable[[MetricInputs, Floats], Floats]

ECE_BINS = 15
RISK_LIMITS = (0.05, 0.1, 0.2)
ENTROPY_SUFFIX = "_entropy"
"""The suffix of a selective metric that ranks answers by entropy instead of confidence."""


def group_ties(scores: Floats) -> tuple[Ints, Ints]:
    """Return the order from the highest score down, and where each tie group starts in it."""
    order = np.argsort(-scores, kind="stable")
    return order, np.flatnonzero(np.diff(scores[order], prepend=np.inf))


def sum_by_tie(scores: Floats, counts: Floats, *columns: Floats | Flags) -> list[Floats]:
    """Return the size of each tie group, followed by the group's total of each column.

    Each result is [samples, groups], with the highest score first.
    """
    order, starts = group_ties(scores)
    sizes = counts.take(order, axis=1)
    totals = [sizes, *(sizes * column[order] for column in columns)]
    if len(starts) == len(order):
        return totals
    return [np.add.reduceat(total, starts, axis=1) for total in totals]


def aurc(confidence: Floats, correct: Floats, counts: Floats) -> Floats:
    """Return the mean over k of the error rate among the k most confident answers.

    A group of m answers with e errors, after k0 answers with e0 errors, has on average
    e0 + j e/m errors at its j-th member. Summing that over k0 + j gives
    e + (e0 - k0 e/m) (H(k0 + m) - H(k0)), where H is the harmonic number.
    """
    sizes, errors = sum_by_tie(confidence, counts, 1 - correct)
    accepted = sizes.cumsum(axis=1)
    harmonic = np.concatenate([[0.0], np.cumsum(1 / np.arange(1, int(accepted.max()) + 1))])
    spans = np.diff(harmonic[accepted.astype(np.int64)], axis=1, prepend=0.0)
    offsets = errors.cumsum(axis=1) - accepted * errors / np.maximum(sizes, 1)
    result: Floats = (errors + offsets * spans).sum(axis=1) / accepted[:, -1]
    return result


def coverage_at_risk(confidence: Floats, correct: Floats, counts: Floats, limit: float) -> Floats:
    """Return the largest share that a threshold accepts at an error rate within `limit`, or 0."""
    sizes, errors = sum_by_tie(confidence, counts, 1 - correct)
    accepted = sizes.cumsum(axis=1)
    # The slack keeps a rate that equals the limit from failing on rounding.
    within = errors.cumsum(axis=1) <= limit * accepted + 1e-9
    result: Floats = (accepted * within).max(axis=1) / accepted[:, -1]
    return result


def count_weighted_mean(values: Floats, counts: Floats) -> Floats:
    result: Floats = counts @ values / counts.sum(axis=1)
    return result


def _sum_by_group(groups: Ints, weights: Floats, size: int) -> Floats:
    """Return each sample's weights summed by group, as [samples, size]."""
    return np.stack([np.bincount(groups, row, size) for row in weights]).astype(np.float64)


def confidence_bin(confidence: Floats) -> Ints:
    """Return each confidence's equal-width bin. A confidence of 1 falls in the last bin."""
    return np.minimum((confidence * ECE_BINS).astype(np.int64), ECE_BINS - 1)


def ece(results: MetricInputs, counts: Floats) -> Floats:
    return weighted_ece(results.confidence, results.correct, counts)


def weighted_ece(confidence: Floats, correct: Floats, counts: Floats) -> Floats:
    """Return the mean gap between confidence and accuracy over bins, weighted by their counts."""
    gaps = counts * (correct - confidence)
    by_bin = _sum_by_group(confidence_bin(confidence), gaps, ECE_BINS)
    result: Floats = np.abs(by_bin).sum(axis=1) / counts.sum(axis=1)
    return result


def macro_f1(results: MetricInputs, counts: Floats) -> Floats:
    """Return the mean F1 of the classes that occur in a sample, as gold or as a prediction."""
    classes = int(max(results.gold.max(), results.predicted.max())) + 1
    hits = _sum_by_group(results.gold, counts * results.correct, classes)
    seen = _sum_by_group(results.gold, counts, classes)
    seen += _sum_by_group(results.predicted, counts, classes)
    result: Floats = (2 * hits / np.maximum(seen, 1)).sum(axis=1) / (seen > 0).sum(axis=1)
    return result


_Ranking: TypeAlias = Callable[[MetricInputs], Floats]

_RANKINGS: dict[str, _Ranking] = {
    "": lambda results: results.confidence,
    # The entropy is negated, because 1 - entropy would tie the values that are nearly 0.
    ENTROPY_SUFFIX: lambda results: -results.entropy,
}

COVERAGE_LIMITS = {
    f"coverage_at_{limit}{suffix}": (rank, limit)
    for suffix, rank in _RANKINGS.items()
    for limit in RISK_LIMITS
}
"""The ranking and the risk limit of each coverage metric."""


def _build_selective_metrics(suffix: str) -> dict[str, Metric]:
    rank = _RANKINGS[suffix]

    def coverage(results: MetricInputs, counts: Floats, limit: float) -> Floats:
        return coverage_at_risk(rank(results), results.correct, counts, limit)

    return {
        f"aurc{suffix}": lambda results, counts: aurc(rank(results), results.correct, counts),
        **{f"coverage_at_{limit}{suffix}": partial(coverage, limit=limit) for limit in RISK_LIMITS},
    }


METRICS: dict[str, Metric] = {
    "accuracy": lambda results, counts: count_weighted_mean(results.correct, counts),
    "macro_f1": macro_f1,
    "ece": ece,
    "brier": lambda results, counts: count_weighted_mean(results.brier, counts),
    "nll": lambda results, counts: count_weighted_mean(results.nll, counts),
    **_build_selective_metrics(""),
    **_build_selective_metrics(ENTROPY_SUFFIX),
}

LOWER_IS_BETTER = frozenset({"ece", "brier", "nll", "aurc", f"aurc{ENTROPY_SUFFIX}"})
