"""Stores, in one file, everything that an interrupted training needs to resume exactly."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from decisiontool.errors import TrainingError, shorten_error
from decisiontool.learning.wrappers.storage import sync_file

SNAPSHOT_FILE = "resume.safetensors"


@dataclass(frozen=True)
class TrainingSnapshot:
    tensors: dict[str, Tensor]
    checkpoints: list[dict[str, Any]]
    """The fields of each `CheckpointScore` so far."""

    def save(self, folder: Path) -> None:
        """Replace the previous snapshot atomically, once this one is on disk."""
        draft = folder / "resume.draft"
        tensors = {name: value.detach().cpu().clone() for name, value in self.tensors.items()}
        save_file(tensors, draft, metadata={"notes": json.dumps(self.checkpoints)})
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
                return cls({name: file.get_tensor(name) for name in names}, json.loads(notes))
        except SafetensorError as error:
            raise TrainingError(
                f"{path} is damaged: {shorten_error(error)}. Train again."
            ) from error
