"""Rules for calling a difference real, and the record of a head's comparison with the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from decisiontool.stats.bootstrap import Estimate

Verdict: TypeAlias = Literal["better", "worse", "unresolved"]

MIN_SEEDS = 3
TOO_FEW_SEEDS = f"needs {MIN_SEEDS} seeds a side"


@dataclass(frozen=True)
class SeedVerdict:
    verdict: Verdict
    reason: str


def judge_across_seeds(
    first: Sequence[float], second: Sequence[float], difference: Estimate, *, lower_is_better: bool
) -> SeedVerdict:
    """Judge `first` against `second`, from one value per seed and their paired mean difference.

    The interval covers only the sampling of test records, and the seeds' ranges cover only the
    randomness of training, so both must agree.
    """
    if min(len(first), len(second)) < MIN_SEEDS:
        return SeedVerdict("unresolved", TOO_FEW_SEEDS)
    higher, lower = min(first) > max(second), max(first) < min(second)
    if not higher and not lower:
        return SeedVerdict("unresolved", "seed ranges overlap")
    if difference.low is None or difference.high is None:
        return SeedVerdict("unresolved", "too few records")
    if not (difference.low > 0 if higher else difference.high < 0):
        return SeedVerdict("unresolved", "interval includes 0")
    return SeedVerdict("better" if lower == lower_is_better else "worse", "")


def judge_gain(gain: Estimate) -> Verdict:
    """Judge the gain of one fixed head over another by its interval alone. Higher is better."""
    if gain.low is not None and gain.low > 0:
        return "better"
    return "worse" if gain.high is not None and gain.high < 0 else "unresolved"


@dataclass(frozen=True)
class PickShares:
    """The shares of rows on which the log shows a pick to be right, to be wrong, or neither.

    A pick is unknown where it differs from the logged action, unless the outcome and the log's
    having one right option settle it.
    """

    right: float
    wrong: float
    unknown: float


@dataclass(frozen=True)
class BaselineComparison:
    """How a trained head, the baseline and the logger compare on a log's own outcomes."""

    n: int
    """The number of rows with an outcome. The head and the baseline answered each out of fold."""
    head: PickShares
    baseline: PickShares
    logger: PickShares
    lead: Estimate
    """The head's share of right picks less the baseline's, with an unknown pick counted as half.

    The value is for the rows with an outcome. The interval covers the difference in accuracy over
    all cases.
    """
    verdict: Verdict
    kept_baseline: bool
    """Whether the stack was shown to be worse, so that the head answers with the baseline."""
