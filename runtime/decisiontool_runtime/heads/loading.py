"""Reads a saved head's folder, which holds `head.json`, weights and a folder for each part."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.numpy import load_file

from decisiontool_runtime.errors import ModelError, shorten_error
from decisiontool_runtime.heads import wrapper_settings, wrappers
from decisiontool_runtime.heads.by_type import ByTypeScorer
from decisiontool_runtime.heads.scorer import Scorer
from decisiontool_runtime.heads.stacked import ADAPTED, ENCODER, StackedScorer
from decisiontool_runtime.heads.wrapper_settings import INNER
from decisiontool_runtime.stack.bundle import StackBundle

HEAD_FORMAT_VERSION = 1
HEAD_MANIFEST = "head.json"


class SavedHead(NamedTuple):
    type: str
    settings: dict[str, Any]
    folder: Path
    has_weights: bool = True
    """False for a question type's head that training never used. Its folder doesn't exist."""


@contextmanager
def report_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"The head in {folder} is missing or damaged: {shorten_error(error)}. "
            "Restore the folder from a backup, or train again."
        ) from error


def read_manifest(folder: Path) -> SavedHead:
    """Raise ModelError if the head is missing, damaged or too new."""
    with report_damage(folder):
        manifest = json.loads((folder / HEAD_MANIFEST).read_bytes())
        if manifest["format"] > HEAD_FORMAT_VERSION:
            raise ModelError(
                f"The head in {folder} has format {manifest['format']}, and this decisiontool "
                f"reads up to {HEAD_FORMAT_VERSION}. Upgrade decisiontool."
            )
        return SavedHead(manifest["type"], manifest["settings"], folder)


def load_scorer(folder: Path, load_leaf: Callable[[SavedHead], Scorer]) -> Scorer:
    """Load a saved head. `load_leaf` loads each head that wraps no other, and finds its model."""

    def load(name: str) -> Scorer:
        return load_scorer(folder / name, load_leaf)

    saved = read_manifest(folder)
    with report_damage(folder):
        match saved.type:
            case "calibrated":
                calibration = wrapper_settings.CalibrationSettings(**saved.settings)
                return wrappers.CalibratedScorer(load(INNER), calibration)
            case "ensemble":
                count = wrapper_settings.EnsembleSettings(**saved.settings).members
                return wrappers.EnsembleScorer([load(f"member-{i}") for i in range(count)])
            case "separate":
                centre = wrapper_settings.OneVsRestSettings(**saved.settings).centre
                line = load_file(folder / wrappers.LINE_FILE)["line"]
                return wrappers.OneVsRestScorer(load(INNER), centre, line)
            case "stacked":
                stack = wrapper_settings.StackedSettings(**saved.settings)
                encoder = load(ENCODER) if stack.has_encoder else None
                adapted = load(ADAPTED) if stack.adapted else None
                return StackedScorer(load(INNER), stack, StackBundle.load(folder), encoder, adapted)
            case "by-type":
                routes = wrapper_settings.ByTypeSettings(**saved.settings)

                def load_other(key: str) -> Scorer:
                    if key in routes.made:
                        return load(key)
                    return load_leaf(_describe_unused(folder, routes, key))

                scorer = ByTypeScorer(load(INNER), routes, load_other)
                for key in routes.made:  # A damaged part should fail now, and not on some request.
                    scorer.get_scorer(key)
                return scorer
        return load_leaf(saved)


def list_unused_heads(folder: Path) -> list[SavedHead]:
    """Return the heads, at any depth, of the question types that training never saw."""
    unused = []
    for path in sorted(folder.rglob(HEAD_MANIFEST)):
        if (saved := read_manifest(path.parent)).type == ByTypeScorer.name:
            routes = wrapper_settings.ByTypeSettings(**saved.settings)
            keys = [key for key in routes.others if key not in routes.made]
            unused += [_describe_unused(saved.folder, routes, key) for key in keys]
    return unused


def _describe_unused(folder: Path, routes: wrapper_settings.ByTypeSettings, key: str) -> SavedHead:
    table = routes.others[key]
    return SavedHead(table.type, table.head_settings, folder / key, has_weights=False)
