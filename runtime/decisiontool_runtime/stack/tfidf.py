"""TF-IDF weights of hashed words, word pairs, character n-grams and categories.

A head keeps only the numbers of hash buckets that several states share, and never a word.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from decisiontool_runtime.arrays import Ints, Matrix
from decisiontool_runtime.stack.features import SparseRows

WORDS, CHARACTERS, CATEGORIES = range(3)
"""The kinds of term. Each has its own range of buckets, and is scaled to length 1 by itself."""

_BITS = 20
_NGRAM = 4
_MIN_STATES = (2, 3, 2)
_BUCKETS = len(_MIN_STATES) << _BITS

# These two limits bound the memory of a log of long texts. The encoder still reads all of a text.
_MAX_CHARACTERS = 10_000
_MAX_NGRAM_CHARACTERS = 600
_TEXTS_PER_BATCH = 5000

# Chinese, Japanese and Thai put no space between words, so each of their characters is a token.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+|[^\w\s.,;:'\"()\-]")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Hashes = NDArray[np.uint64]


def stable_hash(text: str) -> int:
    """Return a hash that, unlike `hash`, is the same in every process."""
    return crc32(text.encode(errors="replace"))


def count_terms(texts: Sequence[str], categories: Sequence[Sequence[str]]) -> SparseRows:
    """Return [texts, buckets]: how often each bucket's terms occur in a text and its categories."""
    batches = (slice(i, i + _TEXTS_PER_BATCH) for i in range(0, len(texts), _TEXTS_PER_BATCH))
    counted = [_count_batch(texts[batch], categories[batch]) for batch in batches]
    counts, buckets, sizes = map(np.concatenate, zip(*counted, strict=True))
    starts = np.append(0, sizes.cumsum()).astype(np.int32)
    return SparseRows(counts, buckets, starts, (len(texts), _BUCKETS))


def _count_batch(
    texts: Sequence[str], categories: Sequence[Sequence[str]]
) -> tuple[Matrix, NDArray[np.int32], Ints]:
    """Return the count and the bucket of each text's terms, and how many each text has."""
    tokens = [_TOKEN.findall(text[:_MAX_CHARACTERS].casefold()) for text in texts]
    rows, words = _hash_terms(tokens)
    same_text = rows[1:] == rows[:-1]
    pairs = (words[:-1] * _MULTIPLIER + words[1:])[same_text]
    terms = [
        (WORDS, rows, words),
        (WORDS, rows[1:][same_text], pairs),
        (CHARACTERS, *_character_ngrams(tokens)),
        (CATEGORIES, *_hash_terms(categories)),
    ]
    buckets = [
        (kind << _BITS) + (hashes * _MULTIPLIER >> np.uint64(64 - _BITS)).astype(np.int32)
        for kind, _, hashes in terms
    ]
    cells = np.concatenate([x for _, x, _ in terms]) * _BUCKETS + np.concatenate(buckets)
    cells, counts = np.unique(cells, return_counts=True)
    sizes = np.bincount(cells // _BUCKETS, minlength=len(texts))
    return counts.astype(np.float32), (cells % _BUCKETS).astype(np.int32), sizes


def _row_indices(lengths: Iterable[int]) -> Ints:
    """Return the row of each item, given how many items each row has."""
    counts = np.fromiter(lengths, dtype=np.int64)
    return np.repeat(np.arange(len(counts)), counts)


def _hash_terms(lists: Sequence[Sequence[str]]) -> tuple[Ints, Hashes]:
    hashes = np.fromiter(map(stable_hash, chain.from_iterable(lists)), dtype=np.uint64)
    return _row_indices(map(len, lists)), hashes


def _character_ngrams(tokens: Sequence[Sequence[str]]) -> tuple[Ints, Hashes]:
    """Return the row and hash of each n-gram inside a token. Spaces mark the token's ends."""
    spaced = [f" {' '.join(words)[:_MAX_NGRAM_CHARACTERS]} " for words in tokens]
    padded = "".join(spaced) + " " * _NGRAM
    codes = np.frombuffer(padded.encode("utf-32-le", "replace"), dtype="<u4").astype(np.uint64)
    size = len(codes) - _NGRAM
    hashes, inside = np.zeros(size, dtype=np.uint64), np.ones(size, dtype=bool)
    for offset in range(_NGRAM):
        hashes = hashes * _MULTIPLIER + codes[offset : offset + size]
        if 0 < offset < _NGRAM - 1:
            inside &= codes[offset : offset + size] != ord(" ")
    return _row_indices(map(len, spaced))[inside], hashes[inside]


@dataclass(frozen=True)
class TfidfVocabulary:
    buckets: NDArray[np.int32]
    """The buckets that have a column, in ascending order."""
    idf: Matrix

    @classmethod
    def fit(cls, counts: SparseRows, max_size: int) -> "TfidfVocabulary":
        """Keep the commonest buckets."""
        buckets, states = np.unique(counts.indices, return_counts=True)
        common = np.flatnonzero(states >= np.array(_MIN_STATES)[buckets >> _BITS])
        common = np.sort(common[np.argsort(-states[common], kind="stable")[:max_size]])
        idf = np.log((1 + counts.shape[0]) / (1 + states[common])) + 1
        return cls(buckets[common].astype(np.int32), idf.astype(np.float32))

    @property
    def word_columns(self) -> int:
        """The number of columns for words and word pairs, which come first."""
        return int(np.searchsorted(self.buckets, CHARACTERS << _BITS))

    def transform(self, counts: SparseRows) -> SparseRows:
        """Return the sublinear TF-IDF weights, as [texts, columns]."""
        columns = np.searchsorted(self.buckets, counts.indices)
        known = columns < len(self.buckets)
        known[known] = self.buckets[columns[known]] == counts.indices[known]
        rows, columns = counts.rows[known], columns[known]
        values = (1 + np.log(counts.data[known])) * self.idf[columns]
        parts = rows * len(_MIN_STATES) + (self.buckets[columns] >> _BITS)
        values /= np.sqrt(2 * np.bincount(parts, values**2))[parts]
        return SparseRows.from_sorted(values, rows, columns, (counts.shape[0], len(self.buckets)))
