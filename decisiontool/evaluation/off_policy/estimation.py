"""`eval --off-policy`: a head, or any model's predictions, judged by logged outcomes alone."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context, begin_read, caution, note
from decisiontool.errors import InputError
from decisiontool.evaluation.labelled import breakdowns, results
from decisiontool.evaluation.labelled.results import EvaluationResult, EvaluationSubject
from decisiontool.evaluation.off_policy import holdout, label_noise
from decisiontool.evaluation.off_policy.holdout import HoldoutPredictions, OutcomeHistory, RowsUsed
from decisiontool.evaluation.off_policy.label_noise import NoiseModel
from decisiontool.logs import training_rows
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats import off_policy, off_policy_curves
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.exploration import ExplorationForecast, forecast_exploration
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.scores import score_fields
from decisiontool_store import counts
from decisiontool_store.tracking.evaluations import OFF_POLICY

_FEW_EFFECTIVE = 100
_MANY_PENDING = 0.1


@dataclass(frozen=True)
class AccuracyBounds:
    """The accuracy on these very rows lies between these, with no propensity needed."""

    low: float | None
    high: float | None
    withheld: str | None = None
    """Why there are none."""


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
    """`metrics` has the recommended `accuracy`; `dm`, `ips`, `snips` and `dr`; `versus_logger`
    and `ece`. A value that the rows leave undefined is NaN, and null in JSON."""

    effective_n: float
    agreeing: int
    """The rows on which the logger took the head's answer."""
    with_propensity: int
    corrections: int
    out_of_fold: int
    also_tuned: int
    """The rows that were also used to tune or calibrate the head."""
    bounds: AccuracyBounds
    false_right: float
    """The flip rates that were allowed for."""
    false_wrong: float
    noise: FlipRateEstimate | None
    exploring: ExplorationForecast | None
    """Where most rows weren't explored: what exploring would buy."""
    calibration: list[off_policy_curves.CalibrationBin]
    risk_coverage: list[off_policy_curves.RiskCoveragePoint]
    warnings: list[str]
    breakdowns: dict[str, list[OffPolicyBreakdownRow]]


def estimate_head(
    context: Context,
    history: OutcomeHistory,
    head: HeadRef,
    flip_rate: flip_spec.FlipSpec | None,
    by: Sequence[str] = (),
    *,
    keep: bool = True,
) -> OffPolicyEvaluation:
    """Unless told to `keep` it, the head's stored estimate stays as it is."""
    log = history.log
    with begin_read(context) as db:
        exposure = RowsUsed.read(db, head.run)
        given = label_noise.resolve_rates(db, head.run, flip_rate)
        totals = counts.count_totals(db, log.log_id, history.scope)
        name = head.run and run_lookup.qualify_run_name(db, log, head.run)
    if not (rows := exposure.drop_trained(history.rows)):
        raise InputError(
            f"The log {log.name} has no outcome that this head wasn't trained on. "
            "Log some, or name labels with --data FILE."
        )
    model = heads.load_predictor(context, head, log)
    run = heads.ensure_run(context, log, head)
    name = name or run.name
    note(context, f"Estimating {name} from {len(rows):,} outcomes that it wasn't trained on.")
    holdout.warn_if_leaked(context, log, run, rows, exposure, "this estimate")
    replayed = holdout.predict_holdout(model, history.catalogue, rows, exposure)
    found = label_noise.resolve_noise_model(context, given, history, HeadRef(run), replayed)
    pending = totals.pending / totals.interactions
    subject = EvaluationSubject(name, log, run)
    return estimate_and_store(context, replayed, found, subject, exposure, pending, by, keep=keep)


