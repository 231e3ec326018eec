"""Implements the learner `auto`, which stacks simple models on the starting head.

`decisiontool.stacking` holds the method. This module supplies the parts that need a head:
embeddings, the starting head's logits, and gradient training where a frozen encoder isn't enough.
Only gradient training imports torch.
"""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from decisiontool import flip_spec
from decisiontool.errors import InputError, format_count
from decisiontool.events import Caution, Note, OnEvent, Progress
from decisiontool.learning import head_files, scorers
from decisiontool.learning.paths import checkpoint_folder
from decisiontool.learning.resources import Resources, mask_within_window
from decisiontool.learning.trainer.fit_types import CheckpointScore, FitResult, FitSettings
from decisiontool.stacking import scoring
from decisiontool.stacking.baseline import OutcomeSupport
from decisiontool.stacking.clusters import fit_clusters
from decisiontool.stacking.dataset import StackDataset
from decisiontool.stacking.examples import FeedbackArrays
from decisiontool.stacking.training import StackingResult, build_bundle, estimate_flips, fit_stacks
from decisiontool.stats.outcome_likelihood import FlipRates
from decisiontool_runtime.arrays import Flags, Floats, Matrix, RowArrays
from decisiontool_runtime.heads.loading import read_manifest
from decisiontool_runtime.heads.predictor import ScorerPredictor
from decisiontool_runtime.heads.scorer import Scorer
from decisiontool_runtime.heads.stacked import (
    ENCODER,
    StackedScorer,
    adapt_for_base_head,
    strip_side_inputs,
)
from decisiontool_runtime.heads.wrapper_settings import INNER, StackedSettings
from decisiontool_runtime.heads.wrappers import CalibratedScorer
from decisiontool_runtime.schema.layout import Layout, select_fields
from decisiontool_runtime.schema.records import Record


@dataclass(frozen=True)
class StackPlan(RowArrays):
    """What a stack learns from, besides the records. Each array has one entry for each field."""

    feedback: FeedbackArrays
    propensity: Floats
    timed: bool
    guessed: Flags
    """Whether the row's outcome is a guess. The head learns from guesses, but scores omit them."""
    support: OutcomeSupport


@dataclass(frozen=True)
class StackTask:
    """A picklable description of one training of a stack."""

    records: Sequence[Record]
    plan: StackPlan
    settings: FitSettings

    def run(self, folder: Path, on_event: OnEvent) -> FitResult:
        """Fit a calibrated stacked head, and leave it in `folder` as the checkpoint of step 1."""
        return _fit_stacked_head(self.records, self.plan, self.settings, folder, on_event)


@dataclass(frozen=True)
class _EnsembleTrainer:
    """Trains an ensemble by gradient on the fields in `wanted`, with the stack's folds."""

    task: StackTask
    wanted: Flags
    folder: Path

    @property
    def can_train(self) -> bool:
        """Whether every fold has rows, which its member needs to select a checkpoint."""
        folds = self.task.plan.feedback.fold[self.wanted]
        return set(range(self.task.settings.train.folds)) <= set(folds.tolist())

    def fit(self, on_event: OnEvent, member: int | None = None) -> tuple[Path, FitResult]:
        from decisiontool.learning.trainer import auto_gradient

        plan, settings = self.task.plan.take(self.wanted), self.task.settings
        records = _keep_fields(self.task.records, self.wanted)
        rows = auto_gradient.build_rows(records, plan.feedback, plan.propensity)
        return auto_gradient.fit_folds(
            rows, plan.feedback.fold, settings, self.folder, on_event, member
        )


def _is_tuning_worthwhile(
    tuning: _EnsembleTrainer, stacks: StackingResult, resources: Resources
) -> bool:
    """Fine-tune one member, and return whether it improves the stack on its held-out fold."""
    if not tuning.can_train:
        return False
    feedback, last = tuning.task.plan.feedback, tuning.task.settings.train.folds - 1
    resources.on_event(Note("The frozen encoder fits these outcomes poorly, so tuning is tried."))
    # If the rows have timestamps, the last fold holds the newest rows.
    held = stacks.out_of_fold & tuning.wanted & (feedback.fold == last)
    member = _load_predictor(tuning.fit(resources.on_event, last)[0], resources)
    tuned = member.predict(_keep_fields(tuning.task.records, held)).logits
    stacked = stacks.logits[held, : tuned.shape[1]]
    helps = scoring.is_average_better(stacked, tuned, feedback.take(held))
    verdict = "helps, so every fold is tuned" if helps else "doesn't help, so it isn't used"
    resources.on_event(Note(f"On held-out outcomes, tuning {verdict}."))
    return helps


