"""Tests whether two sets of texts share a domain, from counts of hashed words. It keeps no text."""

import re
import zlib
from collections.abc import Sequence

import numpy as np

MIN_TEXTS = 40
MIN_SIMILARITY = 0.95
"""The lowest `word_similarity` within one domain. docs/results.md has the measurements."""

_BUCKETS = 1024
# In scripts that are written without spaces, each character counts as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|\w+")


def count_words(texts: Sequence[str]) -> list[list[int]]:
    """Return [2, buckets]: for each half of the texts, how many hold a word of each bucket."""
    counts = np.zeros((2, _BUCKETS), dtype=np.int64)
    for index, text in enumerate(texts):
        buckets = {zlib.crc32(word.encode()) % _BUCKETS for word in _WORD.findall(text.casefold())}
        counts[index % 2, list(buckets)] += 1
    return [half.tolist() for half in counts]


def word_similarity(first: Sequence[Sequence[int]], second: Sequence[Sequence[int]]) -> float:
    """Return the cosine of the word frequencies in two results of `count_words`.

    Each squared length is the dot product of that sample's two halves. This removes the sampling
    noise, so two samples of one domain give about 1 at any size.
    """
    (a, b), (c, d) = np.array(first, dtype=np.float64), np.array(second, dtype=np.float64)
    lengths = (a @ b) * (c @ d)
    return float((a + b) @ (c + d) / 4 / np.sqrt(lengths)) if lengths else 0.0
