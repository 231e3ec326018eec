"""Calibration and risk against coverage, estimated from logged outcomes."""

from dataclasses import dataclass

import numpy as np

from decisiontool.stats import bootstrap, off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.metrics import confidence_bin, weighted_ece
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.proportions import wilson_interval
from decisiontool_runtime.arrays import Floats

_POINTS = 10


@dataclass(frozen=True)
class CalibrationBin:
    n: int
    confidence: float
    accuracy: Estimate


@dataclass(frozen=True)
class RiskCoveragePoint:
    threshold: float
    coverage: float
    risk: Estimate


def estimate_calibration(
    rows: OffPolicyRows, confidence: Floats, noise: FlipRateEstimate | None = None
) -> list[CalibrationBin]:
    """Estimate the accuracy in each non-empty confidence bin, from logged outcomes."""
    bins, scores, points = confidence_bin(confidence), rows.scores(), []
    for mask in (bins == number for number in np.unique(bins)):
        part = rows.take(mask)
        accuracy = off_policy.estimate_accuracy(part, scores[mask], noise)
        points.append(CalibrationBin(len(part), part.mean(confidence[mask]), accuracy))
    return points


def measure_calibration(confidence: Floats, correct: Floats) -> list[CalibrationBin]:
    """Measure the accuracy in each non-empty confidence bin, where every right answer is known."""
    bins, points = confidence_bin(confidence), []
    for mask in (bins == number for number in np.unique(bins)):
        size, right = int(mask.sum()), float(correct[mask].mean())
        accuracy = Estimate(right, *wilson_interval(right, size))
        points.append(CalibrationBin(size, float(confidence[mask].mean()), accuracy))
    return points


def estimate_risk_coverage(
    rows: OffPolicyRows, confidence: Floats, noise: FlipRateEstimate | None = None
) -> list[RiskCoveragePoint]:
    """Estimate the risk at each tenth of coverage. A threshold takes a tie group whole."""
    scores, points = rows.scores(), []
    below = np.arange(_POINTS) / _POINTS
    edges = np.quantile(confidence, below, method="inverted_cdf", weights=rows.weight)
    for threshold in np.unique(edges)[::-1].tolist():
        mask = confidence >= threshold
        right = off_policy.estimate_accuracy(rows.take(mask), scores[mask], noise)
        assert right.low is not None and right.high is not None
        risk = Estimate(1 - right.value, 1 - right.high, 1 - right.low)
        points.append(RiskCoveragePoint(threshold, rows.mean(mask), risk))
    return points


def estimate_ece(rows: OffPolicyRows, confidence: Floats) -> Estimate:
    """Estimate the expected calibration error. It has an interval only if every row is known.

    Elsewhere the estimate depends on the head's own probabilities, or is raised by the noise of
    importance weights, so no interval around it would hold the truth.
    """
    scores = rows.scores()

    def measure(counts: Floats) -> Floats:
        return weighted_ece(confidence, scores, counts * rows.weight)

    if rows.right.unknown.any():
        return Estimate(float(measure(np.ones((1, len(rows))))[0]), None, None)
    return bootstrap.estimate_statistic(measure, np.unique(rows.record, return_inverse=True)[1])
