"""What a training learns from: a log's answered interactions, or a data set's labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from decisiontool import flips, provenance
from decisiontool.data import channels
from decisiontool.data.places import CALIBRATION, VALIDATION
from decisiontool.errors import InputError
from decisiontool.profiles import AUTO_LEARNER, Profile
from decisiontool.schema.channels import ChannelRows
from decisiontool.schema.records import DEFAULT_QUESTION, Field, encoded
from decisiontool.stats.outcomes import CLEAN
from decisiontool.workflows import balancing, feedback, flipped, labels, naming, scoping
from decisiontool.workflows.catalogue import Catalogue, Grouped, gold_rows, sha256_of_gold
from decisiontool.workflows.context import Context, caution, note, reading
from decisiontool.workflows.flipped import Flips
from decisiontool.workflows.folding import Folds, assign_folds
from decisiontool.workflows.jobs import Job
from decisiontool.workflows.logs import warn_if_one_sided
from decisiontool.workflows.stack_plan import plan_stack
from decisiontool.workflows.training_facts import is_stack
from decisiontool.workflows.unseen import Exposure, History
from decisiontool_store import counts, gold, interactions, logs
from decisiontool_store.content import StoredOption
from decisiontool_store.interactions import Interaction

if TYPE_CHECKING:
    from decisiontool.learning.auto import Plan
    from decisiontool.learning.learner import Learner
    from decisiontool.learning.rows import Split

_FEW_HELD_OUT = 30
_MOST_CALIBRATION_RECORDS = 4000
_NO_FLIPS = Flips(CLEAN)


@dataclass(frozen=True)
class Material:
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
    order: list[int] = field(default_factory=list)
    """The seq of each field in `split.train`."""
    flips: Flips = _NO_FLIPS
    options: list[StoredOption] = field(default_factory=list)
    """A data set's, where all its rows ask one choice. They count only in a log that has none."""
    stack: "Plan | None" = None
    """Set where the learner `auto` trains a stack. `split` then holds pending rows too."""


def trains_a_stack(profile: Profile) -> bool:
    """A stack takes one option to be right, so otherwise `auto` trains an ensemble by gradient."""
    return profile.recipe.train.learner == AUTO_LEARNER and not profile.recipe.train.several_right


def of_job(context: Context, log: logs.Log | None, job: Job) -> Material:
    sides = channels.joined(channels.load(each, context.on_event).taught for each in job.auxiliary)
    on_log = log is not None and job.labels is None
    rows = _of_log(context, log, job) if log and on_log else _of_labels(context, log, job)
    if not sides:
        return rows
    for side in sides:
        note(context, f"The {side.name} channel learns from {len(side.texts):,} texts.")
    texts = [encoded(text) for side in sides for text in side.texts]
    known = ((s.name, *row) for s in sides for row in zip(s.texts, s.known, strict=True))
    return replace(
        rows,
        channels=sides,
        data_sha256=provenance.sha256_of_rows([(rows.data_sha256,), *known]),
        states=rows.states | {"train": [*rows.states.get("train", []), *texts]},
        diagnostics=rows.diagnostics | {"auxiliary": job.auxiliary},
    )


