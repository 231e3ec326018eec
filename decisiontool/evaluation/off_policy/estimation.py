"""Estimates the accuracy of a head, or of any model's predictions, from logged outcomes alone."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context
from decisiontool.errors import InputError
from decisiontool.evaluation.labelled import breakdowns, results
from decisiontool.evaluation.labelled.results import EvaluationResult, EvaluationSubject
from decisiontool.evaluation.off_policy import holdout, label_noise
from decisiontool.evaluation.off_policy.holdout import (
    HeadProvenance,
    HoldoutPredictions,
    OutcomeHistory,
    RowsUsed,
)
from decisiontool.evaluation.off_policy.label_noise import NoiseModel
from decisiontool.events import Caution
from decisiontool.logs import training_rows
from decisiontool.runs import heads
from decisiontool.stats import off_policy, off_policy_curves
from decisiontool.stats.exploration import ExplorationForecast, forecast_exploration
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.scores import Floats, score_fields
from decisiontool_store import counts
from decisiontool_store.interactions import Interaction
from decisiontool_store.tracking.evaluations import OFF_POLICY

_MIN_EFFECTIVE_N = 100
_MAX_PENDING_SHARE = 0.1
# These fields of a result are left out of its stored summary.
_NOT_IN_SUMMARY = {field.name for field in fields(EvaluationResult)} - {"metrics"} | {"breakdowns"}


@dataclass(frozen=True)
class AccuracyBounds:
    """Bounds on the accuracy on exactly these rows. They need no propensities."""

    low: float | None
    high: float | None
    withheld: str | None = None
    """The reason that there are no bounds, if there are none."""


@dataclass(frozen=True)
class OffPolicyBreakdownRow:
    name: str
    n: int
    metrics: dict[str, float]
    """The head's `accuracy`, and the logger's `success_rate`."""
    low: float | None
    high: float | None
    """The ends of the accuracy's 95% interval."""


@dataclass(frozen=True)
class OffPolicyEvaluation(EvaluationResult):
    """An estimate from logged outcomes.

    `metrics` has the recommended `accuracy`, the estimators `dm`, `ips`, `snips` and `dr`, and
    `versus_logger` and `ece`. A value that the rows leave undefined is NaN, and null in JSON.
    """

    effective_n: float
    agreeing: int
    """The number of rows on which the logger took the head's answer."""
    with_propensity: int
    corrections: int
    out_of_fold: int
    also_tuned: int
    """The number of rows that were also used to tune or calibrate the head."""
    bounds: AccuracyBounds
    false_right: float
    """This and `false_wrong` are the flip rates that the estimates allow for."""
    false_wrong: float
    noise: FlipRateEstimate | None
    exploring: ExplorationForecast | None
    """How far exploring would narrow the interval, if most rows weren't explored."""
    calibration: list[off_policy_curves.CalibrationBin]
    risk_coverage: list[off_policy_curves.RiskCoveragePoint]
    warnings: list[str]
    breakdowns: dict[str, list[OffPolicyBreakdownRow]]


def estimate_head(
    context: Context,
    history: OutcomeHistory,
    totals: counts.LogTotals,
    made: HeadProvenance,
    name: str | None,
    rates: flip_spec.FlipSpec,
    by: Sequence[str] = (),
    *,
    store: bool = True,
) -> OffPolicyEvaluation:
    """Estimate a head on the rows that it wasn't trained on. `store` replaces its last estimate.

    `name` is what the log calls the head's run, or None for the untrained head.
    """
    log, head, used = history.log, made.head, made.used
    if not (rows := used.drop_trained(history.rows)):
        raise InputError(
            f"The log {log.name!r} has no outcome that this head wasn't trained on. "
            "Log some, or name labels with --data FILE."
        )
    model = heads.load_predictor(context, head, history.starts)
    run = head.find_run(history.starts) or heads.ensure_run(context, log, head)
    name = name or run.name
    context.note(f"Estimating {name} from {len(rows):,} outcomes that it wasn't trained on.")
    holdout.warn_if_leaked(context, made, rows, "this estimate")
    predictions = holdout.predict_holdout(model, history.catalog, rows, used)
    noise = label_noise.resolve_noise_model(context, rates, history, made, predictions)
    pending = totals.pending / totals.interactions
    subject = EvaluationSubject(name, log, run)
    return estimate_and_store(context, predictions, noise, subject, used, pending, by, store=store)


