"""Keeps the state of an unfinished training in its run folder.

The job file lets an interrupted training resume. The progress file lets other processes, such as
the dashboard, show how far the training has come.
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
from decisiontool.profiles import AUTO_LEARNER, Profile
from decisiontool.runs import folders
from decisiontool_store.sql import Db

_PROGRESS_FILE = "progress.json"
_PROGRESS_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """Everything that determines a training. The fields are the keys of the job file."""

    log_id: int
    profile_name: str
    origin: str
    settings: dict[str, Any]
    n: int | None
    name: str | None
    parent_id: str | None
    last_seq: int = 0
    cutoff: int = 0
    """The last outcome to read. With `last_seq`, it fixes the rows even if the log grows."""
    command: str | None
    data_sha256: str | None = None
    labels: dict[str, Any] | None = None
    """The `LabelSource` to train on, in place of the log."""
    auxiliary: list[str] = field(default_factory=list)
    """The data sets of the auxiliary channels."""
    only: list[str] | None = None
    """The ids of the only records to train on. Refinement sets this."""
    scope: dict[str, Any] = field(default_factory=dict)
    """The filter on the log's rows, as `filters.filter_to_json` returns it."""

    @property
    def profile(self) -> Profile:
        """The profile to train with. For a data set, `[labels]` is applied over `[train]`."""
        return self.with_settings({})

    @property
    def trains_stack(self) -> bool:
        """Whether the learner `auto` fits a stack, rather than training by gradient.

        A stack assumes that exactly one option is right.
        """
        train, on_log = self.profile.config.train, self.labels is None and self.only is None
        return on_log and train.learner == AUTO_LEARNER and not train.several_right

    def with_settings(self, overrides: Mapping[str, Any]) -> Profile:
        changes = overrides if self.labels is None else to_label_overrides(overrides)
        profile = profiles.build(self.profile_name, self.origin, self.settings, changes)
        return profile if self.labels is None else profile.with_label_settings()

    def save(self, folder: Path) -> None:
        with files.write_atomically(folder / folders.JOB_FILE) as stream:
            stream.write(json.dumps(asdict(self), indent=2).encode())


def to_label_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Redirect `train.*` overrides to `labels.*`.

    Flags then take precedence over `[labels]`, and runs that continue from this one inherit an
    unchanged `[train]`.
    """
    return {re.sub(r"^train\.", "labels.", key): value for key, value in overrides.items()}


def list_interrupted_jobs(context: Context, db: Db, log_id: int) -> list[tuple[str, TrainingJob]]:
    """Return the run id and the job of the log's interrupted trainings, newest first."""
    jobs = []
    for folder in reversed(folders.find_abandoned_folders(context, db)):
        with suppress(OSError, ValueError, TypeError):
            job = TrainingJob(**json.loads((folder / folders.JOB_FILE).read_bytes()))
            jobs.append((folder.name, job))
    return [(run_id, job) for run_id, job in jobs if job.log_id == log_id]


@dataclass(frozen=True)
class TrainingProgress:
    log_id: int
    name: str
    task: str
    done: int
    total: int
    detail: str


def publish_progress(folder: Path, log_id: int, name: str, on_event: OnEvent) -> OnEvent:
    """Wrap `on_event` so that it also writes progress to the folder. Write errors are ignored."""
    written_at = -_PROGRESS_INTERVAL_SECONDS

    def write(event: Progress) -> None:
        with suppress(OSError, InputError), files.write_atomically(folder / _PROGRESS_FILE) as file:
            file.write(json.dumps({"log_id": log_id, "name": name, **asdict(event)}).encode())

    def listener(event: Event) -> None:
        nonlocal written_at
        if (
            isinstance(event, Progress)
            and time.monotonic() - written_at >= _PROGRESS_INTERVAL_SECONDS
        ):
            written_at = time.monotonic()
            write(event)
        on_event(event)

    write(Progress("Starting", 0, 1))
    return listener


def list_running_jobs(context: Context) -> list[TrainingProgress]:
    """Return the progress of every training that is running now, without opening the store."""
    running = []
    for path in sorted(context.path.glob(f"runs/*/{_PROGRESS_FILE}")):
        with suppress(OSError, ValueError, TypeError):
            if folders.is_busy(path.parent):
                running.append(TrainingProgress(**json.loads(path.read_bytes())))
    return running