def estimate_and_store(
    context: Context,
    replayed: HoldoutPredictions,
    found: NoiseModel,
    subject: EvaluationSubject,
    exposure: RowsUsed,
    pending: float,
    by: Sequence[str] = (),
    *,
    keep: bool = True,
) -> OffPolicyEvaluation:
    """Estimate, warn and store. `pending` is the share of rows that have no outcome."""
    log, run = subject.log, subject.run
    logged, channel = replayed.logged, found.channel
    noise = None if channel.is_clean else found.noise  # Rates that aren't allowed for add no doubt.
    withheld = _why_no_bounds(replayed, found)
    replay = OffPolicyRows.from_logits(replayed.logits, logged, channel, one_right=withheld is None)
    overlap = off_policy.measure_overlap(replay)
    figures: dict[str, Any] = {
        "metrics": {
            **off_policy.estimate_all(replay, noise),
            "ece": off_policy_curves.estimate_ece(replay, replayed.confidence),
        },
        "effective_n": overlap.effective_n,
        "agreeing": overlap.agreeing,
        "with_propensity": int((~np.isnan(logged.propensity)).sum()),
        "corrections": int((logged.correction >= 0).sum()),
        "out_of_fold": sum(row.seq in exposure.folds for row in replayed.rows),
        "also_tuned": sum(row.seq in exposure.tuned for row in replayed.rows),
        "bounds": AccuracyBounds(None, None, withheld)
        if withheld
        else AccuracyBounds(*off_policy.accuracy_bounds(replay)),
        **vars(channel),
        "noise": found.noise,
        "exploring": forecast_exploration(replay, replayed.sizes)
        if replay.mean(replay.explored) < 0.5 and replay.guessed.any()
        else None,
        "calibration": off_policy_curves.estimate_calibration(replay, replayed.confidence, noise),
        "risk_coverage": off_policy_curves.estimate_risk_coverage(
            replay, replayed.confidence, noise
        ),
        "warnings": _warnings(replay, overlap, pending),
    }
    result = OffPolicyEvaluation(
        head=subject.name,
        run_id=run.run_id if run else None,
        log=log.name if log else None,
        split=OFF_POLICY,
        n=len(replayed),
        evaluation_id="",
        breakdowns={key: _parts(replayed, replay, figures["metrics"], key, noise) for key in by},
        **figures,
    )
    summary = {key: value for key, value in asdict(result).items() if key in figures}
    if keep:
        columns = _build_columns(replayed, replay, result.metrics["accuracy"].value)
        evaluation_id = results.store_evaluation(
            context,
            subject,
            replayed.rows,
            columns,
            summary,
            kind=OFF_POLICY,
            split=OFF_POLICY,
            data_sha256=training_rows.hash_interactions(replayed.rows),
        )
        result = replace(result, evaluation_id=evaluation_id)
    for warning in result.warnings:
        caution(context, warning, "weak_estimate")
    return result


def _parts(
    replayed: HoldoutPredictions,
    replay: OffPolicyRows,
    whole: dict[str, Estimate],
    key: str,
    noise: FlipRateEstimate | None,
) -> list[OffPolicyBreakdownRow]:
    """Each from its own rows' scores, so that the parts average to the whole."""
    values = np.array(breakdowns.get_group_values(replayed.rows, key))
    scores, found = off_policy.accuracy_scores(replay, whole["accuracy"].value), []
    for name in sorted(set(values.tolist())):
        own = replay.take(rows := values == name)
        estimate = off_policy.estimate_accuracy(own, scores[rows], noise)
        figures = {"accuracy": estimate.value, "success_rate": own.mean(own.outcome)}
        found.append(OffPolicyBreakdownRow(name, len(own), figures, estimate.low, estimate.high))
    return found


def _why_no_bounds(replayed: HoldoutPredictions, found: NoiseModel) -> str | None:
    if not found.channel.is_clean or (found.noise is not None and found.noise.detected):
        return "some outcomes are flipped, or look it"
    return replayed.one_right_violation


def _warnings(
    replay: OffPolicyRows, overlap: off_policy.PolicyOverlap, pending: float
) -> list[str]:
    found = []
    if not np.isnan(replay.known).any():
        pass  # Every row is as good as labelled, so overlap doesn't matter.
    elif not overlap.agreeing:
        found.append(
            "There is no overlap: the logger never took this head's answer, so no outcome "
            "confirms one. The estimates rest on the head's own word."
        )
    elif overlap.falls_short:
        found.append(
            "Overlap is poor: the weights show that the logger had almost no chance of some of "
            "this head's answers. Trust the interval, not the estimates."
        )
    if overlap.agreeing and overlap.effective_n < _FEW_EFFECTIVE and not found:
        found.append(
            f"Overlap is poor: the effective sample size is {overlap.effective_n:.3g}, of "
            f"{len(replay):,} rows. Trust the interval, not the estimates."
        )
    if pending > _MANY_PENDING:
        found.append(
            f"{pending:.0%} of the interactions have no outcome. If failures and successes are "
            "reported at different rates, every figure here is biased; see `log settle`."
        )
    return found


def _build_columns(
    replayed: HoldoutPredictions, replay: OffPolicyRows, accuracy: float
) -> dict[str, Any]:
    rows, scores = replayed.rows, score_fields(replayed.probabilities, replayed.sizes, replay.top)
    return results.build_answer_columns(replayed, replay.top, scores) | {
        **{k: [getattr(r, k) for r in rows] for k in ("action", "propensity", "outcome", "weight")},
        "gold": [row.correction for row in rows],
        "correct": off_policy.accuracy_scores(replay, accuracy),
    }
