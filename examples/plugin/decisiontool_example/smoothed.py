"""An example learner, with one setting."""

from torch import Tensor

from decisiontool.learning.learner import Batch, Learner, Loss, pick
from decisiontool.profiles import Settings


class Smoothing(Settings):
    smoothing: float = 0.05


class Smoothed(Learner):
    """The Brier score against outcomes that are pulled towards one half."""

    settings_type = Smoothing
    settings: Smoothing

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        q = pick(log_probabilities.exp(), batch.feedback.action)
        pull = self.settings.smoothing
        target = batch.feedback.outcome * (1 - pull) + pull / 2
        return Loss(batch.mean((q - target) ** 2), {"mean_q": q.mean().item()})
