"""Scores a stack on out-of-fold outcomes, against its starting head and the baseline."""

from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stacking.baseline import (
    RIGHT,
    UNKNOWN,
    WRONG,
    OutcomeSupport,
    bound_lead,
    estimate_lead,
    grade_picks,
)
from decisiontool.stacking.examples import FeedbackArrays
from decisiontool.stacking.training import StackingResult
from decisiontool.stats import bootstrap
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.outcome_likelihood import FlipRates, Observations, log_likelihoods
from decisiontool.stats.verdicts import BaselineComparison, PickShares, judge_gain
from decisiontool_runtime.arrays import NO_OPTION, Flags, Ints, Matrix, log_softmax


@dataclass(frozen=True)
class StackScore:
    criterion: float
    """The mean log-likelihood of the outcomes, or of the logged picks where there are none."""
    start_criterion: float
    gain: Estimate
    comparison: BaselineComparison | None


def score_stacks(
    stacks: StackingResult,
    start_logits: Matrix,
    feedback: FeedbackArrays,
    flips: FlipRates,
    support: OutcomeSupport,
) -> StackScore:
    rows = stacks.out_of_fold & feedback.answered
    if not rows.any():
        rows = stacks.out_of_fold
        feedback = replace(feedback, action=feedback.suggestion)
    scored = feedback.take(rows)
    outcome, weight = np.nan_to_num(scored.outcome, nan=1.0), scored.weight.astype(np.float64)
    observed = Observations(scored.action, outcome.astype(np.float64), weight)
    after = log_likelihoods(stacks.logits[rows], observed, flips)
    before = log_likelihoods(start_logits[rows], observed, flips)
    unit = np.unique(scored.unit, return_inverse=True)[1]
    return StackScore(
        criterion=float(np.average(after, weights=weight)),
        start_criterion=float(np.average(before, weights=weight)),
        gain=bootstrap.estimate_mean(after - before, weight, unit),
        comparison=_compare(stacks, feedback, flips, support),
    )


def _compare(
    stacks: StackingResult, feedback: FeedbackArrays, flips: FlipRates, support: OutcomeSupport
) -> BaselineComparison | None:
    """Compare the stacks with the baseline, or return None if the log reports no success."""
    rows = stacks.has_baseline
    feedback, support = feedback.take(rows), support.take(rows)
    if (feedback.confirmed == NO_OPTION).all():
        return None
    logits, baseline_logits = stacks.logits[rows], stacks.baseline_logits[rows]
    answered = feedback.answered
    head, baseline, logger = (
        _tally(picks[answered], feedback.take(answered), support.one_right[answered])
        for picks in (logits.argmax(axis=1), baseline_logits.argmax(axis=1), feedback.action)
    )
    value = head.right - baseline.right + UNKNOWN * (head.unknown - baseline.unknown)
    lead = Estimate(value, None, None)
    # A flipped outcome settles nothing, so a noisy log gets no interval.
    if flips.is_clean and (ends := bound_lead(logits, baseline_logits, feedback, support)):
        lead = Estimate(value, min(ends[0], value), max(ends[1], value))
    return BaselineComparison(
        n=int(answered.sum()),
        head=head,
        baseline=baseline,
        logger=logger,
        lead=lead,
        verdict=judge_gain(lead),
        kept_baseline=any(stack.kept_baseline for stack in stacks.stacks),
    )


def _tally(picks: Ints, feedback: FeedbackArrays, one_right: Flags) -> PickShares:
    grades = grade_picks(picks, feedback, one_right)
    shares = (np.average(grades == x, weights=feedback.weight) for x in (RIGHT, WRONG, UNKNOWN))
    return PickShares(*map(float, shares))


def is_average_better(logits: Matrix, others: Matrix, feedback: FeedbackArrays) -> bool:
    """Whether the outcomes show that averaging in other out-of-fold logits gives better picks."""
    both = log_softmax(logits) + log_softmax(others)
    return judge_gain(estimate_lead(both, logits, feedback)) == "better"
