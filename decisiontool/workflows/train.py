"""`train`: learn a head from a log, and keep the checkpoint that held-out outcomes favour."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from decisiontool import profiles, registry
from decisiontool.errors import DecisionToolError, InputError, ModelError
from decisiontool.profiles import Profile
from decisiontool.workflows import feedback, folders, heads, jobs, naming
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import Context, cache_folder, caution, find_log, note, reading
from decisiontool.workflows.jobs import Job
from decisiontool.workflows.logs import warn_if_one_sided
from decisiontool_store import counts, gold, interactions, logs, outcomes, runs
from decisiontool_store.interactions import Interaction
from decisiontool_store.runs import Run

if TYPE_CHECKING:
    from decisiontool.learning.loop import Fitted

_FEW_HELD_OUT = 30


@dataclass(frozen=True)
class Trained:
    run: str
    """Its name."""
    run_id: str
    log: str
    learner: str
    profile: str
    n: int
    """The interactions used, held-out ones included."""
    held_out: int
    seed: int
    steps: int
    selected_step: int
    criterion: float
    """The mean log-likelihood of the held-out outcomes at the selected step."""
    start_criterion: float
    temperature: float | None
    labelled: bool
    """Whether the log has a test split for `eval`."""
    device: str
    seconds: float
    data_sha256: str | None
    weights_sha256: str


def train(
    context: Context,
    /,
    *,
    learner: str | None = None,
    n: int | None = None,
    seed: int | None = None,
    profile: str | None = None,
    name: str | None = None,
    from_head: str | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> Trained:
    """Train on the log's answered interactions: all of them, or at most `n`.

    `learner`, `seed` and `settings` (by dotted key, such as `train.epochs`) beat the profile. With
    `resume`, go on with the newest interrupted training, on the rows that it began with.
    """
    given = {"train.learner": learner, "train.seed": seed}
    overrides = {**(settings or {}), **{k: v for k, v in given.items() if v is not None}}
    if learner is not None:
        registry.require("learner", learner)
    if n is not None and n < 1:
        raise InputError(f"--n is {n}, but must be at least 1.")
    with reading(context) as db:
        log = find_log(db, context)
        naming.check_free(db, log, None if resume else name)
        parent = naming.find(db, log, from_head or naming.START)
        parent = parent and naming.uncorrected(db, parent)
        last_seq, cutoff = interactions.last_seq(db), outcomes.cutoff(db)
    parent_id = parent.run_id if parent else None
    if resume:
        profile_name = profile and profiles.locate(profile, context.path).stem
        wanted = {"n": n, "name": name, "parent_id": parent_id, "profile_name": profile_name}
        run_id, job = jobs.interrupted(context, log.log_id, wanted, overrides)
        note(context, "Resuming an interrupted training.")
        return _carry_out(context, log, job, run_id)
    chosen = _profile(context, log, profile, parent, overrides)
    registry.require("learner", chosen.recipe.train.learner)
    job = Job(
        log_id=log.log_id,
        profile_name=chosen.name,
        origin=chosen.origin,
        settings=chosen.recipe.model_dump(),
        n=n,
        name=name,
        parent_id=parent_id,
        last_seq=last_seq,
        cutoff=cutoff,
        command=context.command,
    )
    return _carry_out(context, log, job, None)


def _carry_out(context: Context, log: logs.Log, job: Job, resumed: str | None) -> Trained:
    began, profile = time.monotonic(), job.profile
    plan = profile.recipe.train
    with reading(context) as db:
        answered = interactions.read(db, log.log_id, cutoff=job.cutoff, answered=True)
        size = counts.size(db, log.log_id)
        catalogue = Catalogue.of(db, log.log_id)
        parent = naming.find(db, log, job.parent_id or naming.START)
        seen = runs.rows_used(db, parent.run_id, "train") if parent else set()
    answered = [row for row in answered if row.seq <= job.last_seq]
    rows = _capped(context, log, feedback.teachable(answered, catalogue), size, job.n)
    taught, held = feedback.hold_out(rows, plan.held_out, seen)

    from decisiontool.learning import loop, schedule
    from decisiontool.learning.rows import Split

    answers = _what_the_learner_needs(context, log, profile, taught)
    data_sha256 = feedback.sha256_of([*taught, *held], answers)
    if job.data_sha256 not in (None, data_sha256):
        raise InputError("The rows that this training began with have changed. Train again.")
    _announce(context, log, profile, taught, held)
    split = Split(
        feedback.as_rows(catalogue.group(taught), answers), feedback.as_rows(catalogue.group(held))
    )
    start = folders.verified_folder(context, parent) if parent else None
    settings = loop.FitSettings(profile, cache_folder(context), start)
    steps = schedule.step_budget(len(split.train.records), plan)
    with folders.working_in(context, resumed) as folder:
        replace(job, data_sha256=data_sha256).save(folder)
        try:
            fitted = loop.fit(split, settings, folder, context.on_event, steps=steps)
        except DecisionToolError as error:
            # It would only fail the same way again. Earlier work outlives a missing model, though.
            if resumed is None or not isinstance(error, ModelError):
                (folder / folders.JOB).unlink()
            raise
        except KeyboardInterrupt:
            note(context, "Interrupted. `decisiontool train --resume` goes on from here.")
            raise
        draft = replace(
            _draft(job, fitted, len(rows), held),
            run_id=folder.name,
            data_sha256=data_sha256,
            seconds=time.monotonic() - began,
        )
        checkpoints = [runs.Checkpoint(**asdict(point)) for point in fitted.checkpoints]
        roles = {"train": [row.seq for row in taught], "select": [row.seq for row in held]}
        run = heads.store(context, draft, checkpoints, roles, job.name)
    return _summary(context, log, run, profile, fitted)


def _what_the_learner_needs(
    context: Context, log: logs.Log, profile: Profile, rows: list[Interaction]
) -> dict[tuple[str, str, str], str] | None:
    """Gold, if the learner asks for it. Refuses a profile or a log that it can't work with."""
    from decisiontool.learning import loop, storage
    from decisiontool.learning.learner import Need

    storage.check(profile.head_type, profile.head_settings, profile.origin)
    learner, needs = profile.recipe.train.learner, loop.make_learner(profile).needs
    if Need.PROPENSITY in needs and (lacking := sum(row.propensity is None for row in rows)):
        raise InputError(
            f"{learner} weights by propensities, and {lacking:,} of these interactions have "
            "none. Try --learner caps-brier, which needs none."
        )
    return _gold(context, log, rows, learner) if Need.GOLD in needs else None


