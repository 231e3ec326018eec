"""Implements the learner `auto`, which stacks simple models on the starting head.

`decisiontool.stacking` holds the method. This module supplies the parts that need a head:
embeddings, the starting head's logits, and gradient training where a frozen encoder isn't enough.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import Tensor

from decisiontool import flip_spec
from decisiontool.errors import InputError, format_count
from decisiontool.events import Caution, Note, OnEvent, Progress
from decisiontool.learning.head import AnyHead
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.learner import Batch, Learner, Loss, feedback_log_likelihood
from decisiontool.learning.paths import checkpoint_folder, fold_folder
from decisiontool.learning.resources import Resources
from decisiontool.learning.rows import Rows
from decisiontool.learning.torch_predictor import TorchPredictor
from decisiontool.learning.trainer import cross_fitting, loop, schedule
from decisiontool.learning.trainer.loop import FitResult, FitSettings
from decisiontool.learning.trainer.resume import CheckpointScore
from decisiontool.learning.wrappers import storage
from decisiontool.learning.wrappers.stacked import (
    StackedHead,
    StackedSettings,
    adapt_for_base_head,
    embed_records,
    strip_side_inputs,
)
from decisiontool.stacking import scoring
from decisiontool.stacking.baseline import OutcomeSupport
from decisiontool.stacking.clusters import fit_clusters
from decisiontool.stacking.dataset import StackDataset
from decisiontool.stacking.examples import FeedbackArrays
from decisiontool.stacking.training import StackingResult, build_bundle, estimate_flips, fit_stacks
from decisiontool.stats.outcome_likelihood import FlipRates
from decisiontool_runtime.arrays import Flags, Floats, Ints, Matrix, RowArrays


@dataclass(frozen=True)
class FoldEnsembleTrainer:
    """Trains an ensemble by gradient on the rows in `row_mask`, with the stack's folds."""

    rows: Rows
    fold: Ints
    row_mask: Flags
    settings: FitSettings
    folder: Path

    @property
    def can_train(self) -> bool:
        """Whether every fold has rows, which its member needs to select a checkpoint."""
        return set(range(self.settings.train.folds)) <= set(self.fold[self.row_mask].tolist())

    def fit(self, resources: Resources) -> AnyHead:
        return self._run(cross_fitting.fit_ensemble, self.folder, resources)

    def fit_member(self, number: int, resources: Resources) -> AnyHead:
        """Train only the member that holds out this fold. A later `fit` reuses its work."""
        member = replace(self, settings=replace(self.settings, member=number))
        return member._run(cross_fitting.fit_member, fold_folder(self.folder, number), resources)

    def _run(self, fit: Callable[..., FitResult], folder: Path, resources: Resources) -> AnyHead:
        rows, fold = self.rows.keep(torch.from_numpy(self.row_mask)), self.fold[self.row_mask]
        records = len(np.unique(rows.layout.records[fold != 0]))
        steps = schedule.step_budget(records, self.settings.train)
        result = fit(rows, fold, self.settings, folder, resources.on_event, steps=steps)
        return storage.load_head(checkpoint_folder(folder, result.selected_step), resources)


def is_tuning_worthwhile(
    tuning: FoldEnsembleTrainer,
    stacks: StackingResult,
    feedback: FeedbackArrays,
    resources: Resources,
) -> bool:
    """Fine-tune one member, and return whether it improves the stack on its held-out fold."""
    if not tuning.can_train:
        return False
    last = tuning.settings.train.folds - 1
    resources.on_event(Note("The frozen encoder fits these outcomes poorly, so tuning is tried."))
    # If the rows have timestamps, the last fold holds the newest rows.
    held = stacks.out_of_fold & tuning.row_mask & (tuning.fold == last)
    records = tuning.rows.keep(torch.from_numpy(held)).records
    tuned = predict_logits(tuning.fit_member(last, resources), records)
    stacked = stacks.logits[held, : tuned.shape[1]]
    helps = scoring.is_average_better(stacked, tuned, feedback.take(held))
    verdict = "helps, so every fold is tuned" if helps else "doesn't help, so it isn't used"
    resources.on_event(Note(f"On held-out outcomes, tuning {verdict}."))
    return helps


class AutoLearner(Learner):
    """The negative log-likelihood of the feedback, for the parts that `auto` trains by gradient."""

    denoises = True
    separately = True

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        likelihoods = feedback_log_likelihood(log_probabilities, batch.feedback, self.channel)
        return Loss(-batch.mean(likelihoods))


@dataclass(frozen=True)
class StackPlan(RowArrays):
    """The inputs that a stack needs beyond `Rows`, in which a pending row's outcome is NaN.

    Each array has one entry for each field, as in `FeedbackArrays`.
    """

    fold: Ints
    unit: Ints
    suggestion: Ints
    propensity: Floats
    timed: bool
    guessed: Flags
    """Whether the row's outcome is a guess. The head learns from guesses, but scores omit them."""
    support: OutcomeSupport


