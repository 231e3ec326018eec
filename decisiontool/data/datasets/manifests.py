"""Checks a prepared folder against its manifest, and reads its caveats and exclusions."""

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

_CHANGED_ADVICE = (
    "The folder has changed since `data prepare` made it. Remove it, and prepare it again."
)


def read_verified(folder: Path) -> dict[str, Any] | None:
    """Return a folder's manifest once its files are verified, or None if it isn't prepared data."""
    file = folder / MANIFEST_FILE
    if not file.is_file() or MANIFEST_KIND.encode() not in (text := file.read_bytes()):
        return None
    try:
        manifest: dict[str, Any] = json.loads(text)
        if manifest["format"] > MANIFEST_VERSION:
            raise InputError(f"{folder} has format {manifest['format']}. Upgrade decisiontool.")
        hashes = {part["file"]: part["sha256"] for part in manifest["partitions"].values()}
        # These calls fail now, and not later, if the manifest lacks something that they need.
        count_exclusions(manifest)
        list_caveats(manifest["sources"])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {shorten_error(error)}. {_CHANGED_ADVICE}") from error
    locations.verify_hashes(folder, hashes, _CHANGED_ADVICE)
    for path in folder.glob(f"{MEDIA_FOLDER}/[0-9a-f]*"):
        if media_files.hash_file(path) != path.stem:
            raise InputError(
                f"{path} no longer has the SHA-256 that is its name. {_CHANGED_ADVICE}"
            )
    return manifest


def count_exclusions(manifest: Mapping[str, Any]) -> dict[str, Counter[str]]:
    """Return the number of excluded records by split and by reason, summed over the sources."""
    counts: dict[str, Counter[str]] = {}
    for source in manifest["sources"].values():
        for partition, reasons in source["excluded"].items():
            counts.setdefault(locations.normalise_split(partition), Counter()).update(reasons)
    return counts


def list_caveats(sources: Mapping[str, Mapping[str, Any]]) -> list[str]:
    notes = [f"{name}: {source['caveat']}" for name, source in sources.items() if source["caveat"]]
    if public := [name for name, source in sources.items() if source["public"]]:
        notes.append(
            f"The backbone may have seen {join_names(public, 3)} in pretraining, since the data is "
            "public. If so, these figures are too high, and no check here can rule that out."
        )
    return notes
