"""Listing and removing runs and logs, freeing disk space, and backing up."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from decisiontool.context import Context, begin_read, begin_write, find_log, get_media_folder, note
from decisiontool.data import files
from decisiontool.errors import InputError, build_unknown_error, join_names
from decisiontool.learning.paths import checkpoint_folders
from decisiontool.runs import folders, run_lookup
from decisiontool.schema.media import STORED_MEDIA_PATTERN
from decisiontool_store import content, counts, deletion, inbox, logs
from decisiontool_store.connection import DATABASE_FILE, lock_for_backup
from decisiontool_store.serving import promotions
from decisiontool_store.sql import Db
from decisiontool_store.tracking import copies, runs
from decisiontool_store.tracking.runs import Run


@dataclass(frozen=True)
class RunSummary:
    name: str
    run_id: str
    kind: str
    live: bool
    learner: str | None
    profile: str
    n: int
    seed: int | None
    steps: int
    selected_step: int
    parent_id: str | None
    created_at: datetime
    data_sha256: str | None
    weights_sha256: str
    settings: dict[str, Any]
    provenance: dict[str, Any]


@dataclass(frozen=True)
class RemoveResult:
    runs: list[str]
    run_ids: list[str]
    log: str | None = None
    interactions: int = 0


@dataclass(frozen=True)
class PruneResult:
    checkpoints: int
    interrupted: int
    bytes: int


@dataclass(frozen=True)
class BackupResult:
    path: str
    runs: int
    bytes: int


def list_runs(context: Context, /) -> list[RunSummary]:
    """List the log's runs, oldest first, each with its settings and provenance."""
    with begin_read(context) as db:
        log = find_log(db, context)
        live = promotions.get_live_run_id(db, log.log_id)
        found = [run for run in runs.list_all(db) if run.log_id == log.log_id or run.run_id == live]
    if any(
        (folder / folders.JOB_FILE).exists() for folder in folders.find_abandoned_folders(context)
    ):
        note(context, "A training was interrupted. `decisiontool train --resume` goes on with it.")
    shared = RunSummary.__annotations__.keys() - {"live", "created_at"}
    return [
        RunSummary(
            **{name: getattr(run, name) for name in shared},
            live=run.run_id == live,
            created_at=run.created_at.replace(tzinfo=UTC),
        )
        for run in found
    ]


def remove_runs(
    context: Context, /, names: str | Sequence[str], *, dry_run: bool = False
) -> RemoveResult:
    """Remove runs with their weights and evaluations."""
    with begin_read(context) as db:
        log = find_log(db, context)
        chosen = {}
        for name in [names] if isinstance(names, str) else names:
            if (run := run_lookup.find_run(db, log, name)) is None:
                raise InputError(f"{name} is the untrained head, which takes no space.")
            if run.log_id != log.log_id and name == run.name:
                raise InputError(
                    f"The log {log.name} has no run {name!r}. Name another log's run as LOG/{name}."
                )
            chosen[run.run_id] = run
        _check_unused(db, list(chosen.values()), None)
    if not dry_run:
        with begin_write(context) as db:
            _check_unused(db, list(chosen.values()), None)
            deletion.remove_runs(db, chosen)
        _remove_folders(context, list(chosen))
    return RemoveResult([run.name for run in chosen.values()], list(chosen))


def remove_log(context: Context, /, name: str, *, dry_run: bool = False) -> RemoveResult:
    """Remove a log with its outcomes, audit records and runs."""
    with begin_read(context) as db:
        known = {log.name: log for log in logs.list_all(db)}
    if name not in known:
        raise build_unknown_error("log", name, known)
    log = known.pop(name)
    with begin_read(context) if dry_run else begin_write(context) as db:
        own, size = runs.list_all(db, log.log_id), counts.count_rows(db, log.log_id)
        _check_unused(db, own, log)
        if not dry_run:
            was_current = logs.get_current(db) == log
            files_before = _kept_files(db)
            deletion.remove_log(db, log.log_id, [run.run_id for run in own])
            unused = files_before - _kept_files(db)
            if was_current and known:
                logs.set_current(db, max(known.values(), key=lambda x: (not x.simulated, x.log_id)))
    if not dry_run:
        inbox.close_log(context.path, log.log_id)
        for file in unused:
            (get_media_folder(context) / file).unlink(missing_ok=True)
        _remove_folders(context, [run.run_id for run in own])
    return RemoveResult([run.name for run in own], [run.run_id for run in own], name, size)


def _kept_files(db: Db) -> set[str]:
    found = (
        match
        for state in content.find_states_containing(db, '"media:')
        for match in STORED_MEDIA_PATTERN.finditer(state)
    )
    return {match[0].partition(":")[2] for match in found}


def _check_unused(db: Db, going: Sequence[Run], going_log: logs.Log | None) -> None:
    names = {run.run_id: run.name for run in going}
    for log in logs.list_all(db):
        if log != going_log and (live := promotions.get_live_run_id(db, log.log_id)) in names:
            raise InputError(
                f"{names[live]} is the live head of the log {log.name}. "
                "Promote another, or roll back, first."
            )
    children = [r for r in runs.list_all(db) if r.parent_id in names and r.run_id not in names]
    if children:
        raise InputError(
            f"{join_names(run.name for run in children)} came from "
            f"{names[children[0].parent_id or '']}, and would lose their history. Remove them too."
        )


def _remove_folders(context: Context, run_ids: Sequence[str]) -> None:
    for run_id in run_ids:
        shutil.rmtree(folders.run_folder(context, run_id), ignore_errors=True)


def prune(context: Context, /, *, interrupted: bool = False) -> PruneResult:
    """Delete every run's unselected checkpoints."""
    with begin_read(context, drain=False) as db:
        every = runs.list_all(db)
    unselected = [
        path
        for run in every
        for path in checkpoint_folders(folders.run_folder(context, run.run_id))
        if path != folders.weights_folder(context, run)
    ]
    left = [
        p
        for p in folders.find_abandoned_folders(context)
        if interrupted or not (p / folders.JOB_FILE).exists()
    ]
    size = sum(map(_size, (*unselected, *left)))
    for path in (*unselected, *left):
        shutil.rmtree(path)
    return PruneResult(len(unselected), len(left), size)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def backup(context: Context, /, destination: str | Path) -> BackupResult:
    """Copy a consistent snapshot of the workspace to a new folder, itself a workspace."""
    target = Path(destination).expanduser().resolve()
    if not (context.path / DATABASE_FILE).exists():
        raise InputError(f"There is no workspace in {context.path} to back up.")
    if target.is_relative_to(context.path.resolve()):
        raise InputError(f"{destination} is inside the workspace. Back it up somewhere else.")
    with files.create_folder_atomically(target) as draft, lock_for_backup(context.path) as run_ids:
        shutil.copyfile(context.path / DATABASE_FILE, draft / DATABASE_FILE)
        for name in (
            "profiles",
            get_media_folder(context).name,
            *(f"runs/{run_id}" for run_id in run_ids),
        ):
            if (context.path / name).is_dir():
                unfinished = shutil.ignore_patterns("*.lock", folders.JOB_FILE, "resume.*")
                shutil.copytree(context.path / name, draft / name, ignore=unfinished)
    with begin_write(context) as db:
        copies.add(db, str(target))
    return BackupResult(str(target), len(run_ids), _size(target))
