"""Chosen-action proper scoring (CAPS) scores the logged action's probability against its outcome.

The score is a loss that is differentiated through q, so a failure lowers the action's probability
and a success raises it. Propensities are not used. If a person supplied the right answer, the same
score is applied to the whole distribution instead. If outcomes are flipped, q is replaced by the
probability of being logged as right.
"""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from decisiontool.events import Note, OnEvent
from decisiontool.learning.learner import Batch, Learner, Loss, Need, feedback_log_likelihood, pick
from decisiontool.learning.rows import NO_CORRECTION, Rows
from decisiontool.profiles import Settings


class CapsBrier(Learner):
    """Minimises (q - r)^2. The loss is bounded, which limits the harm of a wrong outcome."""

    samples = True
    denoises = True
    separately = True

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        feedback, p = batch.feedback, log_probabilities.exp()
        by_outcome = (self.channel.apply(pick(p, feedback.action)) - feedback.outcome) ** 2
        by_label = (p**2).sum(dim=1) - 2 * pick(p, feedback.correction.clamp(min=0)) + 1
        losses = torch.where(feedback.correction == NO_CORRECTION, by_outcome, by_label)
        return Loss(batch.mean(losses))


class CapsLog(Learner):
    """Minimises -r log q - (1 - r) log(1 - q), which keeps learning from confident mistakes."""

    samples = True
    denoises = True
    separately = True

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        likelihood = feedback_log_likelihood(log_probabilities, batch.feedback, self.channel)
        return Loss(-batch.mean(likelihood))


class SoftTargetSettings(Settings):
    flip_rate: float | None = Field(default=None, ge=0, le=1)
    """The rate at which outcomes are flipped. The default is the share flipped in the training
    rows."""


class SoftTarget(CapsBrier):
    """A diagnostic for flipped outcomes: CAPS-Brier on each outcome's expected value.

    With flip rate f, the target is 1 - f if the action was gold, and f otherwise. Any remaining
    miscalibration comes from the softmax, which can't give probability f to every wrong option at
    once. The extra miscalibration of `caps-brier` comes from memorising one draw of the flips.
    """

    needs = frozenset({Need.GOLD})
    settings_type = SoftTargetSettings
    settings: SoftTargetSettings
    samples = False

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        feedback = rows.feedback
        assert feedback.gold is not None
        clean, rate = (feedback.action == feedback.gold).float(), self.settings.flip_rate
        if rate is None:
            rate = (clean != feedback.outcome).double().mean().item()
            on_event(Note(f"Taking the flip rate as {rate:.3f}, the share flipped in these rows."))
        return rows.with_feedback(replace(feedback, outcome=rate + (1 - 2 * rate) * clean))
