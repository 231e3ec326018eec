"""One question's logged rows, as the arrays that the experts are fitted to."""

from dataclasses import dataclass

import numpy as np

from decisiontool.stacking.arrays import one_hot
from decisiontool.stats.outcome_likelihood import FlipRates
from decisiontool_runtime.arrays import NO_OPTION, Flags, Ints, Matrix, RowArrays
from decisiontool_runtime.stack.features import StateFeatures


@dataclass(frozen=True)
class FeedbackArrays(RowArrays):
    """What the log says about each row. An option is given as its column, or as NO_OPTION."""

    offered: Flags
    """[rows, K]: whether each row offers each option."""
    action: Ints
    outcome: Matrix
    """1 for right, 0 for wrong and NaN while pending."""
    correction: Ints
    suggestion: Ints
    """The pick of a person or another system, who may know more than the state shows."""
    weight: Matrix
    fold: Ints
    """Each row's fold. It is negative if the starting head was trained on the row."""
    unit: Ints
    """Rows that aren't independent, such as copies of a text, share a number."""

    @property
    def answered(self) -> Flags:
        return ~np.isnan(self.outcome)

    @property
    def confirmed(self) -> Ints:
        """The option that the log calls right, from a correction or else from a success."""
        by_outcome = np.where(self.outcome == 1, self.action, NO_OPTION)
        return np.where(self.correction != NO_OPTION, self.correction, by_outcome)

    def likelihood(self, flips: FlipRates) -> Matrix:
        """Return [rows, K]: the chance of what was logged, if each option were the right one.

        A correction is trusted, and a pending row fits every option that it offers.
        """
        width = self.offered.shape[1]
        logged_right = flips.apply(one_hot(self.action, width))
        chance = np.where(self.outcome[:, None] == 1, logged_right, 1 - logged_right)
        chance[~self.answered] = 1
        corrected = self.correction != NO_OPTION
        chance[corrected] = one_hot(self.correction[corrected], width)
        chance *= self.offered
        return chance


@dataclass(frozen=True)
class QuestionExamples(RowArrays):
    """One question's rows in the log's order, which is oldest first if they have times."""

    features: StateFeatures
    base: Matrix
    """[rows, K]: the starting head's log-probabilities, and 0 for an option that isn't offered."""
    feedback: FeedbackArrays

    def __len__(self) -> int:
        return len(self.base)
