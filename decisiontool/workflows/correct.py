"""`correct`: mend a head's confidence from outcomes that it wasn't trained on."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decisiontool import flips
from decisiontool.data.places import CALIBRATION, VALIDATION
from decisiontool.errors import InputError, unknown
from decisiontool.stats import outcomes as likelihood
from decisiontool.stats.noise import Noise
from decisiontool.stats.outcomes import CLEAN, Channel, Observed
from decisiontool.stats.scores import Ints, Logits, chances
from decisiontool.workflows import feedback, flipped, folders, heads, naming, scoping, unseen
from decisiontool.workflows.catalogue import Catalogue, sha256_of_gold
from decisiontool.workflows.context import (
    Context,
    caution,
    find_log,
    log_to_write,
    note,
    reading,
    writable_log,
    writing,
)
from decisiontool.workflows.flipped import Flips
from decisiontool.workflows.labels import KIND, Labels, again, dataset, reference
from decisiontool.workflows.logs import warn_if_one_sided
from decisiontool.workflows.scoping import ALL_ROWS, RowFilter
from decisiontool.workflows.splits import for_tuning, of_dataset, of_labels
from decisiontool.workflows.unseen import Exposure, History
from decisiontool_store import logs, outcomes
from decisiontool_store.gold import Gold
from decisiontool_store.interactions import Interaction
from decisiontool_store.runs import Run

if TYPE_CHECKING:
    from decisiontool.learning.calibration import Calibrated
    from decisiontool.learning.head import AnyHead

METHODS = ("temperature", "backward")


@dataclass(frozen=True)
class Corrected:
    head: str
    """The new head. The one that it corrects stays as it was."""
    run_id: str
    parent: str
    method: str
    temperature: float
    false_right: float
    """The rate at which a wrong action is logged as right."""
    false_wrong: float
    noise: Noise | None
    """The estimate of both rates, where they weren't given."""
    n: int
    """The outcomes that the likelihoods are measured on."""
    likelihood_before: float | None
    likelihood_after: float | None
    """Each row's is at a temperature that other rows chose."""
    worse: bool
    """Whether the likelihood fell, so that the parent is the one to use."""


@dataclass(frozen=True)
class _Evidence:
    logits: Logits
    observed: Observed
    record: Ints
    flips: Flips
    data_sha256: str
    seqs: list[int]
    states: list[str]


@dataclass(frozen=True)
class _Check:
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
    flip_rate: flips.Given | None = None
    labels: str | Path | None = None
    rows: RowFilter = ALL_ROWS
    reuse: bool = False


