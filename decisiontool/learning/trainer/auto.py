"""The gradient training that the learner `auto` does where a frozen encoder isn't enough.

The learner `auto`: stack simple models on the starting head, and calibrate them out of fold.

`decisiontool.stacking` holds the method. This module gives it what only heads can: embeddings, the
starting head's logits, and gradient training where a frozen encoder isn't enough.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import Tensor

from decisiontool import flip_spec
from decisiontool.errors import InputError, format_count
from decisiontool.events import Caution, Note, OnEvent, Progress
from decisiontool.learning.head import AnyHead, Resources, check_support
from decisiontool.learning.inference import get_device, predict_logits
from decisiontool.learning.learner import Batch, Learner, Loss, feedback_log_likelihood
from decisiontool.learning.paths import checkpoint_folder, fold_folder
from decisiontool.learning.predictor import mask_within_window
from decisiontool.learning.rows import Rows
from decisiontool.learning.torch_predictor import TorchPredictor
from decisiontool.learning.trainer import cross_fitting, distributed, loop, schedule
from decisiontool.learning.trainer.checkpoint_selection import CheckpointScore
from decisiontool.learning.trainer.loop import FitResult, FitSettings
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.calibration import strip_calibration
from decisiontool.learning.wrappers.stacked import (
    StackedHead,
    StackedSettings,
    adapt_for_base_head,
    embed_records,
    strip_side_inputs,
)
from decisiontool.stacking import scoring
from decisiontool.stacking.arrays import Matrix
from decisiontool.stacking.bundle import StackBundle
from decisiontool.stacking.dataset import StackDataset
from decisiontool.stacking.examples import FeedbackArrays
from decisiontool.stacking.training import StackingResult, estimate_flips, fit_stacks
from decisiontool.stats.outcome_likelihood import FlipRates
from decisiontool.stats.scores import Flags, Floats, Ints


@dataclass(frozen=True)
class FoldEnsembleTrainer:
    """An ensemble that is trained by gradient on some of the rows, with the stack's own folds."""

    all_rows: Rows
    fold: Ints
    row_mask: Flags
    settings: FitSettings
    folder: Path

    @property
    def rows(self) -> Rows:
        return self.all_rows.keep(torch.from_numpy(self.row_mask))

    @property
    def can_train(self) -> bool:
        """Each member needs rows in its own fold, to choose its checkpoint."""
        count = self.settings.profile.config.train.folds
        return set(range(count)) <= set(self.fold[self.row_mask].tolist())

    @property
    def steps(self) -> int:
        records = len(np.unique(self.all_rows.layout.records[self.row_mask & (self.fold != 0)]))
        return schedule.step_budget(records, self.settings.profile.config.train)

    def fit(self, resources: Resources) -> AnyHead:
        given = (self.settings, self.folder, resources.on_event)
        fitted = cross_fitting.fit_ensemble(
            self.rows, self.fold[self.row_mask], *given, steps=self.steps
        )
        return storage.load_head(checkpoint_folder(self.folder, fitted.selected_step), resources)

    def fit_member(self, number: int, resources: Resources) -> AnyHead:
        given = (self.settings, self.folder, resources.on_event)
        fitted = cross_fitting.fit_member(
            self.rows, self.fold[self.row_mask], number, *given, steps=self.steps
        )
        own = fold_folder(self.folder, number)
        return storage.load_head(checkpoint_folder(own, fitted.selected_step), resources)


def make_tuning_settings(settings: FitSettings) -> FitSettings:
    """The settings of the tuning profile, with this run's seed and folds."""
    assert settings.tuning is not None
    own, recipe = settings.profile.config.train, settings.tuning.config
    train = recipe.train.model_copy(update={"seed": own.seed, "folds": own.folds})
    profile = replace(settings.tuning, config=recipe.model_copy(update={"train": train}))
    return replace(settings, profile=profile, parent=None)


def is_tuning_worthwhile(
    tuning: FoldEnsembleTrainer,
    stacks: StackingResult,
    feedback: FeedbackArrays,
    resources: Resources,
) -> bool:
    """Tune one member, and see whether it improves the stack on the fold that it left out."""
    if not tuning.can_train:
        return False
    count = tuning.settings.profile.config.train.folds
    resources.on_event(
        Note("The frozen encoder explains these outcomes poorly, so tuning is tried.")
    )
    # The last fold is the newest, where rows have times.
    held = stacks.out_of_fold & tuning.row_mask & (tuning.fold == count - 1)
    records = tuning.all_rows.keep(torch.from_numpy(held)).records
    tuned = predict_logits(tuning.fit_member(count - 1, resources), records)
    pays = scoring.is_average_better(
        stacks.logits[held, : tuned.shape[1]], tuned, feedback.take(held)
    )
    verdict = "pays, so every fold is tuned" if pays else "doesn't pay, so the encoder stays frozen"
    resources.on_event(Note(f"On held-out outcomes, tuning {verdict}."))
    return pays


class AutoLearner(Learner):
    """Its loss is the likelihood of the outcomes, for whatever it has to train by gradient."""

    denoises = True
    separately = True

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        return Loss(
            -batch.mean(feedback_log_likelihood(log_probabilities, batch.feedback, self.channel))
        )


@dataclass(frozen=True)
class StackPlan:
    """What a stack needs beyond `Rows`, whose outcome is NaN here for a pending row.

    Each array has one entry for each field, as in `stacking.examples.Feedback`.
    """

    fold: Ints
    unit: Ints
    suggestion: Ints
    propensity: Floats
    timed: bool


