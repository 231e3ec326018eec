"""A trained model of one question: how it computes logits, and how it is stored as tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decisiontool_runtime.arrays import NO_OPTION, Ints, Matrix, log_softmax
from decisiontool_runtime.stack.boosted_trees import BoostedTrees
from decisiontool_runtime.stack.features import StateFeatures, log_odds
from decisiontool_runtime.stack.linear_model import LinearModel

Tensors = dict[str, NDArray[Any]]

_EVEN_SHARE = 0.7
_PARTS = ("scalars", "linear", "trees")


@dataclass(frozen=True)
class SharedWeights:
    """The numbers that a question's models share, whichever fold each left out."""

    base_weight: float
    """The weight of the starting head's log-probability, for an option that was trained."""
    unseen_weight: float
    """The weight of the starting head's log-odds, for an option known by its name alone."""
    unseen_bias: float
    scale_with_suggestion: float = 1.0
    """The factor on every logit when a request has a suggestion."""
    suggestion_bonus: float = 0.0
    """The amount that is added to the suggested option's logit after that scaling."""


@dataclass(frozen=True)
class QuestionModel:
    scalars: SharedWeights
    linear: LinearModel
    trees: BoostedTrees | None = None
    confusion: Matrix | None = None
    """[K, K]: what a suggestion of the row's option adds to the logit of the column's. It is None
    where the log had no picks by others, and suggestions are then ignored."""

    def logits(
        self, features: StateFeatures, columns: Ints, base: Matrix, suggestion: Ints
    ) -> Matrix:
        """Return [rows, width] logits, with -inf beyond each row's options.

        `columns` gives the model's column for each option that a row offers, or NO_OPTION for one
        that it wasn't trained on. `base` holds the starting head's log-probabilities in the same
        order, with -inf beyond the row's options. `suggestion` is an index in that order.
        """
        scalars, offered, trained = self.scalars, base > -np.inf, columns != NO_OPTION
        base = np.where(offered, base, 0)
        learned = self.linear.logits(features, by_row=True)
        if self.trees is not None:
            learned += self.trees.logits(features.table)
        logits = np.where(
            trained,
            scalars.base_weight * base + np.take_along_axis(learned, columns, axis=1),
            scalars.unseen_weight * log_odds(base) + scalars.unseen_bias,
        )
        logits[~offered] = -np.inf
        rows = np.flatnonzero((suggestion != NO_OPTION) & (offered.sum(axis=1) > 1))
        if self.confusion is not None and len(rows):
            logits[rows] = self._apply_suggestion(logits[rows], columns[rows], suggestion[rows])
        return logits

    def _apply_suggestion(self, logits: Matrix, columns: Ints, suggestion: Ints) -> Matrix:
        assert self.confusion is not None
        suggested = np.arange(logits.shape[1]) == suggestion[:, None]
        column = columns[suggested][:, None]
        logits = self.scalars.scale_with_suggestion * logits
        logits += self.confusion[column, columns] * ((columns != NO_OPTION) & (column != NO_OPTION))
        logits[suggested] += self.scalars.suggestion_bonus
        # Outcomes show how often a suggestion is right, but seldom what was right instead. So the
        # suggestion's probability is kept, and the higher it is, the more evenly the rest is spread
        # over the other options. That settles a close call in favour of the suggestion.
        chances, others = np.exp(log_softmax(logits)), (logits > -np.inf) & ~suggested
        share = _EVEN_SHARE * chances[suggested][:, None]
        mean = (chances * others).sum(axis=1, keepdims=True) / others.sum(axis=1, keepdims=True)
        chances = np.where(others, (1 - share) * chances + share * mean, chances)
        return np.where(logits > -np.inf, np.log(np.maximum(chances, 1e-300)), -np.inf)

    def to_tensors(self) -> Tensors:
        """Return the tensors to save. Word weights, which are most of a head, need only float16."""
        tensors = flatten_tensors("scalars", self.scalars) | flatten_tensors("linear", self.linear)
        tensors["linear.words"] = self.linear.words.astype(np.float16)
        if self.trees is not None:
            tensors |= flatten_tensors("trees", self.trees)
        return tensors if self.confusion is None else tensors | {"confusion": self.confusion}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "QuestionModel":
        scalars, linear, trees = (select_tensors(tensors, part) for part in _PARTS)
        return cls(
            SharedWeights(**{name: value.item() for name, value in scalars.items()}),
            LinearModel(**{name: value.astype(np.float32) for name, value in linear.items()}),
            BoostedTrees(**trees) if trees else None,
            tensors.get("confusion"),
        )


def flatten_tensors(prefix: str, source: object) -> Tensors:
    """Return a dataclass's members as arrays, each named with the prefix and a dot."""
    return {f"{prefix}.{name}": np.asarray(value) for name, value in vars(source).items()}


def select_tensors(tensors: Mapping[str, NDArray[Any]], prefix: str) -> Tensors:
    """Return the tensors whose names start with the prefix and a dot, with both removed."""
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}
