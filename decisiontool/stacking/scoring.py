"""What out-of-fold outcomes say about a stack, beside its starting head and the baseline."""

from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stacking import baseline
from decisiontool.stacking.arrays import NO_OPTION, Matrix
from decisiontool.stacking.examples import FeedbackArrays
from decisiontool.stacking.training import StackingResult
from decisiontool.stats import bootstrap
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.outcome_likelihood import FlipRates, Observations, log_likelihoods
from decisiontool.stats.scores import log_softmax
from decisiontool.stats.verdicts import BaselineComparison, PickShares, judge_gain


@dataclass(frozen=True)
class StackScore:
    criterion: float
    """The mean log-likelihood of the outcomes, or of the logged picks where there are none."""
    start_criterion: float
    gain: Estimate
    comparison: BaselineComparison | None


def score_stacks(
    stacks: StackingResult, start_logits: Matrix, feedback: FeedbackArrays, flips: FlipRates
) -> StackScore:
    rows = stacks.out_of_fold & feedback.answered
    if not rows.any():
        rows = stacks.out_of_fold
        feedback = replace(feedback, action=feedback.suggestion)
    own = feedback.take(rows)
    outcome, weight = np.nan_to_num(own.outcome, nan=1.0), own.weight.astype(np.float64)
    observed = Observations(own.action, outcome.astype(np.float64), weight)
    after, before = (
        log_likelihoods(z[rows], observed, flips) for z in (stacks.logits, start_logits)
    )
    return StackScore(
        criterion=float(np.average(after, weights=weight)),
        start_criterion=float(np.average(before, weights=weight)),
        gain=bootstrap.estimate_mean(
            after - before, weight, np.unique(own.unit, return_inverse=True)[1]
        ),
        comparison=_compare(stacks, feedback),
    )


def _compare(stacks: StackingResult, feedback: FeedbackArrays) -> BaselineComparison | None:
    """None where the baseline had no success to learn from."""
    own = feedback.take(rows := stacks.has_baseline & feedback.answered)
    if (own.confirmed == NO_OPTION).all():
        return None
    head, plain = (
        baseline.grade_picks(z[rows].argmax(axis=1), own)
        for z in (stacks.logits, stacks.baseline_logits)
    )
    lead = baseline.estimate_lead(head, plain, own.weight, own.unit)
    return BaselineComparison(
        n=len(head),
        head=_tally(head, own),
        baseline=_tally(plain, own),
        logger=_tally(baseline.grade_picks(own.action, own), own),
        lead=lead,
        verdict=judge_gain(lead),
        kept_baseline=any(stack.kept_baseline for stack in stacks.stacks),
    )


def _tally(grades: Matrix, feedback: FeedbackArrays) -> PickShares:
    kinds = (baseline.RIGHT, baseline.WRONG, baseline.UNKNOWN)
    return PickShares(
        *(float(np.average(grades == kind, weights=feedback.weight)) for kind in kinds)
    )


def is_average_better(logits: Matrix, others: Matrix, feedback: FeedbackArrays) -> bool:
    """Whether the outcomes show that averaging in other out-of-fold logits gives better picks."""
    both = log_softmax(logits) + log_softmax(others)
    after, before = (baseline.grade_picks(each.argmax(axis=1), feedback) for each in (both, logits))
    return (
        judge_gain(baseline.estimate_lead(after, before, feedback.weight, feedback.unit))
        == "better"
    )
