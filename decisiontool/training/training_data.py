"""Builds the rows that a training learns from, out of a log or a labelled data set."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from decisiontool import flip_spec, provenance
from decisiontool.context import Context
from decisiontool.data.datasets import auxiliary_labels
from decisiontool.data.datasets.locations import CALIBRATION, VALIDATION
from decisiontool.errors import InputError
from decisiontool.evaluation.off_policy.holdout import HeadProvenance, OutcomeHistory
from decisiontool.evaluation.off_policy.label_noise import (
    NoiseModel,
    resolve_noise_model,
    select_evidence,
)
from decisiontool.labels import labelled_data
from decisiontool.logs import filters, training_rows
from decisiontool.logs.assumptions import has_random_outcomes, is_one_right_supported
from decisiontool.logs.option_catalog import (
    GroupedRows,
    OptionCatalog,
    hash_gold_labels,
    make_gold_labels,
)
from decisiontool.logs.overview import warn_if_one_sided
from decisiontool.logs.units import number_copies, number_units
from decisiontool.profiles import Profile, Settings, validate
from decisiontool.runs.run_lookup import HeadRef, find_run, list_start_runs
from decisiontool.runs.training_stats import is_stack
from decisiontool.schema.channels import ChannelRows
from decisiontool.stacking.baseline import OutcomeSupport
from decisiontool.stats.outcome_likelihood import NO_FLIPS
from decisiontool.training import source_balancing
from decisiontool.training.fold_assignment import FoldAssignment, assign_folds
from decisiontool.training.jobs import TrainingJob
from decisiontool.training.source_balancing import build_balanced_rows, sample_per_source
from decisiontool.training.stack_plan import measure_missing_share, plan_stack
from decisiontool_runtime.arrays import Ints
from decisiontool_runtime.heads.predictor import NO_FOLD
from decisiontool_runtime.schema.records import DEFAULT_QUESTION, Field, Record, encode_json
from decisiontool_runtime.schema.stored_options import StoredOption
from decisiontool_store import counts, gold, interactions, logs
from decisiontool_store.interactions import Interaction
from decisiontool_store.sql import Db
from decisiontool_store.tracking.runs import Run

if TYPE_CHECKING:
    from decisiontool.learning.learner import Learner
    from decisiontool.learning.rows import Split
    from decisiontool.learning.trainer.auto import StackPlan

_FEW_HELD_OUT = 30
_MAX_CALIBRATION_RECORDS = 4000
_NO_FLIPS = NoiseModel(NO_FLIPS)


@dataclass(frozen=True)
class TrainingInputs:
    """What a job needs from the store, read in one transaction."""

    log: logs.Log | None
    parent: Run | None
    catalog: OptionCatalog
    start: HeadProvenance
    """The head that training starts from. Its rows are read only for a training on the log."""
    interactions: Sequence[Interaction] = ()
    log_size: int = 0
    """The number of interactions that pass the job's filter, whether or not they are usable."""
    starts: Sequence[Run] = ()
    one_right: bool = False
    """Whether the log or the user supports one right option for each choice."""

    @classmethod
    def read(cls, db: Db, log: logs.Log | None, job: TrainingJob) -> "TrainingInputs":
        parent = find_run(db, log, job.parent_id) if job.parent_id else None
        catalog = OptionCatalog.load(db, log.log_id if log else None)
        head = HeadRef(parent or job.profile)
        if log is None or job.labels is not None:
            return cls(log, parent, catalog, HeadProvenance(head))
        scope, answered = filters.filter_from_json(job.scope), not job.trains_stack
        logged = interactions.read(db, log.log_id, scope, cutoff=job.cutoff, answered=answered)
        rows = [row for row in logged if row.seq <= job.last_seq]
        size = counts.count_rows(db, log.log_id, scope)
        judged = select_evidence(rows, job.profile.config.train.flip_rate) if answered else []
        start = HeadProvenance.read(db, head, judged)
        starts, one_right = list_start_runs(db, log), is_one_right_supported(db, log)
        return cls(log, parent, catalog, start, rows, size, starts, one_right)


