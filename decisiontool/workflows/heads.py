"""Heads in memory, and the folders that hold their weights."""

import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decisiontool import profiles, provenance
from decisiontool.errors import ModelError
from decisiontool.profiles import Profile
from decisiontool.workflows.context import (
    Context,
    cache_folder,
    caution,
    free_name,
    reading,
    writing,
)
from decisiontool.workflows.naming import START
from decisiontool_store import logs, runs
from decisiontool_store.runs import Run

if TYPE_CHECKING:
    from decisiontool.learning.head import AnyHead, Resources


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
