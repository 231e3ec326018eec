"""Trains an ensemble by cross-fitting. Each member holds out one fold to select its checkpoint."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median_low

import numpy as np
import torch

from decisiontool.events import Event, Forecast, OnEvent, Progress
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.paths import checkpoint_folder, fold_folder
from decisiontool.learning.resources import Resources
from decisiontool.learning.rows import Rows, Split
from decisiontool.learning.torch_scorer import make_torch_predictor
from decisiontool.learning.trainer import eta, loop
from decisiontool.learning.trainer.fit_types import CheckpointScore, FitResult, FitSettings
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.calibration import calibrate_temperature
from decisiontool.learning.wrappers.ensemble import EnsembleHead
from decisiontool.stats import bootstrap
from decisiontool.stats.outcome_likelihood import log_likelihoods
from decisiontool_runtime.arrays import Ints
from decisiontool_runtime.heads.predictor import NO_FOLD
from decisiontool_runtime.heads.wrapper_settings import EnsembleSettings


def fit_ensemble(
    rows: Rows, fold: Ints, settings: FitSettings, folder: Path, on_event: OnEvent, *, steps: int
) -> FitResult:
    """Train one member for each fold, and leave the calibrated ensemble as a checkpoint.

    `fold` holds each field's fold. The ensemble's single temperature is fitted on out-of-fold
    logits: each row is answered by the member that wasn't trained on it.
    """
    count, results, checkpoints = settings.train.folds, [], []
    for number in range(count):
        listener = _relay_events(on_event, number, count)
        member, member_folder = replace(settings, member=number), fold_folder(folder, number)
        results.append(fit_member(rows, fold, member, member_folder, listener, steps=steps))
        checkpoints.append(checkpoint_folder(member_folder, results[-1].selected_step))

    resources = Resources(settings.cache, listener, settings.media)
    members = [storage.load_head(checkpoint, resources) for checkpoint in checkpoints]
    ensemble = EnsembleHead(EnsembleSettings(members=count), resources, members)
    scored, predictor = fold != NO_FOLD, make_torch_predictor(ensemble)
    if not predictor.reads_all(rows.records):
        fits = predictor.fits(rows.records)
        scored &= ~np.repeat([fit.deferred for fit in fits], rows.layout.counts)
    held_out = rows.keep(torch.from_numpy(scored))
    logits = predictor.predict(held_out.records, fold[scored]).logits
    observed = held_out.feedback.observed()
    head = calibrate_temperature(ensemble, logits, observed, on_event, settings.channel)
    fold_steps = [result.selected_step for result in results]
    step, temperature = median_low(fold_steps), head.settings.temperature
    # An interrupted attempt may already have saved this checkpoint.
    storage.save_head(head, checkpoint_folder(folder, step))

    start = loop.match_output_mode(loop.load_starting_head(settings, resources), held_out)
    before = log_likelihoods(predict_logits(start, held_out.records), observed, settings.channel)
    after = log_likelihoods(logits / temperature, observed, settings.channel)
    return replace(
        results[0],
        selected_step=step,
        checkpoints=list(map(_average, zip(*(r.checkpoints for r in results), strict=True))),
        criterion=float(np.average(after, weights=observed.weight)),
        start_criterion=float(np.average(before, weights=observed.weight)),
        gain=bootstrap.estimate_mean(after - before, observed.weight, held_out.number_units()),
        counts=dict(sum((Counter(result.counts) for result in results), Counter[str]())),
        temperature=temperature,
        fold_steps=fold_steps,
    )


def fit_member(
    rows: Rows, fold: Ints, settings: FitSettings, folder: Path, on_event: OnEvent, *, steps: int
) -> FitResult:
    """Train the member that holds out fold `settings.member`, unless it has already finished."""
    assert settings.member is not None
    held_out = torch.from_numpy(fold == settings.member)
    seed = np.random.SeedSequence([settings.train.seed, settings.member]).generate_state(1)[0]
    split = Split(rows.keep(~held_out), rows.keep(held_out))
    return loop.fit(split, settings.with_train(seed=int(seed)), folder, on_event, steps=steps)


def _relay_events(on_event: OnEvent, number: int, count: int) -> OnEvent:
    """Return a listener that reports member `number` as part of the ensemble's progress.

    Notes and warnings are the same for every member, so only the first member's are passed on.
    """

    def listener(event: Event) -> None:
        if isinstance(event, Progress) and event.task == "Training":
            done, detail = number * event.total + event.done, f"fold {number + 1} of {count}"
            on_event(Progress(event.task, done, count * event.total, detail))
        elif isinstance(event, Forecast) and not number:
            seconds = event.seconds * count
            text = f"Estimated time: about {eta.format_duration(seconds)} for {count} folds."
            on_event(Forecast(text, seconds))
        elif isinstance(event, Progress) or not number:
            on_event(event)

    return listener


def _average(points: Sequence[CheckpointScore]) -> CheckpointScore:
    return CheckpointScore(
        step=points[0].step,
        loss=fmean(point.loss for point in points),
        diagnostics={k: fmean(p.diagnostics[k] for p in points) for k in points[0].diagnostics},
        criterion=fmean(point.criterion for point in points),
    )
