"""Pairs predictions with labels, and defines the metrics that only some question types have."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from decisiontool.stats import task_metrics
from decisiontool.stats.bootstrap import NO_SLACK, Slack, bound_absent_share
from decisiontool.stats.proportions import count_effective_units
from decisiontool.stats.scores import MIN_PROBABILITY
from decisiontool_runtime.arrays import Flags, Floats, Ints
from decisiontool_runtime.heads.predictions import RowPredictions, pad_rows
from decisiontool_runtime.names import YES_NO
from decisiontool_store.gold import GoldLabel

CountMetric = Callable[[Floats], Floats]
"""Maps resampling counts to a metric, as in `stats.metrics`. NaN where no field has the metric."""


class LabelledPredictions(RowPredictions[GoldLabel]):
    """A model's answers to labelled rows."""

    @cached_property
    def gold(self) -> Ints:
        pairs = zip(self.fields, self.rows, strict=True)
        return np.array([field.keys.index(row.answer) for field, row in pairs])

    @cached_property
    def _yes_no_groups(self) -> list[Ints]:
        """The rows of each yes-or-no question or label."""
        groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for index, (row, field) in enumerate(zip(self.rows, self.fields, strict=True)):
            if field.keys == YES_NO:
                groups[row.question, row.label].append(index)
        return list(map(np.array, groups.values()))

    @cached_property
    def type_specific_metrics(self) -> dict[str, CountMetric]:
        p, metrics = self.probabilities, dict[str, CountMetric]()
        if (is_score := np.array([field.kind == "score" for field in self.fields])).any():
            rps = task_metrics.ranked_probability_score(p, self.sizes, self.gold)
            metrics["rps"] = partial(_mean, rps, is_score)
            errors = task_metrics.absolute_level_error(p, self.gold)
            metrics["mae"] = partial(_mean, errors, is_score)
        if groups := self._yes_no_groups:
            yes, says_yes = self.gold == 1, (p.argmax(axis=1) == 1).astype(np.float64)
            metrics["recall"] = _macro_mean(groups, lambda i, n: _mean(says_yes[i], yes[i], n))
            metrics["pr_auc"] = _macro_mean(
                groups, lambda rows, n: task_metrics.average_precision(p[rows, 1], yes[rows], n)
            )
        if (soft := np.array([row.soft_target is not None for row in self.rows])).any():
            target = pad_rows([row.soft_target or () for row in self.rows], width=p.shape[1])
            surprise = -np.log(np.maximum(p, MIN_PROBABILITY))
            metrics["soft_nll"] = partial(_mean, (target * surprise).sum(axis=1), soft)
            metrics["soft_brier"] = partial(_mean, ((p - target) ** 2).sum(axis=1), soft)
        return metrics

    def measure_slack(self, name: str, record: Ints) -> Slack:
        """Return the slack of a type-specific metric, from the records that it is computed on."""
        value = float(self.type_specific_metrics[name](np.ones((1, len(record))))[0])
        if name in ("recall", "pr_auc"):
            groups = [rows[self.gold[rows] == 1] for rows in self._yes_no_groups]
        elif name in ("rps", "mae"):
            groups = [np.flatnonzero([field.kind == "score" for field in self.fields])]
        else:
            groups = [np.flatnonzero([row.soft_target is not None for row in self.rows])]
        if not (sizes := [count_effective_units(record[rows]) for rows in groups if len(rows)]):
            return NO_SLACK
        share = bound_absent_share(*sizes)
        if name == "soft_nll":  # The least likely option is the costliest target.
            offered = np.arange(self.probabilities.shape[1]) < self.sizes[:, None]
            least = self.probabilities.min(axis=1, where=offered, initial=1)[groups[0]]
            worst = float(-np.log(np.maximum(least, MIN_PROBABILITY)).mean())
            return Slack(share * value, share * (worst - value), 0.0)
        ceilings = {"mae": float(self.sizes.max() - 1), "soft_brier": 2.0}
        return Slack.from_share(value, share, ceilings.get(name, 1.0))


def _mean(values: Floats, mask: Flags, counts: Floats) -> Floats:
    sizes = counts @ mask.astype(np.float64)
    return np.where(sizes > 0, counts @ (values * mask) / np.maximum(sizes, 1), np.nan)


def _macro_mean(questions: Sequence[Ints], metric: Callable[[Ints, Floats], Floats]) -> CountMetric:
    """Average a metric over the questions and labels on which it is defined."""

    def mean(counts: Floats) -> Floats:
        values = np.stack([metric(rows, counts[:, rows]) for rows in questions])
        defined = (~np.isnan(values)).sum(axis=0)
        return np.where(defined > 0, np.nansum(values, axis=0) / np.maximum(defined, 1), np.nan)

    return mean
