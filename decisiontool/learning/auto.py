"""The learner `auto`: stack simple models on the starting head, and calibrate them out of fold.

`decisiontool.stacking` holds the method. This module gives it what only heads can: embeddings, the
starting head's logits, and gradient training where a frozen encoder isn't enough.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import Tensor

from decisiontool import flips
from decisiontool.events import Note, OnEvent, Progress
from decisiontool.learning import folds, loop, schedule, storage, team
from decisiontool.learning.calibration import uncalibrated
from decisiontool.learning.head import AnyHead, Resources, check_support
from decisiontool.learning.inference import device, predict, within_window
from decisiontool.learning.learner import Batch, Learner, Loss, outcome_log_likelihood, pick
from decisiontool.learning.loop import FitSettings, Fitted
from decisiontool.learning.paths import checkpoint_folder, fold_folder
from decisiontool.learning.rows import NO_CORRECTION, Rows
from decisiontool.learning.selection import Checkpoint
from decisiontool.learning.stacked import Stacked, StackedSettings, embeddings_of, states_only
from decisiontool.stacking import scoring
from decisiontool.stacking.arrays import Matrix
from decisiontool.stacking.bundle import Bundle
from decisiontool.stacking.dataset import Dataset
from decisiontool.stacking.examples import Feedback
from decisiontool.stacking.training import Stacks, estimate_flips, fit_stacks
from decisiontool.stats.outcomes import Channel
from decisiontool.stats.scores import Flags, Floats, Ints


class Auto(Learner):
    """Its loss is the likelihood of the outcomes, for whatever it has to train by gradient."""

    denoises = True
    separately = True

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        feedback = batch.feedback
        by_outcome = outcome_log_likelihood(log_probabilities, feedback, self.channel)
        by_label = pick(log_probabilities, feedback.correction.clamp(min=0))
        return Loss(-batch.mean(by_outcome.where(feedback.correction == NO_CORRECTION, by_label)))


@dataclass(frozen=True)
class Plan:
    """What a stack needs beyond `Rows`, whose outcome is NaN here for a pending row.

    Each array has one entry for each field, as in `stacking.examples.Feedback`.
    """

    fold: Ints
    unit: Ints
    suggestion: Ints
    propensity: Floats
    timed: bool


def fit(rows: Rows, plan: Plan, settings: FitSettings, folder: Path, on_event: OnEvent) -> Fitted:
    """As `loop.fit`. It leaves a calibrated head as the checkpoint of step 1."""
    train, resources = (
        settings.profile.recipe.train,
        Resources(settings.cache, on_event, settings.media),
    )
    set_seed(train.seed)
    start = loop.as_asked(_starting_head(settings, resources), rows)
    rows, plan = _readable(start, rows, plan)
    plain = replace(rows, records=states_only(rows.records))
    start_logits = predict(start, plain.records)
    feedback = _feedback(rows, plan, start_logits > -np.inf)
    dataset = Dataset.of(rows.records, embeddings_of(start, plain.records), feedback)
    if not dataset.questions:
        plain = rows  # With no stack to read the structured fields, the head reads them as text.

    noise = None
    if train.flip_rate == flips.AUTO:
        noise = estimate_flips(dataset, start_logits, plan.propensity)
        settings = replace(settings, channel=noise.channel if noise else Channel())

    def stack(base: Matrix) -> Stacks:
        def on_progress(done: int, total: int) -> None:
            on_event(Progress("Training", done, total))

        return fit_stacks(dataset, base, settings.channel, train.folds, plan.timed, on_progress)

    inner, encoder, base = start, None, start_logits
    wanted = feedback.answered & ~(dataset.stacked & _has_frozen_encoder(start, plain))
    if set(range(train.folds)) <= set(plan.fold[wanted].tolist()):
        inner = _Gradient(plain, plan.fold, wanted, settings, folder / "fold-base").fit(resources)
        base = folds.out_of_fold(inner, plain.records, plan.fold).logits
    stacks = stack(base)
    if settings.tuning is not None and inner is start and stacks.encoder_falls_short:
        tuning = _Gradient(
            plain, plan.fold, feedback.answered, _tuning(settings), folder / "fold-tuned"
        )
        if _tuning_pays(tuning, stacks, feedback, resources):
            inner, encoder = tuning.fit(resources), start
            stacks = stack(folds.out_of_fold(inner, plain.records, plan.fold).logits)

    bundle = Bundle.of(dataset.featurizer, stacks.questions, stacks.stacks)
    described = StackedSettings(inner_has_folds=inner is not start, has_encoder=encoder is not None)
    head = Stacked(described, resources, inner, bundle, encoder)
    storage.replace(head, checkpoint_folder(folder, 1))
    score = scoring.score(stacks, start_logits, feedback, settings.channel)
    return Fitted(
        steps=1,
        selected_step=1,
        checkpoints=[Checkpoint(step=1, loss=-score.criterion, criterion=score.criterion)],
        criterion=score.criterion,
        start_criterion=score.start_criterion,
        gain=score.gain,
        rows_trained=len(rows),
        records_trained=len(rows.records),
        counts={},
        temperature=1.0,  # The stack's weights already hold its temperature.
        device=device().type,
        processes=team.size(),
        facts={
            **vars(settings.channel),
            "noise": noise and asdict(noise),
            "baseline": score.comparison and asdict(score.comparison),
            "stack_weights": stacks.weights,
            "tuned": encoder is not None,
        },
    )


def _starting_head(settings: FitSettings, resources: Resources) -> AnyHead:
    """All of the parent, where gradient training would take one member of an ensemble."""
    if settings.parent is None:
        return loop.starting_head(settings, resources)
    return uncalibrated(storage.load(settings.parent, resources))


def _readable(head: AnyHead, rows: Rows, plan: Plan) -> tuple[Rows, Plan]:
    records = states_only(rows.records)
    check_support(head, records)
    kept = np.repeat(within_window(head, records), rows.layout.counts)
    if kept.all():
        return rows, plan
    columns = (plan.fold, plan.unit, plan.suggestion, plan.propensity)
    fold, unit, suggestion, propensity = (column[kept] for column in columns)
    return rows.keep(torch.from_numpy(kept)), Plan(fold, unit, suggestion, propensity, plan.timed)


def _feedback(rows: Rows, plan: Plan, offered: Flags) -> Feedback:
    logged = rows.feedback
    return Feedback(
        offered=offered,
        action=logged.action.numpy(),
        outcome=logged.outcome.numpy(),
        correction=logged.correction.numpy(),
        suggestion=plan.suggestion,
        weight=logged.weight.numpy(),
        fold=plan.fold,
        unit=plan.unit,
    )


def _has_frozen_encoder(head: AnyHead, rows: Rows) -> Flags:
    """For each field, whether its head holds nothing that the embeddings don't give the stack."""
    frozen = {
        id(field)
        for part, records in head.parts(rows.records)
        if part.name == "encoder" and part.settings.lora is None
        for record in records
        for field in record.fields
    }
    return np.array([id(field) in frozen for record in rows.records for field in record.fields])