@dataclass(frozen=True)
class TrainingData:
    """The rows to fit, and what the run will store about them."""

    rows: "Split | tuple[Sequence[Record], StackPlan]"
    """A stack's records and plan, or else the training and held-out rows. With folds, all rows are
    in `train`."""
    n: int
    title: str
    """The part of the run's default name that describes the rows, such as `n400`."""
    data_sha256: str
    diagnostics: dict[str, Any]
    roles: dict[str, list[int]] = field(default_factory=dict)
    """The seqs of a log's rows, by role."""
    states: dict[str, list[str]] = field(default_factory=dict)
    """The states of a data set's rows, by role."""
    channels: list[ChannelRows] = field(default_factory=list)
    folds: dict[int, int] = field(default_factory=dict)
    """Each row's fold, by seq."""
    field_folds: Ints | None = None
    """The fold of each training field, or None if there are no folds."""
    flips: NoiseModel = _NO_FLIPS
    options: list[StoredOption] = field(default_factory=list)
    """A data set's options, if all its rows ask one choice. Only a log with none uses them."""


def load_training_data(context: Context, job: TrainingJob, inputs: TrainingInputs) -> TrainingData:
    """Build the job's rows, including those of its auxiliary channels."""
    channels = auxiliary_labels.merge_channel_rows(
        auxiliary_labels.load(name, context.on_event).training_rows for name in job.auxiliary
    )
    if inputs.log and job.labels is None:
        data = _build_log_data(context, inputs.log, job, inputs)
    else:
        data = _build_labelled_data(context, job, inputs.catalog)
    if not channels:
        return data
    for channel in channels:
        context.note(f"The {channel.name} channel learns from {len(channel.texts):,} texts.")
    texts = [encode_json(text) for channel in channels for text in channel.texts]
    labels = ((c.name, *row) for c in channels for row in zip(c.texts, c.known, strict=True))
    return replace(
        data,
        channels=channels,
        data_sha256=provenance.hash_rows([(data.data_sha256,), *labels]),
        states=data.states | {"train": [*data.states.get("train", []), *texts]},
        diagnostics=data.diagnostics | {"auxiliary": job.auxiliary},
    )


