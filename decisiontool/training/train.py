"""Trains a head, as a cross-fitted stack or by gradient descent, and stores it as a run."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from decisiontool import flip_spec, profiles, registry
from decisiontool.context import Context, find_log, get_or_create_log, resolve_log_name
from decisiontool.errors import (
    DecisionToolError,
    InputError,
    ModelError,
    check_positive,
    join_names,
)
from decisiontool.labels.labelled_data import (
    NO_DATASET,
    DatasetSpec,
    LabelSource,
    resolve_channel_name,
    resolve_dataset_name,
)
from decisiontool.learning.trainer import schedule
from decisiontool.learning.trainer.fit_types import FitSettings
from decisiontool.logs import filters, settling
from decisiontool.logs.assumptions import has_several_right
from decisiontool.logs.filters import ALL_ROWS, RowFilter
from decisiontool.runs import folders, heads, run_lookup
from decisiontool.runs.training_stats import is_stack
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.training import jobs
from decisiontool.training.jobs import TrainingJob
from decisiontool.training.train_profile import choose_profile
from decisiontool.training.train_result import TrainResult, summarize_run
from decisiontool.training.training_data import TrainingData, TrainingInputs, load_training_data
from decisiontool_store import counts, interactions, logs, outcomes
from decisiontool_store.row_filters import WHOLE_LOG
from decisiontool_store.sql import Db
from decisiontool_store.tracking.runs import Run, RunKind, StoredCheckpoint

if TYPE_CHECKING:
    from decisiontool.learning.trainer.auto import StackTask
    from decisiontool.learning.trainer.executor import FitTask
    from decisiontool.learning.trainer.fit_types import FitResult


_GRADIENT_KEYS = ("train.epochs", "train.steps", "train.batch_size", "train.learning_rate")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """What to train, and on which rows. `Workspace.train` describes the public fields."""

    name: str | None = None
    profile: str | None = None
    from_head: str | None = None
    learner: str | None = None
    seed: int | None = None
    folds: int | None = None
    several_right: bool | None = None
    flip_rate: flip_spec.FlipSpec | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    n: int | None = None
    rows: RowFilter = ALL_ROWS
    labels: DatasetSpec = NO_DATASET
    auxiliary: Sequence[str] = ()
    resume: bool = False
    reuse: bool = False
    excluded: Collection[str] = ()
    """The `hash_state` of each state to leave out of `labels`, such as another test set's."""
    only: Collection[str] | None = None
    """The ids of the only records to train on. Refinement sets this."""

    @property
    def overrides(self) -> dict[str, Any]:
        """Every setting that overrides the profile, by dotted key."""
        flags = {
            "train.learner": self.learner,
            "train.seed": self.seed,
            "train.folds": self.folds,
            "train.several_right": self.several_right,
            "train.flip_rate": flip_spec.parse_flip_flag(self.flip_rate),
        }
        return {**self.settings, **{k: v for k, v in flags.items() if v is not None}}


class TrainedRun(NamedTuple):
    log: logs.Log
    run: Run
    noise: FlipRateEstimate | None = None
    """The estimate of the flip rates. A run that is trained by gradient doesn't store it."""
    reused: bool = False


def train(context: Context, config: TrainConfig) -> TrainResult:
    """Train a head on the log's interactions, or on a labelled data set, and store it as a run."""
    log, run, noise, reused = train_run(context, config)
    if reused:
        context.note(
            f"The run {run.name} already exists. The summary below is of that earlier training."
        )
    return summarize_run(log, run, noise)


def ensure_trained(context: Context, config: TrainConfig) -> Run:
    """Return the run that `config` names. If the log lacks it, resume or start its training."""
    return train_run(context, replace(config, reuse=True)).run


def train_run(context: Context, config: TrainConfig) -> TrainedRun:
    """Reuse, resume or start the training that `config` describes, and return its run."""
    _check_config(config)
    plans_on_log = not config.resume and config.labels.source is None
    with settling.begin_settled_read(context, lambda *_: plans_on_log) as (db, deferred):
        log: logs.Log | None
        if config.resume or config.labels.source is None:
            log = find_log(db, context)
        else:
            log = logs.find_by_name(db, resolve_log_name(db, context))
        kinds = (RunKind.TRAIN, RunKind.LABELS)
        existing = config.reuse and run_lookup.find_reusable_run(db, log, config.name, kinds)
        if log and existing:
            return TrainedRun(log, existing, reused=True)
        run_lookup.check_name_available(db, log, None if config.resume else config.name)
        parent = run_lookup.find_parent(db, log, config.from_head)
        lineage = run_lookup.get_lineage(db, parent) if parent else []
        if resumed := log and _find_interrupted_job(context, db, log, config, parent):
            deferred.note("Resuming an interrupted training.")
        run_id, job = resumed or (None, _plan_job(deferred, db, log, config, lineage))
        inputs = TrainingInputs.read(db, log, job)
    return _run_job(context, job, inputs, run_id)