def estimate_and_store(
    context: Context,
    predictions: HoldoutPredictions,
    noise_model: NoiseModel,
    subject: EvaluationSubject,
    used: RowsUsed,
    pending: float,
    by: Sequence[str] = (),
    *,
    store: bool = True,
) -> OffPolicyEvaluation:
    """Compute and store the estimates. `pending` is the share of rows that have no outcome."""
    rows, logged, confidence = predictions.rows, predictions.logged, predictions.confidence
    rates = noise_model.channel
    # Estimated rates widen the intervals only if the estimates allow for them.
    noise = None if rates.is_clean else noise_model.noise
    flipped = not rates.is_clean or (noise_model.noise is not None and noise_model.noise.detected)
    reason = "some outcomes appear to be flipped" if flipped else predictions.one_right_violation
    replay = OffPolicyRows.from_logits(predictions.logits, logged, rates, one_right=reason is None)
    overlap = off_policy.measure_overlap(replay)
    metrics = off_policy.estimate_all(replay, noise)
    metrics["ece"] = off_policy_curves.estimate_ece(replay, confidence)
    scores = off_policy.accuracy_scores(replay, metrics["accuracy"].value)
    low, high = (None, None) if reason else off_policy.accuracy_bounds(replay)
    unexplored = replay.mean(replay.explored) < 0.5 and replay.guessed.any()
    warnings = list(_find_warnings(replay, overlap, pending))
    result = OffPolicyEvaluation(
        head=subject.name,
        run_id=subject.run.run_id if subject.run else None,
        log=subject.log.name if subject.log else None,
        split=OFF_POLICY,
        n=len(rows),
        metrics=metrics,
        evaluation_id="",
        effective_n=overlap.effective_n,
        agreeing=overlap.agreeing,
        with_propensity=int((~np.isnan(logged.propensity)).sum()),
        corrections=int((logged.correction >= 0).sum()),
        out_of_fold=sum(row.seq in used.folds for row in rows),
        also_tuned=sum(row.seq in used.tuned for row in rows),
        bounds=AccuracyBounds(low, high, reason),
        false_right=rates.false_right,
        false_wrong=rates.false_wrong,
        noise=noise_model.noise,
        exploring=forecast_exploration(replay, predictions.sizes) if unexplored else None,
        calibration=off_policy_curves.estimate_calibration(replay, confidence, noise),
        risk_coverage=off_policy_curves.estimate_risk_coverage(replay, confidence, noise),
        warnings=[warning.text for warning in warnings],
        breakdowns={key: _break_down(rows, replay, scores, key, noise) for key in by},
    )
    if store:
        summary: Any = {k: v for k, v in asdict(result).items() if k not in _NOT_IN_SUMMARY}
        columns = _build_columns(predictions, replay) | {"correct": scores}
        sha256 = training_rows.hash_interactions(rows)
        new = results.store_evaluation(context, subject, rows, columns, summary, OFF_POLICY, sha256)
        result = replace(result, evaluation_id=new)
    for warning in warnings:
        context.on_event(warning)
    return result


def _break_down(
    rows: Sequence[Interaction],
    replay: OffPolicyRows,
    scores: Floats,
    key: str,
    noise: FlipRateEstimate | None,
) -> list[OffPolicyBreakdownRow]:
    """Estimate each group from its share of `scores`, so that the groups average to the whole."""
    values, parts = np.array(breakdowns.get_group_values(rows, key)), []
    for name in sorted(set(values.tolist())):
        group = replay.take(mask := values == name)
        accuracy = off_policy.estimate_accuracy(group, scores[mask], noise)
        metrics = {"accuracy": accuracy.value, "success_rate": group.mean(group.outcome)}
        parts.append(OffPolicyBreakdownRow(name, len(group), metrics, accuracy.low, accuracy.high))
    return parts


def _find_warnings(
    replay: OffPolicyRows, overlap: off_policy.PolicyOverlap, pending: float
) -> Iterator[Caution]:
    # If every row's outcome shows whether the head was right, overlap doesn't matter.
    needs_overlap = np.isnan(replay.known).any()
    advice = "Rely on the interval rather than the point estimates."
    if needs_overlap and not overlap.agreeing:
        text = (
            "There is no overlap: the logger never took this head's answer, so no outcome "
            "confirms one. The estimates depend on the head's own probabilities."
        )
        yield Caution(text, "no_overlap")
    elif needs_overlap and overlap.falls_short:
        text = "Overlap is poor: the logger had almost no chance of taking some of this head's"
        yield Caution(f"{text} answers. {advice}", "poor_overlap")
    elif overlap.agreeing and overlap.effective_n < _MIN_EFFECTIVE_N:
        text = f"Overlap is poor: the effective sample size is {overlap.effective_n:.3g}"
        yield Caution(f"{text}, of {len(replay):,} rows. {advice}", "small_effective_sample")
    if pending > _MAX_PENDING_SHARE:
        text = (
            f"{pending:.0%} of the interactions have no outcome. If failures and successes are "
            "reported at different rates, every figure here is biased; see `log settle`."
        )
        yield Caution(text, "pending_outcomes")


def _build_columns(predictions: HoldoutPredictions, replay: OffPolicyRows) -> dict[str, Any]:
    rows = predictions.rows
    scores = score_fields(predictions.probabilities, predictions.sizes, replay.top)
    return results.build_answer_columns(predictions, replay.top, scores) | {
        **{k: [getattr(r, k) for r in rows] for k in ("action", "propensity", "outcome", "weight")},
        "gold": [row.correction for row in rows],
    }
