"""Training a stack for every question of a log."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from decisiontool.stacking.arrays import Matrix, spread_sample
from decisiontool.stacking.cross_fit import CrossFit
from decisiontool.stacking.dataset import Dataset, without_late_options
from decisiontool.stacking.questions import Question
from decisiontool.stacking.stack import Stack, fit_stack
from decisiontool.stacking.witness import quick_logits
from decisiontool.stats import noise
from decisiontool.stats.outcomes import Channel, Observed
from decisiontool.stats.scores import Flags, Floats


@dataclass(frozen=True)
class Stacks:
    questions: list[Question]
    stacks: list[Stack]
    logits: Matrix
    """[fields, K]: out-of-fold logits, where `judged` is true."""
    judged: Flags
    baseline_logits: Matrix
    compared: Flags
    """Where `baseline_logits` has an answer."""

    @property
    def encoder_falls_short(self) -> bool:
        """Whether fine-tuning the encoder has a chance of helping, on any question."""
        return not all(stack.encoder_suffices for stack in self.stacks)

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each expert, for the question that has the most rows."""
        return max(self.stacks, key=lambda stack: len(stack.rows)).weights if self.stacks else {}


def fit_stacks(
    dataset: Dataset,
    base: Matrix,
    flips: Channel,
    folds: int,
    timed: bool,
    on_progress: Callable[[int, int], None],
) -> Stacks:
    """`base` holds the starting head's logits, which must be out of fold if it saw these rows."""
    logits, plain, compared = base.copy(), base.copy(), np.zeros(len(base), dtype=bool)
    done, total = count(1), len(dataset.questions) * (folds + 1)
    word_columns, questions, stacks = dataset.featurizer.vocabulary.word_columns, [], []
    for own in dataset.questions:
        examples = dataset.examples(own, base)
        plan = CrossFit(examples, examples.feedback.likelihood(flips), folds, timed, word_columns)
        stack = fit_stack(plan, lambda: on_progress(next(done), total))
        rows = own.rows[stack.rows]
        logits[rows] = own.gather(stack.logits, stack.rows, base.shape[1])
        plain[rows] = own.gather(stack.baseline_logits, stack.rows, base.shape[1])
        compared[rows] = True
        questions.append(without_late_options(own.question, examples.feedback))
        stacks.append(stack)
    judged = compared | (~dataset.stacked & (dataset.feedback.fold >= 0))
    return Stacks(questions, stacks, logits, judged, plain, compared)


def estimate_flips(dataset: Dataset, base: Matrix, propensity: Floats) -> noise.Noise | None:
    """The rates at which outcomes are logged wrongly, or None if no row was explored."""
    feedback, logits = dataset.feedback, base.copy()
    usable = feedback.answered & (feedback.fold >= 0) & noise.explored(propensity)
    rows = spread_sample(np.flatnonzero(usable), noise.ENOUGH_ROWS)
    for own in dataset.questions:
        if len(places := np.flatnonzero(np.isin(own.rows, rows))):
            quick = quick_logits(dataset.examples(own, base), places)
            logits[own.rows[places]] = own.gather(quick, places, base.shape[1])
    outcome, weight = (
        each[rows].astype(np.float64) for each in (feedback.outcome, feedback.weight)
    )
    observed = Observed(feedback.action[rows], outcome, weight)
    return noise.estimate([noise.Witness(logits[rows], observed, propensity[rows])])
