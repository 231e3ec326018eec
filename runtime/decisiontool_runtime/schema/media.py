"""Finds the media files that a state names.

A state with media looks like `{"text": ..., "images": [...], "audio": [...], "videos": [...]}`.
"""

import re
from collections.abc import Callable
from typing import Any

from decisiontool_runtime import limits
from decisiontool_runtime.schema.records import Content, as_text, value_as_text

MEDIA_KEYS = ("images", "audio", "videos")

STORED_MEDIA_PATTERN = re.compile(r"media:([0-9a-f]{64})(\.\w{1,8})?")
"""Matches the name of a workspace's copy of a file, which is the file's SHA-256."""


_FILE_NAME = re.compile(r"\A(?:/|\w:\\|media:|data:|\w+://)|\.[A-Za-z]\w{1,4}\Z")


def has_file_names(value: Any) -> bool:
    """Return whether a value names files. The `"audio": "stereo"` of a television doesn't."""
    if isinstance(value, list):
        return any(map(has_file_names, value))
    if isinstance(value, dict):
        return "bytes" in value or "path" in value
    return isinstance(value, str) and bool(_FILE_NAME.search(value.strip()))


def _files_by_medium(state: Content) -> dict[str, list[Any]]:
    if not isinstance(state, dict):
        return {}
    return {
        medium: state[medium] if isinstance(state[medium], list) else [state[medium]]
        for medium in MEDIA_KEYS
        if medium in state and has_file_names(state[medium])
    }


def _check_file_count(by_medium: dict[str, list[Any]]) -> None:
    if sum(map(len, by_medium.values())) > limits.FILES_PER_STATE:
        raise ValueError(f"it names more than {limits.FILES_PER_STATE} media files")


def list_media_keys(state: Content) -> list[str]:
    return list(_files_by_medium(state))


def list_media_files(state: Content) -> list[tuple[str, Any]]:
    """Return a (medium, file) pair for each file. Raise ValueError if there are too many."""
    _check_file_count(by_medium := _files_by_medium(state))
    return [(medium, file) for medium, files in by_medium.items() for file in files]


def map_media_files(state: Content, change: Callable[[Any], str] | None) -> Content:
    """Return the state with `change` applied to each file, or with no files if it is None."""
    if not isinstance(state, dict) or not (by_medium := _files_by_medium(state)):
        return state
    _check_file_count(by_medium)
    return state | {m: list(map(change, files)) if change else [] for m, files in by_medium.items()}


def extract_text(state: Content) -> str:
    """Return the text of a state, without the names of its media files."""
    if not isinstance(state, dict) or not any(medium in state for medium in MEDIA_KEYS):
        return as_text(state)
    rest = {k: v for k, v in state.items() if k not in MEDIA_KEYS or (v and not has_file_names(v))}
    return value_as_text(rest.get("text") if rest.keys() <= {"text"} else rest)
