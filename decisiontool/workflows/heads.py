"""Heads by name, and the folders that hold their weights."""

import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decisiontool import profiles, provenance
from decisiontool.errors import InputError, ModelError, listed, unknown
from decisiontool.profiles import Profile
from decisiontool.workflows.context import (
    Context,
    cache_folder,
    caution,
    check_name,
    free_name,
    reading,
    writing,
)
from decisiontool_store import logs, runs
from decisiontool_store.connection import Db
from decisiontool_store.runs import Run

if TYPE_CHECKING:
    from decisiontool.learning.head import AnyHead, Resources

START, LATEST, LIVE = "start", "latest", "live"


def find(db: Db, log: logs.Log | None, name: str) -> Run | None:
    """The run that a name or an id refers to, or None for the untrained head.

    Another log's run is `LOG/NAME`, or just its name where that can mean only one.
    """
    everywhere = runs.every(db)
    own = [run for run in everywhere if log is not None and run.log_id == log.log_id]
    if name == LIVE and log is not None:
        name = runs.live_id(db, log.log_id) or START
    if name in (START, LIVE):
        return None
    if name == LATEST:
        if (newest := latest(own)) is None:
            where = "This workspace" if log is None else f"The log {log.name}"
            raise InputError(f"{where} has no run yet. Make one with `decisiontool train`.")
        return newest
    log_names = {each.log_id: each.name for each in logs.every(db)}
    full = {f"{log_names[run.log_id]}/{run.name}": run for run in everywhere}
    found = [key for key, run in full.items() if name in (key, run.name, run.run_id)]
    found = [key for key in found if full[key] in own] or found
    if len(found) > 1:
        raise InputError(f"Several logs have a run named {name!r}. Say which: {listed(found)}.")
    if not found:
        raise unknown("run", name, dict.fromkeys([*(r.name for r in own), START, LATEST, LIVE]))
    return full[found[0]]


def latest(candidates: Sequence[Run]) -> Run | None:
    return next((run for run in reversed(candidates) if run.kind != START), None)


def by_id(db: Db, run_id: str | None) -> Run:
    return next(run for run in runs.every(db) if run.run_id == run_id)


def uncorrected(db: Db, run: Run) -> Run:
    return by_id(db, run.parent_id) if run.kind == "correct" else run


def check_free(db: Db, log: logs.Log, name: str | None) -> None:
    if name is None:
        return
    check_name("run", name)
    if name in (START, LATEST, LIVE):
        raise InputError(f"{name!r} already has a meaning as a head's name. Choose another --name.")
    if any(name == run.name for run in runs.every(db, log.log_id)):
        raise InputError(f"The log {log.name} already has a run {name!r}. Choose another --name.")


def log_profile(
    context: Context, log: logs.Log | None, name: str | None, overrides: Mapping[str, Any]
) -> Profile:
    """The named profile, or else the one that the log was simulated with, or else the default."""
    name = name or (log and log.settings.get("profile")) or profiles.DEFAULT
    return profiles.load(name, context.path, overrides)


def resources(context: Context) -> "Resources":
    from decisiontool.learning.head import Resources

    return Resources(cache_folder(context), context.on_event)


def untrained(context: Context, profile: Profile) -> "AnyHead":
    import torch

    from decisiontool.learning import storage

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return storage.create(
            profile.head_type, profile.head_settings, profile.origin, resources(context)
        )


def weights_folder(context: Context, run: Run) -> Path:
    from decisiontool.learning.selection import checkpoint_folder

    return checkpoint_folder(context.path / "runs" / run.run_id, run.selected_step)


def verified_folder(context: Context, run: Run) -> Path:
    folder = weights_folder(context, run)
    if provenance.sha256_of_files(folder) != run.weights_sha256:
        raise ModelError(
            f"The weights of {run.name} in {folder} are missing or have changed. "
            "Restore the folder from a backup, or train again."
        )
    return folder


def load(context: Context, run: Run) -> "AnyHead":
    from decisiontool.learning import storage

    return storage.load(verified_folder(context, run), resources(context))


@contextmanager
def new_folder(context: Context) -> Iterator[Path]:
    """A folder for a new run, named by its id. It is removed unless the run gets stored."""
    folder = context.path / "runs" / secrets.token_hex(6)
    try:
        yield folder
    except BaseException:
        # Ctrl-C can land just after the commit, and a stored run must keep its weights.
        with suppress(Exception), reading(context) as db:
            if all(run.run_id != folder.name for run in runs.every(db)):
                shutil.rmtree(folder, ignore_errors=True)
                folder.parent.rmdir()
        raise


def store(
    context: Context,
    draft: Run,
    checkpoints: Sequence[runs.Checkpoint] = (),
    roles: Mapping[str, Sequence[int]] | None = None,
    name: str | None = None,
) -> Run:
    """Record a run whose weights are in place, with their hash and its provenance.

    It gets `name`, or else the draft's, numbered if need be: finished work is never refused.
    """
    run = replace(
        draft,
        weights_sha256=provenance.sha256_of_files(weights_folder(context, draft)),
        provenance=provenance.describe(context.command) | draft.provenance,
    )
    with writing(context) as db:
        taken = {each.name for each in runs.every(db, run.log_id)}
        run = replace(run, name=free_name(name or run.name, taken))
        runs.add(db, run, checkpoints, roles or {})
    if name not in (None, run.name):
        caution(context, f"Another run took the name {name} meanwhile, so this one is {run.name}.")
    return run


def start_run(context: Context, log: logs.Log, profile: Profile) -> Run:
    """A profile's untrained head as a run of the log, so that results can refer to it."""
    from decisiontool.learning import storage

    with reading(context) as db:
        for run in runs.every(db, log.log_id):
            if run.kind == START and run.settings["head"] == profile.recipe.head:
                return run
    usual = Path(log.settings.get("profile") or profiles.DEFAULT).stem == profile.name
    with new_folder(context) as folder:
        draft = Run(
            run_id=folder.name,
            log_id=log.log_id,
            name=START if usual else f"{START}-{profile.name}",
            kind=START,
            profile=profile.name,
            settings=profile.recipe.model_dump(),
        )
        storage.save(untrained(context, profile), weights_folder(context, draft))
        return store(context, draft)
