"""`correct`: mend a head's confidence from outcomes that it wasn't trained on."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from decisiontool.data.sources import WHOLE_FILE
from decisiontool.errors import InputError, unknown
from decisiontool.stats import outcomes as likelihood
from decisiontool.stats.outcomes import Channel, Observed
from decisiontool.stats.scores import Logits, log_softmax
from decisiontool.workflows import feedback, folders, heads, naming
from decisiontool.workflows.catalogue import Catalogue, sha256_of_gold
from decisiontool.workflows.context import Context, caution, find_log, note, reading
from decisiontool.workflows.evaluate import warn_if_seen
from decisiontool.workflows.labels import KIND, VALIDATION, Labels, dataset, reference
from decisiontool.workflows.logs import warn_if_one_sided
from decisiontool.workflows.splits import of_dataset, of_labels
from decisiontool_store import interactions, logs, outcomes, runs
from decisiontool_store.gold import Gold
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
    n: int
    """The outcomes that the likelihoods are measured on."""
    likelihood_before: float | None
    likelihood_after: float | None
    labelled: bool
    """Whether the log has a test split for `eval`."""


def correct(
    context: Context,
    /,
    head: str | None = None,
    *,
    method: str = "temperature",
    flip_rate: float | None = None,
    name: str | None = None,
    labels: str | Path | None = None,
) -> Corrected:
    """Store a head that gives the same answers as `head` (default: the newest), recalibrated.

    `temperature` fits one number, through the flip rate if one is given. `backward` undoes a
    known flip rate on the top probability. With `labels`, the temperature is fitted on that data
    set's validation split, as it is for a head trained on labels in a log with no outcomes.
    """
    began = time.monotonic()
    channel = _channel(method, flip_rate)
    with reading(context) as db:
        log = find_log(db, context)
        naming.check_free(db, log, name)
        named = naming.find(db, log, head or naming.LATEST)
        parent = named and naming.uncorrected(db, named)
        cutoff = outcomes.cutoff(db)
        answered = interactions.read(db, log.log_id, cutoff=cutoff, answered=True)
        catalogue = Catalogue.of(db, log.log_id)
        seen = runs.rows_used(db, parent.run_id, "train") if parent else set()
    rows = [row for row in feedback.teachable(answered, catalogue) if row.seq not in seen]
    own = Labels.of(parent)
    source = own if not rows else None
    if labels is not None:
        source = own if own and own.data == reference(labels) else Labels(reference(labels))
    if source is not None and flip_rate is not None:
        raise InputError("--flip-rate describes logged outcomes, and labels have none.")
    if source is None and not rows:
        raise InputError(
            f"The log {log.name} has no outcome that this head wasn't trained on. Log some more."
        )
    known = [] if source is None else _held_out_labels(context, log, source, own, catalogue)
    if named is not None and named is not parent:
        note(context, f"{named.name} is a correction already, so this one takes its place.")
    parent = parent or heads.start_run(context, log, heads.log_profile(context, log, None, {}))
    if known:
        note(context, f"Correcting {parent.name}, with {len(known):,} labels.")
        if source != own:
            warn_if_seen(context, parent, known, "the temperature")
    else:
        note(
            context, f"Correcting {parent.name}, with {len(rows):,} outcomes that didn't train it."
        )
        right = sum(bool(row.outcome) for row in rows)
        warn_if_one_sided(context, right, len(rows) - right)

    from decisiontool.learning import storage
    from decisiontool.learning.calibration import with_temperature
    from decisiontool.learning.inference import predict

    inner = heads.load(context, parent)
    if known:
        rows, evidence = [], feedback.labels_as_rows(heads.readable(inner, catalogue.group(known)))
    else:
        grouped = heads.readable(inner, catalogue.group(rows))
        rows, evidence = grouped.rows, feedback.as_rows(grouped)
    logits, observed = predict(inner, evidence.records), evidence.feedback.observed()
    if method == "temperature":
        corrected = with_temperature(inner, logits, observed, context.on_event, channel)
        scaled = logits / corrected.settings.temperature
        check = _Check(
            len(logits),
            *(likelihood.log_likelihood(x, observed, channel) for x in (logits, scaled)),
        )
    else:
        corrected, check = _backward(context, inner, logits, observed, channel)
    figures: dict[str, Any] = {
        "method": method,
        "temperature": corrected.settings.temperature,
        **vars(channel),
        "likelihood_before": check.before,
        "likelihood_after": check.after,
    }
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
            outcome_cutoff=cutoff,
            data_sha256=sha256_of_gold(known) if known else feedback.sha256_of(rows),
            diagnostics=figures | ({KIND: vars(own)} if own else {}),
            seconds=time.monotonic() - began,
        )
        storage.save(corrected, folders.weights_folder(context, draft))
        # Backward correction fits nothing, so its rows stay unseen.
        roles = {"calibrate": [row.seq for row in rows]} if method == "temperature" else {}
        run = heads.store(context, draft, (), roles, name, [row.state for row in known])
    labelled = log.simulated or own is not None
    return Corrected(run.name, run.run_id, parent.name, n=check.n, labelled=labelled, **figures)


def _held_out_labels(
    context: Context, log: logs.Log, source: Labels, own: Labels | None, catalogue: Catalogue
) -> list[Gold]:
    """A validation split, or all of a single file that the head wasn't trained on."""
    if source == own:
        return of_labels(context, log, source, VALIDATION).rows
    data = dataset(context, source.data)
    split = next((name for name in (VALIDATION, WHOLE_FILE, "train") if name in data.splits), None)
    if split is None:
        raise InputError(f"{data.name} has only a test split, which must not set a temperature.")
    return of_dataset(context, data, split, None, catalogue).rows


def _channel(method: str, flip_rate: float | None) -> Channel:
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if method == "backward" and flip_rate is None:
        raise InputError("Backward correction needs the rate of flipped outcomes: add --flip-rate.")
    rate = float(flip_rate or 0)
    if not 0 <= rate < 0.5:
        raise InputError(
            f"--flip-rate is {flip_rate}, but must be at least 0 and under 0.5, at which outcomes "
            "say nothing."
        )
    return Channel(rate, rate)


@dataclass(frozen=True)
class _Check:
    n: int
    before: float | None = None
    after: float | None = None


def _backward(
    context: Context, inner: "AnyHead", logits: Logits, observed: Observed, channel: Channel
) -> tuple["Calibrated", _Check]:
    """It changes only the top probability, so only rows that took the top option can check it."""
    from decisiontool.learning.calibration import Calibrated, Calibration

    corrected = Calibrated(Calibration(backward=True, **vars(channel)), inner.resources, inner)
    top = observed.action == logits.argmax(axis=1)
    if not top.any():
        return corrected, _Check(0)
    confidence = np.exp(log_softmax(logits[top]).max(axis=1))
    those = Observed(observed.action[top], observed.outcome[top], observed.weight[top])
    before, after = (
        likelihood.confidence_log_likelihood(head.confidence(confidence), those, channel)
        for head in (inner, corrected)
    )
    if after < before:
        caution(
            context,
            "The corrected confidences explain held-out outcomes less well than the original ones: "
            "either the rate is off, or this head's confidence never sank to it. "
            "Try --method temperature with the same --flip-rate.",
        )
    return corrected, _Check(int(top.sum()), before, after)
