"""The array types that this package shares, and a few operations on them."""

from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_array

from decisiontool_runtime.arrays import Flags, Ints, Matrix
from decisiontool_runtime.stack.features import SparseRows

SparseMatrix: TypeAlias = "csr_array[np.float32]"

NOT_OFFERED = -1e4
"""The logit of an option that a row doesn't offer. It is finite, so 0 times it is still 0."""


def softmax(logits: Matrix) -> Matrix:
    return normalize(np.exp(logits - logits.max(axis=1, keepdims=True)))


def normalize(values: Matrix) -> Matrix:
    """Scale each row to sum to 1."""
    scaled: Matrix = values / np.maximum(values.sum(axis=1, keepdims=True), 1e-30)
    return scaled


def one_hot(options: Ints, width: int) -> Matrix:
    """Return [rows, width], in which a row with NO_OPTION is all zeros."""
    return np.asarray(options[:, None] == np.arange(width), dtype=np.float32)


def mask_logits(offered: Flags) -> Matrix:
    """Return logits that are 0 for the offered options and rule out the rest."""
    return np.where(offered, np.float32(0), np.float32(NOT_OFFERED))


def subsample_rows(rows: Ints, size: int) -> Ints:
    """Return at most `size` of the rows in order, drawn at random since a log may be periodic."""
    if len(rows) <= size:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, size, replace=False))


def to_scipy(matrix: SparseRows) -> SparseMatrix:
    return csr_array((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
