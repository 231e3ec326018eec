"""Resolves the names that users give to heads, and looks up runs and their ancestors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from decisiontool import profiles
from decisiontool.context import check_name
from decisiontool.errors import InputError, build_unknown_error, join_names
from decisiontool.profiles import Profile
from decisiontool_store import logs
from decisiontool_store.serving import promotions
from decisiontool_store.sql import Db
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run, RunKind

START, LATEST, LIVE = "start", "latest", "live"

LAST_SUFFIX = "@last"
"""The suffix that names an evaluation of a run's last checkpoint."""

TEMPERATURE_SUFFIX = "+temperature"
"""The suffix that names a run with a fitted temperature."""

ALL_STUDIES = "all"
"""The name that stands for every study."""


@dataclass(frozen=True)
class HeadRef:
    """A head that can be loaded: a stored run, or the untrained head of a profile."""

    source: Run | Profile

    @property
    def run(self) -> Run | None:
        return self.source if isinstance(self.source, Run) else None

    @property
    def profile(self) -> Profile:
        return build_run_profile(self.source) if isinstance(self.source, Run) else self.source

    def find_run(self, starts: Sequence[Run]) -> Run | None:
        """Return the head's run, which for an untrained head is among `starts` if it is stored."""
        stored = (run for run in starts if run.info.head == self.profile.config.head)
        return self.run or next(stored, None)


def build_run_profile(run: Run, overrides: Mapping[str, Any] | None = None) -> Profile:
    """Rebuild the profile that the run was made with."""
    return profiles.build(run.profile, f"run {run.name}", run.settings, overrides or {})


def find_run(db: Db, log: logs.Log | None, name: str) -> Run | None:
    """Find the run that a name or an id refers to. None means the untrained head.

    Another log's run is `LOG/NAME`, or just `NAME` if only one run has that name.
    """
    all_runs = runs.list_all(db)
    log_runs = [run for run in all_runs if log is not None and run.log_id == log.log_id]
    if name == LIVE and log is not None:
        name = promotions.get_live_run_id(db, log.log_id) or START
    if name in (START, LIVE):
        return None
    if name == LATEST:
        if (newest := find_latest_run(log_runs)) is None:
            where = "This workspace" if log is None else f"The log '{log.name}'"
            raise InputError(f"{where} has no run yet. Make one with `decisiontool train`.")
        return newest
    log_names = {other.log_id: other.name for other in logs.list_all(db)}
    by_path = {f"{log_names[run.log_id]}/{run.name}": run for run in all_runs}
    matches = [key for key, run in by_path.items() if name in (key, run.name, run.run_id)]
    matches = [key for key in matches if by_path[key] in log_runs] or matches
    if len(matches) > 1:
        raise InputError(f"Several logs have a run {name!r}. Use one of {join_names(matches)}.")
    if not matches:
        names = dict.fromkeys([*(run.name for run in log_runs), START, LATEST, LIVE])
        raise build_unknown_error("run", name, names)
    return by_path[matches[0]]


def find_latest_run(candidates: Sequence[Run]) -> Run | None:
    return next((run for run in reversed(candidates) if run.kind != RunKind.START), None)


def find_run_or_default(
    db: Db, log: logs.Log | None, name: str | None, profile: str | None = None
) -> Run | None:
    """Find the named run, or else the log's newest. None means the untrained head.

    A `profile` without a name asks for the untrained head.
    """
    if name:
        return find_run(db, log, name)
    return find_latest_run(runs.list_all(db, log.log_id)) if log and not profile else None


def find_parent(db: Db, log: logs.Log | None, name: str | None) -> Run | None:
    """Find the run that a new run starts from, without its correction. None means untrained."""
    run = find_run(db, log, name or START)
    return run and get_uncorrected_run(db, run)


def find_run_by_name(db: Db, log: logs.Log | None, name: str | None) -> Run | None:
    """Find the log's own run of exactly this name. Aliases and ids don't count."""
    log_runs = runs.list_all(db, log.log_id) if log else ()
    return next((run for run in log_runs if run.name == name), None)


def find_stored_run(db: Db, log: logs.Log | None, head: HeadRef) -> Run | None:
    """Find the head's run. An untrained head has one only after `heads.ensure_run`."""
    return head.run or head.find_run(list_start_runs(db, log))


def list_start_runs(db: Db, log: logs.Log | None) -> list[Run]:
    """List the untrained heads that the log has stored."""
    return [r for r in runs.list_all(db, log.log_id) if r.kind == RunKind.START] if log else []


def qualify_run_name(db: Db, log: logs.Log | None, run: Run) -> str:
    """Return what `log` calls the run. Another log's run is LOG/NAME."""
    if log is None or run.log_id == log.log_id:
        return run.name
    owner = next(other.name for other in logs.list_all(db) if other.log_id == run.log_id)
    return f"{owner}/{run.name}"


def get_run(db: Db, run_id: str | None) -> Run:
    return next(run for run in runs.list_all(db) if run.run_id == run_id)


def get_uncorrected_run(db: Db, run: Run) -> Run:
    return get_run(db, run.parent_id) if run.kind == RunKind.CORRECT else run


def get_parent(db: Db, run: Run | None) -> Run | None:
    return get_run(db, run.parent_id) if run and run.parent_id else None


def get_lineage(db: Db, run: Run) -> list[Run]:
    """Return the run followed by its ancestors, nearest first."""
    return [run, *get_lineage(db, parent)] if (parent := get_parent(db, run)) else [run]


def check_name_available(db: Db, log: logs.Log | None, name: str | None) -> None:
    if name is None:
        return
    check_name("run", name)
    if name in (START, LATEST, LIVE):
        raise InputError(f"{name!r} already has a meaning as a head's name. Choose another --name.")
    if log and find_run_by_name(db, log, name):
        raise InputError(f"The log '{log.name}' already has a run {name!r}. Use another --name.")


def find_reusable_run(
    db: Db, log: logs.Log | None, name: str | None, kinds: Sequence[RunKind]
) -> Run | None:
    if name is None:
        raise InputError("--reuse finds a run by its name, so it needs --name.")
    run = find_run_by_name(db, log, name)
    return run if run and run.kind in kinds else None
