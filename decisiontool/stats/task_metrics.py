"""Metrics for particular tasks: per-class scores, errors of ordered levels, and ranking quality."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

import numpy as np

from decisiontool.stats.metrics import sum_by_tie
from decisiontool_runtime.arrays import Flags, Floats, Ints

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
    """Return the precision, recall and F1 of each class that occurs as gold or as a prediction."""
    support, predictions = Counter(gold), Counter(predicted)
    hits = Counter(a for a, b in zip(gold, predicted, strict=True) if a == b)
    return {
        name: ClassScore(
            support=support[name],
            precision=hits[name] / predictions[name] if predictions[name] else None,
            recall=hits[name] / support[name] if support[name] else None,
            f1=2 * hits[name] / (support[name] + predictions[name]),
        )
        for name in support | predictions
    }


def macro_f1_from_labels(
    gold: Sequence[ClassLabel], predicted: Sequence[ClassLabel]
) -> float | None:
    scores = score_classes(gold, predicted)
    return fmean(score.f1 for score in scores.values()) if scores else None


def ranked_probability_score(probabilities: Floats, sizes: Ints, gold: Ints) -> Floats:
    """Return each field's mean squared gap between the predicted and true CDFs, over K - 1 cuts."""
    levels = np.arange(probabilities.shape[1])
    gaps = (probabilities.cumsum(axis=1) - (levels >= gold[:, None])) * (levels < sizes[:, None])
    return np.asarray((gaps**2).sum(axis=1) / np.maximum(sizes - 1, 1))


def absolute_level_error(probabilities: Floats, gold: Ints) -> Floats:
    """Return each field's distance from the expected level, which is a reply's score, to gold."""
    return np.asarray(abs(probabilities @ np.arange(probabilities.shape[1]) - gold))


def auroc(scores: Floats, targets: Floats, counts: Floats) -> Floats:
    """Return the area under the ROC curve for each sample in `counts`, which is [samples, fields].

    A NaN target is left out, and a tie counts as half. A sample that lacks either class gets 0.5.
    """
    _, positive, negative = sum_by_tie(-scores, counts, targets == 1, targets == 0)
    wins = (positive * (negative.cumsum(axis=1) - negative / 2)).sum(axis=1)
    pairs = positive.sum(axis=1) * negative.sum(axis=1)
    return np.where(pairs > 0, wins / np.maximum(pairs, 1), 0.5)


def average_precision(scores: Floats, positive: Flags, counts: Floats) -> Floats:
    """Return each sample's stepwise area under precision and recall, or NaN with no positive."""
    seen, hits = sum_by_tie(scores, counts, positive)
    precision = hits.cumsum(axis=1) / np.maximum(seen.cumsum(axis=1), 1)
    total = hits.sum(axis=1)
    return np.where(total > 0, (hits * precision).sum(axis=1) / np.maximum(total, 1), np.nan)
