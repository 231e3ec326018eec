"""`correct`: mend a head's confidence from outcomes that it wasn't trained on."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decisiontool import flip_spec
from decisiontool.context import (
    Context,
    begin_read,
    begin_write,
    caution,
    find_log,
    get_or_create_log,
    note,
    resolve_log_name,
)
from decisiontool.data.datasets.locations import CALIBRATION, VALIDATION
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.evaluation.off_policy import holdout, label_noise
from decisiontool.evaluation.off_policy.holdout import OutcomeHistory, RowsUsed
from decisiontool.evaluation.off_policy.label_noise import NoiseModel
from decisiontool.labels.labelled_data import (
    LABELS_KIND,
    LabelSource,
    load_dataset,
    reload_splits,
    resolve_dataset_name,
)
from decisiontool.labels.labelled_splits import (
    choose_calibration_split,
    load_dataset_split,
    load_source_split,
)
from decisiontool.learning.predictor import Predictor
from decisiontool.logs import filters, training_rows
from decisiontool.logs.filters import ALL_ROWS, RowFilter
from decisiontool.logs.option_catalog import OptionCatalog, hash_gold_labels
from decisiontool.logs.overview import warn_if_one_sided
from decisiontool.runs import folders, heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats import outcome_likelihood
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates, Observations
from decisiontool.stats.scores import Ints, Logits, to_probabilities
from decisiontool_store import logs, outcomes
from decisiontool_store.gold import GoldLabel
from decisiontool_store.tracking.runs import Run, RunKind

if TYPE_CHECKING:
    from decisiontool.learning.head import AnyHead
    from decisiontool.learning.wrappers.calibration import CalibratedHead

CALIBRATION_METHODS = ("temperature", "backward")


@dataclass(frozen=True)
class CalibrationResult:
    head: str
    """The new head. The one that it corrects stays as it was."""
    run_id: str
    parent: str
    method: str
    temperature: float
    false_right: float
    """The rate at which a wrong action is logged as right."""
    false_wrong: float
    noise: FlipRateEstimate | None
    """The estimate of both rates, where they weren't given."""
    n: int
    """The outcomes that the likelihoods are measured on."""
    likelihood_before: float | None
    likelihood_after: float | None
    """Each row's is at a temperature that other rows chose."""
    worse: bool
    """Whether the likelihood fell, so that the parent is the one to use."""


@dataclass(frozen=True)
class _CalibrationData:
    logits: Logits
    observed: Observations
    record: Ints
    flips: NoiseModel
    data_sha256: str
    seqs: list[int]
    states: list[str]


@dataclass(frozen=True)
class _LikelihoodCheck:
    n: int
    before: float | None = None
    after: float | None = None


@dataclass(frozen=True, kw_only=True)
class CorrectConfig:
    """The arguments of `Workspace.correct`, which describes each of them."""

    head: str | None = None
    profile: str | None = None
    name: str | None = None
    method: str = "temperature"
    flip_rate: flip_spec.FlipSpec | None = None
    labels: str | Path | None = None
    rows: RowFilter = ALL_ROWS
    reuse: bool = False


