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
    """The slope of the sigmoid. With a larger value, a row's loss levels off sooner."""


class Kto(Learner):
    """Minimises 1 - sigmoid(±beta (log q / q_start - KL)), with + for a right action.

    KL is the batch's mean divergence from the starting head, and gets no gradient. It is computed
    exactly, since a field has few options; for a language model it has to be estimated. The
    successes and the failures get the same total weight.
    """

    needs = frozenset({Need.REFERENCE})
    settings_type = KtoSettings
    settings: KtoSettings

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        feedback = rows.feedback
        rate = feedback.outcome @ feedback.weight / feedback.weight.sum()
        weight = feedback.weight / torch.where(feedback.outcome == 1, rate, 1 - rate)
        return rows.with_feedback(replace(feedback, weight=weight / weight.mean()))

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        feedback = batch.feedback
        assert feedback.reference is not None
        start = log_probabilities_of(Answers(feedback.reference, batch.answers.mask))
        log_ratio = log_probabilities - start
        kl = (log_probabilities.exp() * log_ratio).sum(dim=1).mean().detach()
        gain = (2 * feedback.outcome - 1) * (pick(log_ratio, feedback.action) - kl)
        return Loss(batch.mean(torch.sigmoid(-self.settings.beta * gain)), {"kl": kl.item()})
