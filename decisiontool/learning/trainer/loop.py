"""The one training loop. It knows no store and no screen, so it can run anywhere."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import set_seed

from decisiontool import registry
from decisiontool.errors import InputError
from decisiontool.events import Caution, OnEvent, Progress
from decisiontool.learning.head import Answers, AnyHead, Resources, check_support, records_for
from decisiontool.learning.inference import get_device, predict_logits
from decisiontool.learning.learner import Learner, Need, Solver
from decisiontool.learning.paths import checkpoint_folder
from decisiontool.learning.predictor import mask_within_window
from decisiontool.learning.rows import Rows, Split
from decisiontool.learning.torch_predictor import TorchPredictor
from decisiontool.learning.trainer import distributed, eta, schedule
from decisiontool.learning.trainer.checkpoint_selection import (
    CheckpointScore,
    CheckpointSelector,
    SelectionCriterion,
    TrainingInterval,
    outcome_likelihood,
)
from decisiontool.learning.trainer.gradient_step import GradientTrainer, compute_loss
from decisiontool.learning.trainer.resume import TrainingSnapshot
from decisiontool.learning.trainer.simulated_bandit import SimulatedBandit
from decisiontool.learning.wrappers import by_type, storage
from decisiontool.learning.wrappers.calibration import (
    CalibratedHead,
    calibrate_temperature,
    strip_calibration,
)
from decisiontool.learning.wrappers.ensemble import EnsembleHead, select_member
from decisiontool.learning.wrappers.one_vs_rest import OneVsRestHead
from decisiontool.profiles import Profile, validate
from decisiontool.schema.channels import ChannelRows
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates, fit_temperature
from decisiontool.stats.scores import log_softmax


@dataclass(frozen=True)
class FitSettings:
    profile: Profile
    cache: Path
    parent: Path | None = None
    """A saved head to start from, in place of the profile's untrained one."""
    channel: FlipRates = NO_FLIPS
    member: int = 0
    """Which of the parent's members to start from, if it is an ensemble."""
    auxiliary: Sequence[ChannelRows] = ()
    media: Path | None = None
    tuning: Profile | None = None
    """The profile that `train.tuning_profile` names."""


@dataclass(frozen=True)
class FitResult:
    steps: int
    selected_step: int
    checkpoints: list[CheckpointScore]
    criterion: float
    start_criterion: float
    gain: Estimate
    rows_trained: int
    records_trained: int
    counts: dict[str, int]
    """The learner's own, such as `clipped` out of `weights`."""
    temperature: float | None
    device: str
    processes: int
    fold_steps: list[int] = field(default_factory=list)
    """The step that each member of an ensemble kept."""
    facts: dict[str, Any] = field(default_factory=dict)
    """More to store in the run's diagnostics, as JSON."""


class FollowerSetup(NamedTuple):
    """What the rest of a team is told, to set up the same training."""

    rows: Split
    settings: FitSettings


class TrainingSetup(NamedTuple):
    head: AnyHead
    learner: Learner
    rows: Split
    """Those that the head can read."""
    prepared_rows: Rows
    """The training rows as the learner prepared them."""


def make_learner(profile: Profile) -> Learner:
    learner_type: type[Learner] = registry.load("learner", profile.config.train.learner)
    return learner_type(
        validate(learner_type.settings_type, profile.config.learner, profile.origin, "learner")
    )