@dataclass(frozen=True)
class _Gradient:
    """An ensemble that is trained by gradient on some of the rows, with the stack's own folds."""

    every: Rows
    fold: Ints
    wanted: Flags
    settings: FitSettings
    folder: Path

    @property
    def rows(self) -> Rows:
        return self.every.keep(torch.from_numpy(self.wanted))

    @property
    def steps(self) -> int:
        records = len(np.unique(self.every.layout.records[self.wanted & (self.fold != 0)]))
        return schedule.step_budget(records, self.settings.profile.recipe.train)

    def fit(self, resources: Resources) -> AnyHead:
        given = (self.settings, self.folder, resources.on_event)
        fitted = folds.fit(self.rows, self.fold[self.wanted], *given, steps=self.steps)
        return storage.load(checkpoint_folder(self.folder, fitted.selected_step), resources)

    def fit_member(self, number: int, resources: Resources) -> AnyHead:
        given = (self.settings, self.folder, resources.on_event)
        fitted = folds.fit_member(
            self.rows, self.fold[self.wanted], number, *given, steps=self.steps
        )
        own = fold_folder(self.folder, number)
        return storage.load(checkpoint_folder(own, fitted.selected_step), resources)


def _tuning(settings: FitSettings) -> FitSettings:
    """The settings of the tuning profile, with this run's seed and folds."""
    assert settings.tuning is not None
    own, recipe = settings.profile.recipe.train, settings.tuning.recipe
    train = recipe.train.model_copy(update={"seed": own.seed, "folds": own.folds})
    profile = replace(settings.tuning, recipe=recipe.model_copy(update={"train": train}))
    return replace(settings, profile=profile, parent=None)


def _tuning_pays(
    tuning: _Gradient, stacks: Stacks, feedback: Feedback, resources: Resources
) -> bool:
    """Tune one member, and see whether it improves the stack on the fold that it left out."""
    count = tuning.settings.profile.recipe.train.folds
    if not set(range(count)) <= set(tuning.fold[tuning.wanted].tolist()):
        return False
    resources.on_event(
        Note("The frozen encoder explains these outcomes poorly, so tuning is tried.")
    )
    # The last fold is the newest, where rows have times.
    held = stacks.judged & tuning.wanted & (tuning.fold == count - 1)
    records = tuning.every.keep(torch.from_numpy(held)).records
    tuned = predict(tuning.fit_member(count - 1, resources), records)
    pays = scoring.improves(stacks.logits[held, : tuned.shape[1]], tuned, feedback.take(held))
    verdict = "pays, so every fold is tuned" if pays else "doesn't pay, so the encoder stays frozen"
    resources.on_event(Note(f"On held-out outcomes, tuning {verdict}."))
    return pays
