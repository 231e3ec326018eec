"""`train`: learn a head, as a cross-fitted stack or by gradient, and store it as a run."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from decisiontool import flip_spec, profiles, registry
from decisiontool.context import (
    Context,
    begin_read,
    begin_write,
    caution,
    find_log,
    get_cache_folder,
    get_media_folder,
    get_or_create_log,
    note,
    resolve_log_name,
)
from decisiontool.errors import DecisionToolError, InputError, ModelError, join_names
from decisiontool.events import OnEvent
from decisiontool.labels.labelled_data import (
    NO_DATASET,
    DatasetSpec,
    LabelSource,
    hash_state,
    resolve_channel_name,
    resolve_dataset_name,
)
from decisiontool.learning.predictor import NO_FOLD
from decisiontool.logs import filters
from decisiontool.logs.filters import ALL_ROWS, RowFilter
from decisiontool.runs import folders, heads, run_lookup
from decisiontool.runs.training_stats import is_stack
from decisiontool.schema.records import Content
from decisiontool.training import jobs, training_data
from decisiontool.training.jobs import TrainingJob
from decisiontool.training.train_profile import choose_profile
from decisiontool.training.train_result import TrainResult, summarize_run
from decisiontool.training.training_data import TrainingData
from decisiontool_store import content, interactions, logs, outcomes
from decisiontool_store.row_filters import WHOLE_LOG
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run, RunKind

if TYPE_CHECKING:
    from decisiontool.learning.trainer.loop import FitResult, FitSettings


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
    exclude: Collection[Content] = ()
    """States to leave out of `labels`, such as the states of another test set."""
    only: Collection[str] | None = None
    """For a refinement: the ids of the only records to train on."""

    def overrides(self) -> dict[str, Any]:
        """Return every setting that overrides the profile, by dotted key."""
        flags = {
            "train.learner": self.learner,
            "train.seed": self.seed,
            "train.folds": self.folds,
            "train.several_right": self.several_right,
            "train.flip_rate": flip_spec.parse_flip_flag(self.flip_rate),
        }
        return {**self.settings, **{k: v for k, v in flags.items() if v is not None}}


def train(context: Context, config: TrainConfig) -> TrainResult:
    """Train a head on the log's interactions, or on a labelled data set, and store it as a run."""
    overrides, spec, resume = config.overrides(), config.labels, config.resume
    name, n, only = config.name, config.n, config.only
    if config.learner is not None:
        registry.require("learner", config.learner)
    if n is not None and n < 1:
        raise InputError(f"--n is {n}, but must be at least 1.")
    if spec.lacks_source:
        raise InputError("--options, --map and --encoding describe --labels, which is missing.")
    data = None if spec.source is None else resolve_dataset_name(spec.source)
    asked = config.rows.scope
    if data is not None or resume:
        filters.reject_filter(asked, "--resume" if resume else "--labels")
    with begin_read(context) as db:
        needs_log = resume or data is None
        log = (
            find_log(db, context)
            if needs_log
            else logs.find_by_name(db, resolve_log_name(db, context))
        )
        made = (
            run_lookup.find_reusable_run(db, log, name, (RunKind.TRAIN, RunKind.LABELS))
            if config.reuse
            else None
        )
        run_lookup.check_name_available(db, log, None if resume or made else name)
        parent = run_lookup.find_parent(db, log, config.from_head)
        lineage = run_lookup.get_lineage(db, parent) if parent else []
    if log is not None and made is not None:
        note(context, f"{made.name} is there already, so nothing is trained.")
        return summarize_run(log, made, None)
    if log is not None and config.reuse:
        resume = jobs.is_interrupted(context, log.log_id, name)
    parent_id = parent.run_id if parent else None
    if log is not None and resume:
        profile_name = config.profile and profiles.locate(config.profile, context.path).stem
        wanted = {"n": n, "name": name, "parent_id": parent_id, "profile_name": profile_name}
        run_id, job = jobs.find_job_to_resume(
            context, log.log_id, wanted | {"labels": data}, overrides
        )
        note(context, "Resuming an interrupted training.")
        return _carry_out(context, log, job, run_id)
    chosen = choose_profile(
        context,
        log,
        config.profile,
        parent,
        overrides,
        labelled=data is not None,
        refining=only is not None,
    )
    stacks = data is None and only is None and training_data.is_stacking_profile(chosen)
    if stacks and parent and asked is None and n is None and _only_stacks(log, lineage):
        note(
            context, f"The log still holds the rows that made {parent.name}, so this starts afresh."
        )
        parent_id = None
    if stacks and (unused := [key for key in overrides if key in _GRADIENT_KEYS]):
        note(
            context,
            f"The learner auto uses {join_names(unused)} only for questions that it trains by "
            "gradient, such as nouls and scores. Add --learner caps-brier to train all that way.",
        )
    if stacks and overrides.get("train.folds") == 1:
        note(
            context,
            f"The learner auto needs at least 2 folds, so it uses {chosen.config.train.folds}. "
            "Add --learner caps-brier to train a single head.",
        )
    share, scope = chosen.with_label_settings().config.train.held_out, WHOLE_LOG
    if log is not None and data is None:
        scope = filters.resolve_for_learning(
            context, log, asked, parent if only is not None else None
        )
    with begin_read(context) as db:
        last_seq, cutoff = interactions.read_last_seq(db), outcomes.read_latest_arrival(db)
    job = TrainingJob(
        log_id=log.log_id if log else 0,
        profile_name=chosen.name,
        origin=chosen.origin,
        settings=chosen.config.model_dump(),
        n=n,
        name=name,
        parent_id=parent_id,
        last_seq=last_seq,
        cutoff=cutoff,
        command=context.command,
        auxiliary=list(map(resolve_channel_name, config.auxiliary)),
        only=None if only is None else sorted(only),
        scope=filters.filter_to_json(scope),
    )
    if data is not None:
        excluded = sorted(set(map(hash_state, config.exclude)))
        source = LabelSource(
            data, dict(spec.columns or {}), spec.encoding, spec.options, share, excluded
        )
        job = replace(job, labels=vars(source))
    registry.require("learner", job.profile.config.train.learner)
    return _carry_out(context, log, job, None)


