"""Calibration and risk against coverage, estimated from logged outcomes."""

from dataclasses import dataclass

import numpy as np

from decisiontool.stats import bootstrap, off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.metrics import confidence_bin, weighted_ece
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.proportions import wilson_interval
from decisiontool.stats.scores import Floats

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
    replay: OffPolicyRows, confidence: Floats, noise: FlipRateEstimate | None = None
) -> list[CalibrationBin]:
    bins, scores, found = confidence_bin(confidence), replay.scores(), []
    for rows in (bins == number for number in np.unique(bins)):
        part = replay.take(rows)
        accuracy = off_policy.estimate_accuracy(part, scores[rows], noise)
        found.append(CalibrationBin(len(part), part.mean(confidence[rows]), accuracy))
    return found


def measure_calibration(confidence: Floats, correct: Floats) -> list[CalibrationBin]:
    """The same where every answer's truth is known."""
    bins, found = confidence_bin(confidence), []
    for rows in (bins == number for number in np.unique(bins)):
        size, right = int(rows.sum()), float(correct[rows].mean())
        found.append(
            CalibrationBin(
                size, float(confidence[rows].mean()), Estimate(right, *wilson_interval(right, size))
            )
        )
    return found


def estimate_risk_coverage(
    replay: OffPolicyRows, confidence: Floats, noise: FlipRateEstimate | None = None
) -> list[RiskCoveragePoint]:
    """At each tenth of the rows, the most confident first. A threshold takes all of a tie."""
    scores, found = replay.scores(), []
    below = np.arange(_POINTS) / _POINTS
    edges = np.quantile(confidence, below, method="inverted_cdf", weights=replay.weight)
    for threshold in np.unique(edges)[::-1].tolist():
        rows = confidence >= threshold
        right = off_policy.estimate_accuracy(replay.take(rows), scores[rows], noise)
        assert right.low is not None and right.high is not None
        risk = Estimate(1 - right.value, 1 - right.high, 1 - right.low)
        found.append(RiskCoveragePoint(threshold, replay.mean(rows), risk))
    return found


def estimate_ece(replay: OffPolicyRows, confidence: Floats) -> Estimate:
    """The scores' own noise counts as error. A guessed row could move it by its whole weight."""
    scores, guessed = replay.scores(), replay.mean(replay.guessed)
    found = bootstrap.estimate_statistic(
        lambda counts: weighted_ece(confidence, scores, counts * replay.weight), replay.record
    )
    if found.low is None or found.high is None:
        return found
    return Estimate(found.value, max(found.low - guessed, 0.0), min(found.high + guessed, 1.0))
