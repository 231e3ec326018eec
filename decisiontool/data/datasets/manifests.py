"""A prepared folder's manifest: checking the folder against it, and what it says of results."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from decisiontool.data import media_files
from decisiontool.data.datasets import locations
from decisiontool.errors import InputError, join_names, shorten_error

MANIFEST_FILE, MANIFEST_KIND, MANIFEST_VERSION = "manifest.json", "decisiontool prepared data", 1
MEDIA_FOLDER = "media"
NOT_SAMPLED = "not sampled"

_AGAIN = "It has changed since `data prepare` made it. Remove it, and prepare it again."


def read_verified(folder: Path) -> dict[str, Any] | None:
    """None for anything that `data prepare` didn't make."""
    if not (folder / MANIFEST_FILE).is_file() or MANIFEST_KIND.encode() not in (
        text := (folder / MANIFEST_FILE).read_bytes()
    ):
        return None
    try:
        manifest: dict[str, Any] = json.loads(text)
        if manifest["format"] > MANIFEST_VERSION:
            raise InputError(f"{folder} has format {manifest['format']}. Upgrade decisiontool.")
        hashes = {each["file"]: each["sha256"] for each in manifest["partitions"].values()}
        count_exclusions(manifest), list_caveats(manifest["sources"])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / MANIFEST_FILE} is damaged: {shorten_error(error)}. {_AGAIN}"
        ) from error
    locations.verify_hashes(folder, hashes, _AGAIN)
    for path in folder.glob(f"{MEDIA_FOLDER}/[0-9a-f]*"):
        if media_files.hash_file(path) != path.stem:
            raise InputError(f"{path} no longer has the SHA-256 that is its name. {_AGAIN}")
    return manifest


def count_exclusions(manifest: Mapping[str, Any]) -> dict[str, Counter[str]]:
    """By split and by reason, over all the sources."""
    found: dict[str, Counter[str]] = {}
    for source in manifest["sources"].values():
        for partition, reasons in source["excluded"].items():
            found.setdefault(locations.normalise_split(partition), Counter()).update(reasons)
    return found


def list_caveats(sources: Mapping[str, Mapping[str, Any]]) -> list[str]:
    notes = [f"{name}: {own['caveat']}" for name, own in sources.items() if own["caveat"]]
    if public := [name for name, own in sources.items() if own["public"]]:
        notes.append(
            f"The backbone may have met {join_names(public, 3)} in pretraining, since the data is "
            "public. That would flatter these figures, and no check here can rule it out."
        )
    return notes