def _check_config(config: TrainConfig) -> None:
    if config.learner is not None:
        registry.require("learner", config.learner)
    check_positive("--n", config.n)
    if config.labels.lacks_source:
        raise InputError("--options, --map and --encoding describe --labels, which is missing.")
    if config.resume or config.labels.source is not None:
        filters.reject_filter(config.rows.scope, "--resume" if config.resume else "--labels")


def _find_interrupted_job(
    context: Context, db: Db, log: logs.Log, config: TrainConfig, parent: Run | None
) -> tuple[str, TrainingJob] | None:
    """Return the run id and the job to resume, or None if the training starts anew.

    `reuse` matches a job by its name alone, as it matches a finished run. `resume` takes the newest
    job that agrees with every setting in `config`.
    """
    if not (config.reuse or config.resume):
        return None
    interrupted = jobs.list_interrupted_jobs(context, db, log.log_id)
    if config.reuse:
        return next(((run_id, job) for run_id, job in interrupted if job.name == config.name), None)
    source = config.labels.source
    profile_name = config.profile and profiles.locate(config.profile, context.path).stem
    for run_id, job in interrupted:
        pairs = [
            (config.n, job.n),
            (config.name, job.name),
            (parent and parent.run_id, job.parent_id),
            (profile_name, job.profile_name),
            (source and resolve_dataset_name(source), job.labels and job.labels["data"]),
        ]
        same_settings = job.with_settings(config.overrides).config == job.profile.config
        if same_settings and all(requested in (None, stored) for requested, stored in pairs):
            return run_id, job
    if interrupted:
        raise InputError("No interrupted training has those settings. Give --resume on its own.")
    raise InputError("This log has no interrupted training to resume. Leave out --resume.")


def _plan_job(
    context: Context, db: Db, log: logs.Log | None, config: TrainConfig, lineage: Sequence[Run]
) -> TrainingJob:
    """Resolve the profile and the rows. `lineage` is the parent followed by its ancestors."""
    parent, spec, refining = lineage[0] if lineage else None, config.labels, config.only is not None
    labelled, scope, labels = spec.source is not None, WHOLE_LOG, None
    overrides = config.overrides
    if log and not labelled and "one_right" in log.settings:
        several = has_several_right(log) and counts.has_choice_question(db, log.log_id)
        overrides = {"train.several_right": several} | overrides
    profile = choose_profile(context, log, config.profile, parent, overrides, labelled, refining)
    if spec.source is not None:
        share = profile.with_label_settings().config.train.held_out
        data, columns = resolve_dataset_name(spec.source), dict(spec.columns or {})
        excluded = sorted(set(config.excluded))
        labels = asdict(LabelSource(data, columns, spec.encoding, spec.options, share, excluded))
    elif log is not None:
        requested, run = config.rows.scope, parent if refining else None
        scope = filters.resolve_for_learning(context, db, log, requested, run)
    job = TrainingJob(
        log_id=log.log_id if log else 0,
        profile_name=profile.name,
        origin=profile.origin,
        settings=profile.config.model_dump(),
        n=config.n,
        name=config.name,
        parent_id=parent.run_id if parent else None,
        last_seq=interactions.read_last_seq(db),
        cutoff=outcomes.read_latest_arrival(db),
        command=context.command,
        labels=labels,
        auxiliary=list(map(resolve_channel_name, config.auxiliary)),
        only=None if config.only is None else sorted(config.only),
        scope=filters.filter_to_json(scope),
    )
    registry.require("learner", job.profile.config.train.learner)
    if not job.trains_stack:
        return job
    if unused := [key for key in config.overrides if key in _GRADIENT_KEYS]:
        context.note(
            f"The learner auto uses {join_names(unused)} only for questions that it trains by "
            "gradient, such as nouls and scores. Add --learner caps-brier to train all that way."
        )
    if config.overrides.get("train.folds") == 1:
        context.note(
            f"The learner auto needs at least 2 folds, so it uses {profile.config.train.folds}. "
            "Add --learner caps-brier to train a single head."
        )
    whole_log = config.rows.scope is None and config.n is None
    if parent and whole_log and all(_is_redundant_parent(run, job) for run in lineage):
        text = f"The log still holds the rows that {parent.name} learned from"
        context.note(f"{text}, so training starts afresh.")
        return replace(job, parent_id=None)
    return job


