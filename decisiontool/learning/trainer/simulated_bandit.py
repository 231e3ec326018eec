"""Simulates bandit feedback on labelled rows, for a learner that learns only from outcomes."""

from dataclasses import replace

import torch
from torch import Tensor

from decisiontool.events import OnEvent
from decisiontool.learning.head import Answers
from decisiontool.learning.learner import Batch, Learner, Loss, Need, log_probabilities_of, pick
from decisiontool.learning.rows import Rows
from decisiontool.profiles import ArmSettings


class SimulatedBandit(Learner):
    """Samples a group of actions for each field, and tells the learner only which were right.

    An optional KL penalty keeps the head close to the starting head.
    """

    settings: ArmSettings

    def __init__(self, settings: ArmSettings, learner: Learner) -> None:
        super().__init__(settings)
        self._learner = learner
        extra_needs = {Need.GOLD, Need.REFERENCE} if settings.kl else {Need.GOLD}
        self.needs = (learner.needs - {Need.PROPENSITY}) | extra_needs

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        return self._learner.prepare(rows, on_event)

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        mask, epsilon = batch.answers.mask, self.settings.epsilon
        uniform = mask / mask.sum(dim=1, keepdim=True)
        sampler = (1 - epsilon) * log_probabilities.detach().exp() + epsilon * uniform
        if not sampler.isfinite().all():
            return Loss(log_probabilities.sum() * torch.nan)  # The trainer reports the divergence.
        drawn = torch.multinomial(sampler, self.settings.group_size, replacement=True)
        return self.compute_sampled_loss(log_probabilities, batch, sampler, drawn)

    def compute_sampled_loss(
        self, log_probabilities: Tensor, batch: Batch, sampler: Tensor, drawn: Tensor
    ) -> Loss:
        """Return the loss for the actions `drawn`, of shape [fields, group size].

        `sampler` holds the distributions that the actions were drawn from.
        """
        size, action = drawn.shape[1], drawn.flatten()

        def repeat(column: Tensor) -> Tensor:
            return column.repeat_interleave(size, dim=0)

        feedback = batch.feedback.map(repeat)
        assert feedback.gold is not None
        sampled = replace(
            feedback,
            action=action,
            outcome=(action == feedback.gold).float(),
            propensity=pick(repeat(sampler), action),
        ).only(need.value for need in self._learner.needs)
        answers = Answers(repeat(batch.answers.logits), repeat(batch.answers.mask))
        loss = self._learner.loss(repeat(log_probabilities), Batch(sampled, answers, size))
        if not self.settings.kl:
            return loss
        assert batch.feedback.reference is not None
        start = log_probabilities_of(Answers(batch.feedback.reference, batch.answers.mask))
        kl = batch.mean((log_probabilities.exp() * (log_probabilities - start)).sum(dim=1))
        diagnostics = {**loss.diagnostics, "kl": kl.item()}
        return Loss(loss.value + self.settings.kl * kl, diagnostics, loss.counts)
