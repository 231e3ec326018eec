"""Estimates the accuracy of a head, or of any model's predictions, from logged outcomes alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, field, fields, replace
from typing import Any

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context
from decisiontool.evaluation.labelled import breakdowns, results
from decisiontool.evaluation.labelled.results import EvaluationResult, EvaluationSubject
from decisiontool.evaluation.off_policy import judged_rows
from decisiontool.evaluation.off_policy.holdout import HeadProvenance, OutcomeHistory, RowsUsed
from decisiontool.evaluation.off_policy.judged_rows import Drift, JudgedRows
from decisiontool.evaluation.off_policy.priced_options import (
    PricedEvaluation,
    estimate_priced_policy,
)
from decisiontool.events import Caution
from decisiontool.logs import training_rows
from decisiontool.runs import heads, policy_lookup
from decisiontool.stats import off_policy, off_policy_curves
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.exploration import ExplorationForecast, forecast_exploration
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.inference import review_design
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.proportions import Z_95
from decisiontool.stats.scores import score_fields
from decisiontool_runtime.arrays import NO_OPTION, Floats
from decisiontool_store.interactions import Interaction
from decisiontool_store.serving.policies import Policy
from decisiontool_store.tracking.evaluations import OFF_POLICY

_MIN_EFFECTIVE_N = 100
# These fields of a result are left out of its stored summary.
_NOT_IN_SUMMARY = {x.name for x in fields(EvaluationResult)} - {"metrics"} | {
    "breakdowns",
    "drift",
    "priced",
}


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
    `versus_logger` and `ece`. A value that the rows leave undefined is NaN, and null in JSON. `n`
    counts the rows that have an outcome or a label.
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
    pending: int
    """The number of rows with neither an outcome nor a label. The intervals allow for them."""
    unknown: int
    """The number of rows that don't show whether the head was right, pending ones included."""
    reviewed: int
    """The number of rows that a random review labelled."""
    one_right: bool
    """Whether the intervals assume that exactly one option is right."""
    if_one_right: Estimate | None
    """The accuracy under that assumption, if the log doesn't support it or contradict it."""
    drift: Drift | None
    labels_wanted: int
    """About how many more labels would narrow the accuracy's interval to a useful width."""
    priced: PricedEvaluation | None = field(default=None, kw_only=True)
    """The success and the spend of the head's policy, if that has prices."""


def estimate_head(
    context: Context,
    history: OutcomeHistory,
    made: HeadProvenance,
    name: str | None,
    rates: flip_spec.FlipSpec,
    by: Sequence[str] = (),
    *,
    store: bool = True,
    priced: Policy | None = None,
) -> OffPolicyEvaluation:
    """Estimate a head on the rows that it wasn't trained on. `store` replaces its last estimate.

    `name` is what the log calls the head's run, or None for the untrained head.
    """
    judged = judged_rows.judge_head(context, history, made, rates)
    run = made.head.find_run(history.starts) or heads.ensure_run(context, history.log, made.head)
    subject = EvaluationSubject(name or run.name, history.log, run)
    context.note(f"Estimating {subject.name} from {len(judged):,} rows that it wasn't trained on.")
    judged = judged.keep_recent()
    result = estimate_and_store(context, judged, subject, made.used, by, store=store)
    if priced is None or not result.n:
        return result
    rules = policy_lookup.parse_rules(priced)
    return replace(result, priced=estimate_priced_policy(judged, rules, priced.version))


def estimate_recent_accuracy(judged: JudgedRows, replay: OffPolicyRows) -> Estimate:
    """Estimate the accuracy on the cases to come, from the rows since any drift.

    A change may not last, or may be a false alarm, so the interval is extended to take in the whole
    log's accuracy and its sampling error.
    """
    value, low, high = astuple(off_policy.estimate_accuracy(replay, noise=judged.noise))
    if judged.drift is not None:
        overall = float(np.clip(judged.drift.overall_accuracy, 0, 1))
        size = judged.drift.rows + judged.drift.older_rows
        margin = Z_95 * math.sqrt(overall * (1 - overall) / size)
        low, high = min(low, max(overall - margin, 0)), max(high, min(overall + margin, 1))
    # With no outcome and no label, the value would only be the head's opinion of itself.
    return Estimate(value if judged.answered.any() else math.nan, low, high)


