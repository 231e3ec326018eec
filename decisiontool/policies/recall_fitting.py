"""Fits the cutoffs of `policy fit --min-recall`, and forecasts what a failed fit needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from decisiontool.context import Context
from decisiontool.evaluation.off_policy import option_evidence
from decisiontool.evaluation.off_policy.judged_rows import JudgedRows
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.policies import recall_goals, risk_budget
from decisiontool.policies.calibration_set import DEPENDENT_REASON, CalibrationSet
from decisiontool.policies.fit_targets import FitTarget, RiskTarget
from decisiontool.policies.recall_goals import RecallGoal
from decisiontool.stats import risk_control
from decisiontool.stats.inference import recall_control, review_design
from decisiontool.stats.inference.drift import ErrorSeries, find_change
from decisiontool.stats.inference.partial_labels import PartialValues
from decisiontool_runtime.arrays import Flags, Floats, Ints
from decisiontool_runtime.deciding.prediction_cases import build_cases
from decisiontool_runtime.routing.cases import Cases
from decisiontool_runtime.routing.rules import Rules
from decisiontool_store.tracking.risk_tests import RiskTest

# No more labels are asked for once a cutoff passes this share of the cases that full labels would.
_ENOUGH_SHARE = 0.9
# A cutoff lies this much below the probability that set it, which can vary with the batch.
_ROUNDING_MARGIN = 1e-3

_SAMPLE_REASON = "Where the log doesn't show the right option, recall rests on a review's sample."
_SAME_ROWS_REASON = "The rows that set the cutoffs for recall also tested the error rate."


@dataclass(frozen=True)
class RecallResult:
    question: str
    option: str
    min_recall: float
    inherited: bool
    """Whether the goal comes from the earlier policy."""
    cutoff: float | None
    """The option's probability at which other answers are deferred. None if none qualifies."""
    confirmed: int
    """The number of rows on which the option is known to be right."""
    missed: int | None
    """How many of the confirmed rows have another top answer and fall below the cutoff."""
    unknown: int
    """The number of rows with another top answer on which the option may be right."""
    deferred: float | None
    """The share of the rows that offer the option which the cutoff defers."""
    cases_needed: int | None
    """If no cutoff qualifies, about how many more confirmed cases it would take."""
    labels_wanted: int | None
    """About how many labels from `review --for recall` would give a cutoff, or a much higher one.

    It is 0 if the cutoff needs none, and None if no number of labels would give one.
    """


class _OptionRows(NamedTuple):
    """The rows that can test one goal."""

    selected: Flags
    """Which of all the rows these are."""
    option: Ints
    """The option's index in each of all the rows, or 0 where it isn't offered."""
    positive: PartialValues
    score: Floats
    """The option's probability, or infinity where the option is the top answer."""


@dataclass(frozen=True)
class RecallFit:
    goals: Sequence[RecallGoal]
    results: list[RecallResult]
    reasons: list[str]
    """Why the cutoffs make the guarantee only an estimate."""
    budget: risk_budget.RiskBudget | None
    """What is left of the fit's chance of failure, for a limit on risk."""
    could_pass: bool = True
    """Whether every option had enough confirmed cases to pass by luck."""

    @property
    def passed(self) -> bool:
        return all(result.cutoff is not None for result in self.results)

    def apply(self, rules: Rules, catalog: OptionCatalog, flat: bool) -> Rules:
        cutoffs = zip(self.goals, (x.cutoff or 0.0 for x in self.results), strict=True)
        return recall_goals.with_cutoffs(rules, cutoffs, catalog, flat)


def fit_recall(
    context: Context,
    catalog: OptionCatalog,
    goals: Sequence[RecallGoal],
    sample: CalibrationSet,
    target: FitTarget,
    tests: Sequence[RiskTest],
) -> RecallFit:
    """Fit a cutoff for each goal.

    The goals share the fit's chance of failure equally, after a limit on risk has taken half.
    """
    risk = target if isinstance(target, RiskTarget) else None
    if not goals:
        return RecallFit(goals, [], [], risk_budget.allocate(tests, sample, risk) if risk else None)
    judged = sample.with_pending
    cases = build_cases(judged.predictions) if judged else sample.graded.cases
    names = [recall_goals.get_display_name(catalog, goal) for goal in goals]
    selections = [
        _keep_recent(context, name, judged, _select_rows(goal, sample, cases))
        for goal, name in zip(goals, names, strict=True)
    ]
    sizes = [len(np.unique(x.positive.unit[x.positive.label_low == 1])) for x in selections]
    if risk is not None:
        budget = risk_budget.allocate(tests, sample, risk)
        budget = budget._replace(delta=budget.delta / 2)
    else:
        # A review takes its limit from the newest test, so the record keeps that limit.
        limit = tests[-1].max_risk if tests else review_design.DEFAULT_MAX_RISK
        budget = risk_budget.allocate(tests, sample, RiskTarget(limit, target.confidence))
        if tests:
            budget = budget._replace(test=budget.test._replace(method=tests[-1].method))
        miss = 1 - max(goal.recall for goal in goals)
        delta = risk_control.spend_delta(1 - target.confidence, budget.refits, min(sizes), miss)
        budget = budget._replace(delta=delta)
    delta, results, reasons, could_pass = budget.delta / len(goals), [], [], True
    for goal, name, rows, size in zip(goals, names, selections, sizes, strict=True):
        cutoff = recall_control.find_worst_case_cutoff(
            rows.positive, rows.score, goal.recall, delta
        )
        has_sample = rows.positive.sampled.any() and not (risk and risk.exact)
        if has_sample and rows.positive.unknown.any():
            other = recall_control.find_sampled_cutoff(
                rows.positive, rows.score, goal.recall, delta
            )
            if other is not None and (cutoff is None or other > cutoff):
                cutoff, reasons = other, [_SAMPLE_REASON]
        shortfall = risk_control.min_rows_needed(1 - goal.recall, delta) - size
        could_pass &= shortfall <= 0 or cutoff is not None
        wanted = _count_labels_wanted(judged, rows, goal.recall, delta, cutoff)
        results.append(_summarise(goal._replace(option=name), rows, cutoff, shortfall, wanted))
    if (group := sample.graded.group) is not None and any(
        _has_repeats(group, sample.graded.cases, goal) for goal in goals
    ):
        reasons.append(DEPENDENT_REASON)
    if risk is not None and any(result.cutoff != 1 for result in results):
        reasons.append(_SAME_ROWS_REASON)
    return RecallFit(goals, results, reasons, budget, could_pass)


