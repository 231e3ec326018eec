"""Names the folders inside a run's folder. It avoids torch, because read-only commands use it."""

from pathlib import Path


def checkpoint_folder(run_folder: Path, step: int) -> Path:
    return run_folder / f"step-{step}"


def checkpoint_folders(run_folder: Path) -> set[Path]:
    return set(run_folder.glob("step-*"))


def fold_folder(run_folder: Path, fold: int) -> Path:
    """Return the folder where one member of an ensemble trains, until the run is stored."""
    return run_folder / f"fold-{fold}"


def fold_folders(run_folder: Path) -> set[Path]:
    return set(run_folder.glob("fold-*"))
