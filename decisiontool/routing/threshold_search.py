"""Fits a policy's thresholds: for a limit on risk, for the lowest cost, or as conformal sets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from decisiontool.routing.ground_truth import GradedCases
from decisiontool.stats import off_policy, risk_control
from decisiontool.stats.inference.risk_curve import RiskCurve
from decisiontool.stats.risk_control import min_rows_needed
from decisiontool_runtime.arrays import Flags
from decisiontool_runtime.routing.router import route
from decisiontool_runtime.routing.rules import Costs, QuestionRules, Rules

_FITTED = (
    "threshold",
    "thresholds",
    "require_threshold",
    "conformal",
    "max_risk",
    "known_options",
    "min_familiarity",
    "max_disagreement",
    "llm_margin",
    "llm_threshold",
    "price_weight",
    "prices",
)

# With fewer rows than this, an option's cheapest threshold overfits its few errors.
_MIN_ROWS_FOR_OWN_COST = 50


@dataclass(frozen=True)
class ThresholdGroup:
    """The answers that share a threshold."""

    question: str
    option: str | None
    """The top option, or None for all of the question's answers."""
    n: int
    threshold: float | None = None
    """None if no threshold qualifies, in which case these answers are deferred."""
    rows_needed: int | None = None
    """How many more such answers would make a threshold qualify, if any number would."""


@dataclass(frozen=True)
class ThresholdFit:
    rules: Rules | None
    """The fitted rules, or None if they would never act."""
    parts: list[ThresholdGroup]
    dependent: bool = False
    """Whether rows behind one threshold share a record or a group."""
    approximate: bool = False
    """Whether a threshold rests on a review's sample or on weighted outcomes."""


def strip_fitted_rules(rules: Rules) -> Rules:
    """Remove the keys that a fit sets, leaving the rules that it keeps and works within.

    Each goal of `min_recall` stays, without its cutoff.
    """

    def strip(table: dict[str, Any]) -> dict[str, Any]:
        for rule in table.get("min_recall", {}).values():
            rule.pop("cutoff", None)
        return {key: value for key, value in table.items() if key not in _FITTED}

    table = rules.as_table()
    questions = {name: strip(x) for name, x in table.get("questions", {}).items()}
    questions = {name: keys for name, keys in questions.items() if keys}
    return Rules.model_validate(strip(table) | {"questions": questions})


def _split_groups(
    base: Rules, graded: GradedCases, per_option: bool
) -> Iterator[tuple[ThresholdGroup, GradedCases]]:
    """Yield a group for each question or top option, with the cases that `base` doesn't defer."""
    answers, index = graded.cases.top_answers
    keys = [(x.question, x.names[-1] if per_option else None) for x in answers]
    passed = route(base, graded.cases).acts
    for key in sorted(set(keys)):
        rows: Flags = passed & np.array([x == key for x in keys])[index]
        if rows.any():
            yield ThresholdGroup(*key, int(rows.sum())), graded.take(rows)


def fit_for_risk(
    base: Rules, graded: GradedCases, limit: float, delta: float, per_option: bool
) -> ThresholdFit:
    """Fit the lowest thresholds whose error rates are all within `limit`, but for a chance `delta`.

    The groups share the chance of failure (Bonferroni). A group that is too small to qualify gets
    no share and isn't tested. That depends on counts alone, so it doesn't bias the tests.
    """
    groups = list(_split_groups(base, graded, per_option))
    sizes = sorted((part.n for part, _ in groups), reverse=True)
    enough = (m for m, n in enumerate(sizes, 1) if n >= min_rows_needed(limit, delta / m))
    count = max(enough, default=1)
    tested = sorted(range(len(groups)), key=lambda i: -groups[i][0].n)[:count]
    parts, dependent, approximate, level = [], False, False, delta / count
    for index, (part, rows) in enumerate(groups):
        curve = rows.errors.build_worst_case_curve(rows.cases.confidence)
        exact = risk_control.find_threshold(curve, limit, level) if index in tested else None
        others = _find_approximate_thresholds(rows, curve, limit, level) if index in tested else ()
        threshold = min((x for x in (exact, *others) if x is not None), default=None)
        needed = None
        if threshold is None and not graded.errors.planned:
            needed = risk_control.count_extra_rows_needed(curve, limit, level)
        parts.append(replace(part, threshold=threshold, rows_needed=needed))
        dependent |= rows.group is not None and len(np.unique(rows.group)) < part.n
        approximate |= threshold != exact
    rules = with_thresholds(base, parts)
    rules = rules and rules.model_copy(update={"max_risk": limit})
    return ThresholdFit(rules, parts, dependent, approximate)


