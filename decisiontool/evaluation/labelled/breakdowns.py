"""An evaluation's figures by source, language, question type and number of options."""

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
    """For an independent question, a label. Its counts are of yes."""
    gold: int
    predicted: int
    right: int


def get_group_values(rows: Sequence[Any], key: str) -> list[str]:
    """Each row's value of a field that `--where` could name. The rarest are counted as one."""

    @cache
    def inside(meta: str | None) -> Any:
        value = json.loads(meta or "null")
        for name in row_filters.split_meta_key(key):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    column = row_filters.FILTER_COLUMNS.get(key)
    found = (getattr(row, column, None) if column else inside(row.meta) for row in rows)
    values = [UNKNOWN if x is None else x if isinstance(x, str) else json.dumps(x) for x in found]
    common = {value for value, _ in Counter(values).most_common(_MAX_GROUPS)}
    return [value if value in common else "(others)" for value in values]


def compute_breakdowns(
    answered: LabelledPredictions, results: MetricInputs, by: Sequence[str] = ()
) -> dict[str, list[BreakdownRow]]:
    """Without those that the rows say nothing of. `by` adds fields of `meta`."""
    keys: dict[str, Sequence[str | int | None]] = {
        "source": [row.source for row in answered.rows],
        "language": [row.language for row in answered.rows],
        "type": [field.kind for field in answered.fields],
        "options": answered.sizes.tolist(),
    }
    keys |= {key: get_group_values(answered.rows, key) for key in by if not any(keys.get(key, ()))}
    return {
        key: [
            _part(answered, results, UNKNOWN if value is None else str(value), column, value)
            for value in sorted(set(column), key=lambda value: (value is None, value))
        ]
        for key, column in keys.items()
        if any(column)
    }


def _part(
    answered: LabelledPredictions,
    results: MetricInputs,
    name: str,
    column: Sequence[object],
    value: object,
) -> BreakdownRow:
    counts = np.array([[each == value for each in column]], dtype=np.float64)
    figures = {metric: METRICS[metric](results, counts) for metric in COMMON_METRICS}
    figures |= {metric: figure(counts) for metric, figure in answered.type_specific_metrics.items()}
    rows = [answered.rows[place] for place in np.flatnonzero(counts[0]).tolist()]
    commonest: dict[tuple[str, str], int] = {}
    for (question, label, _), count in Counter(
        (r.question, r.label, r.answer) for r in rows
    ).items():
        commonest[question, label] = max(count, commonest.get((question, label), 0))
    known = {metric: float(own[0]) for metric, own in figures.items() if not np.isnan(own[0])}
    return BreakdownRow(name, len(rows), known, sum(commonest.values()) / len(rows))


def count_classes(answered: LabelledPredictions) -> list[ClassCount]:
    """The commonest first."""
    gold, said, right = (Counter[tuple[str, str]]() for _ in range(3))
    tops = answered.probabilities.argmax(axis=1).tolist()
    for row, field, top in zip(answered.rows, answered.fields, tops, strict=True):
        answer = field.keys[top]
        for counter, key in ((gold, row.answer), (said, answer), (right, answer)):
            if (counter is not right or answer == row.answer) and (not row.label or key == "true"):
                option = field.label or field.options[field.keys.index(key)]
                counter[row.question, option.name] += 1
    commonest = sorted(gold | said, key=lambda key: (-gold[key], key))[:_MAX_CLASSES]
    return [ClassCount(*key, gold[key], said[key], right[key]) for key in commonest]
