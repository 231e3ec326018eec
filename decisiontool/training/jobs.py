"""A training as it was asked for, kept in its folder until it is done, so that it can resume.

How far a training has come, left in its folder for other processes to read.
"""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from decisiontool import profiles
from decisiontool.context import Context
from decisiontool.data import files
from decisiontool.errors import InputError
from decisiontool.events import Event, OnEvent, Progress
from decisiontool.profiles import Profile
from decisiontool.runs import folders


@dataclass(frozen=True)
class TrainingJob:
    log_id: int
    profile_name: str
    origin: str
    settings: dict[str, Any]
    n: int | None
    name: str | None
    parent_id: str | None
    last_seq: int
    cutoff: int
    """With `last_seq`, this fixes the rows, whatever reaches the log afterwards."""
    command: str | None
    data_sha256: str | None = None
    labels: dict[str, Any] | None = None
    """The data set to train on, in place of the log."""
    auxiliary: list[str] = field(default_factory=list)
    """The data sets of the auxiliary channels."""
    only: list[str] | None = None
    """For a refinement: the ids of the only records to train on."""
    scope: dict[str, Any] = field(default_factory=dict)
    """Which of the log's rows, as `scoping.stored` gives it."""

    @property
    def profile(self) -> Profile:
        """As training reads it."""
        return self.with_settings({})

    def with_settings(self, overrides: Mapping[str, Any]) -> Profile:
        if self.labels is None:
            return profiles.build(self.profile_name, self.origin, self.settings, overrides)
        changes = to_label_overrides(overrides)
        return profiles.build(
            self.profile_name, self.origin, self.settings, changes
        ).with_label_settings()

    def save(self, folder: Path) -> None:
        with files.write_atomically(folder / folders.JOB_FILE) as stream:
            stream.write(json.dumps(asdict(self), indent=2).encode())


def to_label_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Flags beat `[labels]`, and leave `[train]` as it is for the runs that go on from this one."""
    return {re.sub(r"^train\.", "labels.", key): value for key, value in overrides.items()}


def list_interrupted_jobs(context: Context, log_id: int) -> list[tuple[str, TrainingJob]]:
    """The log's interrupted trainings, newest first, each with its run's id."""
    jobs = []
    for folder in reversed(folders.find_abandoned_folders(context)):
        with suppress(OSError, ValueError, TypeError):
            jobs.append(
                (folder.name, TrainingJob(**json.loads((folder / folders.JOB_FILE).read_bytes())))
            )
    return [(run_id, job) for run_id, job in jobs if job.log_id == log_id]


def is_interrupted(context: Context, log_id: int, name: str | None) -> bool:
    return any(job.name == name for _, job in list_interrupted_jobs(context, log_id))


def find_job_to_resume(
    context: Context, log_id: int, wanted: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[str, TrainingJob]:
    """The newest interrupted training that agrees with whatever was asked for, and its run's id."""
    jobs = list_interrupted_jobs(context, log_id)
    for run_id, job in jobs:
        own = vars(job) | {"labels": job.labels and job.labels["data"]}
        if job.with_settings(overrides).config == job.profile.config and all(
            value in (None, own[key]) for key, value in wanted.items()
        ):
            return run_id, job
    if jobs:
        raise InputError("No interrupted training has those settings. Give --resume on its own.")
    raise InputError("This log has no interrupted training to resume. Leave out --resume.")


_PROGRESS_FILE = "progress.json"
_PROGRESS_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class TrainingProgress:
    log_id: int
    name: str
    task: str
    done: int
    total: int
    detail: str


def publish_progress(folder: Path, log_id: int, name: str, on_event: OnEvent) -> OnEvent:
    """A listener that also writes progress to the folder. Failing to do so stops nothing."""
    written = -_PROGRESS_INTERVAL_SECONDS

    def write(event: Progress) -> None:
        with suppress(OSError):
            draft = folder / f"{_PROGRESS_FILE}.draft"
            draft.write_text(json.dumps({"log_id": log_id, "name": name, **vars(event)}))
            draft.replace(folder / _PROGRESS_FILE)

    def listener(event: Event) -> None:
        nonlocal written
        if isinstance(event, Progress) and time.monotonic() - written >= _PROGRESS_INTERVAL_SECONDS:
            written = time.monotonic()
            write(event)
        on_event(event)

    write(Progress("Starting", 0, 1))
    return listener


def list_running_jobs(context: Context) -> list[TrainingProgress]:
    """It doesn't open the store."""
    found = []
    for path in sorted(context.path.glob(f"runs/*/{_PROGRESS_FILE}")):
        with suppress(OSError, ValueError, TypeError):
            if folders.is_busy(path.parent):
                found.append(TrainingProgress(**json.loads(path.read_bytes())))
    return found
