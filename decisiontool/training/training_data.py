"""What a training learns from: a log's answered interactions, or a data set's labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from decisiontool import flip_spec, provenance
from decisiontool.context import Context, begin_read, caution, note
from decisiontool.data.datasets import auxiliary_labels
from decisiontool.data.datasets.locations import CALIBRATION, VALIDATION
from decisiontool.errors import InputError
from decisiontool.evaluation.off_policy import label_noise
from decisiontool.evaluation.off_policy.holdout import OutcomeHistory, RowsUsed
from decisiontool.evaluation.off_policy.label_noise import NoiseModel
from decisiontool.labels import labelled_data
from decisiontool.logs import filters, training_rows
from decisiontool.logs.option_catalog import (
    GroupedRows,
    OptionCatalog,
    hash_gold_labels,
    make_gold_labels,
)
from decisiontool.logs.overview import warn_if_one_sided
from decisiontool.profiles import AUTO_LEARNER, Profile
from decisiontool.runs import run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.runs.training_stats import is_stack
from decisiontool.schema.channels import ChannelRows
from decisiontool.schema.records import DEFAULT_QUESTION, Field, encode_json
from decisiontool.stats.outcome_likelihood import NO_FLIPS
from decisiontool.training import source_balancing
from decisiontool.training.fold_assignment import FoldAssignment, assign_folds
from decisiontool.training.jobs import TrainingJob
from decisiontool.training.stack_plan import plan_stack
from decisiontool_store import counts, gold, interactions, logs
from decisiontool_store.content import StoredOption
from decisiontool_store.interactions import Interaction

if TYPE_CHECKING:
    from decisiontool.learning.learner import Learner
    from decisiontool.learning.rows import Split
    from decisiontool.learning.trainer.auto import StackPlan

_FEW_HELD_OUT = 30
_MAX_CALIBRATION_RECORDS = 4000
_NO_FLIPS = NoiseModel(NO_FLIPS)


@dataclass(frozen=True)
class TrainingData:
    split: "Split"
    """With folds, all the rows are in `train`."""
    n: int
    title: str
    """What tells the run's name from that of the same learner on other rows."""
    data_sha256: str
    diagnostics: dict[str, Any]
    roles: dict[str, list[int]] = field(default_factory=dict)
    """A log's rows, by seq."""
    states: dict[str, list[str]] = field(default_factory=dict)
    """A data set's rows, by role."""
    channels: list[ChannelRows] = field(default_factory=list)
    folds: dict[int, int] = field(default_factory=dict)
    """By seq."""
    field_seqs: list[int] = field(default_factory=list)
    """The seq of each field in `split.train`."""
    flips: NoiseModel = _NO_FLIPS
    options: list[StoredOption] = field(default_factory=list)
    """A data set's, where all its rows ask one choice. They count only in a log that has none."""
    stack: "StackPlan | None" = None
    """Set where the learner `auto` trains a stack. `split` then holds pending rows too."""


def is_stacking_profile(profile: Profile) -> bool:
    """A stack takes one option to be right, so otherwise `auto` trains an ensemble by gradient."""
    return profile.config.train.learner == AUTO_LEARNER and not profile.config.train.several_right


def load_training_data(context: Context, log: logs.Log | None, job: TrainingJob) -> TrainingData:
    sides = auxiliary_labels.merge_channel_rows(
        auxiliary_labels.load(each, context.on_event).training_rows for each in job.auxiliary
    )
    on_log = log is not None and job.labels is None
    rows = _of_log(context, log, job) if log and on_log else _of_labels(context, log, job)
    if not sides:
        return rows
    for side in sides:
        note(context, f"The {side.name} channel learns from {len(side.texts):,} texts.")
    texts = [encode_json(text) for side in sides for text in side.texts]
    known = ((s.name, *row) for s in sides for row in zip(s.texts, s.known, strict=True))
    return replace(
        rows,
        channels=sides,
        data_sha256=provenance.hash_rows([(rows.data_sha256,), *known]),
        states=rows.states | {"train": [*rows.states.get("train", []), *texts]},
        diagnostics=rows.diagnostics | {"auxiliary": job.auxiliary},
    )