def _build_log_data(
    context: Context, log: logs.Log, job: TrainingJob, inputs: TrainingInputs
) -> TrainingData:
    profile, catalog = job.profile, inputs.catalog
    settings, stacks = profile.config.train, job.trains_stack
    usable, picks = training_rows.select_with_external_picks(inputs.interactions, catalog)
    rows = _limit_rows(context, log, usable, inputs.log_size, job.n)
    seen = inputs.start.used.trained | inputs.start.used.folds.keys()
    folded = stacks or (settings.folds > 1 and job.only is None)
    assignment = assign_folds(rows, settings.folds, seen, settings.seed) if folded else None
    folds = assignment.fold if assignment else {}
    train, held = (rows, []) if folded else _split_holdout(context, rows, job, inputs, seen)
    if job.only is not None:
        rows = [*train, *held]

    grouped = catalog.group_rows(train)
    description = f"{len(train):,} interactions from the log '{log.name}'"
    answers, flips = None, _NO_FLIPS
    prepared: Split | tuple[Sequence[Record], StackPlan]
    if assignment and stacks:
        _validate_head(profile)
        validate(Settings, profile.config.learner, profile.origin, "learner")
        if job.auxiliary:
            raise InputError("--auxiliary needs gradient training. Add --learner caps-log.")
        kind = "periods of time" if assignment.timed else "random folds"
        _note_start(context, profile, f"{description}, in {settings.folds} {kind}")
        pending = sum(row.outcome is None for row in rows)
        answered = sum(row.seq in folds for row in rows if row.outcome is not None)
        random = has_random_outcomes(log)
        support = OutcomeSupport(
            one_right=np.array([inputs.one_right or f.kind != "choice" for f in grouped.fields]),
            random_outcomes=random,
            missing_share=measure_missing_share(inputs.interactions, usable, random),
        )
        grouped, stack = plan_stack(context, grouped, picks, assignment, support)
        rows = train = grouped.rows
        prepared = grouped.records, stack
        if settings.flip_rate != flip_spec.AUTO:
            flips = NoiseModel.from_rates(settings.flip_rate)
        diagnostics: dict[str, Any] = {"held_out": answered, "pending": pending}
    else:
        learner = _make_learner(context, profile)
        _check_learner_needs(profile, learner, train)
        answers = _read_gold_if_needed(context, log, train, settings.learner, learner)
        _note_gradient_start(context, profile, description, len(folds or held))
        if all(row.correction is None for row in train):
            right = sum(bool(row.outcome) for row in rows)
            warn_if_one_sided(context, right, len(rows) - right)
        # The training's own setting decides, because a flag may overrule what the log states.
        assumed = replace(log, settings=log.settings | {"one_right": not settings.several_right})
        history = OutcomeHistory(assumed, catalog, rows, job.cutoff, starts=inputs.starts)
        flips = resolve_noise_model(context, settings.flip_rate, history, inputs.start)
        if not (flips.channel.is_clean or learner.denoises):
            context.caution(
                f"{settings.learner} takes outcomes as they are, so only the choice of checkpoint "
                "allows for flipped outcomes. caps-log and caps-brier also do so in training.",
                "learner_ignores_flips",
            )
        diagnostics = {"held_out": len(folds or held), **asdict(flips.channel)}
        several = settings.several_right
        prepared = _build_split(grouped, catalog.group_rows(held), answers, assignment, several)
    diagnostics["held_out_sha256"] = training_rows.hash_interactions(held or rows)
    if job.scope:
        diagnostics[filters.DIAGNOSTICS_KEY] = job.scope
    return TrainingData(
        rows=prepared,
        n=len(rows),
        title=f"n{len(rows)}-k{settings.folds}" if folds and not stacks else f"n{len(rows)}",
        data_sha256=training_rows.hash_interactions([*train, *held], answers),
        diagnostics=diagnostics,
        roles={
            "train": [row.seq for row in train if row.seq not in folds],
            "select": [row.seq for row in held],
        },
        folds=folds,
        field_folds=np.array([folds.get(r.seq, NO_FOLD) for r in grouped.rows]) if folds else None,
        flips=flips,
    )


def _build_split(
    train: GroupedRows[Interaction],
    held: GroupedRows[Interaction],
    answers: dict[tuple[str, str, str], str] | None,
    assignment: FoldAssignment | None,
    several_right: bool,
) -> "Split":
    from decisiontool.learning.rows import Split

    train_rows = held_rows = training_rows.build_feedback_rows(train, answers, several_right)
    if assignment:
        units = [assignment.unit[row.seq] for row in train.rows]
        train_rows = held_rows = replace(train_rows, units=np.array(units))
    elif held.rows:
        held_rows = training_rows.build_feedback_rows(held, None, several_right)
        held_rows = replace(held_rows, units=np.array(number_units(held.rows, 1).numbers))
    return Split(train_rows, held_rows)


def _limit_rows(
    context: Context, log: logs.Log, rows: list[Interaction], log_size: int, n: int | None
) -> list[Interaction]:
    """Return the first `n` rows of a simulated log, as published, or a real log's newest `n`."""
    if not log_size:
        raise InputError(f"The log '{log.name}' is empty, so there is nothing to train on.")
    if not rows:
        raise InputError(
            f"None of the {log_size:,} interactions in the log '{log.name}' can be learned from: "
            "each had only one option, or is pending and has no pick that this learner can use. "
            "Log some outcomes first."
        )
    if n is None:
        return rows
    if n > len(rows):
        context.note(f"The log has only {len(rows):,} interactions to learn from. All are used.")
    return rows[:n] if log.simulated else rows[-n:]


