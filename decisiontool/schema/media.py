"""How a state names media: `{"text": ..., "images": [...], "audio": [...], "videos": [...]}`."""

import re
from collections.abc import Callable
from typing import Any

from decisiontool import limits
from decisiontool.schema.records import Content, as_text

MEDIA_KEYS = ("images", "audio", "videos")

STORED_MEDIA_PATTERN = re.compile(r"media:([0-9a-f]{64})(\.\w{1,8})?")
"""Names a workspace's own copy of a file, by its SHA-256."""


_FILE = re.compile(r"\A(?:/|\w:\\|media:|data:|\w+://)|\.[A-Za-z]\w{1,4}\Z")


def has_file_names(value: Any) -> bool:
    """A television's `"audio": "stereo"` is only data."""
    if isinstance(value, list):
        return any(map(has_file_names, value))
    if isinstance(value, dict):
        return "bytes" in value or "path" in value
    return isinstance(value, str) and bool(_FILE.search(value.strip()))


def list_media_keys(state: Content) -> list[str]:
    own = state if isinstance(state, dict) else {}
    return [medium for medium in MEDIA_KEYS if medium in own and has_file_names(own[medium])]


def list_media_files(state: Content) -> list[tuple[str, Any]]:
    """Each file with its medium. Raises ValueError."""
    if not isinstance(state, dict):
        return []
    listed = {
        m: state[m] if isinstance(state[m], list) else [state[m]] for m in list_media_keys(state)
    }
    files = [(medium, file) for medium, own in listed.items() for file in own]
    if len(files) > limits.FILES_PER_STATE:
        raise ValueError(f"it names more than {limits.FILES_PER_STATE} media files")
    return files


def map_media_files(state: Content, change: Callable[[Any], str] | None) -> Content:
    """With each medium as a list of what `change` makes of its files, or as an empty one."""
    if not isinstance(state, dict) or not (files := list_media_files(state)):
        return state
    return state | {
        medium: [change(file) for own, file in files if own == medium] if change else []
        for medium in list_media_keys(state)
    }


def extract_text(state: Content) -> str:
    """All that a state says in words."""
    if not isinstance(state, dict) or not any(medium in state for medium in MEDIA_KEYS):
        return as_text(state)
    rest = {k: v for k, v in state.items() if k not in MEDIA_KEYS or (v and not has_file_names(v))}
    words = rest.get("text") if rest.keys() <= {"text"} else rest
    return as_text(words) if isinstance(words, str | dict | list | None) else str(words)
