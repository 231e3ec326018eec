"""Moving a head's thresholds by hand, on one of its evaluations, and saving them as a policy."""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from decisiontool.context import Context
from decisiontool.data import cells
from decisiontool.errors import InputError
from decisiontool.evaluation.comparison.leaderboard import Leaderboard, LeaderboardEntry
from decisiontool.evaluation.inspection import EvaluationRecords
from decisiontool.evaluation.labelled import channel_validation
from decisiontool.policies import policy_versions
from decisiontool.policies.policy_versions import PolicySummary
from decisiontool.routing import rule_io, threshold_search
from decisiontool.routing.router import RoutingResult, get_threshold, route
from decisiontool.routing.rules import Costs, QuestionRules, Rules
from decisiontool.runs import policy_lookup, run_lookup
from decisiontool.stats import risk_control
from decisiontool.stats.risk_control import RiskCurve
from decisiontool.stats.scores import Flags, Floats, Ints

CONFIDENCE = 0.9

THRESHOLD_STEPS = (
    *(step / 100 for step in range(90)),
    *(step / 1000 for step in (*range(900, 990, 5), *range(990, 1000))),
    *(0.9995, 0.9999, 0.99999, 1.0),
)
"""The stops of a threshold. They crowd towards 1, as confidences do."""


@dataclass(frozen=True)
class OperatingPoint:
    n: int
    coverage: float
    risk: float | None
    bound: float | None
    """On the risk, one-sided, at CONFIDENCE. It holds for a threshold that was chosen blind."""
    cost: float
    """For each case."""


class ThresholdKey(NamedTuple):
    """What one threshold is for. A question is named only where the rows ask several."""

    question: str | None = None
    option: str | None = None


OVERALL_KEY = ThresholdKey()


@dataclass(frozen=True)
class ThresholdRow:
    part: ThresholdKey
    threshold: float | None
    own: bool
    n: int
    coverage: float
    risk: float | None
    title: str
    """With the option under today's name."""


def step_threshold(threshold: float | None, steps: int) -> float:
    value = threshold or 0.0
    place = (
        bisect.bisect_right(THRESHOLD_STEPS, value) - 1
        if steps > 0
        else bisect.bisect_left(THRESHOLD_STEPS, value)
    )
    return THRESHOLD_STEPS[max(0, min(place + steps, len(THRESHOLD_STEPS) - 1))]


def get_step_position(threshold: float | None) -> float:
    """Along the ladder."""
    return float(np.interp(threshold or 0.0, THRESHOLD_STEPS, range(len(THRESHOLD_STEPS))))


def parse_number(text: str) -> float:
    """As people type one: with a decimal comma too, or as a percentage."""
    try:
        found = cells.parse_number(text)
    except ValueError:
        found = None
    if found is None or not math.isfinite(found):
        raise InputError("That isn't a number.")
    return found


def parse_rate(text: str) -> float:
    """5%, 0.05 and 5 are the same."""
    value = parse_number(text)
    return value / 100 if value >= 1 and "%" not in text else value


def _limits(rules: Rules, part: ThresholdKey) -> QuestionRules:
    return rules if part.question is None else rules.for_question(part.question)


def get_effective_threshold(rules: Rules, part: ThresholdKey) -> float | None:
    names = (part.option, part.option.rpartition("/")[0]) if part.option else ()
    return get_threshold(_limits(rules, part), names)


def _has_own(rules: Rules, part: ThresholdKey) -> bool:
    if part.option is not None:
        return part.option in _limits(rules, part).thresholds
    return rules.questions.get(part.question or "", QuestionRules()).threshold is not None


def get_starting_rules(board: Leaderboard, entry: LeaderboardEntry) -> Rules:
    """The live policy, or only its hand-made rules where it belongs to another head."""
    rules = policy_lookup.parse_rules(board.policy)
    return (
        rules
        if policy_lookup.is_compatible(board.policy, entry.run)
        else threshold_search.strip_fitted_rules(rules)
    )


def with_threshold(rules: Rules, part: ThresholdKey, value: float | None) -> Rules:
    """None for `value` gives it the threshold above it again. A promise doesn't survive."""
    if value is not None and not 0 <= value <= 1:
        raise InputError(f"A threshold lies from 0 to 1, and {value:g} doesn't.")
    table = rules.as_table()
    questions = table.setdefault("questions", {})
    own = table if part.question is None else questions.setdefault(part.question, {})
    if part.option is None:
        own["threshold"] = value
        own.pop("require_threshold", None)
    else:
        thresholds = _limits(rules, part).thresholds | {part.option: value}
        own["thresholds"] = {name: each for name, each in thresholds.items() if each is not None}

    def kept(limits: dict[str, Any]) -> dict[str, Any]:
        promised = ("max_risk", "conformal")
        return {k: v for k, v in limits.items() if k not in promised and v not in (None, {})}

    table["questions"] = kept({name: kept(each) for name, each in questions.items()})
    return Rules.model_validate(kept(table))


def with_costs(rules: Rules, **given: float) -> Rules:
    if not given:
        return rules
    costs = (rules.costs or Costs()).model_dump() | given
    return rules.model_copy(update={"costs": rule_io.parse_rules({"costs": costs}, "Costs").costs})


