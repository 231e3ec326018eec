"""Learners that maximise an off-policy estimate of how often sampling from the head is right.

None is a proper score: the maximum puts all probability on one option. So their confidences mean
little until `correct` has fitted a temperature.
"""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from decisiontool.events import OnEvent
from decisiontool.learning.learner import Batch, Learner, Loss, Need, pick
from decisiontool.learning.rows import Feedback, Rows
from decisiontool.profiles import Settings


class _CounterfactualLearner(Learner):
    needs = frozenset({Need.PROPENSITY})
    denoises = True

    def reward(self, feedback: Feedback) -> Tensor:
        return self.channel.debias(feedback.outcome)


def _ratio(log_probabilities: Tensor, feedback: Feedback) -> Tensor:
    assert feedback.propensity is not None
    return pick(log_probabilities, feedback.action).exp() / feedback.propensity


def _clipped(ratio: Tensor, clip: float) -> dict[str, int]:
    return {"clipped": int((ratio > clip).sum()), "weights": len(ratio)}


class CounterfactualClipSettings(Settings):
    clip: float = Field(default=10.0, ge=1)
    """The largest importance weight."""


class DoublyRobust(_CounterfactualLearner):
    """sum_k p_k m_k + q w (r - m_action), with w = min(1 / propensity, clip).

    The reward model m is the starting head, calibrated (Dudik, Langford and Li, 2011).
    """

    needs = frozenset({Need.PROPENSITY, Need.REWARDS})
    settings_type = CounterfactualClipSettings
    settings: CounterfactualClipSettings

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        feedback, p = batch.feedback, log_probabilities.exp()
        assert feedback.rewards is not None and feedback.propensity is not None
        inverse = feedback.propensity.reciprocal()
        surprise = self.reward(feedback) - pick(feedback.rewards, feedback.action)
        amends = pick(p, feedback.action) * inverse.clamp(max=self.settings.clip) * surprise
        value = (p * feedback.rewards).sum(dim=1) + amends
        return Loss(-batch.mean(value), counts=_clipped(inverse, self.settings.clip))


class PoemSettings(CounterfactualClipSettings):
    penalty: float = Field(default=1.0, ge=0)
    """How many standard errors to add."""


class Poem(_CounterfactualLearner):
    """The clipped IPS cost, plus `penalty` standard errors of it (Swaminathan and Joachims, 2015).

    A right action costs -1 and a wrong one 0, as the method requires. The variance is the batch's.
    """

    settings_type = PoemSettings
    settings: PoemSettings

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        self._rows = len(rows)
        return rows

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        ratio = _ratio(log_probabilities, batch.feedback)
        costs = -self.reward(batch.feedback) * ratio.clamp(max=self.settings.clip)
        mean = batch.mean(costs)
        error = torch.sqrt(batch.mean((costs - mean) ** 2) / self._rows + 1e-12)
        return Loss(
            mean + self.settings.penalty * error, counts=_clipped(ratio, self.settings.clip)
        )


class BanditNetSettings(Settings):
    baseline: float | None = Field(default=None, ge=0, le=1)
    """λ. By default, the log's success rate."""


class BanditNet(_CounterfactualLearner):
    """-(r - baseline) q / propensity (Joachims, Swaminathan and de Rijke, 2018).

    For some baseline this has the same minimum as the self-normalised estimate. The default is
    the log's success rate.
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
        ratio = _ratio(log_probabilities, batch.feedback)
        value = batch.mean(batch.feedback.extras["advantage"] * ratio)
        return Loss(-value, {"mean_ratio": batch.mean(ratio).item()})
