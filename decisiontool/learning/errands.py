"""A head's heavy work, in a form that can go to a machine that shares no disk with this one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from decisiontool.events import OnEvent
from decisiontool.learning import auto, folds, loop
from decisiontool.learning.head import AnyHead
from decisiontool.learning.loop import FitSettings, Fitted
from decisiontool.learning.rows import Split
from decisiontool.schema.records import Record
from decisiontool.stats.scores import Ints, Predicted


@dataclass(frozen=True)
class Training:
    rows: Split
    fold: Ints | None
    """Each training field's, for an ensemble."""
    settings: FitSettings
    steps: int
    stack: auto.Plan | None = None
    """Set where the learner `auto` trains a stack."""

    def carry_out(self, folder: Path, on_event: OnEvent) -> Fitted:
        given = (self.settings, folder, on_event)
        if self.stack is not None:
            return auto.fit(self.rows.train, self.stack, *given)
        if self.fold is None:
            return loop.fit(self.rows, *given, steps=self.steps)
        return folds.fit(self.rows.train, self.fold, *given, steps=self.steps)

    def at(self, cache: Path, parent: Path | None, media: Path | None) -> "Training":
        settings = replace(self.settings, cache=cache, parent=parent, media=media)
        return replace(self, settings=settings)


class Elsewhere(Protocol):
    def fit(self, training: Training, folder: Path, on_event: OnEvent) -> Fitted:
        """As `training.carry_out`."""

    def answer(self, head: AnyHead, records: Sequence[Record]) -> Predicted:
        """As `inference.answer`."""


def packed(folder: Path, pattern: str = "**/*") -> dict[str, bytes]:
    files = filter(Path.is_file, folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def unpack(files: Mapping[str, bytes], folder: Path) -> Path:
    for name, content in files.items():
        if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{name} would lie outside its folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    return folder