def _of_log(context: Context, log: logs.Log, job: Job) -> Material:
    profile, scope = job.profile, scoping.restored(job.scope)
    stacks = trains_a_stack(profile) and job.only is None
    with reading(context) as db:
        logged = interactions.read(db, log.log_id, scope, cutoff=job.cutoff, answered=not stacks)
        size = counts.size(db, log.log_id, scope)
        catalogue = Catalogue.of(db, log.log_id)
        parent = naming.by_id(db, job.parent_id) if job.parent_id else None
    exposure = Exposure.of(context, parent)
    seen = exposure.trained | exposure.folds.keys()
    usable, picks = feedback.with_picks([r for r in logged if r.seq <= job.last_seq], catalogue)
    rows, plan = _capped(context, log, usable, size, job.n), profile.recipe.train
    if stacks:
        return _for_stack(
            context,
            log,
            job,
            catalogue.group(rows),
            picks,
            assign_folds(rows, plan.folds, seen, plan.seed),
        )
    folded = plan.folds > 1 and job.only is None
    folds = assign_folds(rows, plan.folds, seen, plan.seed).fold if folded else {}
    # A stack has learned from every row, so going on from one has to hold out rows of its folds.
    barred = exposure.trained if parent is not None and is_stack(parent) else seen
    taught, held = (rows, []) if folds else feedback.hold_out(rows, plan.held_out, barred)
    if familiar := sum(row.seq in seen for row in held):
        caution(
            context,
            f"The starting head learned from {familiar:,} of the {len(held):,} held-out rows, so "
            "they don't show how it does on new cases.",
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
    history = History(log, catalogue, rows, job.cutoff)
    found = flipped.resolve(context, plan.flip_rate, history, parent or profile)
    if not (found.channel.is_clean or learner.denoises):
        caution(
            context,
            f"{name} takes outcomes as they are, so only the choice of its checkpoint allows for "
            "flips. caps-log and caps-brier train through them.",
        )
    grouped = catalogue.group(taught)
    train = feedback.as_rows(grouped, answers, several)
    return Material(
        split=Split(
            train, feedback.as_rows(catalogue.group(held), None, several) if held else train
        ),
        n=len(rows),
        title=f"n{len(rows)}" + f"-k{plan.folds}" * bool(folds),
        data_sha256=feedback.sha256_of([*taught, *held], answers),
        diagnostics={
            "held_out": len(folds or held),
            "held_out_sha256": feedback.sha256_of(held or rows),
            **vars(found.channel),
            **({scoping.KEY: job.scope} if job.scope else {}),
        },
        roles={
            "train": [row.seq for row in taught if row.seq not in folds],
            "select": [row.seq for row in held],
        },
        folds=folds,
        order=[row.seq for row in grouped.rows],
        flips=found,
    )


def _for_stack(
    context: Context,
    log: logs.Log,
    job: Job,
    grouped: Grouped[Interaction],
    picks: dict[int, str],
    folds: Folds,
) -> Material:
    from decisiontool.learning.rows import Split

    profile, plan = job.profile, job.profile.recipe.train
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
    taught, digest = feedback.as_rows(grouped), feedback.sha256_of(rows)
    return Material(
        split=Split(taught, taught),
        n=len(rows),
        title=f"n{len(rows)}",
        data_sha256=digest,
        diagnostics={
            "held_out": sum(row.seq in folds.fold for row in rows if row.outcome is not None),
            "held_out_sha256": digest,
            "pending": pending,
            **({scoping.KEY: job.scope} if job.scope else {}),
        },
        roles={"train": [row.seq for row in rows if row.seq not in folds.fold]},
        folds=folds.fold,
        order=[row.seq for row in rows],
        flips=_NO_FLIPS if plan.flip_rate == flips.AUTO else Flips.at(plan.flip_rate),
        stack=stack,
    )


def _check_several_right(
    name: str, learner: "Learner", flip_rate: flips.Given, rows: Sequence[Interaction]
) -> None:
    if not learner.separately:
        raise InputError(f"{name} takes one option to be right. Try --learner caps-log.")
    if flip_rate == flips.AUTO:
        raise InputError(
            "Where several options can be right, flips can't be told from luck. Give their rate, "
            "or --flip-rate 0."
        )
    if not any(row.asked.kind == "choice" for row in rows):
        raise InputError("--several-right is about choice questions, and the log has none.")


def _of_labels(context: Context, log: logs.Log | None, job: Job) -> Material:
    assert job.labels is not None
    plan = job.profile.recipe.train
    if plan.folds > 1 or plan.flip_rate or plan.several_right:
        raise InputError(
            "--folds, --flip-rate and --several-right are for a log's outcomes, not for --labels."
        )
    profile, posed = job.profile, labels.posed(context, labels.Labels(**job.labels))
    with reading(context) as db:
        catalogue = Catalogue.of(db, log.log_id if log else None)
    if posed.repeats or posed.overlaps:
        note(
            context,
            f"{posed.name}: dropping {posed.repeats:,} repeats and {posed.overlaps:,} texts that a "
            "held-out split has.",
        )
    eligible, sources = posed.splits["train"], len(balancing.by_source(posed.splits["train"]))
    if sources > 1:
        eligible = balancing.capped(eligible, plan.source_cap)
        cap = f"at most {plan.source_cap:,} questions"
        note(context, f"Drawing equally from {sources} sources, each with {cap}.")
    records = list(dict.fromkeys(example.id for example in eligible))
    if job.n is not None and job.n > len(records):
        note(context, f"{posed.name} has only {len(records):,} records to train on.")
    wanted = set(records[: job.n] if job.only is None else job.only)
    calibration = posed.splits.get(CALIBRATION, [])
    taught, held, tuning = (
        catalogue.group(gold_rows(catalogue.respelled(examples)))
        for examples in (
            [example for example in posed.splits["train"] if example.id in wanted],
            balancing.sampled(posed.splits[VALIDATION], plan.validation_records),
            balancing.sampled(calibration, _MOST_CALIBRATION_RECORDS),
        )
    )

    from decisiontool.learning.learner import Need
    from decisiontool.learning.rows import Split

    learner, arm = _learner(context, profile), profile.recipe.arm
    if Need.PROPENSITY in learner.needs and not learner.samples:
        raise InputError(
            f"{profile.recipe.train.learner} weights by propensities, which labels don't have. "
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
    return Material(
        split=Split(
            *(balancing.rows_of(taught, taught=True), balancing.rows_of(held)),
            labelled=True,
            calibration=balancing.rows_of(tuning) if tuning.rows else None,
        ),
        n=len(taught.records),
        title=posed.name,
        data_sha256=sha256_of_gold([*taught.rows, *held.rows, *tuning.rows]),
        diagnostics={
            "held_out": len(held.rows),
            "held_out_sha256": sha256_of_gold(held.rows),
            labels.KIND: job.labels,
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
            description=None if option.description is None else encoded(option.description),
            usual=False,
        )
        for option in fields[0].options
    ]


def _learner(context: Context, profile: Profile) -> "Learner":
    """Refuses a profile that the head or the learner can't work with."""
    from decisiontool.learning import loop, storage

    storage.check(profile.head_type, profile.head_settings, profile.origin)
    learner = loop.make_learner(profile)
    if learner.caution:
        caution(context, f"{profile.recipe.train.learner}: {learner.caution}")
    return learner


def _announce(context: Context, profile: Profile, rows: str, held: int) -> None:
    plan = profile.recipe.train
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
        caution(context, f"With {held} held out, that choice is mostly luck.")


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
    with reading(context) as db:
        labelled = gold.read(db, log.log_id, gold.LOGGED)
    known = {(row.id, row.question, row.label): row.answer for row in labelled}
    keys = [(row.id, row.question, row.label) for row in rows]
    if lacking := sum(key not in known for key in keys):
        raise InputError(
            f"{learner} needs a data set's labels, and {lacking:,} interactions of the log "
            f"{log.name} have none. Try --learner caps-brier, which needs only outcomes."
        )
    return {key: known[key] for key in keys}
