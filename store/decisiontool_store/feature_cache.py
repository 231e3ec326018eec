"""Frozen features on disk, by model and text.

This is SQLite rather than the DuckDB file because it is read while models run, by several
processes at once. It holds hashes of texts, never the texts, and is safe to delete.
"""

import hashlib
import sqlite3
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from decisiontool_store.sqlite_files import connect, translate_errors

KEY_SEPARATOR = "\0"
"""Joins a state's text to whatever else its features depend on, so that an erasure finds them."""

_SCHEMA = "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)"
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
        with (
            translate_errors(self.path, "It is safe to delete."),
            closing(connect(self.path)) as db,
        ):
            db.execute(_SCHEMA)
            yield db


class FeatureLru:
    """The features that a process used last, up to a size in all."""

    def __init__(self, most_bytes: int) -> None:
        self._kept: OrderedDict[bytes, bytes] = OrderedDict()
        self._room = most_bytes

    def get(self, key: bytes) -> bytes | None:
        if key in self._kept:
            self._kept.move_to_end(key)
        return self._kept.get(key)

    def put(self, key: bytes, value: bytes) -> None:
        self._room += len(self._kept.pop(key, b"")) - len(value)
        self._kept[key] = value
        while self._room < 0:
            self._room += len(self._kept.popitem(last=False)[1])


class InMemoryFeatureCache(FeatureCache):
    """In memory only. For deciding, where most states come once, and may not be logged at all."""

    def __init__(self, recent: FeatureLru, model: str) -> None:
        self._recent, self._model = recent, _key(model)

    def get(self, texts: Sequence[str]) -> Iterator[tuple[int, bytes]]:
        found = (self._recent.get(self._model + _key(text)) for text in texts)
        return ((i, value) for i, value in enumerate(found) if value is not None)

    def put(self, features: Mapping[str, bytes]) -> None:
        for text, value in features.items():
            self._recent.put(self._model + _key(text), value)


def delete_features(folder: Path, texts: Collection[str]) -> int:
    """Delete every model's features of these texts, and of all that begin with one and JOINT."""
    keys, gone = [(key, key + b"\xff" * 16) for key in sorted({_key(t)[:16] for t in texts})], 0
    for path in folder.glob("features-*.sqlite"):
        with translate_errors(path, "It is safe to delete."), closing(connect(path)) as db, db:
            db.execute("PRAGMA secure_delete = ON")
            db.execute(_SCHEMA)
            gone += db.executemany("DELETE FROM features WHERE key BETWEEN ? AND ?", keys).rowcount
    return gone


def _key(text: str) -> bytes:
    return b"".join(
        hashlib.sha256(part.encode()).digest()[:16] for part in text.split(KEY_SEPARATOR, 1)
    )
