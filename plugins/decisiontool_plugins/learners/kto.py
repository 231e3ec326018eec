"""Kahneman-Tversky optimisation (Ethayarajh and others, 2024), with an option as the completion."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from decisiontool.events import OnEvent
from decisiontool.learning.head import Answers
from decisiontool.learning.learner import Batch, Learner, Loss, Need, log_probabilities_of, pick
from decisiontool.learning.rows import Rows
from decisiontool.profiles import Settings


class KtoSettings(Settings):
    beta: float = Field(default=2.0, gt=0)
    """How soon a row's loss levels off."""


class Kto(Learner):
    """1 - sigmoid(+-beta (log q / q_start - KL)), with the sign of the outcome.

    The KL from the starting head is the batch's mean, held constant. With so few completions it is
    exact, where a language model's is estimated. Successes and failures weigh the same in all.
    """

    needs = frozenset({Need.REFERENCE})
    settings_type = KtoSettings
    settings: KtoSettings

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        feedback = rows.feedback
        right = feedback.outcome @ feedback.weight / feedback.weight.sum()
        weight = feedback.weight / torch.where(feedback.outcome == 1, right, 1 - right)
        return rows.with_feedback(replace(feedback, weight=weight / weight.mean()))

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        feedback = batch.feedback
        assert feedback.reference is not None
        start = log_probabilities_of(Answers(feedback.reference, batch.answers.mask))
        moved = log_probabilities - start
        kl = (log_probabilities.exp() * moved).sum(dim=1).mean().detach()
        gain = (2 * feedback.outcome - 1) * (pick(moved, feedback.action) - kl)
        return Loss(batch.mean(torch.sigmoid(-self.settings.beta * gain)), {"kl": kl.item()})
