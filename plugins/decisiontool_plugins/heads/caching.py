"""Reads frozen features from the cache, and computes and stores the ones that it lacks."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from decisiontool_store.feature_cache import FeatureCache

_BYTES_PER_COMMIT = 8 << 20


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