def _of_log(context: Context, log: logs.Log, job: TrainingJob) -> TrainingData:
    profile, scope = job.profile, filters.filter_from_json(job.scope)
    stacks = is_stacking_profile(profile) and job.only is None
    with begin_read(context) as db:
        logged = interactions.read(db, log.log_id, scope, cutoff=job.cutoff, answered=not stacks)
        size = counts.count_rows(db, log.log_id, scope)
        catalogue = OptionCatalog.load(db, log.log_id)
        parent = run_lookup.get_run(db, job.parent_id) if job.parent_id else None
        exposure = RowsUsed.read(db, parent)
    seen = exposure.trained | exposure.folds.keys()
    usable, picks = training_rows.select_with_external_picks(
        [r for r in logged if r.seq <= job.last_seq], catalogue
    )
    rows, plan = _capped(context, log, usable, size, job.n), profile.config.train
    if stacks:
        return _for_stack(
            context,
            log,
            job,
            catalogue.group_rows(rows),
            picks,
            assign_folds(rows, plan.folds, seen, plan.seed),
        )
    folded = plan.folds > 1 and job.only is None
    folds = assign_folds(rows, plan.folds, seen, plan.seed).fold if folded else {}
    # A stack has learned from every row, so going on from one has to hold out rows of its folds.
    barred = exposure.trained if parent is not None and is_stack(parent) else seen
    taught, held = (rows, []) if folds else training_rows.split_holdout(rows, plan.held_out, barred)
    if familiar := sum(row.seq in seen for row in held):
        caution(
            context,
            f"The starting head learned from {familiar:,} of the {len(held):,} held-out rows, so "
            "they don't show how it does on new cases.",
            "leaked_rows",
        )
    if job.only is not None:
        wanted = set(job.only)
        taught = [row for row in taught if row.id in wanted]
        rows = [*taught, *held]

    from decisiontool.learning.learner import Need
    from decisiontool.learning.rows import Split

    name, learner = plan.learner, _learner(context, profile)
    needs, several = learner.needs, plan.several_right
    if several:
        _check_several_right(name, learner, plan.flip_rate, taught)
    if Need.PROPENSITY in needs and (lacking := sum(row.propensity is None for row in taught)):
        raise InputError(
            f"{name} weights by propensities, and {lacking:,} of these interactions have "
            "none. Try --learner caps-brier, which needs none."
        )
    answers = _gold(context, log, taught, name) if Need.GOLD in needs else None
    _announce(
        context, profile, f"{len(taught):,} interactions of the log {log.name}", len(folds or held)
    )
    if all(row.correction is None for row in taught):
        right = sum(bool(row.outcome) for row in rows)
        warn_if_one_sided(context, right, len(rows) - right)
    history = OutcomeHistory(log, catalogue, rows, job.cutoff)
    found = label_noise.resolve_noise_model(
        context, plan.flip_rate, history, HeadRef(parent or profile)
    )
    if not (found.channel.is_clean or learner.denoises):
        caution(
            context,
            f"{name} takes outcomes as they are, so only the choice of its checkpoint allows for "
            "flips. caps-log and caps-brier train through them.",
            "learner_ignores_flips",
        )
    grouped = catalogue.group_rows(taught)
    train = training_rows.build_feedback_rows(grouped, answers, several)
    return TrainingData(
        split=Split(
            train,
            training_rows.build_feedback_rows(catalogue.group_rows(held), None, several)
            if held
            else train,
        ),
        n=len(rows),
        title=f"n{len(rows)}" + f"-k{plan.folds}" * bool(folds),
        data_sha256=training_rows.hash_interactions([*taught, *held], answers),
        diagnostics={
            "held_out": len(folds or held),
            "held_out_sha256": training_rows.hash_interactions(held or rows),
            **vars(found.channel),
            **({filters.DIAGNOSTICS_KEY: job.scope} if job.scope else {}),
        },
        roles={
            "train": [row.seq for row in taught if row.seq not in folds],
            "select": [row.seq for row in held],
        },
        folds=folds,
        field_seqs=[row.seq for row in grouped.rows],
        flips=found,
    )


