"""Packages training and inference so that they can run on a machine that shares no disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from decisiontool.events import OnEvent
from decisiontool.learning.head import AnyHead
from decisiontool.learning.rows import Split
from decisiontool.learning.trainer import cross_fitting, loop
from decisiontool.learning.trainer.auto import StackTask
from decisiontool.learning.trainer.fit_types import FitResult, FitSettings
from decisiontool.provenance import sync_file
from decisiontool_runtime.arrays import FieldLogits, Ints
from decisiontool_runtime.schema.records import Record


@dataclass(frozen=True)
class FitTask:
    """A picklable description of one training by gradient."""

    rows: Split
    fold: Ints | None
    """The fold of each training field, or None to train a single head."""
    settings: FitSettings
    steps: int

    def run(self, folder: Path, on_event: OnEvent) -> FitResult:
        """Train a single head or an ensemble, and leave its checkpoints in `folder`."""
        train, settings, steps = self.rows.train, self.settings, self.steps
        if self.fold is None:
            return loop.fit(self.rows, settings, folder, on_event, steps=steps)
        return cross_fitting.fit_ensemble(train, self.fold, settings, folder, on_event, steps=steps)


class Executor(Protocol):
    """Runs training and inference somewhere else, such as on a Ray cluster."""

    def fit(self, training: FitTask | StackTask, folder: Path, on_event: OnEvent) -> FitResult:
        """Do the work of the task's `run`."""

    def answer(self, head: AnyHead, records: Sequence[Record]) -> FieldLogits:
        """Do the work of `inference.run_inference`."""


def pack_folder(folder: Path, pattern: str = "**/*") -> dict[str, bytes]:
    """Return the content of each matching file, by its path relative to `folder`."""
    files = filter(Path.is_file, folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def unpack_folder(files: Mapping[str, bytes], folder: Path) -> Path:
    """Write the files from `pack_folder` into `folder`, refusing any path that leaves it."""
    for name, content in files.items():
        if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{name} would lie outside its folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        sync_file(path)
    return folder