def correct(context: Context, config: CorrectConfig) -> Corrected:
    """Store a recalibrated head that gives the same answers as `head`."""
    context = context.derived(context.log)
    method, labels, profile = config.method, config.labels, config.profile
    began, given = time.monotonic(), flips.from_flag(config.flip_rate)
    asked = config.rows.scope
    if labels is not None:
        scoping.refuse(asked, "--labels")
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if method == "backward" and given is None:
        raise InputError("Backward correction needs the rate of flips: add --flip-rate F or auto.")
    with reading(context) as db:
        # An untrained head and labels are all that it takes, so that much may begin a log.
        fresh = profile and labels
        found = logs.named(db, log_to_write(db, context)) if fresh else find_log(db, context)
        if config.reuse and (made := naming.to_reuse(db, found, config.name, ["correct"])):
            return _summary(made, naming.by_id(db, made.parent_id), None)
        naming.check_free(db, found, config.name)
        named = naming.find(db, found, config.head or (naming.START if profile else naming.LATEST))
        parent = named and naming.uncorrected(db, named)
    start = heads.start_profile(context, found, parent, profile)
    if (log := found) is None:
        dataset(context, reference(labels or ""))
        with writing(context) as db:
            log = writable_log(db, log_to_write(db, context))
    history = (
        unseen.history(context, log, parent, asked) if labels is None else _no_rows(context, log)
    )
    rows, own = Exposure.of(context, parent).unseen(history.rows), Labels.of(parent)
    source = own if not rows else None
    if labels is not None:
        source = own if own and own.data == reference(labels) else Labels(reference(labels))
    if source is not None and (given is not None or method == "backward"):
        raise InputError("Flip rates describe logged outcomes, and labels have none.")
    if source is None and not rows:
        raise InputError(
            f"The log {log.name} has no outcome that this head wasn't trained on. Log some more."
        )
    known = [] if source is None else _held_out_labels(context, log, source, own, history.catalogue)
    if named is not None and named is not parent:
        note(context, f"{named.name} is a correction already, so this one takes its place.")
    parent = heads.start_run(context, log, start) if start else parent
    assert parent is not None

    from decisiontool.learning import storage

    inner = heads.load(context, parent)
    if known:
        evidence = _from_labels(context, parent, inner, history.catalogue, known, source != own)
    else:
        evidence = _from_outcomes(context, parent, inner, history, rows, given)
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
    facts = {KIND: own and vars(own), scoping.KEY: scoping.stored(history.scope)}
    with folders.working_in(context) as folder:
        draft = Run(
            run_id=folder.name,
            log_id=log.log_id,
            name=f"{parent.name}+{method}",
            kind="correct",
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
        storage.save(corrected, folders.weights_folder(context, draft))
        # Backward correction at a given rate fits nothing, so its rows stay unseen.
        fitted = method == "temperature" or evidence.flips.noise is not None
        roles = {"calibrate": evidence.seqs} if fitted else {}
        run = heads.store(context, draft, (), roles, config.name, {"calibrate": evidence.states})
    return _summary(run, parent, evidence.flips.noise)


def _summary(run: Run, parent: Run, noise: Noise | None) -> Corrected:
    figures = {key: own for key, own in run.diagnostics.items() if key in Corrected.__annotations__}
    return Corrected(run.name, run.run_id, parent.name, noise=noise, **figures)


def _no_rows(context: Context, log: logs.Log) -> History:
    with reading(context) as db:
        return History(log, Catalogue.of(db, log.log_id), [], outcomes.cutoff(db))


def _from_outcomes(
    context: Context,
    run: Run,
    head: "AnyHead",
    history: History,
    rows: list[Interaction],
    given: flips.Given | None,
) -> _Evidence:
    note(context, f"Correcting {run.name}, with {len(rows):,} outcomes that didn't train it.")
    right = sum(bool(row.outcome) for row in rows)
    warn_if_one_sided(context, right, len(rows) - right)
    own = unseen.replay(head, history.catalogue, rows, Exposure.of(context, run))
    given = flipped.stated(context, run) if given is None else given
    return _Evidence(
        *(own.logits, own.logged.observed, own.logged.record),
        flips=flipped.resolve(context, given, history, run, own),
        data_sha256=feedback.sha256_of(own.rows),
        seqs=[row.seq for row in own.rows],
        states=[],
    )


def _from_labels(
    context: Context, run: Run, head: "AnyHead", catalogue: Catalogue, known: list[Gold], new: bool
) -> _Evidence:
    from decisiontool.learning.inference import predict

    if head.separate:
        raise InputError(f"For {run.name} several options can be right, which labels don't show.")
    note(context, f"Correcting {run.name}, with {len(known):,} labels.")
    states = [row.state for row in known]
    if new:
        heads.warn_if_seen(context, run, states, "the temperature")
    rows = feedback.labels_as_rows(heads.readable(head, catalogue.group(known)))
    record = rows.layout.records
    logits, observed = predict(head, rows.records), rows.feedback.observed()
    return _Evidence(logits, observed, record, Flips(CLEAN), sha256_of_gold(known), [], states)


def _held_out_labels(
    context: Context, log: logs.Log, source: Labels, own: Labels | None, catalogue: Catalogue
) -> list[Gold]:
    """A validation split, or all of a single file that the head wasn't trained on."""
    if source == own:
        split = CALIBRATION if CALIBRATION in again(context, source).splits else VALIDATION
        return of_labels(context, log, source, split).rows
    data = dataset(context, source.data)
    return of_dataset(context, data, for_tuning(data, "a temperature"), None, catalogue).rows


def _temperature(
    context: Context, run: Run, inner: "AnyHead", evidence: _Evidence
) -> tuple["Calibrated", _Check]:
    """Before, the head is heard through the rates that it was trained with."""
    from decisiontool.learning.calibration import with_temperature

    logits, observed, channel = evidence.logits, evidence.observed, evidence.flips.channel
    corrected = with_temperature(inner, logits, observed, context.on_event, channel)
    rates = (run.diagnostics.get(key, 0.0) for key in ("false_right", "false_wrong"))
    before = likelihood.log_likelihood(logits, observed, Channel(*rates))
    held_out = likelihood.cross_fitted(logits, observed, evidence.record, channel)
    after = likelihood.log_likelihood(held_out, observed, channel)
    if after < before:
        doubt = "the flip rate is off" if not (channel.is_clean or evidence.flips.noise) else ""
        why = " or ".join(filter(None, [doubt, "the head was well calibrated already"]))
        caution(
            context,
            f"The correction explains held-out outcomes less well than {run.name} does. "
            f"Probably {why}. Prefer {run.name}.",
        )
    return corrected, _Check(len(logits), before, after)


def _backward(
    context: Context, inner: "AnyHead", evidence: _Evidence
) -> tuple["Calibrated", _Check]:
    """It changes only the top probability, so only rows that took the top option can check it."""
    from decisiontool.learning.calibration import Calibrated, Calibration

    channel = evidence.flips.channel
    corrected = Calibrated(Calibration(backward=True, **vars(channel)), inner.resources, inner)
    top = evidence.observed.action == evidence.logits.argmax(axis=1)
    if not top.any():
        return corrected, _Check(0)
    confidence = chances(evidence.logits, evidence.observed.separate)[top].max(axis=1)
    those = evidence.observed.take(top)
    before, after = (
        likelihood.confidence_log_likelihood(head.confidence(confidence), those, channel)
        for head in (inner, corrected)
    )
    if after < before:
        caution(
            context,
            "The corrected confidences explain held-out outcomes less well than the original ones: "
            "either the rate is off, or this head's confidence never sank to it. "
            "Try --method temperature.",
        )
    return corrected, _Check(int(top.sum()), before, after)