def _split_holdout(
    context: Context,
    rows: list[Interaction],
    job: TrainingJob,
    inputs: TrainingInputs,
    seen: set[int],
) -> tuple[list[Interaction], list[Interaction]]:
    """Return the training and held-out rows. `seen` has the seqs that the parent learned from."""
    # A stack has learned from every row, so a run that continues from one holds out fold rows.
    barred = inputs.start.used.trained if inputs.parent and is_stack(inputs.parent) else seen
    train, held = training_rows.split_holdout(rows, job.profile.config.train.held_out, barred)
    if leaked := sum(row.seq in seen for row in held):
        context.caution(
            f"The starting head learned from {leaked:,} of the {len(held):,} held-out rows, so "
            "they don't show how it does on new cases.",
            "leaked_rows",
        )
    if job.only is not None:
        ids = set(job.only)
        train = [row for row in train if row.id in ids]
    return train, held


def _check_learner_needs(profile: Profile, learner: "Learner", rows: list[Interaction]) -> None:
    """Raise InputError if the learner can't train on these rows with these settings."""
    from decisiontool.learning.learner import Need

    settings, name = profile.config.train, profile.config.train.learner
    if settings.several_right:
        if not learner.separately:
            raise InputError(
                f"{name} takes one option to be right. Try --learner caps-log, or --one-right."
            )
        if settings.flip_rate == flip_spec.AUTO:
            raise InputError(
                "With --several-right, the flip rate can't be estimated, since a flipped outcome "
                "can't be told from luck. Give the rate with --flip-rate, or --flip-rate 0."
            )
        if not any(row.asked.kind == "choice" for row in rows):
            raise InputError("--several-right is about choice questions, and the log has none.")
    if Need.PROPENSITY in learner.needs and (missing := sum(r.propensity is None for r in rows)):
        raise InputError(
            f"{name} weights by propensities, and {missing:,} of these interactions have "
            "none. Try --learner caps-brier, which needs none."
        )


def _read_gold_if_needed(
    context: Context, log: logs.Log, rows: list[Interaction], name: str, learner: "Learner"
) -> dict[tuple[str, str, str], str] | None:
    """Return the rows' labels by (id, question, label), but only to a learner that needs them."""
    from decisiontool.learning.learner import Need

    if Need.GOLD not in learner.needs:
        return None
    with context.begin_read() as db:
        labels = gold.read(db, log.log_id, gold.LOGGED_SPLIT)
    answers = {(row.id, row.question, row.label): row.answer for row in labels}
    keys = [(row.id, row.question, row.label) for row in rows]
    if missing := sum(key not in answers for key in keys):
        raise InputError(
            f"{name} needs a data set's labels, and {missing:,} interactions in the log "
            f"'{log.name}' have none. Try --learner caps-brier, which needs only outcomes."
        )
    return {key: answers[key] for key in keys}