def fit(
    rows: Split,
    settings: FitSettings,
    folder: Path,
    on_event: OnEvent,
    *,
    steps: int,
    criterion: SelectionCriterion | None = None,
) -> FitResult:
    """Train for `steps`, leaving the best checkpoint and the last in `folder`.

    Called again with the same arguments after an interruption, it goes on to the same result.
    The default `criterion` is the likelihood of held-out outcomes, through the channel.
    """
    if PartialState().num_processes != distributed.world_size():
        raise InputError("Launch the command, as in: accelerate launch -m decisiontool train")
    train, task = settings.profile.config.train, FollowerSetup(rows, settings)
    criterion = criterion or partial(outcome_likelihood, channel=settings.channel)
    head, learner, rows, taught = set_up_training(rows, settings, on_event)

    if isinstance(learner, Solver):
        selector = CheckpointSelector(head, rows.held_out, criterion, folder)
        selector.prune_checkpoints()
        head, steps = learner.solve(head, taught, on_event), 1
        selector.score_checkpoint(
            head, TrainingInterval(steps, _whole_loss(head, learner, taught)), last=True
        )
    else:
        checks, snapshot = schedule.checkpoint_steps(steps, train), TrainingSnapshot.find(folder)
        descent = GradientTrainer(head, learner, taught, train, settings.auxiliary)
        done = snapshot.notes[-1]["step"] if snapshot else 0
        eta.report_eta(descent, done, checks, len(rows.held_out.records), on_event)
        selector = CheckpointSelector(head, rows.held_out, criterion, folder)
        if snapshot is not None:
            descent.restore_state(snapshot.tensors)
            selector.restore(snapshot)
        # Only now, so that the others find their features in the cache.
        distributed.broadcast_task(task)
        distributed.run_on_all_ranks(lambda: None)
        _iterate(descent, head, selector, checks, folder, on_event)

    if rows.calibration is not None:
        head = _calibrate(
            checkpoint_folder(folder, selector.best.step), rows.calibration, head.resources
        )
    counts = Counter(learner.counts)
    for point in selector.checkpoints:
        counts.update(point.counts)
    return FitResult(
        steps=steps,
        selected_step=selector.best.step,
        checkpoints=selector.checkpoints,
        criterion=selector.best.criterion,
        start_criterion=selector.start_criterion,
        gain=selector.gain(),
        rows_trained=len(taught),
        records_trained=len(taught.records),
        counts=dict(counts),
        temperature=head.settings.temperature if isinstance(head, CalibratedHead) else None,
        device=get_device().type,
        processes=distributed.world_size(),
    )


def set_up_training(rows: Split, settings: FitSettings, on_event: OnEvent) -> TrainingSetup:
    profile, train = settings.profile, settings.profile.config.train
    learner = make_learner(profile)
    learner.channel, learner.smoothing = settings.channel, train.label_smoothing
    if settings.auxiliary and isinstance(learner, Solver):
        raise InputError(f"{train.learner} takes no steps, so it can't train --auxiliary heads.")
    if rows.labelled and learner.samples:
        learner = SimulatedBandit(profile.config.arm, learner)
    set_seed(train.seed)
    head = load_starting_head(settings, Resources(settings.cache, on_event, settings.media))
    readable = _within_budget(head, _readable(head, rows.train))
    rows = replace(rows, train=readable, held_out=_readable(head, rows.held_out))
    head = match_output_mode(head, rows.train)
    taught = learner.prepare(_as_needed(rows.train, learner, head), on_event)
    if not len(taught):
        raise InputError(
            f"{train.learner} has nothing to learn from in these {len(rows.train):,} interactions. "
            "Try --learner caps-brier, which learns from every outcome."
        )
    head.adopt(taught.records)
    for channel in settings.auxiliary:
        head.adopt_channel(channel)
    return TrainingSetup(head.to(get_device()), learner, rows, taught)


def load_starting_head(settings: FitSettings, resources: Resources) -> AnyHead:
    profile = settings.profile
    if settings.parent is None:
        return by_type.create_head(
            profile.head_type, profile.head_settings, profile.origin, resources
        )
    return strip_calibration(
        select_member(storage.load_head(settings.parent, resources), settings.member)
    )


def match_output_mode(head: AnyHead, rows: Rows) -> AnyHead:
    """With separate chances of success exactly if the rows call for them."""
    if rows.feedback.separate is None:
        if isinstance(head, EnsembleHead) and head.separate:
            members = [
                match_output_mode(strip_calibration(member), rows) for member in head.members
            ]
            return EnsembleHead(head.settings, head.resources, members)
        return head.inner if isinstance(head, OneVsRestHead) else head
    return head if head.separate else OneVsRestHead.from_rows(head, rows)


