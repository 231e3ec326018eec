"""A head's heavy work, in a form that can go to a machine that shares no disk with this one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from decisiontool.events import OnEvent
from decisiontool.learning.head import AnyHead
from decisiontool.learning.rows import Split
from decisiontool.learning.trainer import auto, cross_fitting, loop
from decisiontool.learning.trainer.loop import FitResult, FitSettings
from decisiontool.schema.records import Record
from decisiontool.stats.scores import FieldLogits, Ints


@dataclass(frozen=True)
class FitTask:
    rows: Split
    fold: Ints | None
    """Each training field's, for an ensemble."""
    settings: FitSettings
    steps: int
    stack: auto.StackPlan | None = None
    """Set where the learner `auto` trains a stack."""

    def run(self, folder: Path, on_event: OnEvent) -> FitResult:
        given = (self.settings, folder, on_event)
        if self.stack is not None:
            return auto.fit_stacked_head(self.rows.train, self.stack, *given)
        if self.fold is None:
            return loop.fit(self.rows, *given, steps=self.steps)
        return cross_fitting.fit_ensemble(self.rows.train, self.fold, *given, steps=self.steps)

    def with_paths(self, cache: Path, parent: Path | None, media: Path | None) -> "FitTask":
        settings = replace(self.settings, cache=cache, parent=parent, media=media)
        return replace(self, settings=settings)


class Executor(Protocol):
    def fit(self, training: FitTask, folder: Path, on_event: OnEvent) -> FitResult:
        """Do the work of `FitTask.run`."""

    def answer(self, head: AnyHead, records: Sequence[Record]) -> FieldLogits:
        """Do the work of `inference.run_inference`."""


def pack_folder(folder: Path, pattern: str = "**/*") -> dict[str, bytes]:
    files = filter(Path.is_file, folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def unpack_folder(files: Mapping[str, bytes], folder: Path) -> Path:
    for name, content in files.items():
        if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{name} would lie outside its folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    return folder