def _fit_stacked_head(
    records: Sequence[Record],
    plan: StackPlan,
    settings: FitSettings,
    folder: Path,
    on_event: OnEvent,
) -> FitResult:
    train = settings.train
    resources = Resources(settings.cache, on_event, settings.media)
    start_folder, start = _load_start(settings, folder / "fold-start", resources)
    start.check(strip_side_inputs(records))
    fits = mask_within_window(start, strip_side_inputs(records), on_event)
    if not all(fits):
        readable = np.repeat(fits, Layout(records).counts)
        records, plan = _keep_fields(records, readable), plan.take(readable)
        width = max(len(field.options) for record in records for field in record.fields)
        plan = replace(
            plan, feedback=replace(plan.feedback, offered=plan.feedback.offered[:, :width])
        )
    feedback = plan.feedback
    embeddings = start.scorer.embed(strip_side_inputs(records))
    dataset = StackDataset.from_records(records, embeddings, feedback)
    # An earlier run may have learned from the structured fields, so it still gets them.
    is_stacked = dataset.has_question if settings.parent is None else None
    plain = adapt_for_base_head(records, is_stacked)
    start_logits = start.score(plain).logits

    noise = None
    if train.flip_rate == flip_spec.AUTO:
        if not plan.guessed.any():  # Neither guesses nor failures alone can show a flip rate.
            noise = estimate_flips(dataset, start_logits, plan.propensity)
        settings = replace(settings, channel=noise.flip_rates if noise else FlipRates())

    def fit_stack(base: Matrix) -> StackingResult:
        def on_progress(done: int, total: int) -> None:
            on_event(Progress("Training", done, total))

        return fit_stacks(dataset, base, settings.channel, train.folds, plan.timed, on_progress)

    def fit_stack_on(ensemble: Path) -> StackingResult:
        return fit_stack(_load_predictor(ensemble, resources).score(plain, feedback.fold).logits)

    # Gradient training is only for the rows that a stack on frozen embeddings can't cover.
    inner, encoder, gradient = start_folder, None, None
    wanted = feedback.answered & ~(dataset.stacked & _mask_frozen_encoder(start.scorer, plain))
    ensemble = _EnsembleTrainer(StackTask(plain, plan, settings), wanted, folder / "fold-base")
    if ensemble.can_train:
        inner, gradient = ensemble.fit(on_event)
        stacks = fit_stack_on(inner)
    else:
        _check_untrained(dataset, on_event)
        stacks = fit_stack(start_logits)
    untrained = gradient is None and settings.parent is None
    if settings.tuning is not None and untrained and stacks.needs_fine_tuning:
        tuned = replace(settings, profile=settings.tuning)
        task = StackTask(plain, plan, tuned.with_train(seed=train.seed, folds=train.folds))
        tuning = _EnsembleTrainer(task, feedback.answered, folder / "fold-tuned")
        if _is_tuning_worthwhile(tuning, stacks, resources):
            (inner, gradient), encoder = tuning.fit(on_event), start_folder
            stacks = fit_stack_on(inner)

    first_fields = np.unique(dataset.record_index, return_index=True)[1]
    clusters = fit_clusters(records, dataset.features, feedback.fold[first_fields])
    head = StackedSettings(
        inner_has_folds=gradient is not None,
        inner_reads_fields=is_stacked is None,
        has_encoder=encoder is not None,
    )
    with head_files.draft_folder(checkpoint_folder(folder, 1)) as draft:
        head_files.write_manifest(draft, StackedScorer.name, head, head.status)
        build_bundle(dataset.featurizer, stacks, clusters).save(draft)
        shutil.copytree(inner, draft / INNER)
        if encoder is not None:
            shutil.copytree(encoder, draft / ENCODER)
    reported = replace(feedback, outcome=np.where(plan.guessed, np.nan, feedback.outcome))
    score = scoring.score_stacks(stacks, start_logits, reported, settings.channel, plan.support)
    return FitResult(
        steps=1,
        selected_step=1,
        checkpoints=[CheckpointScore(step=1, loss=-score.criterion, criterion=score.criterion)],
        criterion=score.criterion,
        start_criterion=score.start_criterion,
        gain=score.gain,
        rows_trained=len(feedback.action),
        records_trained=len(records),
        counts={},
        temperature=1.0,  # The stack's weights already hold its temperature.
        device=(gradient or start.measure_device()).device,
        processes=gradient.processes if gradient else 1,
        facts={
            **asdict(settings.channel),
            "noise": noise and asdict(noise),
            "baseline": score.comparison and asdict(score.comparison),
            "stack_weights": stacks.weights,
            "tuned": encoder is not None,
        },
    )


def _load_start(
    settings: FitSettings, scratch: Path, resources: Resources
) -> tuple[Path, ScorerPredictor]:
    """Return the parent without its calibration, or else the untrained head, and its folder."""
    if (folder := settings.parent) is None:
        scorers.save_untrained_head(settings.profile, scratch, resources, settings.train.seed)
        return scratch, _load_predictor(scratch, resources)
    while read_manifest(folder).type == CalibratedScorer.name:
        folder = folder / INNER
    if not (parent := _load_predictor(folder, resources)).scorer.separate:
        return folder, parent
    from decisiontool.learning.trainer import auto_gradient

    auto_gradient.save_with_softmax(folder, scratch, resources)
    return scratch, _load_predictor(scratch, resources)


def _load_predictor(folder: Path, resources: Resources) -> ScorerPredictor:
    return ScorerPredictor(scorers.load_scorer(folder, resources))


def _keep_fields(records: Sequence[Record], wanted: Flags) -> list[Record]:
    return list(select_fields(records, wanted.tolist()).values())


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


def _mask_frozen_encoder(head: Scorer, records: Sequence[Record]) -> Flags:
    """Mark the fields that a frozen encoder answers. The stack already has its embeddings."""
    frozen = {
        id(field)
        for part, subset in head.parts(records)
        if part.is_frozen_encoder
        for record in subset
        for field in record.fields
    }
    return np.array([id(field) in frozen for record in records for field in record.fields])
