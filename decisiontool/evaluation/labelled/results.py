"""The one evaluation path: probabilities to per-record results, and those to metrics."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from decisiontool.context import Context, begin_write
from decisiontool.evaluation.labelled.breakdowns import (
    BreakdownRow,
    ClassCount,
    compute_breakdowns,
    count_classes,
)
from decisiontool.evaluation.labelled.predictions import LabelledPredictions
from decisiontool.learning.predictions import RowPredictions, number_keys
from decisiontool.logs.option_catalog import hash_gold_labels
from decisiontool.stats import bootstrap, off_policy_curves
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.scores import FieldScores, Ints, MetricInputs, score_fields
from decisiontool_store import logs
from decisiontool_store.gold import GoldLabel
from decisiontool_store.interactions import Interaction
from decisiontool_store.tracking import evaluations
from decisiontool_store.tracking.evaluations import Evaluation
from decisiontool_store.tracking.runs import Run

NO_STATE = "null"
"""The state of a row in a file of predictions."""

ROW_ID_PREFIX = "row "
"""Begins the id of a prediction that has none of its own."""

LEFT_OUT_KEY = "left_out"
"""In a summary: the fields that the head deferred as too long."""

_ASKED = "asked_sha256"
_FIGURES = ("confidence", "correct", "brier", "nll", "entropy")


@dataclass(frozen=True)
class EvaluationResult:
    head: str
    run_id: str | None
    """None for another model's predictions."""
    log: str | None
    split: str
    n: int
    metrics: dict[str, Estimate]
    evaluation_id: str
    """Empty for an estimate on part of a log, which isn't stored."""
    reference: "EvaluationResult | None" = field(default=None, kw_only=True)
    """For a head that starts as its backbone's own answer: that, on the same rows."""


@dataclass(frozen=True)
class DetailedEvaluation(EvaluationResult):
    """On labels. `metrics` also has those that its types of question call for."""

    breakdowns: dict[str, list[BreakdownRow]]
    classes: list[ClassCount]
    reliability: list[off_policy_curves.CalibrationBin]


@dataclass(frozen=True)
class EvaluationSubject:
    """The head that an evaluation is stored for."""

    name: str
    log: logs.Log | None
    run: Run | None = None
    """None for another model's predictions."""
    step: int | None = None
    """The checkpoint that answered, if it isn't the selected one."""


def score_and_store(
    context: Context,
    answered: LabelledPredictions,
    subject: EvaluationSubject,
    split: str,
    asked: Sequence[GoldLabel] | None = None,
    by: Sequence[str] = (),
) -> DetailedEvaluation:
    """Score the answers, and store the results with their summary.

    `asked` is all the rows, with any that the head deferred as too long.
    """
    log, run, rows = subject.log, subject.run, answered.rows
    scores = score_fields(answered.probabilities, answered.sizes, answered.gold)
    columns = build_answer_columns(answered, scores.top, scores) | {
        "gold": [row.answer for row in rows],
        "correct": scores.correct,
        "brier": scores.brier,
        "nll": scores.nll,
    }
    metrics = bootstrap.estimate_metrics(scored := build_results(columns))
    metrics |= {
        key: bootstrap.estimate_statistic(own, scored.record)
        for key, own in answered.type_specific_metrics.items()
    }
    summary: dict[str, Any] = {"metrics": {key: asdict(each) for key, each in metrics.items()}}
    if asked is not None and len(asked) > len(rows):
        summary |= {_ASKED: hash_gold_labels(asked), LEFT_OUT_KEY: len(asked) - len(rows)}
    evaluation_id = store_evaluation(
        context,
        subject,
        rows,
        columns,
        summary,
        kind=evaluations.LABELLED,
        split=split,
        data_sha256=hash_gold_labels(rows),
    )
    return DetailedEvaluation(
        subject.name,
        run.run_id if run else None,
        log.name if log else None,
        split,
        len(rows),
        metrics,
        evaluation_id,
        breakdowns=compute_breakdowns(answered, scored, by),
        classes=count_classes(answered),
        reliability=off_policy_curves.measure_calibration(scored.confidence, scored.correct),
    )


def build_answer_columns(
    answered: RowPredictions[Any], top: Ints, scores: FieldScores
) -> dict[str, Any]:
    """Build the result columns that labelled and off-policy evaluations share."""
    columns: dict[str, Any] = {
        "id": [row.id for row in answered.rows],
        "question": [row.question for row in answered.rows],
        "label": [row.label for row in answered.rows],
        "logits": [each[:size] for each, size in zip(answered.logits, answered.sizes, strict=True)],
        "predicted": [own.keys[place] for own, place in zip(answered.fields, top, strict=True)],
        "confidence": answered.confidence,
        "margin": scores.margin,
        "entropy": scores.entropy,
    }
    if answered.separate is not None:
        columns["separate"] = answered.separate
    if np.isfinite(answered.defer).any():
        columns["defer_logit"] = [x if np.isfinite(x) else None for x in answered.defer.tolist()]
    return columns


def store_evaluation(
    context: Context,
    subject: EvaluationSubject,
    rows: Sequence[GoldLabel | Interaction],
    columns: Mapping[str, Any],
    summary: dict[str, Any],
    *,
    kind: str,
    split: str,
    data_sha256: str,
) -> str:
    """Store an evaluation with one result for each row, and return its id."""
    log, run = subject.log, subject.run
    evaluation = Evaluation(
        evaluation_id=secrets.token_hex(6),
        log_id=log.log_id if log else None,
        run_id=run.run_id if run else None,
        step=(subject.step or run.selected_step) if run else None,
        name=subject.name,
        split=split,
        kind=kind,
        data_sha256=data_sha256,
        n=len(rows),
        summary=summary,
    )
    states = [None if row.state == NO_STATE else row.state for row in rows]
    with begin_write(context) as db:
        evaluations.add(db, evaluation, [row.asked for row in rows], states, columns)
    return evaluation.evaluation_id


def is_for_run(evaluation: Evaluation, run: Run, *, last: bool = False) -> bool:
    step = run.steps if last else run.selected_step
    return (evaluation.run_id, evaluation.step) == (run.run_id, step)


def find_newest(
    stored: Sequence[Evaluation], run: Run, asked_sha256: str, *, last: bool = False
) -> Evaluation | None:
    """The run's evaluation on the rows with this hash, whatever they were called."""
    own = (e for e in reversed(stored) if is_for_run(e, run, last=last))
    return next((e for e in own if e.summary.get(_ASKED, e.data_sha256) == asked_sha256), None)


def read_metrics(evaluation: Evaluation) -> dict[str, Estimate]:
    return {
        name: Estimate(np.nan, None, None) if values["value"] is None else Estimate(**values)
        for name, values in evaluation.summary["metrics"].items()
    }


def build_results(columns: Mapping[str, Any]) -> MetricInputs:
    """From the columns that the store keeps."""
    predicted, gold = number_keys(
        key
        for name in ("predicted", "gold")
        for key in zip(columns["question"], columns["label"], columns[name], strict=True)
    ).reshape(2, -1)
    return MetricInputs(
        record=number_keys(columns["id"]),
        predicted=predicted,
        gold=gold,
        **{key: np.asarray(columns[key]) for key in _FIGURES},
    )
