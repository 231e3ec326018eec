"""The one training loop. It knows no store and no screen, so it can run anywhere."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import Tensor

from decisiontool import registry
from decisiontool.errors import InputError
from decisiontool.events import OnEvent, Progress
from decisiontool.learning import schedule, storage
from decisiontool.learning.calibration import Calibrated, uncalibrated
from decisiontool.learning.head import Answers, AnyHead, Resources, check_support
from decisiontool.learning.inference import predict
from decisiontool.learning.learner import Batch, Learner, Loss, Need, Solver, log_probabilities_of
from decisiontool.learning.rows import Rows, Split
from decisiontool.learning.selection import (
    Checkpoint,
    Criterion,
    Selector,
    diverged,
    outcome_likelihood,
)
from decisiontool.profiles import Profile, TrainSettings, validate
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.outcomes import fit_temperature
from decisiontool.stats.scores import Ints, log_softmax


@dataclass(frozen=True)
class FitSettings:
    profile: Profile
    cache: Path
    parent: Path | None = None
    """A saved head to start from, in place of the profile's untrained one."""


@dataclass(frozen=True)
class Fitted:
    steps: int
    selected_step: int
    checkpoints: list[Checkpoint]
    start_criterion: float
    gain: Estimate
    rows_trained: int
    temperature: float | None
    device: str


def make_learner(profile: Profile) -> Learner:
    learner_type: type[Learner] = registry.load("learner", profile.recipe.train.learner)
    return learner_type(
        validate(learner_type.settings_type, profile.recipe.learner, profile.origin, "learner")
    )


def fit(
    rows: Split,
    settings: FitSettings,
    folder: Path,
    on_event: OnEvent,
    *,
    steps: int,
    criterion: Criterion = outcome_likelihood,
) -> Fitted:
    """Train for `steps`, leaving the best checkpoint and the last in `folder`."""
    profile, train = settings.profile, settings.profile.recipe.train
    accelerator = Accelerator()
    if accelerator.num_processes > 1:
        raise InputError("Training runs in one process. Start it without `accelerate launch`.")
    learner = make_learner(profile)
    resources = Resources(settings.cache, on_event)
    set_seed(train.seed)
    if settings.parent is None:
        head = storage.create(profile.head_type, profile.head_settings, profile.origin, resources)
    else:
        head = uncalibrated(storage.load(settings.parent, resources))
    check_support(head, rows.train.records)
    taught = learner.prepare(_as_needed(rows.train, learner, head), on_event)
    if not len(taught):
        raise InputError(
            f"{train.learner} has nothing to learn from in these {len(rows.train):,} interactions. "
            "Try --learner caps-brier, which learns from every outcome."
        )
    head.adopt(taught.records)
    head.to(accelerator.device)
    selector = Selector(head, rows.held_out, criterion, folder)

    if isinstance(learner, Solver):
        head, steps = learner.solve(head, taught, on_event), 1
        selector.check(head, steps, _whole_loss(head, learner, taught), {}, last=True)
    else:
        checks = schedule.checkpoint_steps(steps, train)
        recent: defaultdict[str, list[float]] = defaultdict(list)
        detail = ""
        for step, figures in enumerate(
            _descend(accelerator, head, learner, taught, train, steps), 1
        ):
            for name, value in figures.items():
                recent[name].append(value)
            if step in checks:
                means = {name: fmean(values) for name, values in recent.items()}
                selector.check(head, step, means.pop("loss"), means, last=step == steps)
                recent.clear()
                detail = f"best {selector.best.criterion:.4f} at step {selector.best.step}"
            on_event(Progress("Training", step, steps, detail))

    return Fitted(
        steps=steps,
        selected_step=selector.best.step,
        checkpoints=selector.checkpoints,
        start_criterion=selector.start_criterion,
        gain=selector.gain(),
        rows_trained=len(taught),
        temperature=head.settings.temperature if isinstance(head, Calibrated) else None,
        device=accelerator.device.type,
    )


def _as_needed(rows: Rows, learner: Learner, head: AnyHead) -> Rows:
    """The rows with exactly the optional columns that the learner asked for."""
    columns: dict[Need, Tensor | None] = {
        Need.GOLD: rows.feedback.gold,
        Need.PROPENSITY: rows.feedback.propensity,
    }
    if learner.needs & {Need.REFERENCE, Need.REWARDS}:
        logits = predict(head, rows.records)
        columns[Need.REFERENCE] = torch.from_numpy(logits)
        if Need.REWARDS in learner.needs:
            # The starting head, calibrated: one fitted number can't memorise these outcomes.
            scaled = logits / fit_temperature(logits, rows.feedback.observed()).value
            columns[Need.REWARDS] = torch.from_numpy(np.exp(log_softmax(scaled))).float()
    given: dict[str, Any] = {n.value: columns[n] if n in learner.needs else None for n in Need}
    return rows.with_feedback(replace(rows.feedback, **given))


def _descend(
    accelerator: Accelerator,
    head: AnyHead,
    learner: Learner,
    rows: Rows,
    train: TrainSettings,
    steps: int,
) -> Iterator[dict[str, float]]:
    """Take one optimiser step at a time, giving its loss and the learner's diagnostics."""
    prepared = head.prepare(rows.records)
    groups = [group for group in head.parameter_groups() if group.rate > 0]
    parameters = [parameter for group in groups for parameter in group.parameters]
    optimizer = torch.optim.AdamW(
        [{"params": g.parameters, "lr": g.rate * train.learning_rate} for g in groups],
        weight_decay=train.weight_decay,
        fused=accelerator.device.type in ("cpu", "cuda"),
    )
    rate = partial(schedule.rate_factor, steps=steps, warmup=train.warmup_steps)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    model, optimizer = accelerator.prepare(head, optimizer)
    # Seeded again, since loading a backbone draws random numbers and a warm cache skips that.
    set_seed(train.seed)
    stream = schedule.batches(
        len(rows.records), train.batch_size, train.seed, head.lengths(prepared)
    )

    for step, batch in zip(range(1, steps + 1), stream, strict=False):
        if not model.training:
            model.train()
        figures: defaultdict[str, float] = defaultdict(float)
        pieces = math.ceil(len(batch) / (train.micro_batch_size or len(batch)))
        for piece in np.array_split(batch, pieces):
            loss = _loss(model(prepared, piece), learner, rows, piece)
            share = float(rows.layout.counts[piece].sum() / rows.layout.counts[batch].sum())
            accelerator.backward(loss.value * share)
            for name, value in {"loss": loss.value.item(), **loss.diagnostics}.items():
                figures[name] += value * share
        norm = float(accelerator.clip_grad_norm_(parameters, train.gradient_clip))
        for what, value in (("loss", figures["loss"]), ("gradient", norm)):
            if not math.isfinite(value):
                raise diverged(what, value, step)
        optimizer.step()
        scheduler.step()
        model.zero_grad()
        yield figures


def _loss(answers: Answers, learner: Learner, rows: Rows, records: Ints) -> Loss:
    fields = torch.from_numpy(rows.layout.fields(records))
    width = answers.logits.shape[1]

    def for_batch(column: Tensor) -> Tensor:
        taken = column[fields] if column.ndim == 1 else column[fields, :width]
        return taken.to(answers.logits.device)

    return learner.loss(log_probabilities_of(answers), Batch(rows.feedback.map(for_batch), answers))


def _whole_loss(head: AnyHead, learner: Learner, rows: Rows) -> float:
    logits = torch.from_numpy(predict(head, rows.records))
    answers = Answers(logits, mask=logits > -torch.inf)
    return _loss(answers, learner, rows, np.arange(len(rows.records))).value.item()
