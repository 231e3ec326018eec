"""Defines `Learner`, the contract for turning log-probabilities and feedback into a loss.

The functions at the end are building blocks for losses. Shapes are written as in `head`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import logsigmoid

from decisiontool.events import OnEvent
from decisiontool.learning.head import Answers, AnyHead
from decisiontool.learning.rows import NO_CORRECTION, Feedback, Rows
from decisiontool.profiles import Settings
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates

ABSENT = -1e9
"""The logit of an option that a field lacks. It is finite, so that 0 * log p is 0 and not NaN."""


class Need(Enum):
    """An optional input that a learner gets only if it lists the input in `Learner.needs`.

    `FEATURES` fills `Rows.features`. Each of the others fills the `Feedback` column of its name.
    """

    FEATURES = "features"
    GOLD = "gold"
    PROPENSITY = "propensity"
    REFERENCE = "reference"
    REWARDS = "rewards"


@dataclass(frozen=True)
class Batch:
    """The fields of one forward pass, as `Learner.loss` gets them."""

    feedback: Feedback
    """The feedback on these fields, on the same device as the log-probabilities."""
    answers: Answers
    """The head's raw output, for a loss that needs the mask or the defer logit."""
    group_size: int | None = None
    """For a bandit arm, the number of consecutive fields that repeat one question, each with its
    own sampled action. It is None for logged actions."""

    def centred(self, values: Tensor) -> Tensor:
        """Subtract each group's mean from `values`, or the batch's mean if there are no groups."""
        groups = values.view(-1, self.group_size or len(values))
        return (groups - groups.mean(dim=1, keepdim=True)).flatten()

    def mean(self, losses: Tensor) -> Tensor:
        """Return the weighted mean of `losses`, which has one entry for each field.

        The weights average 1 over all training rows, so they aren't normalised within the batch.
        """
        return (losses * self.feedback.weight).mean()


@dataclass(frozen=True)
class Loss:
    """The loss of one batch, with figures to store beside it."""

    value: Tensor
    """The scalar to minimise."""
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    """Figures that are averaged over the steps between checkpoints, and stored with each one."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """Counts that are summed over all steps, and stored with the run."""


class Learner(ABC):
    """A training objective, named by its entry point in the group `decisiontool.learners`.

    A subclass implements `loss`, and everything else is optional. Training creates the learner,
    sets `channel` and `smoothing`, calls `prepare` once, and then calls `loss` for each batch.
    """

    needs: frozenset[Need] = frozenset()
    """The optional inputs that the learner reads. The others are None."""
    settings_type: ClassVar[type[Settings]] = Settings
    """The model that defines and validates the keys of a profile's `[learner]` table."""
    samples: ClassVar[bool] = False
    """Whether the learner trains on labels as a bandit arm, from actions sampled at each step.
    Otherwise it gets each label as an action that was right."""
    caution: ClassVar[str | None] = None
    """A warning to show to anyone who trains with the learner."""
    denoises: ClassVar[bool] = False
    """Whether the loss allows for the flip rates in `channel`, or reads no outcomes at all."""
    separately: ClassVar[bool] = False
    """Whether the loss is valid when each option has its own chance of success, as it does under
    `--several-right`. See `Feedback.separate`."""
    channel: FlipRates = NO_FLIPS
    """The rates at which the logged outcomes are flipped."""
    smoothing: float = 0.0
    """The profile's `train.label_smoothing`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.counts: dict[str, int] = {}
        """Counts that `prepare` may set, such as of dropped rows. They are stored with the run."""

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        """Return the training rows, filtered, reweighted or with `Feedback.extras` added.

        The number of training steps stays the same, however many rows are dropped.
        """
        return rows

    @abstractmethod
    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        """Return the loss of one batch.

        Args:
            log_probabilities: The head's log-probabilities in float32, of shape [fields, K].
                Columns beyond a field's own options are near `ABSENT`.
            batch: The feedback on the same fields.
        """


class Reviser(Learner):
    """A learner whose targets depend on the head's current answers, as in self-training."""

    @abstractmethod
    def revise(self, log_probabilities: Tensor, rows: Rows) -> Mapping[str, Tensor]:
        """Return the `Feedback.extras` to use in the next epoch. It is called before each epoch.

        `log_probabilities` holds the head's answers to all of `rows`, without gradients.
        """


class Solver(Learner):
    """A learner that minimises its loss directly, without gradient steps.

    Its run has a single step, and `loss` is called once, to report the final value.
    """

    @abstractmethod
    def solve(self, head: AnyHead, rows: Rows, on_event: OnEvent) -> AnyHead:
        """Return the fitted head, which must accept the inputs that `head.prepare` returns."""


def log_probabilities_of(answers: Answers, separate: Tensor | None = None) -> Tensor:
    """Return float32 log-probabilities of shape [fields, K], near `ABSENT` outside the mask.

    A field gets a softmax over its options, or a sigmoid for each option where `separate` is true.
    """
    logits = answers.logits.float().masked_fill(~answers.mask, ABSENT)
    softmax = logits.log_softmax(dim=-1)
    return softmax if separate is None else logsigmoid(logits).where(separate[:, None], softmax)


def pick(values: Tensor, options: Tensor) -> Tensor:
    """Return `values[i, options[i]]` for each field i."""
    return values.gather(1, options[:, None])[:, 0]


def outcome_log_likelihood(
    log_probabilities: Tensor, feedback: Feedback, channel: FlipRates = NO_FLIPS
) -> Tensor:
    """Return each field's log-likelihood of its logged outcome, r log q + (1 - r) log(1 - q).

    Here r is the outcome, and q is the chance that the action is logged as right, which is the
    action's probability passed through the flip rates in `channel`.
    """
    log_q = pick(log_probabilities, feedback.action)
    # Sum the other options, because 1 - q rounds to 0 while its gradient still matters.
    log_rest = log_probabilities.scatter(1, feedback.action[:, None], ABSENT).logsumexp(dim=1)
    if feedback.separate is not None:
        log_failure = (-log_q.clamp(max=-1e-30).expm1()).log()
        log_rest = log_failure.where(feedback.separate, log_rest)
    if not channel.is_clean:
        rates = log_q.new_tensor([channel.false_right, channel.false_wrong, channel.gain])
        false_right, false_wrong, gain = rates.log().clamp(min=ABSENT)
        log_q, log_rest = (
            false_right.logaddexp(gain + log_q),
            false_wrong.logaddexp(gain + log_rest),
        )
    return feedback.outcome * log_q + (1 - feedback.outcome) * log_rest


def feedback_log_likelihood(
    log_probabilities: Tensor, feedback: Feedback, channel: FlipRates
) -> Tensor:
    """Return each field's log-likelihood of its correction, or of its outcome if it has none.

    Corrections are trusted, so `channel` applies only to outcomes.
    """
    by_outcome = outcome_log_likelihood(log_probabilities, feedback, channel)
    by_label = pick(log_probabilities, feedback.correction.clamp(min=0))
    return by_outcome.where(feedback.correction == NO_CORRECTION, by_label)