def ensure_trained(context: Context, config: TrainConfig) -> Run:
    """Return the run that `config` names. If the log lacks it, resume or start its training."""
    with begin_read(context) as db:
        log = find_log(db, context)
        if run := run_lookup.find_run_by_name(db, log, config.name):
            return run
    if jobs.is_interrupted(context, log.log_id, config.name):
        config = TrainConfig(name=config.name, resume=True)
    run_id = train(context, config).run_id
    with begin_read(context) as db:
        return run_lookup.get_run(db, run_id)


def _only_stacks(log: logs.Log | None, lineage: Sequence[Run]) -> bool:
    """Whether the run and its ancestors learned only what a new stack on this log would learn.

    Stacking on top of them would add nothing but time, and would keep their rows out of the folds.
    """
    return log is not None and all(
        run.log_id == log.log_id
        and (run.kind == RunKind.START or (run.kind == RunKind.TRAIN and is_stack(run)))
        for run in lineage
    )


def _carry_out(
    context: Context, log: logs.Log | None, job: TrainingJob, resumed: str | None
) -> TrainResult:
    began, profile = time.monotonic(), job.profile
    rows = training_data.load_training_data(context, log, job)
    if job.data_sha256 not in (None, rows.data_sha256):
        raise InputError("The rows that this training began with have changed. Train again.")
    if log is None:
        with begin_write(context) as db:
            log = get_or_create_log(db, resolve_log_name(db, context))
    job = replace(job, log_id=log.log_id, data_sha256=rows.data_sha256)
    with begin_read(context) as db:
        parent = run_lookup.find_run(db, log, job.parent_id or run_lookup.START)

    from decisiontool.learning.trainer import loop

    tuning = profile.config.train.tuning_profile
    start = folders.verify_weights(context, parent) if parent else None
    settings = loop.FitSettings(
        profile,
        get_cache_folder(context),
        start,
        rows.flips.channel,
        auxiliary=rows.channels,
        media=get_media_folder(context),
        tuning=profiles.load(tuning, context.path) if rows.stack and tuning else None,
    )
    with folders.lock_run_folder(context, resumed) as folder:
        job.save(folder)
        try:
            name = job.name or f"{profile.config.train.learner}-{rows.title}"
            listener = jobs.publish_progress(folder, log.log_id, name, context.on_event)
            fitted = _fit(context, listener, rows, settings, folder)
        except DecisionToolError as error:
            # It would only fail the same way again. Earlier work outlives a missing model, though.
            if resumed is None or not isinstance(error, ModelError):
                (folder / folders.JOB_FILE).unlink()
            raise
        except KeyboardInterrupt:
            note(context, "Interrupted. `decisiontool train --resume` goes on from here.")
            raise
        draft = replace(
            _draft(job, fitted, rows), run_id=folder.name, seconds=time.monotonic() - began
        )
        checkpoints = [
            runs.StoredCheckpoint(point.step, point.criterion, point.loss, dict(point.diagnostics))
            for point in fitted.checkpoints
        ]
        run = heads.save_run(
            context, draft, checkpoints, rows.roles, job.name, rows.states, rows.folds
        )
    if rows.options:
        with begin_write(context) as db:
            content.save_option_descriptions(db, log.log_id, rows.options)
    if fitted.gain.value < 0 and rows.stack is None:
        caution(
            context,
            "Even the best checkpoint explains the held-out outcomes less well than the head "
            "that training started from. Its confidences may be worse, whatever its accuracy.",
            "worse_than_start",
        )
    return summarize_run(log, run, rows.flips.noise)


