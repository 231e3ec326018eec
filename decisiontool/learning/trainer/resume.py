"""All that an interrupted training needs to go on exactly as it would have, in one file."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from decisiontool.errors import TrainingError, shorten_error
from decisiontool.learning.trainer.optimiser import AdamW

SNAPSHOT_FILE = "resume.safetensors"


@dataclass(frozen=True)
class TrainingSnapshot:
    tensors: dict[str, Tensor]
    notes: Any
    """Any JSON value."""

    def save(self, folder: Path) -> None:
        draft = folder / "resume.draft"
        tensors = {name: value.detach().cpu().clone() for name, value in self.tensors.items()}
        save_file(tensors, draft, metadata={"notes": json.dumps(self.notes)})
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(folder / SNAPSHOT_FILE)

    @classmethod
    def find(cls, folder: Path) -> "TrainingSnapshot | None":
        if not (folder / SNAPSHOT_FILE).exists():
            return None
        try:
            with safe_open(folder / SNAPSHOT_FILE, "pt") as file:
                names = file.keys()
                return cls(
                    {n: file.get_tensor(n) for n in names}, json.loads(file.metadata()["notes"])
                )
        except SafetensorError as error:
            raise TrainingError(
                f"{folder / SNAPSHOT_FILE} is damaged: {shorten_error(error)}. Train again."
            ) from error


def _generators(device: torch.device) -> dict[str, Any]:
    return {"cpu": torch} | (
        {} if device.type == "cpu" else {"device": getattr(torch, device.type)}
    )


def capture_state(optimiser: AdamW, device: torch.device) -> dict[str, Tensor]:
    """The trained weights, the optimiser's moments, and the random generators."""
    tensors = {f"random.{name}": each.get_rng_state() for name, each in _generators(device).items()}
    for i, parameter in enumerate(optimiser.parameters):
        tensors[f"weights.{i}"] = parameter
        moments = optimiser.moments.get(parameter, {})
        tensors |= {f"moments.{i}.{name}": value for name, value in moments.items()}
    return tensors


def restore_state(tensors: dict[str, Tensor], optimiser: AdamW, device: torch.device) -> None:
    for i, parameter in enumerate(optimiser.parameters):
        parameter.data.copy_(tensors[f"weights.{i}"])
    for key, value in tensors.items():
        if key.startswith("moments."):
            _, place, name = key.split(".")
            parameter = optimiser.parameters[int(place)]
            optimiser.moments.setdefault(parameter, {})[name] = value.to(parameter.device).clone()
    for name, generator in _generators(device).items():
        if f"random.{name}" in tensors:
            generator.set_rng_state(tensors[f"random.{name}"])
