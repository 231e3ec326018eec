"""Where a run keeps a checkpoint. Free of torch, since reading commands need it too."""

from pathlib import Path


def checkpoint_folder(run_folder: Path, step: int) -> Path:
    return run_folder / f"step-{step}"


def checkpoint_folders(run_folder: Path) -> set[Path]:
    return set(run_folder.glob("step-*"))
