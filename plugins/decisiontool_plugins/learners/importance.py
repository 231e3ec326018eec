"""Computes the importance weights that the off-policy learners share."""

from pydantic import Field
from torch import Tensor

from decisiontool.learning.learner import pick
from decisiontool.learning.rows import Feedback
from decisiontool.profiles import Settings


class ClipSettings(Settings):
    clip: float = Field(default=5.0, ge=1)
    """The largest importance weight."""


def inverse_propensity(feedback: Feedback) -> Tensor:
    assert feedback.propensity is not None
    return feedback.propensity.reciprocal()


def importance_ratio(log_probabilities: Tensor, feedback: Feedback) -> Tensor:
    """Return [fields]: q / propensity."""
    assert feedback.propensity is not None
    return pick(log_probabilities, feedback.action).exp() / feedback.propensity


def count_clipped(weights: Tensor, clip: float) -> dict[str, int]:
    """Return the counts that a run stores: the weights above `clip`, and all the weights."""
    return {"clipped": int((weights > clip).sum()), "weights": len(weights)}
