"""Defines the rows of an auxiliary channel: yes-or-no labels of a state, such as its emotions."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ChannelRows:
    """Texts with their labels for one channel.

    A text may be labelled for only some of the labels.
    """

    name: str
    labels: tuple[str, ...]
    texts: list[str]
    known: list[Mapping[str, bool]]

    def targets(self, labels: tuple[str, ...]) -> NDArray[np.float64]:
        """Return a [texts, labels] array of 1 or 0, with NaN where a text isn't labelled."""
        rows = [[row.get(label, np.nan) for label in labels] for row in self.known]
        return np.array(rows, dtype=np.float64).reshape(len(self.texts), len(labels))
