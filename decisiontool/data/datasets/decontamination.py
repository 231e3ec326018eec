"""Hashes the texts of frozen benchmarks, so that a mixture can exclude rows that match them."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from decisiontool.data import files
from decisiontool.data.datasets.near_duplicates import MIN_PART_CHARACTERS, fingerprint, iter_texts
from decisiontool.data.state_columns import STATE_COLUMNS
from decisiontool.errors import InputError
from decisiontool_runtime.names import normalise_name
from decisiontool_runtime.schema.media import extract_text
from decisiontool_runtime.schema.records import Content

_PREFIX_CHARACTERS = 3000
"""Some benchmarks keep only this many characters of a text."""

_HASH = re.compile(r"\b[0-9a-f]{64}\b")


def hash_state_texts(state: Content, min_characters: int = 1) -> set[str]:
    """Return hashes of a state's whole text, of each text in it, and of the start of each."""
    texts = {text for text in iter_texts(state) if len(text) >= min_characters}
    texts.add(extract_text(state))
    texts |= {text[:_PREFIX_CHARACTERS] for text in texts}
    return {hashlib.sha256(fingerprint(text).encode()).hexdigest() for text in texts if text}


def read_benchmark_hashes(paths: Iterable[Path]) -> set[str]:
    """Return the hashes from files that either list SHA-256s or have a text column."""
    hashes: set[str] = set()
    for path in paths:
        if not path.is_file():
            raise InputError(f"The mixture excludes {path}, which isn't there.")
        text = path.read_bytes().decode("utf-8-sig", "replace").lower()
        if (listed := _HASH.findall(text)) and not re.search(r"\w", _HASH.sub("", text)):
            hashes.update(listed)
            continue
        for row in files.read_rows(path, STATE_COLUMNS):
            values = {normalise_name(name): value for name, value in row.values.items()}
            if (column := next((c for c in STATE_COLUMNS if c in values), None)) is None:
                raise InputError(f"{path} must list SHA-256s, or have a column such as `text`.")
            if isinstance(state := values[column], str | dict | list):
                hashes |= hash_state_texts(state, MIN_PART_CHARACTERS)
    return hashes
