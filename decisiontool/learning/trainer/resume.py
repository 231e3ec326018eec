"""Stores, in one file, everything that an interrupted training needs to resume exactly."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from decisiontool.errors import TrainingError, shorten_error
from decisiontool.learning.wrappers.storage import sync_file

SNAPSHOT_FILE = "resume.safetensors"


@dataclass(frozen=True, kw_only=True)
class CheckpointScore:
    """A checkpoint's held-out score, with the training figures since the previous checkpoint."""

    step: int
    loss: float
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    criterion: float = math.nan
    """The weighted mean log-likelihood of the held-out outcomes. It is NaN until scored."""


@dataclass(frozen=True)
class TrainingSnapshot:
    tensors: dict[str, Tensor]
    checkpoints: list[CheckpointScore]

    def save(self, folder: Path) -> None:
        """Replace the previous snapshot atomically, once this one is on disk."""
        draft = folder / "resume.draft"
        tensors = {name: value.detach().cpu().clone() for name, value in self.tensors.items()}
        notes = json.dumps(list(map(asdict, self.checkpoints)))
        save_file(tensors, draft, metadata={"notes": notes})
        sync_file(draft)
        draft.replace(folder / SNAPSHOT_FILE)

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Return the snapshot in `folder`, or None if training hasn't saved one yet."""
        if not (path := folder / SNAPSHOT_FILE).exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                notes, names = file.metadata()["notes"], file.keys()
                checkpoints = [CheckpointScore(**point) for point in json.loads(notes)]
                return cls({name: file.get_tensor(name) for name in names}, checkpoints)
        except SafetensorError as error:
            raise TrainingError(
                f"{path} is damaged: {shorten_error(error)}. Train again."
            ) from error
