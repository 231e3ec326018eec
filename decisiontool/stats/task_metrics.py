"""Figures by class: what was predicted against what was right.

Errors that respect the order of a score's levels. Each gives one value for each field.

How well scores rank a label's positive cases above its negative ones.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

import numpy as np

from decisiontool.stats.scores import Flags, Floats, Ints

ClassLabel = TypeVar("ClassLabel", bound=Hashable)


@dataclass(frozen=True)
class ClassScore:
    support: int
    precision: float | None
    recall: float | None
    f1: float


def score_classes(
    gold: Sequence[ClassLabel], predicted: Sequence[ClassLabel]
) -> dict[ClassLabel, ClassScore]:
    """For each class that occurs, as gold or as a prediction."""
    true, said = Counter(gold), Counter(predicted)
    hits = Counter(a for a, b in zip(gold, predicted, strict=True) if a == b)
    return {
        name: ClassScore(
            support=true[name],
            precision=hits[name] / said[name] if said[name] else None,
            recall=hits[name] / true[name] if true[name] else None,
            f1=2 * hits[name] / (true[name] + said[name]),
        )
        for name in true | said
    }


def macro_f1_from_labels(
    gold: Sequence[ClassLabel], predicted: Sequence[ClassLabel]
) -> float | None:
    return fmean(each.f1 for each in score_classes(gold, predicted).values()) if len(gold) else None


def ranked_probability_score(probabilities: Floats, sizes: Ints, gold: Ints) -> Floats:
    """The mean squared gap between the two cumulative distributions, over the K - 1 cuts."""
    levels = np.arange(probabilities.shape[1])
    gaps = (probabilities.cumsum(axis=1) - (levels >= gold[:, None])) * (levels < sizes[:, None])
    return np.asarray((gaps**2).sum(axis=1) / np.maximum(sizes - 1, 1))


def absolute_level_error(probabilities: Floats, gold: Ints) -> Floats:
    """Of the mean level, which is what a reply calls the score."""
    return np.asarray(abs(probabilities @ np.arange(probabilities.shape[1]) - gold))


def auroc(scores: Floats, targets: Floats, counts: Floats) -> Floats:
    """For each sample in `counts`, as in `metrics`. A NaN target is unknown, and a tie is half."""
    order = np.argsort(scores, kind="stable")
    starts = np.flatnonzero(np.diff(scores[order], prepend=-np.inf))
    ordered = counts.take(order, axis=1)
    positive, negative = (
        np.add.reduceat(ordered * (targets[order] == side), starts, axis=1) for side in (1, 0)
    )
    wins = (positive * (negative.cumsum(axis=1) - negative / 2)).sum(axis=1)
    pairs = positive.sum(axis=1) * negative.sum(axis=1)
    return np.where(pairs > 0, wins / np.maximum(pairs, 1), 0.5)


def average_precision(scores: Floats, positive: Flags, counts: Floats) -> Floats:
    """The area under precision against recall, by steps. NaN for a sample with no positive."""
    order = np.argsort(-scores, kind="stable")
    starts = np.flatnonzero(np.diff(scores[order], prepend=np.inf))
    ordered = counts.take(order, axis=1)
    hits, seen = (np.add.reduceat(x, starts, axis=1) for x in (ordered * positive[order], ordered))
    precision = hits.cumsum(axis=1) / np.maximum(seen.cumsum(axis=1), 1)
    total = hits.sum(axis=1)
    return np.where(total > 0, (hits * precision).sum(axis=1) / np.maximum(total, 1), np.nan)
