"""Chooses the engine of a frozen model, and converts each model to ONNX once for this machine."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decisiontool.errors import DecisionToolError, ModelError, shorten_error
from decisiontool.events import Note
from decisiontool.learning.resources import Resources
from decisiontool.provenance import hash_rows
from decisiontool_runtime.engine.graph import DESCRIPTION_FILE, Graph, GraphPrecision

if TYPE_CHECKING:
    from decisiontool.learning.encoders.conversion import TraceableModel

_GRAPH_FORMAT = 1
"""Part of every key. Raise it when a conversion would give another graph."""

MAX_INT8_ERROR = 0.04
"""The largest squared error of int8 outputs, as a share of their variance over the probe texts."""


@dataclass(frozen=True)
class GraphSource:
    """A model that can be converted."""

    name: str
    key: tuple[object, ...]
    """Everything that the graph depends on."""
    load: Callable[[], "TraceableModel"]
    """Loads the model with torch. It must be picklable."""


@cache
def has_gpu() -> bool:
    """Whether torch can use a CUDA or ROCm device. Without a driver, torch isn't even imported."""
    has_driver = any(map(shutil.which, ("nvidia-smi", "rocm-smi"))) or any(
        Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd")
    )
    if not has_driver:
        return False
    from decisiontool.learning.inference import get_device

    return get_device().type == "cuda"


def resolve_engine(engine: str, precision: str) -> str:
    if engine != "auto":
        return engine
    return "torch" if precision != "int8" and has_gpu() else "onnx"


def choose_graph(
    source: GraphSource, engine: str, precision: str, resources: Resources
) -> Graph | None:
    """Return the graph to run with these settings, or None if the model is to run on torch."""
    if resolve_engine(engine, precision) == "torch":
        return None
    folder = ensure_converted(source, resources)
    description = _read_description(folder)
    if (failure := description.get("failure")) and precision == "int8":
        raise ModelError(
            f"The head needs {source.name} in int8, but the model can't be converted: {failure}. "
            f"To try again, delete {folder}."
        )
    if failure:
        return None
    is_close = precision == "auto" and description["int8_error"] <= MAX_INT8_ERROR
    return _open_graph(folder, "int8" if is_close or precision == "int8" else "float32")


def describe_engine(graph: Graph | None) -> dict[str, str]:
    """Return the settings with which a saved head gets this engine again."""
    return {"engine": "onnx", "precision": graph.precision} if graph else {"engine": "torch"}


@lru_cache(maxsize=8)
def _open_graph(folder: Path, precision: GraphPrecision) -> Graph:
    """Share one session among all the heads on a model."""
    return Graph(folder, precision)


def _read_description(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / DESCRIPTION_FILE).read_bytes()))
    return {}


def ensure_converted(source: GraphSource, resources: Resources) -> Path:
    """Return the model's folder of graphs. Its description says if the conversion failed.

    Graphs are kept beside the Hub's cache or, if that is read-only, with the workspace's features.
    """
    from huggingface_hub.constants import HF_ASSETS_CACHE

    name = hash_rows([(_GRAPH_FORMAT, *source.key)])[:32]
    folders = [Path(HF_ASSETS_CACHE, "decisiontool", name), resources.cache / "graphs" / name]
    if found := next(filter(_read_description, folders), None):
        return found
    from filelock import FileLock

    folder = folders[0] if _is_writable(folders[0].parent) else folders[1]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not _read_description(folder):
            resources.on_event(Note(f"Converting {source.name} to ONNX, which is done only once."))
            _convert(source, folder)
            if failure := _read_description(folder).get("failure"):
                resources.on_event(Note(f"{source.name} runs on torch instead: {failure}."))
    return folder


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def _convert(source: GraphSource, folder: Path) -> None:
    """Convert in another process, so that a server isn't left holding torch's memory."""
    if "torch" in sys.modules:
        return convert_into(source, folder)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command, job = [sys.executable, "-P", "-m", __name__], pickle.dumps((source, folder))
    result = subprocess.run(command, input=job, capture_output=True, env=environment)
    if result.returncode:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        raise ModelError(lines[-1] if lines else f"The conversion of {source.name} was killed.")
    return None


def convert_into(source: GraphSource, folder: Path) -> None:
    from decisiontool.learning.encoders import conversion

    try:
        conversion.convert(source.load, folder)
    except OSError as error:
        raise ModelError(f"Can't write {folder}: {shorten_error(error)}.") from error


if __name__ == "__main__":
    try:
        convert_into(*pickle.load(sys.stdin.buffer))  # Only `_convert` writes this pickle.
    except DecisionToolError as failure:
        sys.exit(failure.summary)
