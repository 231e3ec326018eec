"""Hashes files."""

import hashlib
from pathlib import Path


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's bytes. Nothing is cached, so an altered file always shows."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
