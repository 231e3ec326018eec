"""Measures thresholds that a user sets by hand on a stored evaluation, and saves a policy."""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from decisiontool.context import Context
from decisiontool.errors import InputError
from decisiontool.evaluation.comparison.leaderboard import Leaderboard, LeaderboardEntry
from decisiontool.evaluation.inspection import EvaluationRecords
from decisiontool.evaluation.labelled import channel_validation
from decisiontool.policies.policy_versions import PolicySummary, check_policy_name, save_policy
from decisiontool.routing import rule_io, threshold_search
from decisiontool.runs import policy_lookup, run_lookup
from decisiontool.stats import risk_control
from decisiontool.stats.inference.risk_curve import RiskCurve
from decisiontool_runtime.arrays import Flags, Floats, Ints
from decisiontool_runtime.parsing import cells
from decisiontool_runtime.routing.router import RoutingResult, get_threshold, route
from decisiontool_runtime.routing.rules import Costs, QuestionRules, Rules

CONFIDENCE = 0.9

THRESHOLD_STEPS = (
    [step / 100 for step in range(90)]
    + [step / 1000 for step in (*range(900, 990, 5), *range(990, 1000))]
    + [0.9995, 0.9999, 0.99999, 1.0]
)
"""The values that a threshold moves between. They are denser near 1, as confidences are."""


@dataclass(frozen=True)
class OperatingPoint:
    n: int
    coverage: float
    risk: float | None
    bound: float | None
    """The upper bound on the risk at `CONFIDENCE`, if these rows didn't choose the threshold.

    It is None for logged outcomes, since a stored estimate lacks the log's pending rows.
    """
    cost: float
    """The mean cost per case."""


class ThresholdKey(NamedTuple):
    """The answers that a threshold applies to. `question` is None if the rows ask only one."""

    question: str | None = None
    option: str | None = None


OVERALL_KEY = ThresholdKey()


@dataclass(frozen=True)
class ThresholdRow:
    key: ThresholdKey
    threshold: float | None
    is_explicit: bool
    """Whether the threshold is set for this key, and not inherited."""
    n: int
    coverage: float
    risk: float | None
    title: str
    """The question and the option's current name."""


def step_threshold(threshold: float | None, steps: int) -> float:
    """Move a threshold up or down by this many of the `THRESHOLD_STEPS`."""
    value = threshold or 0.0
    if steps > 0:
        return get_step(bisect.bisect_right(THRESHOLD_STEPS, value) - 1 + steps)
    return get_step(bisect.bisect_left(THRESHOLD_STEPS, value) + steps)


def get_step(position: float) -> float:
    """Return the threshold in `THRESHOLD_STEPS` whose index is nearest to `position`."""
    return THRESHOLD_STEPS[max(0, min(round(position), len(THRESHOLD_STEPS) - 1))]


def get_step_position(threshold: float | None) -> float:
    """Return the threshold's fractional index in `THRESHOLD_STEPS`."""
    return float(np.interp(threshold or 0.0, THRESHOLD_STEPS, range(len(THRESHOLD_STEPS))))


def parse_number(text: str) -> float:
    """Parse a finite number, which may have a decimal comma or a percent sign."""
    try:
        number = cells.parse_number(text)
    except ValueError:
        number = None
    if number is None or not math.isfinite(number):
        raise InputError("That isn't a number.")
    return number


def parse_rate(text: str) -> float:
    """Parse a rate. "5%", "0.05" and "5" all mean 0.05."""
    value = parse_number(text)
    return value / 100 if value >= 1 and "%" not in text else value


def _get_question_rules(rules: Rules, part: ThresholdKey) -> QuestionRules:
    return rules if part.question is None else rules.for_question(part.question)


def get_effective_threshold(rules: Rules, part: ThresholdKey) -> float | None:
    names = (part.option, part.option.rpartition("/")[0]) if part.option else ()
    return get_threshold(_get_question_rules(rules, part), names)


def _has_own_threshold(rules: Rules, part: ThresholdKey) -> bool:
    if part.option is not None:
        return part.option in _get_question_rules(rules, part).thresholds
    return rules.questions.get(part.question or "", QuestionRules()).threshold is not None


