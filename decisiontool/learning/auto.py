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
from decisiontool.errors import InputError, counted
from decisiontool.events import Caution, OnEvent, Progress
from decisiontool.learning import folds, loop, storage, team
from decisiontool.learning.auto_gradient import FoldEnsemble, tuning_pays, tuning_settings
from decisiontool.learning.calibration import uncalibrated
from decisiontool.learning.head import AnyHead, Resources, check_support
from decisiontool.learning.inference import device, predict, within_window
from decisiontool.learning.learner import Batch, Learner, Loss, feedback_log_likelihood
from decisiontool.learning.loop import FitSettings, Fitted
from decisiontool.learning.paths import checkpoint_folder
from decisiontool.learning.rows import Rows
from decisiontool.learning.selection import Checkpoint
from decisiontool.learning.stacked import (
    Stacked,
    StackedSettings,
    embeddings_of,
    for_starting_head,
    states_only,
)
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
        return Loss(
            -batch.mean(feedback_log_likelihood(log_probabilities, batch.feedback, self.channel))
        )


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
    train = settings.profile.recipe.train
    resources = Resources(settings.cache, on_event, settings.media)
    set_seed(train.seed)
    start = loop.as_asked(_starting_head(settings, resources), rows)
    rows, plan = _readable(start, rows, plan)
    feedback = _feedback(rows, plan)
    dataset = Dataset.of(rows.records, embeddings_of(start, states_only(rows.records)), feedback)
    # An earlier run may have learned from the structured fields, so it still gets them.
    hide = dataset.has_question if settings.parent is None else None
    plain = replace(rows, records=for_starting_head(start, rows.records, hide))
    start_logits = predict(start, plain.records)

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
    ensemble = FoldEnsemble(plain, plan.fold, wanted, settings, folder / "fold-base")
    if ensemble.can_train:
        inner = ensemble.fit(resources)
        base = folds.out_of_fold(inner, plain.records, plan.fold).logits
    else:
        _check_untrained(dataset, on_event)
    stacks = stack(base)
    untrained = inner is start and settings.parent is None
    if settings.tuning is not None and untrained and stacks.encoder_falls_short:
        tuning = FoldEnsemble(
            plain, plan.fold, feedback.answered, tuning_settings(settings), folder / "fold-tuned"
        )
        if tuning_pays(tuning, stacks, feedback, resources):
            inner, encoder = tuning.fit(resources), start
            stacks = stack(folds.out_of_fold(inner, plain.records, plan.fold).logits)

    bundle = Bundle.of(dataset.featurizer, stacks.questions, stacks.stacks)
    described = StackedSettings(
        inner_has_folds=inner is not start,
        inner_reads_fields=hide is None,
        has_encoder=encoder is not None,
    )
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


def _check_untrained(dataset: Dataset, on_event: OnEvent) -> None:
    """Say so if some questions get neither a stack nor gradient training."""
    why = "its options seldom recur or it is seldom asked, and not every fold has an outcome for it"
    if not dataset.questions:
        raise InputError(f"No question of this log can be trained, since {why}. Log more outcomes.")
    if left := int((~dataset.stacked).sum()):
        on_event(Caution(f"The question of {counted(left, 'row')} stays untrained, since {why}."))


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


def _feedback(rows: Rows, plan: Plan) -> Feedback:
    logged = rows.feedback
    sizes = np.array([len(field.options) for record in rows.records for field in record.fields])
    return Feedback(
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