def _is_redundant_parent(run: Run, job: TrainingJob) -> bool:
    """Return whether the run learned only what a new stack on the job's log would learn.

    Stacking on such a run would only cost time, and would keep its rows out of the folds.
    """
    return run.log_id == job.log_id and (
        run.kind == RunKind.START or (run.kind == RunKind.TRAIN and is_stack(run))
    )


def _run_job(
    context: Context, job: TrainingJob, inputs: TrainingInputs, resumed_id: str | None
) -> TrainedRun:
    started = time.monotonic()
    data = load_training_data(context, job, inputs)
    if job.data_sha256 not in (None, data.data_sha256):
        raise InputError("The rows that this training began with have changed. Train again.")
    if (log := inputs.log) is None:
        with context.begin_write() as db:
            log = get_or_create_log(db, resolve_log_name(db, context))
    job = replace(job, log_id=log.log_id, data_sha256=data.data_sha256)
    task = _build_task(context, job.profile, inputs.parent, data)
    with folders.lock_run_folder(context, resumed_id) as folder:
        job.save(folder)
        try:
            name = job.name or f"{job.profile.config.train.learner}-{data.title}"
            listener = jobs.publish_progress(folder, log.log_id, name, context.on_event)
            executor = context.executor
            fit = executor.fit(task, folder, listener) if executor else task.run(folder, listener)
        except DecisionToolError as error:
            # A resumed job would fail in the same way, so it is dropped. The exception is a job
            # with earlier progress whose model is missing, since the model can be restored.
            if resumed_id is None or not isinstance(error, ModelError):
                (folder / folders.JOB_FILE).unlink()
            raise
        except KeyboardInterrupt:
            context.note("Training was interrupted. Continue with `decisiontool train --resume`.")
            raise
        draft = _build_run(folder.name, job, data, fit, time.monotonic() - started)
        checkpoints = [
            StoredCheckpoint(point.step, point.criterion, point.loss, dict(point.diagnostics))
            for point in fit.checkpoints
        ]
        run = heads.save_run(
            context, draft, checkpoints, data.roles, job.name, data.states, data.folds, data.options
        )
    if fit.gain.value < 0 and not job.trains_stack:
        context.caution(
            "Even the best checkpoint explains the held-out outcomes less well than the head "
            "that training started from. Its confidences may be worse, whatever its accuracy.",
            "worse_than_start",
        )
    return TrainedRun(log, run, data.flips.noise)


def _build_task(
    context: Context, profile: profiles.Profile, parent: Run | None, data: TrainingData
) -> "FitTask | StackTask":
    settings = FitSettings(
        profile,
        context.cache_folder,
        folders.verify_weights(context, parent) if parent else None,
        data.flips.channel,
        auxiliary=data.channels,
        media=context.media_folder,
    )
    if isinstance(data.rows, tuple):
        from decisiontool.learning.trainer.auto import StackTask

        name = profile.config.train.tuning_profile
        tuning = profiles.load(name, context.path) if name else None
        return StackTask(*data.rows, replace(settings, tuning=tuning))
    from decisiontool.learning.trainer.executor import FitTask

    records = len(data.rows.train.records)
    if data.field_folds is not None:  # Each member of an ensemble leaves one fold out.
        records = round(records * np.mean(data.field_folds != 0))
    steps = schedule.step_budget(records, profile.config.train)
    return FitTask(data.rows, data.field_folds, settings, steps)


def _build_run(
    run_id: str, job: TrainingJob, data: TrainingData, fit: "FitResult", seconds: float
) -> Run:
    settings = job.profile.config.train
    variant = "" if job.profile_name == profiles.DEFAULT else f"-{job.profile_name}"
    variant += "-several" if settings.several_right else ""
    return Run(
        run_id=run_id,
        log_id=job.log_id,
        name=f"{settings.learner}{variant}-{data.title}-s{settings.seed}",
        kind=RunKind.TRAIN if job.labels is None else RunKind.LABELS,
        parent_id=job.parent_id,
        learner=settings.learner,
        profile=job.profile_name,
        settings=job.settings,
        seed=settings.seed,
        n=data.n,
        steps=fit.steps,
        selected_step=fit.selected_step,
        outcome_cutoff=job.cutoff,
        data_sha256=data.data_sha256,
        seconds=seconds,
        provenance={"device": fit.device, "processes": fit.processes}
        | ({"command": job.command} if job.command else {}),
        diagnostics={
            **data.diagnostics,
            "rows_trained": fit.rows_trained,
            "steps_per_epoch": math.ceil(fit.records_trained / settings.batch_size),
            "counts": fit.counts,
            "criterion": fit.criterion,
            "start_criterion": fit.start_criterion,
            "gain": asdict(fit.gain),
            "temperature": fit.temperature,
            "fold_steps": fit.fold_steps,
            **fit.facts,
        },
    )
