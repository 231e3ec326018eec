"""Defines gradient-boosted trees over structured fields, as arrays of nodes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from decisiontool_runtime.arrays import Flags, Matrix

TREE_DEPTH = 4


@dataclass(frozen=True)
class BoostedTrees:
    """The nodes of all the trees, in one list. Both children of a leaf are the leaf itself."""

    roots: NDArray[np.int32]
    column: NDArray[np.int32]
    threshold: Matrix
    missing_goes_left: Flags
    children: NDArray[np.int32]
    """[nodes, 2]: each node's left and right child."""
    values: Matrix
    """[nodes, K]: what a leaf adds to the logits."""

    def scaled(self, factor: float) -> "BoostedTrees":
        return replace(self, values=self.values * factor)

    def logits(self, table: Matrix) -> Matrix:
        nodes = np.tile(self.roots, (len(table), 1))
        for _ in range(TREE_DEPTH):
            cells = np.take_along_axis(table, self.column[nodes], axis=1)
            below = cells <= self.threshold[nodes]
            left = np.where(np.isnan(cells), self.missing_goes_left[nodes], below)
            nodes = self.children[nodes, np.where(left, 0, 1)]
        logits = np.zeros((len(table), self.values.shape[1]), dtype=np.float32)
        for leaves in nodes.T:
            logits += self.values[leaves]
        return logits
