"""Saves and loads heads. A head's folder holds `head.json` and the files that the head writes."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from decisiontool import registry
from decisiontool.errors import ModelError, shorten_error
from decisiontool.learning.head import AnyHead
from decisiontool.learning.resources import Resources
from decisiontool.profiles import Settings, split_head_settings, validate

HEAD_FORMAT_VERSION = 1
HEAD_MANIFEST = "head.json"


def validate_head_settings(
    name: str, values: Mapping[str, Any], origin: str
) -> tuple[type[AnyHead], Settings]:
    """Return the head's class and settings. Subtables such as `[head.noul]` are validated too."""
    head_type: type[AnyHead] = registry.load("head", name)
    table, subtables = split_head_settings(values, origin)
    for kind, subtable in subtables.items():
        settings_type = registry.load("head", subtable.type).settings_type
        validate(settings_type, subtable.head_settings, origin, f"head.{kind}")
    return head_type, validate(head_type.settings_type, table, origin, "head")


def add_legacy_defaults(name: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the settings that an older saved head lacks, so that it answers as it did then."""
    return {**registry.load("head", name).settings_type.legacy_defaults, **saved}


def sync_file(path: Path) -> None:
    """Wait until the file is on disk, so that it survives a power cut."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def save_head(head: AnyHead, folder: Path) -> None:
    """Save the head through a draft folder, so that `folder` is either complete or absent."""
    draft = folder.with_name(folder.name + ".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    head.save(draft)
    manifest = {
        "format": HEAD_FORMAT_VERSION,
        "type": head.name,
        "settings": head.settings.model_dump(),
        "calibration_status": head.calibration_status,
    }
    (draft / HEAD_MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    for path in filter(Path.is_file, draft.rglob("*")):
        sync_file(path)
    draft.rename(folder)


def replace_head(head: AnyHead, folder: Path) -> None:
    """Save the head over an existing one, which is deleted only once the new one is complete."""
    new = folder.with_name(folder.name + ".new")
    shutil.rmtree(new, ignore_errors=True)
    save_head(head, new)
    shutil.rmtree(folder, ignore_errors=True)
    new.rename(folder)


def load_head(folder: Path, resources: Resources) -> AnyHead:
    """Return the saved head. Raise ModelError if it is missing, damaged or too new."""
    path = folder / HEAD_MANIFEST
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        if manifest["format"] > HEAD_FORMAT_VERSION:
            raise ModelError(
                f"The head in {folder} has format {manifest['format']}, and this decisiontool "
                f"reads up to {HEAD_FORMAT_VERSION}. Upgrade decisiontool."
            )
        saved = add_legacy_defaults(manifest["type"], manifest["settings"])
        head_type, settings = validate_head_settings(manifest["type"], saved, str(path))
        return head_type.load(settings, folder, resources)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"The head in {folder} is missing or damaged: {shorten_error(error)}. "
            "Restore the folder from a backup, or train again."
        ) from error