def _for_stack(
    context: Context,
    log: logs.Log,
    job: TrainingJob,
    grouped: GroupedRows[Interaction],
    picks: dict[int, str],
    folds: FoldAssignment,
) -> TrainingData:
    from decisiontool.learning.rows import Split

    profile, plan = job.profile, job.profile.config.train
    _learner(context, profile)
    if job.auxiliary:
        raise InputError("--auxiliary needs gradient training. Add --learner caps-log.")
    split = "periods of time" if folds.timed else "random folds"
    note(
        context,
        f"Training {plan.learner} (profile {profile.name}, seed {plan.seed}) on "
        f"{len(grouped.rows):,} interactions of the log {log.name}, in {plan.folds} {split}.",
    )
    pending = sum(row.outcome is None for row in grouped.rows)
    grouped, stack = plan_stack(context, grouped, picks, folds)
    rows = grouped.rows
    taught = training_rows.build_feedback_rows(grouped)
    digest = training_rows.hash_interactions(rows)
    return TrainingData(
        split=Split(taught, taught),
        n=len(rows),
        title=f"n{len(rows)}",
        data_sha256=digest,
        diagnostics={
            "held_out": sum(row.seq in folds.fold for row in rows if row.outcome is not None),
            "held_out_sha256": digest,
            "pending": pending,
            **({filters.DIAGNOSTICS_KEY: job.scope} if job.scope else {}),
        },
        roles={"train": [row.seq for row in rows if row.seq not in folds.fold]},
        folds=folds.fold,
        field_seqs=[row.seq for row in rows],
        flips=_NO_FLIPS
        if plan.flip_rate == flip_spec.AUTO
        else NoiseModel.from_rates(plan.flip_rate),
        stack=stack,
    )


def _check_several_right(
    name: str, learner: "Learner", flip_rate: flip_spec.FlipSpec, rows: Sequence[Interaction]
) -> None:
    if not learner.separately:
        raise InputError(f"{name} takes one option to be right. Try --learner caps-log.")
    if flip_rate == flip_spec.AUTO:
        raise InputError(
            "Where several options can be right, flips can't be told from luck. Give their rate, "
            "or --flip-rate 0."
        )
    if not any(row.asked.kind == "choice" for row in rows):
        raise InputError("--several-right is about choice questions, and the log has none.")


def _of_labels(context: Context, log: logs.Log | None, job: TrainingJob) -> TrainingData:
    assert job.labels is not None
    plan = job.profile.config.train
    if plan.folds > 1 or plan.flip_rate or plan.several_right:
        raise InputError(
            "--folds, --flip-rate and --several-right are for a log's outcomes, not for --labels."
        )
    profile = job.profile
    posed = labelled_data.load_splits(context, labelled_data.LabelSource(**job.labels))
    with begin_read(context) as db:
        catalogue = OptionCatalog.load(db, log.log_id if log else None)
    if posed.repeats or posed.overlaps:
        note(
            context,
            f"{posed.name}: dropping {posed.repeats:,} repeats and {posed.overlaps:,} texts that a "
            "held-out split has.",
        )
    eligible = posed.splits["train"]
    sources = len(source_balancing.group_by_source(posed.splits["train"]))
    if sources > 1:
        eligible = source_balancing.cap_per_source(eligible, plan.source_cap)
        cap = f"at most {plan.source_cap:,} questions"
        note(context, f"Drawing equally from {sources} sources, each with {cap}.")
    records = list(dict.fromkeys(example.id for example in eligible))
    if job.n is not None and job.n > len(records):
        note(context, f"{posed.name} has only {len(records):,} records to train on.")
    wanted = set(records[: job.n] if job.only is None else job.only)
    calibration = posed.splits.get(CALIBRATION, [])
    taught, held, tuning = (
        catalogue.group_rows(make_gold_labels(catalogue.remap_examples(examples)))
        for examples in (
            [example for example in posed.splits["train"] if example.id in wanted],
            source_balancing.sample_per_source(posed.splits[VALIDATION], plan.validation_records),
            source_balancing.sample_per_source(calibration, _MAX_CALIBRATION_RECORDS),
        )
    )

    from decisiontool.learning.learner import Need
    from decisiontool.learning.rows import Split

    learner, arm = _learner(context, profile), profile.config.arm
    if Need.PROPENSITY in learner.needs and not learner.samples:
        raise InputError(
            f"{profile.config.train.learner} weights by propensities, which labels don't have. "
            "Leave out --learner, to train on the labels themselves."
        )
    rows = f"{len(taught.records):,} labelled records of {posed.name}"
    _announce(context, profile, rows, len(held.records))
    if learner.samples:
        note(
            context,
            f"As a bandit arm, it learns only whether each of {arm.group_size} actions drawn for a "
            f"question was right, with a KL term of {arm.kl:g}.",
        )
    return TrainingData(
        split=Split(
            *(
                source_balancing.build_balanced_rows(taught, taught=True),
                source_balancing.build_balanced_rows(held),
            ),
            labelled=True,
            calibration=source_balancing.build_balanced_rows(tuning) if tuning.rows else None,
        ),
        n=len(taught.records),
        title=posed.name,
        data_sha256=hash_gold_labels([*taught.rows, *held.rows, *tuning.rows]),
        diagnostics={
            "held_out": len(held.rows),
            "held_out_sha256": hash_gold_labels(held.rows),
            labelled_data.LABELS_KIND: job.labels,
        },
        states={
            role: list(dict.fromkeys(row.state for row in own.rows))
            for role, own in (("train", taught), ("select", held), ("calibrate", tuning))
        },
        options=_sole_options(taught.fields),
    )


