"""Each row's nearest rows, by meaning and by words."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from decisiontool.stacking.arrays import Features, Matrix, normalize
from decisiontool.stats.scores import Ints

_NEIGHBOURS = 15
# Twice as many are found, so that enough remain when a fold is left out.
_CANDIDATES = 2 * _NEIGHBOURS
_SHARPNESS = 10
_MUTUAL_BONUS = 3
_WORD_SHARE = 0.2
_SKETCH_SIZE = 384
_ROWS_PER_PRODUCT = 1000


@dataclass(frozen=True)
class Neighbours:
    """Both members are [rows, candidates], with the most similar first."""

    rows: Ints
    similarity: Matrix

    @classmethod
    def find(cls, features: Features) -> "Neighbours":
        """Time grows with the square of the number of rows, so give it one pool at a time."""
        vectors = np.hstack(
            [(1 - _WORD_SHARE) ** 0.5 * features.embeddings, _WORD_SHARE**0.5 * _sketch(features)]
        )
        count, found = min(_CANDIDATES, len(vectors) - 1), []
        for start in range(0, len(vectors), _ROWS_PER_PRODUCT):
            distance = -vectors[start : start + _ROWS_PER_PRODUCT] @ vectors.T
            np.fill_diagonal(distance[:, start:], np.inf)
            nearest = np.argpartition(distance, count, axis=1)[:, :count]
            order = np.take_along_axis(distance, nearest, axis=1).argsort(axis=1, kind="stable")
            nearest = np.take_along_axis(nearest, order, axis=1)
            found.append((nearest, -np.take_along_axis(distance, nearest, axis=1)))
        rows, similarity = map(np.concatenate, zip(*found, strict=True))
        return cls(rows, similarity)

    def graph(self, kept: Ints) -> "csr_array[np.float32]":
        """[kept, kept]: the weight of each row's neighbours among the rows that are kept.

        Links count in both directions, and count most where they are mutual.
        """
        place = np.full(len(self.rows), -1)
        place[kept] = np.arange(len(kept))
        columns, similarity = place[self.rows[kept]], self.similarity[kept]
        linked = (columns >= 0) & ((columns >= 0).cumsum(axis=1) <= _NEIGHBOURS)
        weights = normalize(np.exp(_SHARPNESS * (similarity - similarity[:, :1])) * linked)
        links = weights[linked], (np.nonzero(linked)[0], columns[linked])
        directed = csr_array(links, shape=(len(kept), len(kept)))
        graph = csr_array(directed + directed.T + _MUTUAL_BONUS * (directed * directed.T).sqrt())
        graph.data /= np.repeat(graph.sum(axis=1), np.diff(graph.indptr))
        return graph


def _sketch(features: Features) -> Matrix:
    """A count sketch of the words. Its dot products are close to theirs, and far quicker."""
    size, random = features.words.shape[1], np.random.default_rng(0)
    signs = random.choice(np.array([-1, 1], dtype=np.float32), size)
    places = np.arange(size), random.integers(_SKETCH_SIZE, size=size)
    sketch = features.words @ csr_array((signs, places), shape=(size, _SKETCH_SIZE))
    return np.asarray(sketch.toarray())