def get_starting_rules(board: Leaderboard, entry: LeaderboardEntry) -> Rules:
    """Return the live policy's rules, without the fitted ones if it belongs to another head."""
    rules = policy_lookup.parse_rules(board.policy)
    compatible = policy_lookup.is_compatible(board.policy, entry.run)
    return rules if compatible else threshold_search.strip_fitted_rules(rules)


def with_threshold(rules: Rules, part: ThresholdKey, value: float | None) -> Rules:
    """Return the rules with one threshold set, or with None, inherited again.

    The limits and `conformal` are removed, because their guarantees no longer hold.
    """
    if value is not None and not 0 <= value <= 1:
        raise InputError(f"The threshold is {value:g}, but must be from 0 to 1.")
    table = rules.as_table()
    questions = table.setdefault("questions", {})
    target = table if part.question is None else questions.setdefault(part.question, {})
    if part.option is None:
        target["threshold"] = value
        target.pop("require_threshold", None)
    else:
        thresholds = _get_question_rules(rules, part).thresholds | {part.option: value}
        target["thresholds"] = {name: x for name, x in thresholds.items() if x is not None}

    def prune(limits: dict[str, Any]) -> dict[str, Any]:
        guarantees = ("max_risk", "max_disagreement", "llm_margin", "conformal")
        return {k: v for k, v in limits.items() if k not in guarantees and v not in (None, {})}

    table["questions"] = prune({name: prune(x) for name, x in questions.items()})
    return Rules.model_validate(prune(table))


def with_costs(rules: Rules, **changes: float) -> Rules:
    if not changes:
        return rules
    costs = (rules.costs or Costs()).model_dump() | changes
    return rules.model_copy(update={"costs": rule_io.parse_rules({"costs": costs}, "Costs").costs})


