"""A baseline learner that only calibrates the starting head."""

from torch import Tensor

from decisiontool.events import OnEvent
from decisiontool.learning.head import AnyHead
from decisiontool.learning.learner import Batch, Loss, Need, Solver, outcome_log_likelihood
from decisiontool.learning.rows import Rows
from decisiontool.learning.wrappers.calibration import calibrate_temperature


class TemperatureLearner(Solver):
    """Fits the temperature that makes the logged outcomes likeliest. No top answer changes."""

    needs = frozenset({Need.REFERENCE})
    denoises = True
    separately = True

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        likelihood = outcome_log_likelihood(log_probabilities, batch.feedback, self.channel)
        return Loss(-batch.mean(likelihood))

    def solve(self, head: AnyHead, rows: Rows, on_event: OnEvent) -> AnyHead:
        assert rows.feedback.reference is not None
        logits = rows.feedback.reference.numpy()
        return calibrate_temperature(head, logits, rows.feedback.observed(), on_event, self.channel)