def correct(context: Context, config: CorrectConfig) -> CalibrationResult:
    """Store a recalibrated head that gives the same answers as `head`."""
    context = context.make_child(context.log)
    method, labels, profile = config.method, config.labels, config.profile
    began, given = time.monotonic(), flip_spec.parse_flip_flag(config.flip_rate)
    asked = config.rows.scope
    if labels is not None:
        filters.reject_filter(asked, "--labels")
    if method not in CALIBRATION_METHODS:
        raise build_unknown_error("method", method, CALIBRATION_METHODS)
    if method == "backward" and given is None:
        raise InputError("Backward correction needs the rate of flips: add --flip-rate F or auto.")
    with begin_read(context) as db:
        # An untrained head and labels are all that it takes, so that much may begin a log.
        fresh = profile and labels
        found = (
            logs.find_by_name(db, resolve_log_name(db, context)) if fresh else find_log(db, context)
        )
        if config.reuse and (
            made := run_lookup.find_reusable_run(db, found, config.name, [RunKind.CORRECT])
        ):
            return _summary(made, run_lookup.get_run(db, made.parent_id), None)
        run_lookup.check_name_available(db, found, config.name)
        named = run_lookup.find_run(
            db, found, config.head or (run_lookup.START if profile else run_lookup.LATEST)
        )
        parent = named and run_lookup.get_uncorrected_run(db, named)
        exposure, rates = RowsUsed.read(db, parent), label_noise.resolve_rates(db, parent, given)
    head = heads.resolve_head(context, found, parent, profile)
    if (log := found) is None:
        load_dataset(context, resolve_dataset_name(labels or ""))
        with begin_write(context) as db:
            log = get_or_create_log(db, resolve_log_name(db, context))
    history = (
        holdout.load_history(context, log, parent, asked)
        if labels is None
        else _no_rows(context, log)
    )
    rows, own = exposure.drop_trained(history.rows), LabelSource.from_run(parent)
    source = own if not rows else None
    if labels is not None:
        source = (
            own
            if own and own.data == resolve_dataset_name(labels)
            else LabelSource(resolve_dataset_name(labels))
        )
    if source is not None and (given is not None or method == "backward"):
        raise InputError("Flip rates describe logged outcomes, and labels have none.")
    if source is None and not rows:
        raise InputError(
            f"The log {log.name} has no outcome that this head wasn't trained on. Log some more."
        )
    known = [] if source is None else _held_out_labels(context, log, source, own, history.catalogue)
    if named is not None and named is not parent:
        note(context, f"{named.name} is a correction already, so this one takes its place.")
    parent = heads.ensure_run(context, log, head)

    from decisiontool.learning.wrappers import storage

    inner = heads.load_head(context, parent)
    if known:
        evidence = _from_labels(context, parent, inner, history.catalogue, known, source != own)
    else:
        predictor = heads.make_predictor(context, inner)
        evidence = _from_outcomes(context, parent, predictor, history, exposure, rates)
    if method == "temperature":
        corrected, check = _temperature(context, parent, inner, evidence)
    else:
        corrected, check = _backward(context, inner, evidence)
    figures: dict[str, Any] = {
        "method": method,
        "n": check.n,
        "temperature": corrected.settings.temperature,
        **vars(evidence.flips.channel),
        "likelihood_before": check.before,
        "likelihood_after": check.after,
        "worse": check.after is not None
        and check.before is not None
        and check.after < check.before,
    }
    facts = {
        LABELS_KIND: own and vars(own),
        filters.DIAGNOSTICS_KEY: filters.filter_to_json(history.scope),
    }
    with folders.lock_run_folder(context) as folder:
        draft = Run(
            run_id=folder.name,
            log_id=log.log_id,
            name=f"{parent.name}+{method}",
            kind=RunKind.CORRECT,
            parent_id=parent.run_id,
            learner=parent.learner,
            profile=parent.profile,
            settings=parent.settings,
            seed=parent.seed,
            n=parent.n,
            outcome_cutoff=history.cutoff,
            data_sha256=evidence.data_sha256,
            diagnostics=figures | {"flip_rate": given} | {k: v for k, v in facts.items() if v},
            seconds=time.monotonic() - began,
        )
        storage.save_head(corrected, folders.weights_folder(context, draft))
        # Backward correction at a given rate fits nothing, so its rows stay unseen.
        fitted = method == "temperature" or evidence.flips.noise is not None
        roles = {"calibrate": evidence.seqs} if fitted else {}
        run = heads.save_run(context, draft, (), roles, config.name, {"calibrate": evidence.states})
    return _summary(run, parent, evidence.flips.noise)


def _summary(run: Run, parent: Run, noise: FlipRateEstimate | None) -> CalibrationResult:
    figures = {
        key: own for key, own in run.diagnostics.items() if key in CalibrationResult.__annotations__
    }
    return CalibrationResult(run.name, run.run_id, parent.name, noise=noise, **figures)


def _no_rows(context: Context, log: logs.Log) -> OutcomeHistory:
    with begin_read(context) as db:
        return OutcomeHistory(
            log, OptionCatalog.load(db, log.log_id), [], outcomes.read_latest_arrival(db)
        )


def _from_outcomes(
    context: Context,
    run: Run,
    head: Predictor,
    history: OutcomeHistory,
    exposure: RowsUsed,
    given: flip_spec.FlipSpec,
) -> _CalibrationData:
    rows = exposure.drop_trained(history.rows)
    note(context, f"Correcting {run.name}, with {len(rows):,} outcomes that didn't train it.")
    right = sum(bool(row.outcome) for row in rows)
    warn_if_one_sided(context, right, len(rows) - right)
    own = holdout.predict_holdout(head, history.catalogue, rows, exposure)
    return _CalibrationData(
        *(own.logits, own.logged.observed, own.logged.record),
        flips=label_noise.resolve_noise_model(context, given, history, HeadRef(run), own),
        data_sha256=training_rows.hash_interactions(own.rows),
        seqs=[row.seq for row in own.rows],
        states=[],
    )