def fit_stacked_head(
    rows: Rows, plan: StackPlan, settings: FitSettings, folder: Path, on_event: OnEvent
) -> FitResult:
    """Fit a calibrated `StackedHead`, and leave it in `folder` as the checkpoint of step 1."""
    train = settings.train
    resources = Resources(settings.cache, on_event, settings.media)
    set_seed(train.seed)
    start = loop.load_starting_head(replace(settings, member=None), resources)
    start = loop.match_output_mode(start, rows)
    readable = loop.mask_readable(start, strip_side_inputs(rows.records))
    rows, plan = rows.keep(torch.from_numpy(readable)), plan.take(readable)
    feedback = _collect_feedback(rows, plan)
    embeddings = embed_records(start, strip_side_inputs(rows.records))
    dataset = StackDataset.from_records(rows.records, embeddings, feedback)
    # An earlier run may have learned from the structured fields, so it still gets them.
    is_stacked = dataset.has_question if settings.parent is None else None
    plain = replace(rows, records=adapt_for_base_head(start, rows.records, is_stacked))
    start_logits = predict_logits(start, plain.records)

    noise = None
    if train.flip_rate == flip_spec.AUTO:
        if not plan.guessed.any():  # Neither guesses nor failures alone can show a flip rate.
            noise = estimate_flips(dataset, start_logits, plan.propensity)
        settings = replace(settings, channel=noise.flip_rates if noise else FlipRates())

    def fit_stack(base: Matrix) -> StackingResult:
        def on_progress(done: int, total: int) -> None:
            on_event(Progress("Training", done, total))

        return fit_stacks(dataset, base, settings.channel, train.folds, plan.timed, on_progress)

    # Gradient training is only for the rows that a stack on frozen embeddings can't cover.
    inner, encoder, base = start, None, start_logits
    by_gradient = feedback.answered & ~(dataset.stacked & _mask_frozen_encoder(start, plain))
    ensemble = FoldEnsembleTrainer(plain, plan.fold, by_gradient, settings, folder / "fold-base")
    if ensemble.can_train:
        inner = ensemble.fit(resources)
        base = TorchPredictor(inner).predict(plain.records, plan.fold).logits
    else:
        _check_untrained(dataset, on_event)
    stacks = fit_stack(base)
    untrained = inner is start and settings.parent is None
    if settings.tuning is not None and untrained and stacks.needs_fine_tuning:
        tuned = replace(settings, profile=settings.tuning)
        tuned = tuned.with_train(seed=train.seed, folds=train.folds)
        tuning = FoldEnsembleTrainer(
            plain, plan.fold, feedback.answered, tuned, folder / "fold-tuned"
        )
        if is_tuning_worthwhile(tuning, stacks, feedback, resources):
            inner, encoder = tuning.fit(resources), start
            stacks = fit_stack(TorchPredictor(inner).predict(plain.records, plan.fold).logits)

    first_fields = np.unique(dataset.record_index, return_index=True)[1]
    clusters = fit_clusters(rows.records, dataset.features, plan.fold[first_fields])
    bundle = build_bundle(dataset.featurizer, stacks, clusters)
    head_settings = StackedSettings(
        inner_has_folds=inner is not start,
        inner_reads_fields=is_stacked is None,
        has_encoder=encoder is not None,
    )
    head = StackedHead(head_settings, resources, inner, bundle, encoder)
    storage.replace_head(head, checkpoint_folder(folder, 1))
    reported = replace(feedback, outcome=np.where(plan.guessed, np.nan, feedback.outcome))
    score = scoring.score_stacks(stacks, start_logits, reported, settings.channel, plan.support)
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
        facts={
            **asdict(settings.channel),
            "noise": noise and asdict(noise),
            "baseline": score.comparison and asdict(score.comparison),
            "stack_weights": stacks.weights,
            "tuned": encoder is not None,
        },
    )


def _check_untrained(dataset: StackDataset, on_event: OnEvent) -> None:
    """Warn if some questions get neither a stack nor gradient training, and raise if all do."""
    reason = (
        "A stack needs a question that is asked often with recurring options, and gradient "
        "training needs an outcome in every fold. Log more outcomes."
    )
    if not dataset.questions:
        raise InputError(f"No question of this log can be trained. {reason}")
    if count := int((~dataset.stacked).sum()):
        warning = f"The question of {format_count(count, 'row')} stays untrained. {reason}"
        on_event(Caution(warning, "untrained_question"))


def _collect_feedback(rows: Rows, plan: StackPlan) -> FeedbackArrays:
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


def _mask_frozen_encoder(head: AnyHead, rows: Rows) -> Flags:
    """Mark the fields that a frozen encoder answers. The stack already has its embeddings."""
    frozen = {
        id(field)
        for part, records in head.parts(rows.records)
        if part.name == "encoder" and part.settings.lora is None
        for record in records
        for field in record.fields
    }
    return np.array([id(field) in frozen for record in rows.records for field in record.fields])