class ThresholdTuner:
    """Measures what any rules would do on the rows of one evaluation."""

    def __init__(self, rows: EvaluationRecords) -> None:
        self.rows, self._graded = rows, rows.graded
        self._case_costs: tuple[Costs, tuple[Floats, Floats]] | None = None

    def _route(self, rules: Rules) -> RoutingResult:
        """Route the cases, ignoring conditions on auxiliary values, which evaluations lack."""
        plain = {k: v.model_copy(update={"auxiliary": []}) for k, v in rules.questions.items()}
        rules = rules.model_copy(update={"auxiliary": [], "questions": plain})
        return route(rules, self._graded.cases)

    def acts(self, rules: Rules) -> Flags:
        return self._route(rules).acts

    @cached_property
    def _answer_indices(self) -> dict[ThresholdKey, list[int]]:
        """Each key's indices into `Cases.top_answers`. A question sorts before its options."""
        answers, indices = self._graded.cases.top_answers[0], defaultdict(list)
        several = len({answer.question for answer in answers}) > 1
        for index, answer in enumerate(answers):
            indices[ThresholdKey(answer.question if several else None, answer.names[0])].append(
                index
            )
            if several:
                indices[ThresholdKey(answer.question)].append(index)
        return dict(sorted(indices.items(), key=lambda x: (x[0].question or "", x[0].option or "")))

    def title(self, part: ThresholdKey) -> str:
        return ": ".join(filter(None, (part.question, part.option and self.rows.name(part.option))))

    def measure(self, rules: Rules) -> OperatingPoint:
        graded, acts, costs = self._graded, self.acts(rules), rules.costs or Costs()
        if self._case_costs is None or self._case_costs[0] != costs:
            self._case_costs = costs, graded.expected_costs(costs)
        risk = bound = None
        if acts.any():
            risk = float(np.average(graded.wrong[acts], weights=graded.weight[acts]).clip(0, 1))
            if not self.rows.estimated:
                bound = graded.errors.take(acts).upper_bound(CONFIDENCE)
        weight = graded.weight
        cost = float(np.average(np.where(acts, *self._case_costs[1]), weights=weight))
        return OperatingPoint(len(acts), float(np.average(acts, weights=weight)), risk, bound, cost)

    def list_thresholds(self, rules: Rules) -> list[ThresholdRow]:
        graded = self._graded
        taken = self.acts(rules) * graded.weight
        weights = (graded.weight, taken, taken * graded.wrong, None)
        sums = np.stack([np.bincount(graded.cases.top_answers[1], x) for x in weights])
        rows = []
        for part, indices in self._answer_indices.items():
            total, acted, errors, count = sums[:, indices].sum(axis=1).tolist()
            risk = min(max(errors / acted, 0.0), 1.0) if acted else None
            threshold = get_effective_threshold(rules, part)
            has_own = _has_own_threshold(rules, part)
            title = self.title(part)
            rows.append(
                ThresholdRow(part, threshold, has_own, int(count), acted / total, risk, title)
            )
        return rows

    def _find_governed_rows(self, rules: Rules, part: ThresholdKey) -> Flags:
        """Return a mask of the rows whose route depends only on this threshold."""
        lowest, highest = (self._route(with_threshold(rules, part, end)) for end in (0.0, 1.0))
        return np.asarray(lowest.acts & (lowest.threshold == 0) & (highest.threshold == 1))

    def risk_curve(self, rules: Rules, part: ThresholdKey) -> RiskCurve | None:
        rows = self._find_governed_rows(rules, part)
        return self._graded.estimate_risk_curve(rows) if rows.any() else None

    def find_threshold_for_risk(self, rules: Rules, part: ThresholdKey, target: float) -> float:
        """Return the lowest threshold that passes the test of `policy fit --max-risk`."""
        if not 1e-6 < target < 1:
            raise InputError("The target risk must lie between 0% and 100%, as 5% does.")
        if self.rows.estimated:
            raise InputError(
                "A limit on logged outcomes needs the whole log. Run `decisiontool policy fit "
                f"--max-risk {target:g}`."
            )
        rows, needed = self._find_governed_rows(rules, part), None
        if rows.any():
            arguments = (self._graded.estimate_risk_curve(rows), target, 1 - CONFIDENCE)
            if (threshold := risk_control.find_threshold(*arguments)) is not None:
                return threshold
            needed = risk_control.count_extra_rows_needed(*arguments)
        advice = f"That takes about {needed:,} more rows." if needed else "Try a higher target."
        raise InputError(f"No threshold is shown to keep errors within {100 * target:g}%. {advice}")

    def find_cheapest_threshold(self, rules: Rules, part: ThresholdKey) -> float:
        rows = self._find_governed_rows(rules, part)
        if not rows.any():
            return 1.0
        graded = self._graded.take(rows)
        threshold = threshold_search.find_cheapest_threshold(graded, rules.costs or Costs())
        return 1.0 if threshold is None else threshold

    def find_changed_rows(self, before: Rules, after: Rules) -> tuple[Ints, Flags]:
        """Return the rows whose route differs, errors first, and whether `after` acts on each."""
        now = self.acts(after)
        rows = np.flatnonzero(self.acts(before) != now)
        confidence, known = self._graded.cases.confidence[rows], self.rows.known[rows]
        rows = rows[np.lexsort((-confidence, np.nan_to_num(known, nan=0.5)))]
        return rows, now[rows]


def check_can_save(entry: LeaderboardEntry, name: str, reason: str) -> None:
    if entry.run is None or entry.name.endswith(run_lookup.LAST_SUFFIX):
        raise InputError(f"{entry.name} can't make decisions here, so it can't have a policy.")
    if not reason.strip():
        raise InputError("Give a reason, which is stored with the policy.")
    check_policy_name(name)


def save_thresholds(
    context: Context,
    board: Leaderboard,
    entry: LeaderboardEntry,
    rules: Rules,
    name: str,
    reason: str,
    activate: bool,
) -> PolicySummary:
    """Store the rules as a new policy for the head. Hand-picked rules have no guarantee."""
    check_can_save(entry, name, reason)
    channel_validation.check_conditions(context, board.log, rules, entry.run)
    return save_policy(context, name, entry.run, rules, {}, reason.strip(), activate)