def estimate_and_store(
    context: Context,
    judged: JudgedRows,
    subject: EvaluationSubject,
    used: RowsUsed,
    by: Sequence[str] = (),
    *,
    store: bool = True,
) -> OffPolicyEvaluation:
    replay, noise, confidence = judged.replay, judged.noise, judged.predictions.confidence
    answered, rates = judged.take(judged.answered), judged.noise_model.channel
    flipped = not rates.is_clean or (judged.noise_model.noise and judged.noise_model.noise.detected)
    withheld = "some outcomes appear to be flipped" if flipped else judged.violation
    overlap = off_policy.measure_overlap(replay)
    metrics = off_policy.estimate_all(replay, noise)
    scores = off_policy.accuracy_scores(replay, metrics["accuracy"].value)
    metrics["accuracy"] = estimate_recent_accuracy(judged, replay)
    metrics["ece"] = off_policy_curves.estimate_ece(replay, confidence)
    if not len(answered):
        metrics = {name: replace(estimate, value=math.nan) for name, estimate in metrics.items()}
    low, high = (None, None) if withheld else off_policy.accuracy_bounds(replay)
    unexplored = replay.mean(replay.explored) < 0.5 and replay.guessed.any()
    unsupported = judged.reviewable is not replay
    warnings = list(_find_warnings(judged, overlap))
    result = OffPolicyEvaluation(
        head=subject.name,
        run_id=subject.run.run_id if subject.run else None,
        log=subject.log.name if subject.log else None,
        split=OFF_POLICY,
        n=len(answered),
        metrics=metrics,
        evaluation_id="",
        effective_n=overlap.effective_n,
        agreeing=overlap.agreeing,
        with_propensity=int((~np.isnan(answered.logged.propensity)).sum()),
        corrections=int((judged.logged.right_option != NO_OPTION).sum()),
        out_of_fold=sum(row.seq in used.folds for row in answered.rows),
        also_tuned=sum(row.seq in used.tuned for row in answered.rows),
        bounds=AccuracyBounds(low, high, withheld),
        false_right=rates.false_right,
        false_wrong=rates.false_wrong,
        noise=judged.noise_model.noise,
        exploring=forecast_exploration(replay, judged.predictions.sizes) if unexplored else None,
        calibration=off_policy_curves.estimate_calibration(replay, confidence, noise),
        risk_coverage=off_policy_curves.estimate_risk_coverage(replay, confidence, noise),
        warnings=[warning.text for warning in warnings],
        breakdowns={key: _break_down(judged.rows, replay, scores, key, noise) for key in by},
        pending=len(judged) - len(answered),
        unknown=int(replay.right.unknown.sum()),
        reviewed=int((judged.logged.right_option != judged.logged.correction).sum()),
        one_right=judged.one_right,
        if_one_right=estimate_recent_accuracy(judged, judged.reviewable) if unsupported else None,
        drift=judged.drift,
        labels_wanted=_count_labels_wanted(judged, metrics["accuracy"]),
    )
    if store and len(answered):
        summary: Any = {k: v for k, v in asdict(result).items() if k not in _NOT_IN_SUMMARY}
        columns = _build_columns(answered) | {"correct": scores[judged.answered]}
        rows, sha256 = answered.rows, training_rows.hash_interactions(answered.rows)
        new = results.store_evaluation(context, subject, rows, columns, summary, OFF_POLICY, sha256)
        result = replace(result, evaluation_id=new)
    for warning in warnings:
        context.on_event(warning)
    return result


def _count_labels_wanted(judged: JudgedRows, accuracy: Estimate) -> int:
    width = (accuracy.high or 0) - (accuracy.low or 0)
    if judged.several_right or width <= review_design.USEFUL_WIDTH:
        return 0
    return review_design.count_labels_for_width(judged.reviewable.right, width)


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
        metrics = {"accuracy": accuracy.value, "success_rate": _measure_success_rate(group)}
        parts.append(OffPolicyBreakdownRow(name, len(group), metrics, accuracy.low, accuracy.high))
    return parts


def _measure_success_rate(rows: OffPolicyRows) -> float:
    answered = rows.take(~rows.pending)
    return answered.mean(answered.outcome) if len(answered) else math.nan


def _find_warnings(judged: JudgedRows, overlap: off_policy.PolicyOverlap) -> Iterator[Caution]:
    if judged.drift is not None:
        yield Caution(judged.drift.describe(), "drift")
    replay, advice = judged.replay, "Rely on the interval rather than the point estimates."
    if np.isnan(replay.propensity[~replay.pending]).all():
        return  # Overlap matters only to the weighted estimates.
    if replay.right.unknown.any() and not overlap.agreeing:
        text = "There is no overlap: no outcome is for an answer of this head."
        yield Caution(f"{text} {advice}", "no_overlap")
    elif replay.right.unknown.any() and overlap.falls_short:
        text = "Overlap is poor: the logger had almost no chance of taking some of this head's"
        yield Caution(f"{text} answers. {advice}", "poor_overlap")
    elif overlap.agreeing and overlap.effective_n < _MIN_EFFECTIVE_N:
        text = f"Overlap is poor: the effective sample size is {overlap.effective_n:.3g}"
        yield Caution(f"{text}, of {len(replay):,} rows. {advice}", "small_effective_sample")


def _build_columns(judged: JudgedRows) -> dict[str, Any]:
    predictions, top = judged.predictions, judged.replay.top
    scores = score_fields(predictions.probabilities, predictions.sizes, top)
    logged = ("action", "propensity", "outcome", "weight")
    pairs = zip(predictions.fields, judged.logged.right_option.tolist(), strict=True)
    return results.build_answer_columns(predictions, top, scores) | {
        **{key: [getattr(row, key) for row in judged.rows] for key in logged},
        "gold": [asked.keys[index] if index >= 0 else None for asked, index in pairs],
    }
