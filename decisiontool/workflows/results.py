"""The one evaluation path: probabilities to per-record results, and those to metrics."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from decisiontool.stats import bootstrap, curves
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.scores import Flags, Ints, Logits, Results, score
from decisiontool.workflows.answered import Answered
from decisiontool.workflows.breakdowns import ClassCount, Part, breakdowns, class_counts
from decisiontool.workflows.catalogue import sha256_of_gold
from decisiontool.workflows.context import Context, writing
from decisiontool_store import evaluations, logs
from decisiontool_store.evaluations import Evaluation
from decisiontool_store.gold import Gold
from decisiontool_store.runs import Run

NO_STATE = "null"
"""The state of a row in a file of predictions."""

ROW_NUMBER = "row "
"""Begins the id of a prediction that has none of its own."""

LEFT_OUT = "left_out"
"""In a summary: the fields that the head deferred as too long."""

_ASKED = "asked_sha256"
_FIGURES = ("confidence", "correct", "brier", "nll", "entropy")


@dataclass(frozen=True)
class Evaluated:
    head: str
    run_id: str | None
    """None for another model's predictions."""
    log: str | None
    split: str
    n: int
    metrics: dict[str, Estimate]
    evaluation_id: str
    """Empty for an estimate on part of a log, which isn't stored."""
    reference: "Evaluated | None" = field(default=None, kw_only=True)
    """For a head that starts as its backbone's own answer: that, on the same rows."""


@dataclass(frozen=True)
class Detailed(Evaluated):
    """On labels. `metrics` also has those that its types of question call for."""

    breakdowns: dict[str, list[Part]]
    classes: list[ClassCount]
    reliability: list[curves.Bin]


@dataclass(frozen=True)
class EvaluationSubject:
    """The head that an evaluation is stored for."""

    name: str
    log: logs.Log | None
    run: Run | None = None
    """None for another model's predictions."""
    step: int | None = None
    """The checkpoint that answered, if it isn't the selected one."""


def record(
    context: Context,
    answered: Answered,
    subject: EvaluationSubject,
    split: str,
    asked: Sequence[Gold] | None = None,
    by: Sequence[str] = (),
) -> Detailed:
    """Score the answers, and store the results with their summary.

    `asked` is all the rows, with any that the head deferred as too long.
    """
    log, run = subject.log, subject.run
    rows, fields, sizes = answered.rows, answered.fields, answered.sizes
    scores = score(answered.probabilities, sizes, answered.gold)
    columns: dict[str, Any] = {
        "id": [row.id for row in rows],
        "question": [row.question for row in rows],
        "label": [row.label for row in rows],
        "logits": [each[:size] for each, size in zip(answered.logits, sizes, strict=True)],
        "predicted": [own.keys[top] for own, top in zip(fields, scores.top, strict=True)],
        "gold": [row.answer for row in rows],
        "confidence": answered.confidence,
        **{key: getattr(scores, key) for key in ("margin", "entropy", "correct", "brier", "nll")},
    }
    columns |= optional_columns(answered.defer, answered.separate)
    metrics = bootstrap.estimates(scored := results_of(columns))
    metrics |= {
        key: bootstrap.of(own, scored.record) for key, own in answered.typed_figures.items()
    }
    summary: dict[str, Any] = {"metrics": {key: asdict(each) for key, each in metrics.items()}}
    if asked is not None and len(asked) > len(rows):
        summary |= {_ASKED: sha256_of_gold(asked), LEFT_OUT: len(asked) - len(rows)}
    evaluation = Evaluation(
        evaluation_id=secrets.token_hex(6),
        log_id=log.log_id if log else None,
        run_id=run.run_id if run else None,
        step=(subject.step or run.selected_step) if run else None,
        name=subject.name,
        split=split,
        kind=evaluations.LABELLED,
        data_sha256=sha256_of_gold(rows),
        n=len(rows),
        summary=summary,
    )
    states = [None if row.state == NO_STATE else row.state for row in rows]
    with writing(context) as db:
        evaluations.add(db, evaluation, [row.asked for row in rows], states, columns)
    return Detailed(
        subject.name,
        evaluation.run_id,
        log.name if log else None,
        split,
        len(rows),
        metrics,
        evaluation.evaluation_id,
        breakdowns=breakdowns(answered, scored, by),
        classes=class_counts(answered),
        reliability=curves.observed_calibration(scored.confidence, scored.correct),
    )


def optional_columns(defer: Logits | None, separate: Flags | None) -> dict[str, Any]:
    columns: dict[str, Any] = {} if separate is None else {"separate": separate}
    if defer is not None and np.isfinite(defer).any():
        columns["defer_logit"] = [each if np.isfinite(each) else None for each in defer.tolist()]
    return columns


def is_of(evaluation: Evaluation, run: Run, *, last: bool = False) -> bool:
    step = run.steps if last else run.selected_step
    return (evaluation.run_id, evaluation.step) == (run.run_id, step)


def newest(
    stored: Sequence[Evaluation], run: Run, asked_sha256: str, *, last: bool = False
) -> Evaluation | None:
    """The run's evaluation on the rows with this hash, whatever they were called."""
    own = (e for e in reversed(stored) if is_of(e, run, last=last))
    return next((e for e in own if e.summary.get(_ASKED, e.data_sha256) == asked_sha256), None)


def metrics_of(evaluation: Evaluation) -> dict[str, Estimate]:
    return {
        name: Estimate(np.nan, None, None) if values["value"] is None else Estimate(**values)
        for name, values in evaluation.summary["metrics"].items()
    }


def results_of(columns: Mapping[str, Any]) -> Results:
    """From the columns that the store keeps."""
    classes: dict[object, int] = {}

    def classes_of(column: str) -> Ints:
        scoped = zip(columns["question"], columns["label"], columns[column], strict=True)
        return np.array([classes.setdefault(key, len(classes)) for key in scoped])

    records: dict[str, int] = {}
    return Results(
        record=np.array([records.setdefault(key, len(records)) for key in columns["id"]]),
        predicted=classes_of("predicted"),
        gold=classes_of("gold"),
        **{key: np.asarray(columns[key]) for key in _FIGURES},
    )
