"""Holds the features that a stack reads from each state."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decisiontool_runtime.arrays import Ints, Matrix, RowArrays


@dataclass(frozen=True)
class SparseRows:
    """A matrix in compressed sparse row form. SciPy's would double the runtime's size."""

    data: NDArray[np.float32]
    indices: NDArray[np.int32]
    indptr: NDArray[np.int32]
    shape: tuple[int, int]
    ndim = 2

    @classmethod
    def from_sorted(
        cls, data: NDArray[Any], rows: Ints, columns: NDArray[Any], shape: tuple[int, int]
    ) -> "SparseRows":
        """Build the matrix from entries that are in order of their rows."""
        starts = np.searchsorted(rows, np.arange(shape[0] + 1)).astype(np.int32)
        return cls(data.astype(np.float32), columns.astype(np.int32), starts, shape)

    @property
    def rows(self) -> Ints:
        """The row of each entry."""
        return np.repeat(np.arange(self.shape[0]), np.diff(self.indptr))

    def __getitem__(self, rows: Ints | tuple[slice, slice]) -> "SparseRows":
        """Select some rows, or the first columns with `[:, :width]`."""
        if isinstance(rows, tuple):
            kept, shape = self.indices < rows[1].stop, (self.shape[0], rows[1].stop)
            return self.from_sorted(self.data[kept], self.rows[kept], self.indices[kept], shape)
        counts = np.diff(self.indptr)[rows]
        starts = np.append(0, counts.cumsum()).astype(np.int32)
        entries = np.repeat(self.indptr[rows] - starts[:-1], counts) + np.arange(starts[-1])
        shape = (len(counts), self.shape[1])
        return SparseRows(self.data[entries], self.indices[entries], starts, shape)

    def __matmul__(self, dense: Matrix) -> Matrix:
        product = np.empty((self.shape[0], dense.shape[1]), np.float32)
        for row, (start, end) in enumerate(pairwise(self.indptr.tolist())):
            product[row] = self.data[start:end] @ dense[self.indices[start:end]]
        return product


@dataclass(frozen=True)
class StateFeatures(RowArrays):
    """The features that the models read from each state."""

    embeddings: Matrix
    """[rows, D]: the encoder's unit vectors. D is 0 for a head that has none."""
    words: Any
    """[rows, V]: the TF-IDF weights of hashed words, character n-grams and categories. They are
    `SparseRows` when a head answers, and a SciPy array in training."""
    table: Matrix
    """[rows, F]: the structured fields, with NaN for a missing number."""


def log_odds(log_probabilities: Matrix) -> Matrix:
    odds: Matrix = log_probabilities - np.log(np.maximum(-np.expm1(log_probabilities), 1e-6))
    return odds