def _calibrate(checkpoint: Path, rows: Rows, resources: Resources) -> CalibratedHead:
    head = strip_calibration(storage.load_head(checkpoint, resources))
    rows = _readable(head, rows)
    logits, observed = predict_logits(head, rows.records), rows.feedback.observed()
    calibrated = calibrate_temperature(head, logits, observed, resources.on_event)
    storage.replace_head(calibrated, checkpoint)
    return calibrated


def _as_needed(rows: Rows, learner: Learner, head: AnyHead) -> Rows:
    """The rows with exactly the optional columns that the learner asked for."""
    feedback = rows.feedback
    if learner.needs & {Need.REFERENCE, Need.REWARDS}:
        logits = predict_logits(head, rows.records)
        feedback = replace(feedback, reference=torch.from_numpy(logits))
        if Need.REWARDS in learner.needs:
            # The starting head, calibrated: one fitted number can't memorise these outcomes.
            scaled = logits / fit_temperature(logits, feedback.observed(), learner.channel).value
            rewards = torch.from_numpy(np.exp(log_softmax(scaled))).float()
            feedback = replace(feedback, rewards=rewards)
    if Need.FEATURES in learner.needs:
        rows = replace(rows, features=head.features(rows.records))
    return rows.with_feedback(feedback.only(need.value for need in learner.needs))


def _readable(head: AnyHead, rows: Rows) -> Rows:
    rows = replace(rows, records=records_for(head, rows.records))
    check_support(head, rows.records)
    return _only(rows, mask_within_window(TorchPredictor(head), rows.records))


def _within_budget(head: AnyHead, rows: Rows) -> Rows:
    if (budget := head.supports.training_tokens) is None:
        return rows
    wanted = [fit.tokens <= budget for fit in head.fits(rows.records)]
    if not any(wanted):
        raise InputError(f"Every state has over {budget:,} tokens. Raise head.training_tokens.")
    if over := wanted.count(False):
        said = f"{over:,} of {len(wanted):,} states have over {budget:,} tokens"
        head.resources.on_event(Caution(f"{said}, and aren't trained on.", "overlong_states"))
    return _only(rows, wanted)


def _only(rows: Rows, records: Sequence[bool]) -> Rows:
    if all(records):
        return rows
    return rows.keep(torch.from_numpy(np.repeat(records, rows.layout.counts)))


def _iterate(
    descent: GradientTrainer,
    head: AnyHead,
    selector: CheckpointSelector,
    checks: set[int],
    folder: Path,
    on_event: OnEvent,
) -> None:
    """Train from the selector's last checkpoint up to the last of `checks`."""
    selector.prune_checkpoints()
    done, steps = selector.checkpoints[-1].step if selector.checkpoints else 0, max(checks)
    recent: defaultdict[str, list[float]] = defaultdict(list)
    counts: Counter[str] = Counter()
    detail = ""
    for step, figures, counted in descent.run(done, steps):
        counts.update(counted)
        for name, value in figures.items():
            recent[name].append(value)
        if step in checks:
            means = {name: fmean(values) for name, values in recent.items()}
            interval = TrainingInterval(step, means.pop("loss"), means, dict(counts))
            selector.score_checkpoint(head, interval, last=step == steps)
            # The old best goes only once a snapshot that doesn't need it is on disk.
            selector.snapshot(descent.capture_state()).save(folder)
            selector.prune_checkpoints()
            recent.clear()
            counts.clear()
            detail = f"best {selector.best.criterion:.4f} at step {selector.best.step}"
        on_event(Progress("Training", step, steps, detail))


def _whole_loss(head: AnyHead, learner: Learner, rows: Rows) -> float:
    logits = torch.from_numpy(predict_logits(head, rows.records))
    answers = Answers(logits, mask=logits > -torch.inf)
    return compute_loss(answers, learner, rows, np.arange(len(rows.records))).value.item()