def _fit(
    context: Context, on_event: OnEvent, rows: TrainingData, settings: "FitSettings", folder: Path
) -> "FitResult":
    from decisiontool.learning.trainer import schedule
    from decisiontool.learning.trainer.executor import FitTask

    records, fold = len(rows.split.train.records), None
    if rows.folds:
        fold = np.array([rows.folds.get(seq, NO_FOLD) for seq in rows.field_seqs])
        records = round(records * np.mean(fold != 0))
    steps = schedule.step_budget(records, settings.profile.config.train)
    training = FitTask(rows.split, fold, settings, steps, rows.stack)
    if context.executor is None:
        return training.run(folder, on_event)
    return context.executor.fit(training, folder, on_event)


def _draft(job: TrainingJob, fitted: "FitResult", rows: TrainingData) -> Run:
    plan = job.profile.config.train
    variant = "" if job.profile_name == profiles.DEFAULT else f"-{job.profile_name}"
    variant += "-several" * plan.several_right
    return Run(
        run_id="",
        log_id=job.log_id,
        name=f"{plan.learner}{variant}-{rows.title}-s{plan.seed}",
        kind=RunKind.TRAIN if job.labels is None else RunKind.LABELS,
        parent_id=job.parent_id,
        learner=plan.learner,
        profile=job.profile_name,
        settings=job.settings,
        seed=plan.seed,
        n=rows.n,
        steps=fitted.steps,
        selected_step=fitted.selected_step,
        outcome_cutoff=job.cutoff,
        data_sha256=rows.data_sha256,
        provenance={"device": fitted.device, "processes": fitted.processes}
        | ({"command": job.command} if job.command else {}),
        diagnostics={
            **rows.diagnostics,
            "rows_trained": fitted.rows_trained,
            "steps_per_epoch": -(-fitted.records_trained // plan.batch_size),
            "counts": fitted.counts,
            "criterion": fitted.criterion,
            "start_criterion": fitted.start_criterion,
            "gain": asdict(fitted.gain),
            "temperature": fitted.temperature,
            "fold_steps": fitted.fold_steps,
            **fitted.facts,
        },
    )