def _draft(job: Job, fitted: "Fitted", n: int, held: list[Interaction]) -> Run:
    plan = job.profile.recipe.train
    variant = "" if job.profile_name == profiles.DEFAULT else f"-{job.profile_name}"
    return Run(
        run_id="",
        log_id=job.log_id,
        name=f"{plan.learner}{variant}-n{n}-s{plan.seed}",
        kind="train",
        parent_id=job.parent_id,
        learner=plan.learner,
        profile=job.profile_name,
        settings=job.settings,
        seed=plan.seed,
        n=n,
        steps=fitted.steps,
        selected_step=fitted.selected_step,
        outcome_cutoff=job.cutoff,
        provenance={"device": fitted.device} | ({"command": job.command} if job.command else {}),
        diagnostics={
            "rows_trained": fitted.rows_trained,
            "held_out": len(held),
            "held_out_sha256": feedback.sha256_of(held),
            "start_criterion": fitted.start_criterion,
            "gain": asdict(fitted.gain),
            "temperature": fitted.temperature,
        },
    )


def _profile(
    context: Context,
    log: logs.Log,
    name: str | None,
    parent: Run | None,
    overrides: Mapping[str, Any],
) -> Profile:
    if parent is None:
        return heads.log_profile(context, log, name, overrides)
    if name is None:
        chosen = profiles.build(parent.profile, f"run {parent.name}", parent.settings, overrides)
    else:
        chosen = profiles.load(name, context.path, overrides)
    if chosen.recipe.head != parent.settings["head"]:
        raise InputError(
            f"A run that starts from {parent.name} keeps its [head] settings, and these differ. "
            "Leave out --from, or change only [train] and [learner] keys."
        )
    return chosen


def _capped(
    context: Context, log: logs.Log, rows: list[Interaction], size: int, n: int | None
) -> list[Interaction]:
    """The first `n` of a simulated log, as published, and the newest `n` of a real one."""
    if not size:
        raise InputError(f"The log {log.name} is empty, so there is nothing to train on.")
    if not rows:
        raise InputError(
            f"None of the {size:,} interactions in the log {log.name} can be learned from: each "
            "is pending or had only one option. Log some outcomes first."
        )
    if n is not None and n > len(rows):
        note(context, f"The log has only {len(rows):,} answered interactions, so all are used.")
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


def _announce(
    context: Context,
    log: logs.Log,
    profile: Profile,
    taught: list[Interaction],
    held: list[Interaction],
) -> None:
    plan = profile.recipe.train
    note(
        context,
        f"Training {plan.learner} (profile {profile.name}, seed {plan.seed}) on {len(taught):,} "
        f"interactions of the log {log.name}; {len(held):,} more will choose the checkpoint.",
    )
    if all(row.correction is None for row in taught):
        right = sum(bool(row.outcome) for row in (*taught, *held))
        warn_if_one_sided(context, right, len(taught) + len(held) - right)
    if len(held) < _FEW_HELD_OUT:
        caution(context, f"With {len(held)} held-out outcomes, that choice is mostly luck.")


def _summary(
    context: Context, log: logs.Log, run: Run, profile: Profile, fitted: "Fitted"
) -> Trained:
    if fitted.gain.value < 0:
        caution(
            context,
            "Even the best checkpoint explains the held-out outcomes less well than the head "
            "that training started from. Its confidences may be worse, whatever its accuracy.",
        )
    return Trained(
        run=run.name,
        run_id=run.run_id,
        log=log.name,
        learner=profile.recipe.train.learner,
        profile=profile.name,
        n=run.n,
        held_out=run.diagnostics["held_out"],
        seed=profile.recipe.train.seed,
        steps=run.steps,
        selected_step=run.selected_step,
        criterion=max(point.criterion for point in fitted.checkpoints),
        start_criterion=fitted.start_criterion,
        temperature=fitted.temperature,
        labelled=log.simulated,
        device=fitted.device,
        seconds=run.seconds,
        data_sha256=run.data_sha256,
        weights_sha256=run.weights_sha256,
    )