def _sole_options(fields: Sequence[Field]) -> list[StoredOption]:
    distinct = {id(each): each for each in fields}.values()
    if len({(each.question, each.kind, frozenset(each.keys)) for each in distinct}) > 1:
        return []
    if (fields[0].question, fields[0].kind) != (DEFAULT_QUESTION, "choice"):
        return []
    return [
        StoredOption(
            *(DEFAULT_QUESTION, option.key, option.name),
            description=None if option.description is None else encode_json(option.description),
            usual=False,
        )
        for option in fields[0].options
    ]


def _learner(context: Context, profile: Profile) -> "Learner":
    """Refuses a profile that the head or the learner can't work with."""
    from decisiontool.learning.trainer import loop
    from decisiontool.learning.wrappers import storage

    storage.validate_head_settings(profile.head_type, profile.head_settings, profile.origin)
    learner = loop.make_learner(profile)
    if learner.caution:
        caution(context, f"{profile.config.train.learner}: {learner.caution}", "learner_caveat")
    return learner


def _announce(context: Context, profile: Profile, rows: str, held: int) -> None:
    plan = profile.config.train
    choice = f"{held:,} more will choose the checkpoint"
    if plan.folds > 1:
        held //= plan.folds
        choice = (
            f"each of {plan.folds} heads will leave out about {held:,} to choose its checkpoint"
        )
    note(
        context,
        f"Training {plan.learner} (profile {profile.name}, seed {plan.seed}) on {rows}; {choice}.",
    )
    if held < _FEW_HELD_OUT:
        caution(context, f"With {held} held out, that choice is mostly luck.", "small_holdout")


def _capped(
    context: Context, log: logs.Log, rows: list[Interaction], size: int, n: int | None
) -> list[Interaction]:
    """The first `n` of a simulated log, as published, and the newest `n` of a real one."""
    if not size:
        raise InputError(f"The log {log.name} is empty, so there is nothing to train on.")
    if not rows:
        raise InputError(
            f"None of the {size:,} interactions in the log {log.name} can be learned from: each "
            "had only one option, or is pending and has no pick that this learner can use. Log "
            "some outcomes first."
        )
    if n is not None and n > len(rows):
        note(
            context, f"The log has only {len(rows):,} interactions to learn from, so all are used."
        )
    if n is None:
        return rows
    return rows[:n] if log.simulated else rows[-n:]


def _gold(
    context: Context, log: logs.Log, rows: list[Interaction], learner: str
) -> dict[tuple[str, str, str], str]:
    with begin_read(context) as db:
        labelled = gold.read(db, log.log_id, gold.LOGGED_SPLIT)
    known = {(row.id, row.question, row.label): row.answer for row in labelled}
    keys = [(row.id, row.question, row.label) for row in rows]
    if lacking := sum(key not in known for key in keys):
        raise InputError(
            f"{learner} needs a data set's labels, and {lacking:,} interactions of the log "
            f"{log.name} have none. Try --learner caps-brier, which needs only outcomes."
        )
    return {key: known[key] for key in keys}
