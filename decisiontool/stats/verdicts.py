"""When a difference between two recipes may be called real."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from decisiontool.stats.bootstrap import Estimate

Verdict: TypeAlias = Literal["better", "worse", "unresolved"]

SEEDS_NEEDED = 3
TOO_FEW_SEEDS = f"needs {SEEDS_NEEDED} seeds a side"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str


def judge(
    first: Sequence[float], second: Sequence[float], difference: Estimate, *, lower_is_better: bool
) -> Judgement:
    """The verdict on `first`, from one value a seed and the paired difference of the means.

    The interval covers only the luck of the test sample, and the ranges only the luck of
    training, so both must agree.
    """
    if min(len(first), len(second)) < SEEDS_NEEDED:
        return Judgement("unresolved", TOO_FEW_SEEDS)
    higher, lower = min(first) > max(second), max(first) < min(second)
    if not higher and not lower:
        return Judgement("unresolved", "seed ranges overlap")
    if difference.low is None or difference.high is None:
        return Judgement("unresolved", "too few records")
    if not (difference.low > 0 if higher else difference.high < 0):
        return Judgement("unresolved", "interval includes 0")
    return Judgement("better" if lower == lower_is_better else "worse", "")


def verdict_of(gain: Estimate) -> Verdict:
    """For two given heads, where there are no seeds to average over and more is better."""
    if gain.low is not None and gain.low > 0:
        return "better"
    return "worse" if gain.high is not None and gain.high < 0 else "unresolved"
