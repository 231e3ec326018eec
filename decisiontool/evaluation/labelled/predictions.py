"""Labelled fields with a model's answers, and the figures that only some question types have."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from decisiontool.learning.predictions import RowPredictions, pad_rows
from decisiontool.stats import task_metrics
from decisiontool.stats.scores import MIN_PROBABILITY, Flags, Floats, Ints
from decisiontool_store.gold import GoldLabel
from decisiontool_store.names import YES_NO

CountMetric = Callable[[Floats], Floats]
"""Of `counts`, as in `stats.metrics`. NaN for a sample that has none of its fields."""


class LabelledPredictions(RowPredictions[GoldLabel]):
    """A model's answers to labelled rows."""

    @cached_property
    def gold(self) -> Ints:
        pairs = zip(self.fields, self.rows, strict=True)
        return np.array([field.keys.index(row.answer) for field, row in pairs])

    @cached_property
    def type_specific_metrics(self) -> dict[str, CountMetric]:
        p, found = self.probabilities, dict[str, CountMetric]()
        if (scores := np.array([field.kind == "score" for field in self.fields])).any():
            rps = task_metrics.ranked_probability_score(p, self.sizes, self.gold)
            found["rps"] = partial(_mean, rps, scores)
            found["mae"] = partial(_mean, task_metrics.absolute_level_error(p, self.gold), scores)
        asked: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for place, (row, field) in enumerate(zip(self.rows, self.fields, strict=True)):
            if field.keys == YES_NO:
                asked[row.question, row.label].append(place)
        if each := list(map(np.array, asked.values())):
            yes, said = self.gold == 1, (p.argmax(axis=1) == 1).astype(np.float64)
            found["recall"] = _over(each, lambda own, n: _mean(said[own], yes[own], n))
            found["pr_auc"] = _over(
                each, lambda own, n: task_metrics.average_precision(p[own, 1], yes[own], n)
            )
        if (soft := np.array([row.soft_target is not None for row in self.rows])).any():
            target = pad_rows([row.soft_target or () for row in self.rows], width=p.shape[1])
            surprise = -np.log(np.maximum(p, MIN_PROBABILITY))
            found["soft_nll"] = partial(_mean, (target * surprise).sum(axis=1), soft)
            found["soft_brier"] = partial(_mean, ((p - target) ** 2).sum(axis=1), soft)
        return found


def _mean(values: Floats, among: Flags, counts: Floats) -> Floats:
    sizes = counts @ among.astype(np.float64)
    return np.where(sizes > 0, counts @ (values * among) / np.maximum(sizes, 1), np.nan)


def _over(questions: Sequence[Ints], figure: Callable[[Ints, Floats], Floats]) -> CountMetric:
    """The mean over the questions and labels that have the figure."""

    def mean(counts: Floats) -> Floats:
        each = np.stack([figure(own, counts[:, own]) for own in questions])
        known = (~np.isnan(each)).sum(axis=0)
        return np.where(known > 0, np.nansum(each, axis=0) / np.maximum(known, 1), np.nan)

    return mean
