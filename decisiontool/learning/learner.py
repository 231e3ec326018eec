"""The learner contract: log-probabilities and feedback in, a loss out."""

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
    """A column of `Feedback`, or `Rows.features`, that a learner gets only by asking."""

    FEATURES = "features"
    GOLD = "gold"
    PROPENSITY = "propensity"
    REFERENCE = "reference"
    REWARDS = "rewards"


@dataclass(frozen=True)
class Batch:
    feedback: Feedback
    answers: Answers
    """The head's whole output, for its mask and defer logit."""
    group_size: int | None = None
    """Set when each run of this many fields is one question, with another action drawn."""

    def centred(self, values: Tensor) -> Tensor:
        """Less their mean over each group, or over the batch if it has none."""
        groups = values.view(-1, self.group_size or len(values))
        return (groups - groups.mean(dim=1, keepdim=True)).flatten()

    def mean(self, losses: Tensor) -> Tensor:
        """The weighted mean of one loss for each field. Weights average 1 over the rows."""
        return (losses * self.feedback.weight).mean()


@dataclass(frozen=True)
class Loss:
    value: Tensor
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    """Averaged between checkpoints, and stored with each."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """Summed over the run, and stored with it."""


class Learner(ABC):
    """Turns interactions into gradients. Its name is its entry point in `decisiontool.learners`."""

    needs: frozenset[Need] = frozenset()
    settings_type: ClassVar[type[Settings]] = Settings
    """The keys of a profile's `[learner]` table."""
    samples: ClassVar[bool] = False
    """On labelled rows: whether it learns from actions drawn at each step, as a bandit arm.
    Otherwise each label reaches it as an action that was right."""
    caution: ClassVar[str | None] = None
    """Shown to whoever trains with it."""
    denoises: ClassVar[bool] = False
    """Whether its loss allows for `self.channel`, or reads no outcome at all."""
    separately: ClassVar[bool] = False
    """Whether its loss holds where each option has its own chance of success."""
    channel: FlipRates = NO_FLIPS
    """The rates at which these outcomes are flipped. The loop sets it before `prepare`."""
    smoothing: float = 0.0
    """The profile's `train.label_smoothing`, set at the same time."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.counts: dict[str, int] = {}
        """Whatever `prepare` counted. It is stored with the run."""

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        """Filter or weight the training rows. The number of steps doesn't change."""
        return rows

    @abstractmethod
    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        """`log_probabilities` is [fields, K] in float32, near ABSENT beyond a field's options."""


class Reviser(Learner):
    """A learner whose targets follow the head."""

    @abstractmethod
    def revise(self, log_probabilities: Tensor, rows: Rows) -> Mapping[str, Tensor]:
        """The rows' `extras` for the coming epoch, from the head's answers to all of them."""


class Solver(Learner):
    """A learner that finds the minimum of its loss directly. Its run has one step."""

    @abstractmethod
    def solve(self, head: AnyHead, rows: Rows, on_event: OnEvent) -> AnyHead: ...


def log_probabilities_of(answers: Answers, separate: Tensor | None = None) -> Tensor:
    logits = answers.logits.float().masked_fill(~answers.mask, ABSENT)
    shared = logits.log_softmax(dim=-1)
    return shared if separate is None else logsigmoid(logits).where(separate[:, None], shared)


def pick(values: Tensor, options: Tensor) -> Tensor:
    """[fields]: each row of `values` at its own option."""
    return values.gather(1, options[:, None])[:, 0]


def outcome_log_likelihood(
    log_probabilities: Tensor, feedback: Feedback, channel: FlipRates = NO_FLIPS
) -> Tensor:
    """[fields]: r log q + (1 - r) log(1 - q), where q is the chance of being logged as right."""
    log_q = pick(log_probabilities, feedback.action)
    # Summed over the other options, because 1 - q rounds to 0 long before the gradient should.
    log_rest = log_probabilities.scatter(1, feedback.action[:, None], ABSENT).logsumexp(dim=1)
    if feedback.separate is not None:
        failing = (-log_q.clamp(max=-1e-30).expm1()).log()
        log_rest = failing.where(feedback.separate, log_rest)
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
    """[fields]: the log-likelihood of the correction if there is one, or else of the outcome."""
    by_outcome = outcome_log_likelihood(log_probabilities, feedback, channel)
    by_label = pick(log_probabilities, feedback.correction.clamp(min=0))
    return by_outcome.where(feedback.correction == NO_CORRECTION, by_label)
