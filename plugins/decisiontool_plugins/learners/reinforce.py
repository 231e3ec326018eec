"""Policy-gradient learners, which differ only in their reward R.

The loss is -w (R - mean R) log q, with w = min(q / propensity, clip). Only log q gets a gradient.
The mean is over the micro-batch, or over the actions drawn for one question. Advantages are never
divided by their standard deviation, which would push probabilities to the extremes.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from decisiontool.learning.learner import Batch, Learner, Loss, Need, outcome_log_likelihood, pick
from decisiontool.learning.rows import Feedback
from decisiontool_plugins.learners.importance import ClipSettings, count_clipped, importance_ratio

_COLLAPSE_WARNING = (
    "This learner collapses, and exists only to show why. Its reward scores the action's "
    "probability as a forecast. A low probability is a good forecast for a wrong action, so every "
    "wrong action earns at least as much as the right one. With the reward held constant, the "
    "expected update never raises the right option's logit, and with two options it is 0. Use {} "
    "instead, which applies the same score as a loss."
)


class _Reinforce(Learner):
    needs = frozenset({Need.PROPENSITY})
    settings_type = ClipSettings
    settings: ClipSettings
    samples = True

    @abstractmethod
    def reward(self, log_probabilities: Tensor, feedback: Feedback) -> Tensor: ...

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        feedback, clip = batch.feedback, self.settings.clip
        with torch.no_grad():
            reward = self.reward(log_probabilities, feedback)
            ratio = importance_ratio(log_probabilities, feedback)
            advantage = ratio.clamp(max=clip) * batch.centred(reward)
        loss = -batch.mean(advantage * pick(log_probabilities, feedback.action))
        return Loss(loss, {"reward": reward.mean().item()}, count_clipped(ratio, clip))


def _residual(log_probabilities: Tensor, feedback: Feedback) -> Tensor:
    return feedback.outcome - pick(log_probabilities, feedback.action).exp()


class ReinforceOutcome(_Reinforce):
    """R = r. This reward raises accuracy, but does nothing to keep confidence calibrated."""

    def reward(self, log_probabilities: Tensor, feedback: Feedback) -> Tensor:
        return feedback.outcome


class ReinforceRMinusP(_Reinforce):
    """R = r - q. The expected gradient is proportional to that of the multiclass Brier score."""

    def reward(self, log_probabilities: Tensor, feedback: Feedback) -> Tensor:
        return _residual(log_probabilities, feedback)


class ReinforceBrier(_Reinforce):
    """R = 1 - (r - q)^2."""

    caution = _COLLAPSE_WARNING.format("caps-brier")

    def reward(self, log_probabilities: Tensor, feedback: Feedback) -> Tensor:
        return 1 - _residual(log_probabilities, feedback) ** 2


class ReinforceLog(_Reinforce):
    """R = r log q + (1 - r) log(1 - q)."""

    caution = _COLLAPSE_WARNING.format("caps-log")

    def reward(self, log_probabilities: Tensor, feedback: Feedback) -> Tensor:
        return outcome_log_likelihood(log_probabilities, feedback)
