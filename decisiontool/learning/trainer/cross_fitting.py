"""Cross-fitting: one head for each fold, trained on the others and chosen on its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median_low

import numpy as np
import torch

from decisiontool.events import Event, Forecast, OnEvent, Progress
from decisiontool.learning.head import Resources
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.paths import checkpoint_folder, fold_folder
from decisiontool.learning.predictor import NO_FOLD
from decisiontool.learning.rows import Rows, Split
from decisiontool.learning.torch_predictor import TorchPredictor
from decisiontool.learning.trainer import eta, loop
from decisiontool.learning.trainer.checkpoint_selection import CheckpointScore
from decisiontool.learning.trainer.loop import FitResult, FitSettings
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.calibration import calibrate_temperature
from decisiontool.learning.wrappers.ensemble import EnsembleHead, EnsembleSettings
from decisiontool.stats import bootstrap
from decisiontool.stats.outcome_likelihood import log_likelihoods
from decisiontool.stats.scores import Ints


def fit_ensemble(
    rows: Rows, fold: Ints, settings: FitSettings, folder: Path, on_event: OnEvent, *, steps: int
) -> FitResult:
    """As `loop.fit`, given each field's `fold`. It leaves an ensemble at one temperature, which is
    fitted on every row as answered by the member that didn't train on it."""
    count = settings.profile.config.train.folds
    fitted = []
    for number in range(count):
        listener = _as_part(on_event, number, count)
        fitted.append(fit_member(rows, fold, number, settings, folder, listener, steps=steps))

    resources = Resources(settings.cache, _as_part(on_event, count - 1, count), settings.media)
    members = [
        storage.load_head(
            checkpoint_folder(fold_folder(folder, number), each.selected_step), resources
        )
        for number, each in enumerate(fitted)
    ]
    ensemble = EnsembleHead(EnsembleSettings(members=count), resources, members)
    judged, predictor = fold != NO_FOLD, TorchPredictor(ensemble)
    if not predictor.reads_all(rows.records):
        fits = predictor.fits(rows.records)
        judged &= ~np.repeat([each.deferred for each in fits], rows.layout.counts)
    held = rows.keep(torch.from_numpy(judged))
    logits = predictor.predict(held.records, fold[judged]).logits
    observed = held.feedback.observed()
    head = calibrate_temperature(ensemble, logits, observed, on_event, settings.channel)
    step = median_low(each.selected_step for each in fitted)
    storage.replace_head(
        head, checkpoint_folder(folder, step)
    )  # An interrupted try may have left one.

    start = predict_logits(
        loop.match_output_mode(loop.load_starting_head(settings, resources), held), held.records
    )
    before, after = (
        log_likelihoods(each, observed, settings.channel)
        for each in (start, logits / head.settings.temperature)
    )
    return replace(
        fitted[0],
        selected_step=step,
        checkpoints=list(map(_pooled, zip(*(each.checkpoints for each in fitted), strict=True))),
        criterion=float(np.average(after, weights=observed.weight)),
        start_criterion=float(np.average(before, weights=observed.weight)),
        gain=bootstrap.estimate_mean(after - before, observed.weight, held.layout.records),
        counts=dict(sum((Counter(each.counts) for each in fitted), Counter[str]())),
        temperature=head.settings.temperature,
        fold_steps=[each.selected_step for each in fitted],
    )


def fit_member(
    rows: Rows,
    fold: Ints,
    number: int,
    settings: FitSettings,
    folder: Path,
    on_event: OnEvent,
    *,
    steps: int,
) -> FitResult:
    """Train the member that leaves out fold `number`. One that has finished isn't trained again."""
    own = torch.from_numpy(fold == number)
    split, member = Split(rows.keep(~own), rows.keep(own)), _for_member(settings, number)
    return loop.fit(split, member, fold_folder(folder, number), on_event, steps=steps)


def _for_member(settings: FitSettings, number: int) -> FitSettings:
    recipe = settings.profile.config
    seed = int(np.random.SeedSequence([recipe.train.seed, number]).generate_state(1)[0])
    recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update={"seed": seed})})
    return replace(settings, profile=replace(settings.profile, config=recipe), member=number)


def _as_part(on_event: OnEvent, number: int, count: int) -> OnEvent:
    """Progress goes on from fold to fold, and what each would say alike is said once."""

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


def _pooled(points: Sequence[CheckpointScore]) -> CheckpointScore:
    return CheckpointScore(
        step=points[0].step,
        loss=fmean(point.loss for point in points),
        diagnostics={k: fmean(p.diagnostics[k] for p in points) for k in points[0].diagnostics},
        criterion=fmean(point.criterion for point in points),
    )