def _find_approximate_thresholds(
    graded: GradedCases, worst_case: RiskCurve, limit: float, delta: float
) -> Iterator[float | None]:
    """Yield the thresholds that the reviews' sample and the propensities allow.

    These tests and the worst-case test don't share `delta`. The worst case is tight only if few
    rows are unknown, and all three then test nearly the same errors.
    """
    errors, replay, confidence = graded.errors, graded.replay, graded.cases.confidence
    if errors.sampled.any() and errors.unknown.any():
        curve = errors.build_sampled_curve(confidence)
        yield risk_control.find_threshold(
            curve, limit, delta, errors.build_forecast_curve(confidence)
        )
    if replay is not None and off_policy.has_weighted_evidence(replay):

        def bound(threshold: float, level: float) -> float:
            rows = replay.take(confidence >= threshold)
            return off_policy.bound_weighted_risk(rows, level, graded.noise)

        yield risk_control.find_threshold_on_grid(worst_case, bound, limit, delta)


def fit_for_cost(base: Rules, graded: GradedCases, costs: Costs, per_option: bool) -> ThresholdFit:
    """Fit the thresholds with the lowest expected cost. A rare option uses its question's."""
    questions = _split_groups(base, graded, per_option=False)
    shared = {part.question: find_cheapest_threshold(rows, costs) for part, rows in questions}
    parts = []
    for part, rows in _split_groups(base, graded, per_option):
        separate = per_option and part.n >= _MIN_ROWS_FOR_OWN_COST
        threshold = find_cheapest_threshold(rows, costs) if separate else shared[part.question]
        parts.append(replace(part, threshold=threshold))
    return ThresholdFit(with_thresholds(base, parts), parts)


def find_cheapest_threshold(graded: GradedCases, costs: Costs) -> float | None:
    """Return the threshold with the lowest expected cost, or None if deferring all is cheapest."""
    acting, deferring = graded.expected_costs(costs)
    levels, level = np.unique(-graded.cases.confidence, return_inverse=True)
    saved = np.bincount(level, (deferring - acting) * graded.weight).cumsum()
    saved[-levels < graded.min_confidence] = 0
    return float(-levels[saved.argmax()]) if saved.max() > 0 else None


def fit_without_threshold(base: Rules, graded: GradedCases) -> ThresholdFit:
    """Take every answer that `base` doesn't defer, in the questions that the rows cover."""
    parts = [replace(part, threshold=0.0) for part, _ in _split_groups(base, graded, False)]
    return ThresholdFit(with_thresholds(base, parts), parts)


def fit_conformal(base: Rules, graded: GradedCases, miss: float) -> ThresholdFit:
    """Fit prediction sets that hold the right option in all but a share `miss` of cases.

    The policy acts on a case whose set has exactly one member.
    """
    cases, likely = graded.cases, graded.truth > 1e-9
    weight = graded.truth * np.repeat(graded.weight / graded.weight.mean(), cases.sizes)
    cutoff = risk_control.conformal_cutoff(cases.probabilities[likely], weight[likely], miss)
    needed = None if cutoff is not None else max(1, int(np.ceil(1 / miss)) - 1 - len(cases))
    questions = sorted({x.question for x in cases.top_answers[0]})
    table = {"conformal": cutoff, "threshold": min(graded.min_confidence, 1.0)}
    rules = _update_questions(base, dict.fromkeys(questions, table))
    part = ThresholdGroup(", ".join(questions), None, len(cases))
    if cutoff is None or graded.min_confidence > 1 or not route(rules, cases).acts.any():
        return ThresholdFit(None, [replace(part, rows_needed=needed)])
    return ThresholdFit(rules, [replace(part, threshold=cutoff)])


def with_thresholds(base: Rules, parts: Sequence[ThresholdGroup]) -> Rules | None:
    """Add each question's thresholds and defer other questions. Return None if none qualified."""
    tables: dict[str, dict[str, object]] = {}
    fitted = [part for part in parts if part.threshold is not None]
    for question in dict.fromkeys(part.question for part in fitted):
        values = {p.option: p.threshold for p in fitted if p.question == question}
        tables[question] = {"threshold": values[None]} if None in values else {"thresholds": values}
    return _update_questions(base, tables) if tables else None


def _update_questions(base: Rules, tables: Mapping[str, Mapping[str, object]]) -> Rules:
    questions = dict(base.questions)
    for name, table in tables.items():
        questions[name] = questions.get(name, QuestionRules()).model_copy(update=table)
    return base.model_copy(update={"questions": questions, "require_threshold": True})


def with_known_options(base: Rules, options: Mapping[str, Sequence[str]]) -> Rules:
    """Return rules that, in each of these questions, defer any unlisted option as new."""
    tables = {name: {"known_options": sorted(names)} for name, names in options.items()}
    return base.model_copy(update={"questions": _update_questions(base, tables).questions})


def flatten_single_question(rules: Rules, question: str) -> Rules:
    """Move a question's thresholds to the top level, where they apply under any question name."""
    table = rules.questions[question].model_dump(include=set(_FITTED), exclude_unset=True)
    table["require_threshold"] = "thresholds" in table
    shared = {"min_familiarity", *Rules.model_fields.keys() - QuestionRules.model_fields.keys()}
    table |= {key: getattr(rules, key) for key in _FITTED if key in shared}
    return strip_fitted_rules(rules).model_copy(update=table)
