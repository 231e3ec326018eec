"""The folders under `runs/`: finished, in the making, or left by an interruption."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from decisiontool import provenance
from decisiontool.context import Context, begin_read
from decisiontool.errors import InputError, ModelError
from decisiontool.learning.paths import checkpoint_folder, fold_folders
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run

JOB_FILE = "job.json"
"""What an unfinished training was asked to do. A folder that has it can be resumed."""

_LOCK = "busy.lock"


def run_folder(context: Context, run_id: str) -> Path:
    return context.path / "runs" / run_id


def weights_folder(context: Context, run: Run) -> Path:
    return checkpoint_folder(run_folder(context, run.run_id), run.selected_step)


def verify_weights(context: Context, run: Run) -> Path:
    folder = weights_folder(context, run)
    if provenance.hash_files(folder) != run.weights_sha256:
        raise ModelError(
            f"The weights of {run.name} in {folder} are missing or have changed. "
            "Restore the folder from a backup, or train again."
        )
    return folder


@contextmanager
def lock_run_folder(context: Context, run_id: str | None = None) -> Iterator[Path]:
    """A new run's folder, or an interrupted one's, locked while the block makes the run.

    If the block fails the folder goes, unless it can be resumed.
    """
    folder = run_folder(context, run_id or secrets.token_hex(6))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK, timeout=0.5).acquire()  # `is_busy` holds it for a moment.
    except Timeout:
        raise InputError("Another process has just resumed that training.") from None
    with lock:
        if run_id is not None and not (folder / JOB_FILE).exists():
            raise InputError("Another process has just finished that training.")
        try:
            yield folder
        finally:
            _clean_up(context, folder)


def _clean_up(context: Context, folder: Path) -> None:
    # The store has the last word: Ctrl-C can land just after the commit.
    with suppress(Exception):
        with begin_read(context, drain=False) as db:
            stored = any(run.run_id == folder.name for run in runs.list_all(db))
        if stored:
            for path in filter(Path.is_file, folder.iterdir()):
                path.unlink()
            for path in fold_folders(folder):
                shutil.rmtree(path)
        elif not (folder / JOB_FILE).exists():
            shutil.rmtree(folder)
            folder.parent.rmdir()


def find_abandoned_folders(context: Context) -> list[Path]:
    """The folders that belong to no run and to no living process, oldest first."""
    root = context.path / "runs"
    idle = [path for path in root.glob("*") if path.is_dir() and not is_busy(path)]
    # After the locks, so that a run which has just finished is seen.
    with begin_read(context, drain=False) as db:
        stored = {run.run_id for run in runs.list_all(db)}
    found = (path for path in idle if path.name not in stored and path.exists())
    return sorted(found, key=lambda path: path.stat().st_mtime)


def is_busy(folder: Path) -> bool:
    if not (folder / _LOCK).exists():
        return not any(folder.glob("*"))  # Empty: its maker is about to take the lock.
    try:
        with FileLock(folder / _LOCK, timeout=0):
            return False
    except Timeout:
        return True
