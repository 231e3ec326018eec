"""Where a run keeps a checkpoint. Free of torch, since reading commands need it too."""

from pathlib import Path


def checkpoint_folder(run_folder: Path, step: int) -> Path:
    return run_folder / f"step-{step}"


def checkpoint_folders(run_folder: Path) -> set[Path]:
    return set(run_folder.glob("step-*"))


def fold_folder(run_folder: Path, fold: int) -> Path:
    """Where one member of an ensemble trains, until the run is stored."""
    return run_folder / f"fold-{fold}"


def fold_folders(run_folder: Path) -> set[Path]:
    return set(run_folder.glob("fold-*"))
