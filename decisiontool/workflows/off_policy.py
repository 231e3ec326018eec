"""`eval --off-policy`: a head, or any model's predictions, judged by logged outcomes alone."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from decisiontool import flips
from decisiontool.errors import InputError
from decisiontool.profiles import Profile
from decisiontool.stats import curves, off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.exploration import Worth, worth
from decisiontool.stats.noise import Noise
from decisiontool.stats.replay import Replay
from decisiontool.stats.scores import chances, score
from decisiontool.workflows import breakdowns, feedback, flipped, heads, results, unseen
from decisiontool.workflows.context import Context, caution, note, reading, writing
from decisiontool.workflows.flipped import Flips
from decisiontool.workflows.results import Evaluated, EvaluationSubject
from decisiontool.workflows.unseen import Exposure, History, Replayed
from decisiontool_store import counts, evaluations, logs
from decisiontool_store.evaluations import OFF_POLICY, Evaluation
from decisiontool_store.runs import Run

_FEW_EFFECTIVE = 100
_MANY_PENDING = 0.1


@dataclass(frozen=True)
class Bounds:
    """The accuracy on these very rows lies between these, with no propensity needed."""

    low: float | None
    high: float | None
    withheld: str | None = None
    """Why there are none."""


@dataclass(frozen=True)
class EstimatedPart:
    name: str
    n: int
    metrics: dict[str, float]
    """The head's `accuracy`, and the logger's `success_rate`."""
    low: float | None
    high: float | None
    """The ends of the accuracy's 95% interval."""


@dataclass(frozen=True)
class Estimated(Evaluated):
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
    bounds: Bounds
    false_right: float
    """The flip rates that were allowed for."""
    false_wrong: float
    noise: Noise | None
    exploring: Worth | None
    """Where most rows weren't explored: what exploring would buy."""
    calibration: list[curves.Bin]
    risk_coverage: list[curves.Point]
    warnings: list[str]
    breakdowns: dict[str, list[EstimatedPart]]


def of_head(
    context: Context,
    history: History,
    head: Run | Profile,
    flip_rate: flips.Given | None,
    by: Sequence[str] = (),
    *,
    keep: bool = True,
) -> Estimated:
    """Unless told to `keep` it, the head's stored estimate stays as it is."""
    run, log = head if isinstance(head, Run) else None, history.log
    exposure = Exposure.of(context, run)
    if not (rows := exposure.unseen(history.rows)):
        raise InputError(
            f"The log {log.name} has no outcome that this head wasn't trained on. "
            "Log some, or name labels with --data FILE."
        )
    model = heads.load_or_start(context, head, log=log)
    given = flipped.stated(context, run) if flip_rate is None else flip_rate
    run = head if isinstance(head, Run) else heads.start_run(context, log, head)
    name = heads.name_in(context, log, run)
    note(context, f"Estimating {name} from {len(rows):,} outcomes that it wasn't trained on.")
    unseen.warn_if_flattered(context, log, run, rows, "this estimate")
    replayed = unseen.replay(model, history.catalogue, rows, exposure)
    found = flipped.resolve(context, given, history, run, replayed)
    with reading(context) as db:
        totals = counts.totals(db, log.log_id, history.scope)
    pending = totals.pending / totals.interactions
    subject = EvaluationSubject(name, log, run)
    return record(context, replayed, found, subject, exposure, pending, by, keep=keep)


