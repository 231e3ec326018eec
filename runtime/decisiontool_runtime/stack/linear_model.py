"""Defines the linear part of a stack's model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from decisiontool_runtime.arrays import Matrix
from decisiontool_runtime.stack.features import StateFeatures


@dataclass(frozen=True)
class LinearModel:
    """Logits that are linear in the features. Columns that have no weights here are ignored."""

    embeddings: Matrix
    """[D, K]"""
    words: Matrix
    """[V, K]"""
    bias: Matrix

    @classmethod
    def constant(cls, bias: Matrix) -> Self:
        empty = np.zeros((0, len(bias)), dtype=np.float32)
        return cls(empty, empty, bias)

    @classmethod
    def weighted_sum(cls, models: Sequence[Self], weights: Sequence[float]) -> Self:
        def total(parts: list[Matrix]) -> Matrix:
            summed = np.zeros((max(map(len, parts)), *parts[0].shape[1:]), dtype=np.float32)
            for part, weight in zip(parts, weights, strict=True):
                summed[: len(part)] += weight * part
            return summed

        return cls(
            total([model.embeddings for model in models]),
            total([model.words for model in models]),
            total([model.bias for model in models]),
        )

    def logits(self, features: StateFeatures, *, by_row: bool = False) -> Matrix:
        """`by_row` is slower, but keeps the number of rows from changing a logit's last bits."""
        x, weights = features.embeddings[:, : len(self.embeddings)], self.embeddings
        logits: Matrix = (x[:, None] @ weights)[:, 0] if by_row else x @ weights
        if len(self.words) == features.words.shape[1]:
            logits += features.words @ self.words
        elif len(self.words):
            logits += features.words[:, : len(self.words)] @ self.words
        return logits + self.bias
