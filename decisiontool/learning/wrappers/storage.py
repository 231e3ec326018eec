"""Keeping heads in folders: `head.json` beside whatever the head writes."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from decisiontool import registry
from decisiontool.errors import ModelError, shorten_error
from decisiontool.learning.head import AnyHead, Resources
from decisiontool.profiles import Settings, split_head_settings, validate

HEAD_FORMAT_VERSION = 1
HEAD_MANIFEST = "head.json"


def validate_head_settings(
    name: str, values: Mapping[str, Any], origin: str
) -> tuple[type[AnyHead], Settings]:
    """The head's class, and its `[head]` table validated, as are those of any other heads."""
    head_type: type[AnyHead] = registry.load("head", name)
    own, others = split_head_settings(values, origin)
    for kind, other in others.items():
        validate(
            registry.load("head", other.type).settings_type,
            other.head_settings,
            origin,
            f"head.{kind}",
        )
    return head_type, validate(head_type.settings_type, own, origin, "head")


def add_legacy_defaults(name: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved head's settings, completed so that the head answers as it did when it was saved."""
    return {**registry.load("head", name).settings_type.legacy_defaults, **saved}


def save_head(head: AnyHead, folder: Path) -> None:
    """Write beside `folder` and then rename, so that the folder is whole or absent."""
    draft = folder.with_name(folder.name + ".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    head.save(draft)
    manifest = {
        "format": HEAD_FORMAT_VERSION,
        "type": head.name,
        "settings": head.settings.model_dump(),
    }
    manifest["calibration_status"] = head.calibration_status
    (draft / HEAD_MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    for path in draft.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    draft.rename(folder)


def replace_head(head: AnyHead, folder: Path) -> None:
    """Save in place of the head that is there, which goes only once this one is whole."""
    new = folder.with_name(folder.name + ".new")
    shutil.rmtree(new, ignore_errors=True)
    save_head(head, new)
    shutil.rmtree(folder, ignore_errors=True)
    new.rename(folder)


def load_head(folder: Path, resources: Resources) -> AnyHead:
    try:
        manifest = json.loads((folder / HEAD_MANIFEST).read_text(encoding="utf-8"))
        if manifest["format"] > HEAD_FORMAT_VERSION:
            raise ModelError(
                f"The head in {folder} has format {manifest['format']}, and this decisiontool "
                f"reads up to {HEAD_FORMAT_VERSION}. Upgrade decisiontool."
            )
        saved = add_legacy_defaults(manifest["type"], manifest["settings"])
        head_type, settings = validate_head_settings(
            manifest["type"], saved, str(folder / HEAD_MANIFEST)
        )
        return head_type.load(settings, folder, resources)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"The head in {folder} is missing or damaged: {shorten_error(error)}. "
            "Restore the folder from a backup, or train again."
        ) from error