def record(
    context: Context,
    replayed: Replayed,
    found: Flips,
    subject: EvaluationSubject,
    exposure: Exposure,
    pending: float,
    by: Sequence[str] = (),
    *,
    keep: bool = True,
) -> Estimated:
    """Estimate, warn and store. `pending` is the share of rows that have no outcome."""
    log, run = subject.log, subject.run
    logged, channel = replayed.logged, found.channel
    noise = None if channel.is_clean else found.noise  # Rates that aren't allowed for add no doubt.
    withheld = _why_no_bounds(replayed, found)
    replay = Replay.of(replayed.logits, logged, channel, one_right=withheld is None)
    overlap, sizes = off_policy.overlap(replay), np.array([len(f.keys) for f in replayed.fields])
    figures: dict[str, Any] = {
        "metrics": {
            **off_policy.estimates(replay, noise),
            "ece": curves.ece(replay, replayed.confidence),
        },
        "effective_n": overlap.effective_n,
        "agreeing": overlap.agreeing,
        "with_propensity": int((~np.isnan(logged.propensity)).sum()),
        "corrections": int((logged.correction >= 0).sum()),
        "out_of_fold": sum(row.seq in exposure.folds for row in replayed.rows),
        "also_tuned": sum(row.seq in exposure.tuned for row in replayed.rows),
        "bounds": Bounds(None, None, withheld) if withheld else Bounds(*off_policy.bounds(replay)),
        **vars(channel),
        "noise": found.noise,
        "exploring": worth(replay, sizes)
        if replay.mean(replay.explored) < 0.5 and replay.guessed.any()
        else None,
        "calibration": curves.calibration(replay, replayed.confidence, noise),
        "risk_coverage": curves.risk_coverage(replay, replayed.confidence, noise),
        "warnings": _warnings(replay, overlap, pending),
    }
    result = Estimated(
        head=subject.name,
        run_id=run.run_id if run else None,
        log=log.name if log else None,
        split=OFF_POLICY,
        n=len(replayed),
        evaluation_id=secrets.token_hex(6) if keep else "",
        breakdowns={key: _parts(replayed, replay, figures["metrics"], key, noise) for key in by},
        **figures,
    )
    summary = {key: value for key, value in asdict(result).items() if key in figures}
    if keep:
        _store(context, result, summary, replayed, replay, log, run)
    for warning in result.warnings:
        caution(context, warning)
    return result


def _parts(
    replayed: Replayed, replay: Replay, whole: dict[str, Estimate], key: str, noise: Noise | None
) -> list[EstimatedPart]:
    """Each from its own rows' scores, so that the parts average to the whole."""
    values = np.array(breakdowns.values_of(replayed.rows, key))
    scores, found = off_policy.accuracy_scores(replay, whole["accuracy"].value), []
    for name in sorted(set(values.tolist())):
        own = replay.take(rows := values == name)
        estimate = off_policy.accuracy(own, scores[rows], noise)
        figures = {"accuracy": estimate.value, "success_rate": own.mean(own.outcome)}
        found.append(EstimatedPart(name, len(own), figures, estimate.low, estimate.high))
    return found


def _why_no_bounds(replayed: Replayed, found: Flips) -> str | None:
    if not found.channel.is_clean or (found.noise is not None and found.noise.detected):
        return "some outcomes are flipped, or look it"
    return replayed.against_one_right


def _warnings(replay: Replay, overlap: off_policy.Overlap, pending: float) -> list[str]:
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


def _store(
    context: Context,
    result: Estimated,
    summary: dict[str, Any],
    replayed: Replayed,
    replay: Replay,
    log: logs.Log | None,
    run: Run | None,
) -> None:
    rows, fields = replayed.rows, replayed.fields
    sizes = np.array([len(field.keys) for field in fields])
    scores = score(chances(replayed.logits, replayed.separate), sizes, replay.top)
    columns: dict[str, Any] = {
        **{key: [getattr(row, key) for row in rows] for key in ("id", "question", "label")},
        **{k: [getattr(r, k) for r in rows] for k in ("action", "propensity", "outcome", "weight")},
        "logits": [each[:size] for each, size in zip(replayed.logits, sizes, strict=True)],
        "predicted": [field.keys[top] for field, top in zip(fields, replay.top, strict=True)],
        "gold": [row.correction for row in rows],
        "confidence": replayed.confidence,
        "margin": scores.margin,
        "entropy": scores.entropy,
        "correct": off_policy.accuracy_scores(replay, result.metrics["accuracy"].value),
        **results.optional_columns(replayed.defer, replayed.separate),
    }
    evaluation = Evaluation(
        evaluation_id=result.evaluation_id,
        log_id=log.log_id if log else None,
        run_id=result.run_id,
        step=run.selected_step if run else None,
        name=result.head,
        split=OFF_POLICY,
        kind=OFF_POLICY,
        data_sha256=feedback.sha256_of(rows),
        n=len(rows),
        summary=summary,
    )
    states = [None if row.state == results.NO_STATE else row.state for row in rows]
    with writing(context) as db:
        evaluations.add(db, evaluation, [row.asked for row in rows], states, columns)
