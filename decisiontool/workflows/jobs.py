"""A training as it was asked for, kept in its folder until it is done, so that it can resume."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from decisiontool import profiles
from decisiontool.data import files
from decisiontool.errors import InputError
from decisiontool.profiles import Profile
from decisiontool.workflows import folders
from decisiontool.workflows.context import Context


@dataclass(frozen=True)
class Job:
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

    @property
    def profile(self) -> Profile:
        return profiles.build(self.profile_name, self.origin, self.settings, {})

    def save(self, folder: Path) -> None:
        with files.replacing(folder / folders.JOB) as stream:
            stream.write(json.dumps(asdict(self), indent=2).encode())


def interrupted(
    context: Context, log_id: int, wanted: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[str, Job]:
    """The newest interrupted training that agrees with whatever was asked for, and its run's id."""
    jobs = []
    for folder in reversed(folders.abandoned(context)):
        with suppress(OSError, ValueError, TypeError):
            jobs.append((folder.name, Job(**json.loads((folder / folders.JOB).read_bytes()))))
    jobs = [(run_id, job) for run_id, job in jobs if job.log_id == log_id]
    for run_id, job in jobs:
        same_settings = profiles.build("", job.origin, job.settings, overrides).recipe
        if same_settings == job.profile.recipe and all(
            value in (None, getattr(job, key)) for key, value in wanted.items()
        ):
            return run_id, job
    if jobs:
        raise InputError("No interrupted training has those settings. Give --resume on its own.")
    raise InputError("This log has no interrupted training to resume. Leave out --resume.")
