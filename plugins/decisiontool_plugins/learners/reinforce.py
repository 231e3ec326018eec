"""Policy gradients: -stop(w (R - mean R)) log q, with w = min(q / propensity, clip).

The mean is over the micro-batch, or over the actions drawn for one question. Advantages are never
divided by their standard deviation, which would push probabilities to the extremes.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from decisiontool.learning.learner import Batch, Learner, Loss, Need, outcome_log_likelihood, pick
from decisiontool.learning.rows import Feedback
from decisiontool_plugins.learners.ips import IpsClipSettings

_COLLAPSE = (
    "This reward collapses, and is here only to show that. It scores q as a forecast, and a low q "
    "is a good forecast for a wrong action, so every wrong action earns at least what the right "
    "one does. With the reward held constant, the expected update never raises the right option's "
    "logit, and with two options it is 0. {} uses the same score as a loss, and works."
)


class _Reinforce(Learner):
    needs = frozenset({Need.PROPENSITY})
    settings_type = IpsClipSettings
    settings: IpsClipSettings
    samples = True

    @abstractmethod
    def reward(self, log_probabilities: Tensor, feedback: Feedback) -> Tensor: ...

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        feedback = batch.feedback
        assert feedback.propensity is not None
        log_q = pick(log_probabilities, feedback.action)
        with torch.no_grad():
            reward, ratio = (
                self.reward(log_probabilities, feedback),
                log_q.exp() / feedback.propensity,
            )
            push = ratio.clamp(max=self.settings.clip) * batch.centred(reward)
        return Loss(
            -batch.mean(push * log_q),
            {"reward": reward.mean().item()},
            {"clipped": int((ratio > self.settings.clip).sum()), "weights": len(ratio)},
        )


def _residual(log_probabilities: Tensor, feedback: Feedback) -> Tensor:
    return feedback.outcome - pick(log_probabilities, feedback.action).exp()


class ReinforceOutcome(_Reinforce):
    """R = r. It raises accuracy, and nothing in it keeps confidence honest."""

    def reward(self, log_probabilities: Tensor, feedback: Feedback) -> Tensor:
        return feedback.outcome


class ReinforceRMinusP(_Reinforce):
    """R = r - q. In expectation it follows the Brier score of the whole distribution."""

    def reward(self, log_probabilities: Tensor, feedback: Feedback) -> Tensor:
        return _residual(log_probabilities, feedback)


class ReinforceBrier(_Reinforce):
    """R = 1 - (r - q)^2."""

    caution = _COLLAPSE.format("caps-brier")

    def reward(self, log_probabilities: Tensor, feedback: Feedback) -> Tensor:
        return 1 - _residual(log_probabilities, feedback) ** 2


class ReinforceLog(_Reinforce):
    """R = r log q + (1 - r) log(1 - q)."""

    caution = _COLLAPSE.format("caps-log")

    def reward(self, log_probabilities: Tensor, feedback: Feedback) -> Tensor:
        return outcome_log_likelihood(log_probabilities, feedback)