def _build_labelled_data(
    context: Context, job: TrainingJob, catalog: OptionCatalog
) -> TrainingData:
    assert job.labels is not None
    profile = job.profile
    settings, arm = profile.config.train, profile.config.arm
    if settings.folds > 1 or settings.flip_rate or settings.several_right:
        raise InputError(
            "--folds, --flip-rate and --several-right are for a log's outcomes, not for --labels."
        )
    dataset = labelled_data.load_splits(context, labelled_data.LabelSource(**job.labels))
    if dataset.repeats or dataset.overlaps:
        context.note(
            f"{dataset.name}: dropping {dataset.repeats:,} repeats and {dataset.overlaps:,} texts "
            "that are also in a held-out split."
        )
    eligible = examples = dataset.splits["train"]
    if (sources := len(source_balancing.group_by_source(examples))) > 1:
        eligible = source_balancing.cap_per_source(examples, settings.source_cap)
        cap = f"at most {settings.source_cap:,} questions"
        context.note(f"Drawing equally from {sources} sources, each with {cap}.")
    records = list(dict.fromkeys(example.id for example in eligible))
    if job.n is not None and job.n > len(records):
        context.note(f"{dataset.name} has only {len(records):,} records to train on.")
    ids = set(records[: job.n] if job.only is None else job.only)
    train, held, calibration = (
        catalog.group_rows(make_gold_labels(catalog.remap_examples(part)))
        for part in (
            [example for example in examples if example.id in ids],
            sample_per_source(dataset.splits[VALIDATION], settings.validation_records),
            sample_per_source(dataset.splits.get(CALIBRATION, []), _MAX_CALIBRATION_RECORDS),
        )
    )

    from decisiontool.learning.learner import Need
    from decisiontool.learning.rows import Split

    learner = _make_learner(context, profile)
    if Need.PROPENSITY in learner.needs and not learner.samples:
        raise InputError(
            f"{settings.learner} weights by propensities, which labels don't have. "
            "Leave out --learner, to train on the labels themselves."
        )
    description = f"{len(train.records):,} labelled records of {dataset.name}"
    _note_gradient_start(context, profile, description, len(held.records))
    if learner.samples:
        context.note(
            f"{settings.learner} trains as a bandit arm. It draws {arm.group_size} actions per "
            f"question and learns only whether each was right, with a KL term of {arm.kl:g}."
        )
    held_units = number_copies([row.id for row in held.rows], [row.state for row in held.rows])
    return TrainingData(
        rows=Split(
            build_balanced_rows(train, for_training=True),
            replace(build_balanced_rows(held), units=held_units),
            labelled=True,
            calibration=build_balanced_rows(calibration) if calibration.rows else None,
        ),
        n=len(train.records),
        title=dataset.name,
        data_sha256=hash_gold_labels([*train.rows, *held.rows, *calibration.rows]),
        diagnostics={
            "held_out": len(held.rows),
            "held_out_sha256": hash_gold_labels(held.rows),
            labelled_data.LABELS_KIND: job.labels,
        },
        states={
            role: list(dict.fromkeys(row.state for row in part.rows))
            for role, part in (("train", train), ("select", held), ("calibrate", calibration))
        },
        options=_find_shared_options(train.fields),
    )


def _find_shared_options(fields: Sequence[Field]) -> list[StoredOption]:
    """Return the options if every field is the default question with the same choice."""
    distinct = {id(item): item for item in fields}.values()
    if len({(item.question, item.kind, frozenset(item.keys)) for item in distinct}) > 1:
        return []
    if (fields[0].question, fields[0].kind) != (DEFAULT_QUESTION, "choice"):
        return []
    options = []
    for option in fields[0].options:
        text = None if option.description is None else encode_json(option.description)
        options.append(StoredOption(DEFAULT_QUESTION, option.key, option.name, text, usual=False))
    return options


def _validate_head(profile: Profile) -> None:
    from decisiontool.learning.head_files import validate_head_settings

    validate_head_settings(profile.head_type, profile.head_settings, profile.origin)


def _make_learner(context: Context, profile: Profile) -> "Learner":
    """Build the profile's learner. Raise InputError if it or the head rejects the settings."""
    from decisiontool.learning.trainer import loop

    _validate_head(profile)
    learner = loop.make_learner(profile)
    if learner.caution:
        context.caution(f"{profile.config.train.learner}: {learner.caution}", "learner_caveat")
    return learner


def _note_start(context: Context, profile: Profile, rows: str) -> None:
    learner, seed = profile.config.train.learner, profile.config.train.seed
    context.note(f"Training {learner} (profile {profile.name}, seed {seed}) on {rows}.")


def _note_gradient_start(context: Context, profile: Profile, rows: str, held: int) -> None:
    """Report the start of training, and warn if few rows will choose the checkpoint."""
    selection = f"Another {held:,} are held out to choose the checkpoint"
    if (folds := profile.config.train.folds) > 1:
        held //= folds
        selection = f"Each of {folds} heads holds out about {held:,} to choose its checkpoint"
    _note_start(context, profile, f"{rows}. {selection}")
    if held < _FEW_HELD_OUT:
        text = f"With only {held} held out, the choice of checkpoint is unreliable."
        context.caution(f"{text} Train on more rows if you can.", "small_holdout")
