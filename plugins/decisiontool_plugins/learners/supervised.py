"""Supervised baselines: the common practice of imitating successes, and training on full labels.

Training on full labels is the upper bound for a learner that sees only outcomes.
"""

from torch import Tensor
from torch.nn.functional import one_hot

from decisiontool.events import OnEvent
from decisiontool.learning.learner import Batch, Learner, Loss, Need, pick
from decisiontool.learning.rows import Rows


class PositiveSft(Learner):
    """Minimises -log q on the successes alone, for as many steps as the other learners get."""

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        return rows.keep(rows.feedback.outcome == 1)

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        return Loss(-batch.mean(pick(log_probabilities, batch.feedback.action)))


class _SupervisedLearner(Learner):
    """Trains on labels from a simulated log or from `--labels`, which may be soft."""

    needs = frozenset({Need.GOLD})
    denoises = True

    def targets(self, batch: Batch) -> Tensor:
        mask, gold, target = batch.answers.mask, batch.feedback.gold, batch.feedback.target
        assert gold is not None
        target = one_hot(gold, mask.shape[1]).float() if target is None else target
        return target.lerp(mask / mask.sum(dim=1, keepdim=True), self.smoothing)


class FullSft(_SupervisedLearner):
    """Minimises -log p[gold] on every row."""

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        return Loss(-batch.mean((self.targets(batch) * log_probabilities).sum(dim=1)))


class FullBrier(_SupervisedLearner):
    """Minimises the squared error, summed over the options."""

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        return Loss(batch.mean(((log_probabilities.exp() - self.targets(batch)) ** 2).sum(dim=1)))