def _has_repeats(group: Ints, cases: Cases, goal: RecallGoal) -> bool:
    offering = group[cases.find_option(goal.option, goal.question) >= 0]
    return len(np.unique(offering)) < len(offering)


def _select_rows(goal: RecallGoal, sample: CalibrationSet, cases: Cases) -> _OptionRows:
    index = cases.find_option(goal.option, goal.question)
    selected, index, graded = index >= 0, index.clip(0), sample.graded
    if sample.with_pending is None:
        gold = graded.truth[cases.starts + index]
        positive = PartialValues.from_known(gold, graded.weight, graded.errors.unit)
    else:
        positive = option_evidence.grade_option(sample.with_pending, index)
    score = np.where(cases.top == index, np.inf, cases.probabilities[cases.starts + index])
    return _OptionRows(selected, index, positive.take(selected), score[selected])


def _keep_recent(
    context: Context, name: str, judged: JudgedRows | None, rows: _OptionRows
) -> _OptionRows:
    """Keep the rows since the head last got worse at this option, if the rows have times.

    A rare option can drift without moving the head's overall error rate.
    """
    if judged is None or not judged.has_times:
        return rows
    doubt = np.where(rows.positive.label_low == 1, 1 - rows.score.clip(0, 1), np.nan)
    series = [ErrorSeries(doubt, rises_only=True)]
    if not (start := find_change(series, rows.positive.unit, rows.positive.weight)):
        return rows
    is_new, selected = np.arange(len(doubt)) >= start, rows.selected.copy()
    selected[rows.selected] = is_new
    message = f"The head has got worse at {name}, so its recall rests on the newest"
    context.caution(f"{message} {is_new.sum():,} rows.", "drift")
    return _OptionRows(selected, rows.option, rows.positive.take(is_new), rows.score[is_new])


def _count_labels_wanted(
    judged: JudgedRows | None, rows: _OptionRows, recall: float, delta: float, cutoff: float | None
) -> int | None:
    if judged is None or judged.several_right or not rows.positive.unknown.any():
        return None if cutoff is None else 0
    positive = option_evidence.grade_option(judged, rows.option, reviewable=True).take(
        rows.selected
    )

    def count_passing(value: float | None) -> float:
        return -1.0 if value is None else float(positive.weight @ (rows.score < value))

    def forecast(chance: Floats) -> float:
        planned = positive.plan(chance[rows.selected])
        return count_passing(recall_control.find_sampled_cutoff(planned, rows.score, recall, delta))

    goal = _ENOUGH_SHARE * forecast(np.ones(len(judged)))
    if goal < 0 or count_passing(cutoff) >= goal:
        return None if cutoff is None else 0
    frame = option_evidence.find_unknown_answers(judged)
    priority = review_design.prioritise_for_accuracy(frame)
    wanted = review_design.count_labels_needed(
        frame, lambda _: priority, lambda planned: forecast(planned.sample.chance) >= goal
    )
    return wanted or (None if cutoff is None else 0)


def _summarise(
    goal: RecallGoal, rows: _OptionRows, cutoff: float | None, shortfall: int, wanted: int | None
) -> RecallResult:
    confirmed, is_other = rows.positive.label_low == 1, np.isfinite(rows.score)
    result = RecallResult(
        question=goal.question,
        option=goal.option,
        min_recall=goal.recall,
        inherited=goal.inherited,
        cutoff=None,
        confirmed=int(confirmed.sum()),
        missed=None,
        unknown=int((rows.positive.unknown & is_other).sum()),
        deferred=None,
        cases_needed=max(shortfall, 1),
        labels_wanted=wanted,
    )
    if cutoff is None:
        return result
    if 0 < cutoff < 1:
        cutoff = round(cutoff * (1 - _ROUNDING_MARGIN), 4 - math.floor(math.log10(cutoff)))
    defers = is_other & (rows.score >= cutoff)
    return replace(
        result,
        cutoff=cutoff,
        missed=int((confirmed & (rows.score < cutoff)).sum()),
        deferred=float(np.average(defers, weights=rows.positive.weight)),
        cases_needed=None,
    )