class ThresholdTuner:
    def __init__(self, rows: EvaluationRecords) -> None:
        self.rows, self._judged = rows, rows.graded
        self._priced: tuple[Costs, tuple[Floats, Floats]] | None = None

    def _routes(self, rules: Rules) -> RoutingResult:
        """An evaluation holds no auxiliary values, so conditions on those are passed over."""
        plain = {k: v.model_copy(update={"auxiliary": []}) for k, v in rules.questions.items()}
        rules = rules.model_copy(update={"auxiliary": [], "questions": plain})
        return route(rules, self._judged.cases)

    def acts(self, rules: Rules) -> Flags:
        return self._routes(rules).acts

    @cached_property
    def _parts(self) -> dict[ThresholdKey, list[int]]:
        """Each with its places among the cases' distinct answers. A question leads its own."""
        choices, found = self._judged.cases.top_answers[0], defaultdict(list)
        several = len({each.question for each in choices}) > 1
        for place, each in enumerate(choices):
            found[ThresholdKey(each.question if several else None, each.names[0])].append(place)
            if several:
                found[ThresholdKey(each.question)].append(place)
        return dict(sorted(found.items(), key=lambda x: (x[0].question or "", x[0].option or "")))

    def title(self, part: ThresholdKey) -> str:
        return ": ".join(filter(None, (part.question, part.option and self.rows.name(part.option))))

    def measure(self, rules: Rules) -> OperatingPoint:
        judged, acts, costs = self._judged, self.acts(rules), rules.costs or Costs()
        if self._priced is None or self._priced[0] != costs:
            self._priced = costs, judged.expected_costs(costs)
        risk = bound = None
        if acts.any():
            curves = self._curves(acts, np.zeros(len(acts)))
            risk = max(float(curve.risk[0]) for curve in curves)
            bound = max(float(curve.upper_bound(CONFIDENCE)[0]) for curve in curves)
        weight = judged.weight
        cost = float(np.average(np.where(acts, *self._priced[1]), weights=weight))
        return OperatingPoint(len(acts), float(np.average(acts, weights=weight)), risk, bound, cost)

    def _curves(self, rows: Flags, confidence: Floats) -> list[RiskCurve]:
        weight, unit = self._judged.weight[rows], self._judged.unit[rows]
        return [
            RiskCurve.from_errors(confidence[rows], each[rows], weight, unit)
            for each in self._judged.wrong
        ]

    def list_thresholds(self, rules: Rules) -> list[ThresholdRow]:
        judged = self._judged
        taken = self.acts(rules) * judged.weight
        sums = np.stack(
            [
                np.bincount(judged.cases.top_answers[1], each)
                for each in (judged.weight, taken, taken * judged.worst_case_wrong, None)
            ]
        )
        rows = []
        for part, places in self._parts.items():
            every, kept, errors, count = sums[:, places].sum(axis=1).tolist()
            risk = min(max(errors / kept, 0.0), 1.0) if kept else None
            own = (get_effective_threshold(rules, part), _has_own(rules, part))
            rows.append(ThresholdRow(part, *own, int(count), kept / every, risk, self.title(part)))
        return rows

    def _governed(self, rules: Rules, part: ThresholdKey) -> Flags:
        """The rows on which this threshold has the last word."""
        lowest, highest = (self._routes(with_threshold(rules, part, end)) for end in (0.0, 1.0))
        return np.asarray(lowest.acts & (lowest.threshold == 0) & (highest.threshold == 1))

    def risk_curve(self, rules: Rules, part: ThresholdKey) -> RiskCurve | None:
        rows = self._governed(rules, part)
        curves = self._curves(rows, self._judged.cases.confidence) if rows.any() else []
        return max(curves, key=lambda each: float(each.risk[-1]), default=None)

    def find_threshold_for_risk(self, rules: Rules, part: ThresholdKey, target: float) -> float:
        """By the same test as `policy fit`."""
        if not 1e-6 < target < 1:
            raise InputError("A target risk lies between 0% and 100%, as 5% does.")
        rows, needed = self._governed(rules, part), None
        if rows.any():
            arguments = (self._curves(rows, self._judged.cases.confidence), target, 1 - CONFIDENCE)
            if (found := risk_control.find_threshold(*arguments)) is not None:
                return found
            needed = risk_control.count_extra_rows_needed(*arguments)
        advice = f"That takes about {needed:,} more rows." if needed else "Try a higher target."
        raise InputError(f"No threshold is shown to keep errors within {100 * target:g}%. {advice}")

    def find_cheapest_threshold(self, rules: Rules, part: ThresholdKey) -> float:
        rows = self._governed(rules, part)
        found = (
            threshold_search.find_cheapest_threshold(
                self._judged.take(rows), rules.costs or Costs()
            )
            if rows.any()
            else None
        )
        return 1.0 if found is None else found

    def find_changed_rows(self, before: Rules, after: Rules) -> tuple[Ints, Flags]:
        """The rows whose route differs, errors first, and whether each is now taken."""
        now = self.acts(after)
        rows = np.flatnonzero(self.acts(before) != now)
        confidence, known = self._judged.cases.confidence[rows], self.rows.known[rows]
        rows = rows[np.lexsort((-confidence, np.nan_to_num(known, nan=0.5)))]
        return rows, now[rows]


def check_can_save(entry: LeaderboardEntry, name: str, reason: str) -> None:
    if entry.run is None or entry.name.endswith(run_lookup.LAST_SUFFIX):
        raise InputError(f"{entry.name} can't decide here, so it can have no policy.")
    if not reason.strip():
        raise InputError("Give a reason, for the record.")
    policy_versions.check_policy_name(name)


def save_thresholds(
    context: Context,
    board: Leaderboard,
    entry: LeaderboardEntry,
    rules: Rules,
    name: str,
    reason: str,
    activate: bool,
) -> PolicySummary:
    """As a new version that belongs to the head. It has no guarantee: it was chosen by eye."""
    check_can_save(entry, name, reason)
    channel_validation.check_conditions(context, board.log, rules, entry.run)
    return policy_versions.save_policy(
        context, name, entry.run, rules, {}, reason.strip(), activate
    )
