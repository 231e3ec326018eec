"""Keeps a log's ids in memory, at eight bytes each, for lookups without the store's lock."""

import hashlib

import numpy as np

from decisiontool_store import interactions
from decisiontool_store.sql import Db


class LogIdIndex:
    def __init__(self) -> None:
        self._sorted = np.empty(0, dtype=np.uint64)
        self._last_seq = 0

    def refresh(self, db: Db, log_id: int) -> None:
        query = (
            "SELECT DISTINCT ('0x' || md5(id)[:16])::UBIGINT AS digest FROM interactions "
            "WHERE log_id = ? AND seq > ? ORDER BY digest"
        )
        new = np.asarray(db.execute(query, [log_id, self._last_seq]).fetchnumpy()["digest"])
        self._sorted = np.insert(self._sorted, self._sorted.searchsorted(new), new)
        self._last_seq = interactions.read_last_seq(db)

    def __contains__(self, record_id: str) -> bool:
        text = hashlib.md5(record_id.encode(), usedforsecurity=False).hexdigest()
        digest = np.uint64(int(text[:16], 16))
        index = self._sorted.searchsorted(digest)
        return bool(index < len(self._sorted) and self._sorted[index] == digest)