def fit_stacked_head(
    rows: Rows, plan: StackPlan, settings: FitSettings, folder: Path, on_event: OnEvent
) -> FitResult:
    """As `loop.fit`. It leaves a calibrated head as the checkpoint of step 1."""
    train = settings.profile.config.train
    resources = Resources(settings.cache, on_event, settings.media)
    set_seed(train.seed)
    start = loop.match_output_mode(_starting_head(settings, resources), rows)
    rows, plan = _readable(start, rows, plan)
    feedback = _feedback(rows, plan)
    dataset = StackDataset.from_records(
        rows.records, embed_records(start, strip_side_inputs(rows.records)), feedback
    )
    # An earlier run may have learned from the structured fields, so it still gets them.
    hide = dataset.has_question if settings.parent is None else None
    plain = replace(rows, records=adapt_for_base_head(start, rows.records, hide))
    start_logits = predict_logits(start, plain.records)

    noise = None
    if train.flip_rate == flip_spec.AUTO:
        noise = estimate_flips(dataset, start_logits, plan.propensity)
        settings = replace(settings, channel=noise.flip_rates if noise else FlipRates())

    def stack(base: Matrix) -> StackingResult:
        def on_progress(done: int, total: int) -> None:
            on_event(Progress("Training", done, total))

        return fit_stacks(dataset, base, settings.channel, train.folds, plan.timed, on_progress)

    inner, encoder, base = start, None, start_logits
    wanted = feedback.answered & ~(dataset.stacked & _has_frozen_encoder(start, plain))
    ensemble = FoldEnsembleTrainer(plain, plan.fold, wanted, settings, folder / "fold-base")
    if ensemble.can_train:
        inner = ensemble.fit(resources)
        base = TorchPredictor(inner).predict(plain.records, plan.fold).logits
    else:
        _check_untrained(dataset, on_event)
    stacks = stack(base)
    untrained = inner is start and settings.parent is None
    if settings.tuning is not None and untrained and stacks.needs_fine_tuning:
        tuning = FoldEnsembleTrainer(
            plain,
            plan.fold,
            feedback.answered,
            make_tuning_settings(settings),
            folder / "fold-tuned",
        )
        if is_tuning_worthwhile(tuning, stacks, feedback, resources):
            inner, encoder = tuning.fit(resources), start
            stacks = stack(TorchPredictor(inner).predict(plain.records, plan.fold).logits)

    bundle = StackBundle.from_stacks(dataset.featurizer, stacks.questions, stacks.stacks)
    described = StackedSettings(
        inner_has_folds=inner is not start,
        inner_reads_fields=hide is None,
        has_encoder=encoder is not None,
    )
    head = StackedHead(described, resources, inner, bundle, encoder)
    storage.replace_head(head, checkpoint_folder(folder, 1))
    score = scoring.score_stacks(stacks, start_logits, feedback, settings.channel)
    return FitResult(
        steps=1,
        selected_step=1,
        checkpoints=[CheckpointScore(step=1, loss=-score.criterion, criterion=score.criterion)],
        criterion=score.criterion,
        start_criterion=score.start_criterion,
        gain=score.gain,
        rows_trained=len(rows),
        records_trained=len(rows.records),
        counts={},
        temperature=1.0,  # The stack's weights already hold its temperature.
        device=get_device().type,
        processes=distributed.world_size(),
        facts={
            **vars(settings.channel),
            "noise": noise and asdict(noise),
            "baseline": score.comparison and asdict(score.comparison),
            "stack_weights": stacks.weights,
            "tuned": encoder is not None,
        },
    )


def _check_untrained(dataset: StackDataset, on_event: OnEvent) -> None:
    """Say so if some questions get neither a stack nor gradient training."""
    why = "its options seldom recur or it is seldom asked, and not every fold has an outcome for it"
    if not dataset.questions:
        raise InputError(f"No question of this log can be trained, since {why}. Log more outcomes.")
    if left := int((~dataset.stacked).sum()):
        on_event(
            Caution(
                f"The question of {format_count(left, 'row')} stays untrained, since {why}.",
                "untrained_question",
            )
        )


def _starting_head(settings: FitSettings, resources: Resources) -> AnyHead:
    """All of the parent, where gradient training would take one member of an ensemble."""
    if settings.parent is None:
        return loop.load_starting_head(settings, resources)
    return strip_calibration(storage.load_head(settings.parent, resources))


def _readable(head: AnyHead, rows: Rows, plan: StackPlan) -> tuple[Rows, StackPlan]:
    records = strip_side_inputs(rows.records)
    check_support(head, records)
    kept = np.repeat(mask_within_window(TorchPredictor(head), records), rows.layout.counts)
    if kept.all():
        return rows, plan
    columns = (plan.fold, plan.unit, plan.suggestion, plan.propensity)
    fold, unit, suggestion, propensity = (column[kept] for column in columns)
    return rows.keep(torch.from_numpy(kept)), StackPlan(
        fold, unit, suggestion, propensity, plan.timed
    )


def _feedback(rows: Rows, plan: StackPlan) -> FeedbackArrays:
    logged = rows.feedback
    sizes = np.array([len(field.options) for record in rows.records for field in record.fields])
    return FeedbackArrays(
        offered=np.arange(sizes.max()) < sizes[:, None],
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
