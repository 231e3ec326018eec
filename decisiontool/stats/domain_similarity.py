"""Whether two sets of texts are of one domain, from counts of hashed words. No text is kept."""

import re
import zlib
from collections.abc import Sequence

import numpy as np

MIN_TEXTS = 40
MIN_SIMILARITY = 0.95
"""The least `likeness` of two samples of one domain; docs/results.md has the measurements."""

_BUCKETS = 1024
# Scripts that are written without spaces count by the character.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|\w+")


def count_words(texts: Sequence[str]) -> list[list[int]]:
    """For each of two halves of the texts, how many hold a word of each bucket."""
    counts = np.zeros((2, _BUCKETS), dtype=np.int64)
    for place, text in enumerate(texts):
        buckets = {zlib.crc32(word.encode()) % _BUCKETS for word in _WORD.findall(text.casefold())}
        counts[place % 2, list(buckets)] += 1
    return [half.tolist() for half in counts]


def word_similarity(first: Sequence[Sequence[int]], second: Sequence[Sequence[int]]) -> float:
    """The cosine of their word frequencies. Each one's length is the product of its own halves,
    which takes out the sampling noise, so one domain gives about 1 at any size."""
    (a, b), (c, d) = np.array(first, dtype=np.float64), np.array(second, dtype=np.float64)
    lengths = (a @ b) * (c @ d)
    return float((a + b) @ (c + d) / 4 / np.sqrt(lengths)) if lengths else 0.0
