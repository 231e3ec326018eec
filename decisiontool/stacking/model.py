"""A trained model of one question, and the arithmetic by which it answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decisiontool.stacking.arrays import NO_OPTION, Matrix, StateFeatures, log_odds
from decisiontool.stacking.linear import LinearModel
from decisiontool.stacking.trees import BoostedTrees
from decisiontool.stats.scores import Ints, log_softmax

Tensors = dict[str, NDArray[Any]]

_EVEN_SHARE = 0.7


@dataclass(frozen=True)
class SharedWeights:
    """The numbers that a question's models share, whichever fold each left out."""

    base_weight: float
    """The multiple of the starting head's log-probability, for an option that was trained."""
    unseen_weight: float
    """The multiple of its log-odds, for an option that is known by its name alone."""
    unseen_bias: float
    scale_with_suggestion: float = 1.0
    """The multiple of every logit where a request has a suggestion."""
    suggestion_bonus: float = 0.0
    """What is then added to the suggested option's logit."""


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
        """[rows, width], with -inf beyond each row's options.

        `columns` gives the model's column for each option that a row offers, or NO_OPTION for one
        that it wasn't trained on. `base` holds the starting head's log-probabilities in the same
        order, with -inf beyond the row's options. `suggestion` is a place in that order.
        """
        own, offered, trained = self.scalars, base > -np.inf, columns != NO_OPTION
        base = np.where(offered, base, 0)
        learned = self.linear.logits(features)
        if self.trees is not None:
            learned += self.trees.logits(features.table)
        logits = np.where(
            trained,
            own.base_weight * base + np.take_along_axis(learned, columns, axis=1),
            own.unseen_weight * log_odds(base) + own.unseen_bias,
        )
        logits[~offered] = -np.inf
        rows = np.flatnonzero((suggestion != NO_OPTION) & (offered.sum(axis=1) > 1))
        if self.confusion is not None and len(rows):
            logits[rows] = self._with_suggestion(logits[rows], columns[rows], suggestion[rows])
        return logits

    def _with_suggestion(self, logits: Matrix, columns: Ints, suggestion: Ints) -> Matrix:
        assert self.confusion is not None
        suggested = np.arange(logits.shape[1]) == suggestion[:, None]
        column = columns[suggested][:, None]
        logits = self.scalars.scale_with_suggestion * logits
        logits += self.confusion[column, columns] * ((columns != NO_OPTION) & (column != NO_OPTION))
        logits[suggested] += self.scalars.suggestion_bonus
        # Outcomes check the chance that a suggestion is right, but seldom say what was right in
        # its place. So that chance is kept, and where it is high the rest is spread more evenly,
        # which settles a close call in favour of the suggestion.
        chances, others = np.exp(log_softmax(logits)), (logits > -np.inf) & ~suggested
        share = _EVEN_SHARE * chances[suggested][:, None]
        mean = (chances * others).sum(axis=1, keepdims=True) / others.sum(axis=1, keepdims=True)
        chances = np.where(others, (1 - share) * chances + share * mean, chances)
        return np.where(logits > -np.inf, np.log(np.maximum(chances, 1e-300)), -np.inf)

    def to_tensors(self) -> Tensors:
        """Word weights are most of a head's size, and float16 is precise enough for them."""
        tensors: Tensors = {f"scalars.{k}": np.array(v) for k, v in vars(self.scalars).items()}
        tensors |= {f"linear.{name}": value for name, value in vars(self.linear).items()}
        tensors["linear.words"] = self.linear.words.astype(np.float16)
        if self.trees is not None:
            tensors |= {f"trees.{name}": value for name, value in vars(self.trees).items()}
        return tensors if self.confusion is None else tensors | {"confusion": self.confusion}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "QuestionModel":
        linear, trees = select_tensors(tensors, "linear"), select_tensors(tensors, "trees")
        return cls(
            SharedWeights(
                **{name: value.item() for name, value in select_tensors(tensors, "scalars").items()}
            ),
            LinearModel(**{name: value.astype(np.float32) for name, value in linear.items()}),
            BoostedTrees(**trees) if trees else None,
            tensors.get("confusion"),
        )


def select_tensors(tensors: Mapping[str, NDArray[Any]], prefix: str) -> Tensors:
    """The tensors whose names start with this prefix and a dot, named without either."""
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}
