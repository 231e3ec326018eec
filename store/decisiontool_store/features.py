"""Frozen features on disk, by model and text.

This is SQLite rather than the DuckDB file because it is read while models run, by several
processes at once. It holds hashes of texts, never the texts, and is safe to delete.
"""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from decisiontool_store.side_files import connect, explained

_KEYS_PER_QUERY = 500


class FeatureCache:
    def __init__(self, folder: Path, model: str) -> None:
        self.path = folder / f"features-{_key(model).hex()}.sqlite"

    def get(self, texts: Sequence[str]) -> Iterator[tuple[int, bytes]]:
        """The index and the features of each of these distinct texts that is cached."""
        if not self.path.exists():
            return
        with self._connect() as db:
            for start in range(0, len(texts), _KEYS_PER_QUERY):
                chunk = texts[start : start + _KEYS_PER_QUERY]
                index = {_key(text): start + i for i, text in enumerate(chunk)}
                marks = ", ".join("?" * len(index))
                query = f"SELECT key, value FROM features WHERE key IN ({marks})"
                yield from ((index[key], value) for key, value in db.execute(query, list(index)))

    def put(self, features: Mapping[str, bytes]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._connect() as db, db:
            db.executemany(
                "INSERT OR IGNORE INTO features VALUES (?, ?)",
                ((_key(text), value) for text, value in features.items()),
            )

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with explained(self.path, "It is safe to delete."), closing(connect(self.path)) as db:
            db.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
            yield db


def _key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]
