"""Reads frozen features from a cache, and computes and stores the ones that it lacks."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Protocol

import numpy as np

from decisiontool_runtime.arrays import Matrix

KEY_SEPARATOR = "\0"
"""Joins a state's text to the other inputs of its features, so that erasure can find them."""

_BYTES_PER_COMMIT = 8 << 20
_KEYS_PER_PART = 512


class FeatureCache(Protocol):
    """One model's features, by text."""

    def get(self, texts: Sequence[str]) -> Iterator[tuple[int, bytes]]:
        """Yield the index and the features of each cached text. The texts must be distinct."""

    def put(self, features: Mapping[str, bytes]) -> None: ...


class FeatureLru:
    """The features that a process used most recently, up to a total size in bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._features: OrderedDict[bytes, bytes] = OrderedDict()
        self._free_bytes, self._lock = max_bytes, Lock()

    def get(self, key: bytes) -> bytes | None:
        with self._lock:
            if key in self._features:
                self._features.move_to_end(key)
            return self._features.get(key)

    def put(self, key: bytes, value: bytes) -> None:
        with self._lock:
            self._free_bytes += len(self._features.pop(key, b"")) - len(value)
            self._features[key] = value
            while self._free_bytes < 0:
                self._free_bytes += len(self._features.popitem(last=False)[1])


class InMemoryFeatureCache:
    """A cache for deciding, where most states come only once and may not be logged at all."""

    def __init__(self, recent: FeatureLru, model: str) -> None:
        self._recent, self._model = recent, _hash_key(model)

    def get(self, texts: Sequence[str]) -> Iterator[tuple[int, bytes]]:
        values = (self._recent.get(self._model + _hash_key(text)) for text in texts)
        return ((i, value) for i, value in enumerate(values) if value is not None)

    def put(self, features: Mapping[str, bytes]) -> None:
        for text, value in features.items():
            self._recent.put(self._model + _hash_key(text), value)


def _hash_key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]


def load_or_compute(
    cache: FeatureCache,
    keys: Sequence[str],
    compute: Callable[[list[int]], Iterable[tuple[int, bytes]]],
) -> Iterator[tuple[int, bytes]]:
    """Yield the index and the features of each of the distinct `keys`, in no fixed order.

    `compute` gets the indices of the uncached keys, and is not called if there are none. Its
    results are committed in parts, so that a killed run keeps most of its work.
    """
    cached = bytearray(len(keys))
    for index, value in cache.get(keys):
        cached[index] = True
        yield index, value
    missing = [index for index, is_cached in enumerate(cached) if not is_cached]
    pending: dict[str, bytes] = {}
    pending_bytes = 0
    try:
        for index, value in compute(missing) if missing else ():
            pending[keys[index]] = value
            if (pending_bytes := pending_bytes + len(value)) > _BYTES_PER_COMMIT:
                cache.put(pending)
                pending, pending_bytes = {}, 0
            yield index, value
    finally:  # One bad file, or Ctrl-C, shouldn't lose the features computed so far.
        if pending:
            cache.put(pending)


@dataclass(frozen=True)
class VectorCache:
    """A cache whose features are float32 vectors of one size."""

    cache: FeatureCache
    size: int
    on_progress: Callable[[int, int], None] = lambda done, total: None

    def load(self, keys: Sequence[str], compute: Callable[[list[int]], Matrix]) -> Matrix:
        """Return [keys, size] for distinct keys. `compute` gets the indices of uncached keys."""

        def compute_in_parts(missing: list[int]) -> Iterator[tuple[int, bytes]]:
            for start in range(0, len(missing), _KEYS_PER_PART):
                part = missing[start : start + _KEYS_PER_PART]
                yield from zip(part, map(bytes, compute(part).astype("<f4")), strict=True)
                self.on_progress(start + len(part), len(missing))

        vectors = np.empty((len(keys), self.size), dtype="<f4")
        for index, stored in load_or_compute(self.cache, keys, compute_in_parts):
            vectors[index] = np.frombuffer(stored, dtype="<f4")
        return vectors
