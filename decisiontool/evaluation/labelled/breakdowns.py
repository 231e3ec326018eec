"""Breaks an evaluation down by source, language, question type, option count and class."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from decisiontool.evaluation.labelled.predictions import LabelledPredictions
from decisiontool.stats.metrics import METRICS
from decisiontool.stats.scores import MetricInputs
from decisiontool_store import row_filters

COMMON_METRICS = ("accuracy", "macro_f1", "nll", "brier", "ece")

UNKNOWN = "unknown"

_MAX_CLASSES, _MAX_GROUPS = 200, 50


@dataclass(frozen=True)
class BreakdownRow:
    name: str
    n: int
    metrics: dict[str, float]
    majority: float
    """The accuracy of always giving each question its commonest answer."""


@dataclass(frozen=True)
class ClassCount:
    question: str
    option: str
    """An option's name. For an independent question it is a label, and the counts are of yes."""
    gold: int
    predicted: int
    right: int


def get_group_values(rows: Sequence[Any], key: str) -> list[str]:
    """Return each row's value of a field that `--where` can name. Rare values share one group."""

    @cache
    def read_meta(meta: str | None) -> Any:
        value = json.loads(meta or "null")
        for name in row_filters.split_meta_key(key):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    column = row_filters.FILTER_COLUMNS.get(key)
    raw = (getattr(row, column, None) if column else read_meta(row.meta) for row in rows)
    values = [UNKNOWN if x is None else x if isinstance(x, str) else json.dumps(x) for x in raw]
    common = {value for value, _ in Counter(values).most_common(_MAX_GROUPS)}
    return [value if value in common else "(others)" for value in values]


def compute_breakdowns(
    predictions: LabelledPredictions, results: MetricInputs, by: Sequence[str] = ()
) -> dict[str, list[BreakdownRow]]:
    """Compute each breakdown for which the rows have values. `by` adds fields of `meta`."""
    keys: dict[str, Sequence[str | int | None]] = {
        "source": [row.source for row in predictions.rows],
        "language": [row.language for row in predictions.rows],
        "type": [field.kind for field in predictions.fields],
        "options": predictions.sizes.tolist(),
    }
    keys |= {k: get_group_values(predictions.rows, k) for k in by if not any(keys.get(k, ()))}
    return {
        key: [
            _score_group(predictions, results, column, value)
            for value in sorted(set(column), key=lambda value: (value is None, value))
        ]
        for key, column in keys.items()
        if any(column)
    }


def _score_group(
    predictions: LabelledPredictions, results: MetricInputs, column: Sequence[object], value: object
) -> BreakdownRow:
    """Score the rows that have this value in the column."""
    counts = np.array([[cell == value for cell in column]], dtype=np.float64)
    figures = {name: METRICS[name](results, counts) for name in COMMON_METRICS}
    figures |= {name: metric(counts) for name, metric in predictions.type_specific_metrics.items()}
    rows = [predictions.rows[index] for index in np.flatnonzero(counts[0]).tolist()]
    answers = Counter((row.question, row.label, row.answer) for row in rows)
    # Counts ascend, so each question ends up with that of its commonest answer.
    commonest = {key[:2]: count for key, count in reversed(answers.most_common())}
    metrics = {name: float(x[0]) for name, x in figures.items() if not np.isnan(x[0])}
    name = UNKNOWN if value is None else str(value)
    return BreakdownRow(name, len(rows), metrics, sum(commonest.values()) / len(rows))


def count_classes(predictions: LabelledPredictions) -> list[ClassCount]:
    """Count how often each option is right, predicted and both. The commonest come first."""
    gold, predicted, right = (Counter[tuple[str, str]]() for _ in range(3))
    tops = predictions.probabilities.argmax(axis=1).tolist()
    for row, field, top in zip(predictions.rows, predictions.fields, tops, strict=True):
        answer = field.keys[top]
        for counter, key in ((gold, row.answer), (predicted, answer), (right, answer)):
            if (counter is not right or answer == row.answer) and (not row.label or key == "true"):
                option = field.label or field.options[field.keys.index(key)]
                counter[row.question, option.name] += 1
    commonest = sorted(gold | predicted, key=lambda key: (-gold[key], key))[:_MAX_CLASSES]
    return [ClassCount(*key, gold[key], predicted[key], right[key]) for key in commonest]
