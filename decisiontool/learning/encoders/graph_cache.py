"""Chooses the engine of a frozen model, and converts each model to ONNX once for this machine."""

import atexit
import json
import math
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decisiontool.errors import DecisionToolError, ModelError, shorten_error
from decisiontool.events import Note
from decisiontool.learning.resources import Resources
from decisiontool.provenance import hash_rows
from decisiontool_runtime.engine.graph import DESCRIPTION_FILE, Graph, GraphPrecision

if TYPE_CHECKING:
    from decisiontool.learning.encoders.conversion import TraceableModel

_GRAPH_FORMAT = 2
"""Part of every key. Raise it when a conversion would give another graph."""

_EXPECTED_FAILURE = 3
"""The exit code of a converting process whose last line of output is a whole error message."""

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
    """Whether torch can use a CUDA or ROCm device. torch is imported only if that is likely."""
    has_driver = any(map(shutil.which, ("nvidia-smi", "rocm-smi"))) or any(
        Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd")
    )
    if not has_driver or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if metadata.version("torch").endswith("+cpu"):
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
    failure = description.get("failure") or description.get("int8_failure")
    if failure and precision == "int8":
        raise ModelError(
            f"The head needs {source.name} in int8, but the model can't be converted: {failure}. "
            f"To try again, delete {folder}."
        )
    if "failure" in description:
        return None
    is_close = precision == "auto" and description.get("int8_error", math.inf) <= MAX_INT8_ERROR
    return _open_graph(folder, "int8" if is_close or precision == "int8" else "float32")


def describe_engine(graph: Graph | None) -> dict[str, str]:
    """Return the settings with which a saved head gets this engine again."""
    return {"engine": "onnx", "precision": graph.precision} if graph else {"engine": "torch"}


@lru_cache(maxsize=8)
def _open_graph(folder: Path, precision: GraphPrecision) -> Graph:
    """Share one session among all the heads on a model."""
    return Graph(folder, precision)


def _read_description(folder: Path) -> dict[str, Any]:
    """Return the description, or nothing if a file is missing or cut short."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        description = dict(json.loads((folder / DESCRIPTION_FILE).read_bytes()))
        sizes = dict(description["file_sizes"])
        if all((folder / name).stat().st_size == size for name, size in sizes.items()):
            return description
    return {}


def ensure_converted(source: GraphSource, resources: Resources) -> Path:
    """Return the model's folder of graphs. Its description says if the conversion failed.

    Graphs are kept beside the Hub's cache or, if that is read-only, with the workspace's features.
    If both are read-only, the graphs last only as long as this process.
    """
    from huggingface_hub.constants import HF_ASSETS_CACHE

    name = hash_rows([(_GRAPH_FORMAT, *source.key)])[:32]
    folders = [Path(HF_ASSETS_CACHE, "decisiontool", name), resources.cache / "graphs" / name]
    if found := next(filter(_read_description, folders), None):
        return found
    from filelock import FileLock

    folder = next(filter(_is_writable, folders), None) or _get_temporary_folder() / name
    with FileLock(folder.with_suffix(".lock")):
        if not _read_description(folder):
            resources.on_event(Note(f"Converting {source.name} to ONNX, which is done only once."))
            _convert(source, folder)
            if failure := _read_description(folder).get("failure"):
                resources.on_event(Note(f"{source.name} runs on torch instead: {failure}."))
    return folder


def _is_writable(folder: Path) -> bool:
    """Whether this user may replace the folder. In a shared cache, another user may own it."""
    with suppress(OSError):
        folder.parent.mkdir(parents=True, exist_ok=True)
    existing = filter(os.path.exists, (folder, folder.with_suffix(".lock")))
    paths = (folder.parent, *existing)
    return os.path.isdir(folder.parent) and all(os.access(path, os.W_OK) for path in paths)  # noqa: PTH112


@cache
def _get_temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="decisiontool-graphs-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _convert(source: GraphSource, folder: Path) -> None:
    """Convert in another process, so that a server isn't left holding torch's memory."""
    if "torch" in sys.modules:
        return _convert_here(source, folder)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command, job = [sys.executable, "-P", "-m", __name__], pickle.dumps((source, folder))
    result = subprocess.run(command, input=job, capture_output=True, env=environment)
    if not result.returncode:
        return None
    last = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if result.returncode == _EXPECTED_FAILURE:
        raise ModelError(last)
    reason = "the process was killed, perhaps for lack of memory" if result.returncode < 0 else last
    raise ModelError(
        f"The conversion of {source.name} to ONNX stopped: {reason.rstrip('.')}. Try again, or set "
        'head.engine = "torch" for a new head.'
    )


def _convert_here(source: GraphSource, folder: Path) -> None:
    from decisiontool.learning.encoders import conversion

    try:
        conversion.convert(source.load, folder)
    except OSError as error:
        raise ModelError(
            f"Can't write the converted {source.name} to {folder}: {shorten_error(error)}. Free "
            "some space, or set HF_ASSETS_CACHE to another folder."
        ) from error


if __name__ == "__main__":
    try:
        _convert_here(*pickle.load(sys.stdin.buffer))  # Only `_convert` writes this pickle.
    except DecisionToolError as failure:
        sys.stderr.write(f"\n{failure.summary}\n")
        sys.exit(_EXPECTED_FAILURE)