def _from_labels(
    context: Context,
    run: Run,
    head: "AnyHead",
    catalogue: OptionCatalog,
    known: list[GoldLabel],
    new: bool,
) -> _CalibrationData:
    if head.separate:
        raise InputError(f"For {run.name} several options can be right, which labels don't show.")
    note(context, f"Correcting {run.name}, with {len(known):,} labels.")
    states = [row.state for row in known]
    if new:
        heads.warn_if_seen(context, run, states, "the temperature")
    predictor = heads.make_predictor(context, head)
    rows = training_rows.build_labelled_rows(
        heads.drop_overlong_records(predictor, catalogue.group_rows(known))
    )
    record = rows.layout.records
    logits, observed = predictor.predict(rows.records).logits, rows.feedback.observed()
    return _CalibrationData(
        logits, observed, record, NoiseModel(NO_FLIPS), hash_gold_labels(known), [], states
    )


def _held_out_labels(
    context: Context,
    log: logs.Log,
    source: LabelSource,
    own: LabelSource | None,
    catalogue: OptionCatalog,
) -> list[GoldLabel]:
    """A validation split, or all of a single file that the head wasn't trained on."""
    if source == own:
        split = CALIBRATION if CALIBRATION in reload_splits(context, source).splits else VALIDATION
        return load_source_split(context, log, source, split).rows
    data = load_dataset(context, source.data)
    return load_dataset_split(
        context, data, choose_calibration_split(data, "a temperature"), None, catalogue
    ).rows


def _temperature(
    context: Context, run: Run, inner: "AnyHead", evidence: _CalibrationData
) -> tuple["CalibratedHead", _LikelihoodCheck]:
    """Before, the head is heard through the rates that it was trained with."""
    from decisiontool.learning.wrappers.calibration import calibrate_temperature

    logits, observed, channel = evidence.logits, evidence.observed, evidence.flips.channel
    corrected = calibrate_temperature(inner, logits, observed, context.on_event, channel)
    trained_with = FlipRates(run.info.false_right, run.info.false_wrong)
    before = outcome_likelihood.log_likelihood(logits, observed, trained_with)
    held_out = outcome_likelihood.cross_fit_temperature(logits, observed, evidence.record, channel)
    after = outcome_likelihood.log_likelihood(held_out, observed, channel)
    if after < before:
        doubt = "the flip rate is off" if not (channel.is_clean or evidence.flips.noise) else ""
        why = " or ".join(filter(None, [doubt, "the head was well calibrated already"]))
        caution(
            context,
            f"The correction explains held-out outcomes less well than {run.name} does. "
            f"Probably {why}. Prefer {run.name}.",
            "worse_calibration",
        )
    return corrected, _LikelihoodCheck(len(logits), before, after)


def _backward(
    context: Context, inner: "AnyHead", evidence: _CalibrationData
) -> tuple["CalibratedHead", _LikelihoodCheck]:
    """It changes only the top probability, so only rows that took the top option can check it."""
    from decisiontool.learning.wrappers.calibration import CalibratedHead, CalibrationSettings

    channel = evidence.flips.channel
    corrected = CalibratedHead(
        CalibrationSettings(backward=True, **vars(channel)), inner.resources, inner
    )
    top = evidence.observed.action == evidence.logits.argmax(axis=1)
    if not top.any():
        return corrected, _LikelihoodCheck(0)
    confidence = to_probabilities(evidence.logits, evidence.observed.separate)[top].max(axis=1)
    those = evidence.observed.take(top)
    before, after = (
        outcome_likelihood.confidence_log_likelihood(head.confidence(confidence), those, channel)
        for head in (inner, corrected)
    )
    if after < before:
        caution(
            context,
            "The corrected confidences explain held-out outcomes less well than the original ones: "
            "either the rate is off, or this head's confidence never sank to it. "
            "Try --method temperature.",
            "worse_calibration",
        )
    return corrected, _LikelihoodCheck(int(top.sum()), before, after)
