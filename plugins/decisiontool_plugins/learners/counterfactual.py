"""Learners that maximise an off-policy estimate of how often sampling from the head is right.

None of these objectives is a proper score, because the maximum puts all probability on one option.
So the head's confidences mean little until `correct` has fitted a temperature.
"""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from decisiontool.events import OnEvent
from decisiontool.learning.learner import Batch, Learner, Loss, Need, pick
from decisiontool.learning.rows import Feedback, Rows
from decisiontool.profiles import Settings
from decisiontool_plugins.learners import importance


class _CounterfactualLearner(Learner):
    needs = frozenset({Need.PROPENSITY})
    denoises = True

    def reward(self, feedback: Feedback) -> Tensor:
        return self.channel.debias(feedback.outcome)


class CounterfactualClipSettings(importance.ClipSettings):
    clip: float = Field(default=10.0, ge=1)
    """The largest importance weight."""


class DoublyRobust(_CounterfactualLearner):
    """Maximises sum_k p_k m_k + q w (r - m_action), with w = min(1 / propensity, clip).

    The reward model m is the calibrated starting head (Dudik, Langford and Li, 2011).
    """

    needs = frozenset({Need.PROPENSITY, Need.REWARDS})
    settings_type = CounterfactualClipSettings
    settings: CounterfactualClipSettings

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        feedback, p = batch.feedback, log_probabilities.exp()
        assert feedback.rewards is not None
        inverse = importance.inverse_propensity(feedback)
        residual = self.reward(feedback) - pick(feedback.rewards, feedback.action)
        correction = pick(p, feedback.action) * inverse.clamp(max=self.settings.clip) * residual
        value = (p * feedback.rewards).sum(dim=1) + correction
        return Loss(
            -batch.mean(value), counts=importance.count_clipped(inverse, self.settings.clip)
        )


class PoemSettings(CounterfactualClipSettings):
    penalty: float = Field(default=1.0, ge=0)
    """The number of standard errors that are added to the estimated cost."""


class Poem(_CounterfactualLearner):
    """Minimises the clipped IPS cost plus `penalty` standard errors of that cost.

    A right action costs -1 and a wrong one 0, as the method requires. The variance is estimated
    from each batch. See Swaminathan and Joachims (2015).
    """

    settings_type = PoemSettings
    settings: PoemSettings

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        self._row_count = len(rows)
        return rows

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        ratio = importance.importance_ratio(log_probabilities, batch.feedback)
        costs = -self.reward(batch.feedback) * ratio.clamp(max=self.settings.clip)
        mean = batch.mean(costs)
        error = torch.sqrt(batch.mean((costs - mean) ** 2) / self._row_count + 1e-12)
        counts = importance.count_clipped(ratio, self.settings.clip)
        return Loss(mean + self.settings.penalty * error, counts=counts)


class BanditNetSettings(Settings):
    baseline: float | None = Field(default=None, ge=0, le=1)
    """The baseline λ, which is subtracted from outcomes. The default is the log's success rate."""


class BanditNet(_CounterfactualLearner):
    """Maximises (r - baseline) q / propensity (Joachims, Swaminathan and de Rijke, 2018).

    For some baseline, this objective has the same optimum as the self-normalised estimate.
    """

    settings_type = BanditNetSettings
    settings: BanditNetSettings

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        feedback, baseline = rows.feedback, self.settings.baseline
        reward = self.reward(feedback)
        if baseline is None:
            baseline = float(reward @ feedback.weight / feedback.weight.sum())
        return rows.with_feedback(replace(feedback, extras={"advantage": reward - baseline}))

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        ratio = importance.importance_ratio(log_probabilities, batch.feedback)
        value = batch.mean(batch.feedback.extras["advantage"] * ratio)
        return Loss(-value, {"mean_ratio": batch.mean(ratio).item()})
