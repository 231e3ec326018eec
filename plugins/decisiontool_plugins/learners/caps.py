"""Chosen-action proper scoring (CAPS): score the logged action's probability against its outcome.

The score is a loss, differentiated through q, so a failure pushes probability away from the action
as a success pulls it in. Propensities are not used. Where a person supplied the right answer, the
same score is applied to the whole distribution instead. Where outcomes are flipped, q is the chance
of being logged as right.
"""

import torch
from torch import Tensor

from decisiontool.learning.learner import Batch, Learner, Loss, feedback_log_likelihood, pick
from decisiontool.learning.rows import NO_CORRECTION


class CapsBrier(Learner):
    """(q - r)^2. Bounded, so one wrongly logged outcome can do only so much harm."""

    samples = True
    denoises = True
    separately = True

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        feedback, p = batch.feedback, log_probabilities.exp()
        by_outcome = (self.channel.apply(pick(p, feedback.action)) - feedback.outcome) ** 2
        by_label = (p**2).sum(dim=1) - 2 * pick(p, feedback.correction.clamp(min=0)) + 1
        return Loss(
            batch.mean(torch.where(feedback.correction == NO_CORRECTION, by_outcome, by_label))
        )


class CapsLog(Learner):
    """-r log q - (1 - r) log(1 - q). It keeps learning from confident mistakes."""

    samples = True
    denoises = True
    separately = True

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        return Loss(
            -batch.mean(feedback_log_likelihood(log_probabilities, batch.feedback, self.channel))
        )
