"""Chosen-action proper scoring (CAPS): score the logged action's probability against its outcome.

The score is a loss, differentiated through q, so a failure pushes probability away from the action
as a success pulls it in. Propensities are not used. Where a person supplied the right answer, the
same score is applied to the whole distribution instead. Where outcomes are flipped, q is the chance
of being logged as right.

A diagnostic for flipped outcomes: CAPS-Brier as if each outcome had been drawn endlessly.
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


class SoftTargetSettings(Settings):
    flip_rate: float | None = Field(default=None, ge=0, le=1)
    """By default, the share of the training rows that are flipped."""


class SoftTarget(CapsBrier):
    """The target is f + (1 - 2f) [the action was gold].

    What miscalibration is left comes from the softmax, which can't give every wrong option f at
    once. What `caps-brier` has beyond it comes from memorising one draw of the flips.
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
