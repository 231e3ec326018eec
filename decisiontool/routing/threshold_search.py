"""Choosing a policy's thresholds: for a limit on risk, for the least cost, or as conformal sets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.routing.ground_truth import GradedCases
from decisiontool.routing.router import route
from decisiontool.routing.rules import Costs, QuestionRules, Rules
from decisiontool.stats import risk_control
from decisiontool.stats.risk_control import RiskCurve
from decisiontool.stats.scores import Flags

_FITTED = ("threshold", "thresholds", "require_threshold", "conformal", "max_risk", "known_options")

# With fewer, an option's cheapest threshold mostly follows its few errors.
_MIN_ROWS_FOR_OWN_COST = 50


@dataclass(frozen=True)
class ThresholdGroup:
    """The answers that share a threshold."""

    question: str
    option: str | None
    """None for all of the question's."""
    n: int
    threshold: float | None = None
    """None where none qualifies, so that these are deferred."""
    rows_needed: int | None = None
    """How many more such answers would make one qualify, if any number would."""


@dataclass(frozen=True)
class ThresholdFit:
    rules: Rules | None
    """None if it would never act."""
    parts: list[ThresholdGroup]
    dependent: bool = False
    """Whether rows behind one threshold share a record or a group."""


def strip_fitted_rules(rules: Rules) -> Rules:
    """The rules that a fit keeps, and works within."""

    def kept(table: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in table.items() if key not in _FITTED}

    table = rules.as_table()
    own = {name: kept(each) for name, each in table.get("questions", {}).items()}
    return Rules.model_validate(kept(table) | {"questions": {k: v for k, v in own.items() if v}})


def _parts(
    base: Rules, judged: GradedCases, per_option: bool
) -> Iterator[tuple[ThresholdGroup, GradedCases]]:
    """Each question, or each of its answers, with the cases that the other rules let through."""
    choices, choice_of = judged.cases.top_answers
    keys = [(each.question, each.names[-1] if per_option else None) for each in choices]
    passed = route(base, judged.cases).acts
    for key in sorted(set(keys)):
        rows: Flags = passed & np.array([each == key for each in keys])[choice_of]
        if rows.any():
            yield ThresholdGroup(*key, int(rows.sum())), judged.take(rows)


def fit_for_risk(
    base: Rules, judged: GradedCases, limit: float, confidence: float, per_option: bool
) -> ThresholdFit:
    """All the thresholds hold together, since they share the chance of failure (Bonferroni).

    A part that is too small to qualify at its share takes none. That goes by counts alone.
    """
    found = list(_parts(base, judged, per_option))
    sizes, chance = sorted((part.n for part, _ in found), reverse=True), 1 - confidence
    enough = (
        m for m, n in enumerate(sizes, 1) if n >= risk_control.min_rows_needed(limit, chance / m)
    )
    share = chance / max(enough, default=1)
    tested = sorted(range(len(found)), key=lambda i: -found[i][0].n)[: round(chance / share)]
    parts, dependent = [], False
    for place, (part, own) in enumerate(found):
        curves = [
            RiskCurve.from_errors(own.cases.confidence, w, own.weight, own.unit) for w in own.wrong
        ]
        arguments = (curves, limit, share, judged.min_confidence)
        threshold = risk_control.find_threshold(*arguments) if place in tested else None
        needed = risk_control.count_extra_rows_needed(*arguments) if threshold is None else None
        parts.append(replace(part, threshold=threshold, rows_needed=needed))
        dependent |= len(np.unique(own.unit)) < part.n
    rules = _with_thresholds(base, parts)
    return ThresholdFit(rules and rules.model_copy(update={"max_risk": limit}), parts, dependent)


def fit_for_cost(base: Rules, judged: GradedCases, costs: Costs, per_option: bool) -> ThresholdFit:
    parts = [
        replace(p, threshold=find_cheapest_threshold(own, costs))
        for p, own in _parts(base, judged, False)
    ]
    if per_option:
        shared = {part.question: part.threshold for part in parts}
        parts = [
            replace(part, threshold=find_cheapest_threshold(own, costs))
            if part.n >= _MIN_ROWS_FOR_OWN_COST
            else replace(part, threshold=shared[part.question])
            for part, own in _parts(base, judged, True)
        ]
    return ThresholdFit(_with_thresholds(base, parts), parts)


def find_cheapest_threshold(judged: GradedCases, costs: Costs) -> float | None:
    acting, deferring = judged.expected_costs(costs)
    levels, level_of = np.unique(-judged.cases.confidence, return_inverse=True)
    saved = np.bincount(level_of, (deferring - acting) * judged.weight).cumsum()
    saved[-levels < judged.min_confidence] = 0
    return float(-levels[saved.argmax()]) if saved.max() > 0 else None


def fit_conformal(base: Rules, judged: GradedCases, miss: float) -> ThresholdFit:
    """Sets that hold the right option in all but a share `miss` of cases. One member means act."""
    cases, likely = judged.cases, judged.truth > 1e-9
    weight = judged.truth * np.repeat(judged.weight / judged.weight.mean(), cases.sizes)
    cutoff = risk_control.conformal_cutoff(cases.probabilities[likely], weight[likely], miss)
    needed = None if cutoff is not None else max(1, int(np.ceil(1 / miss)) - 1 - len(cases))
    asked = sorted({each.question for each in cases.top_answers[0]})
    table = {"conformal": cutoff, "threshold": min(judged.min_confidence, 1.0)}
    rules, part = (
        _by_question(base, dict.fromkeys(asked, table)),
        ThresholdGroup(", ".join(asked), None, len(cases)),
    )
    if cutoff is None or judged.min_confidence > 1 or not route(rules, cases).acts.any():
        return ThresholdFit(None, [replace(part, rows_needed=needed)])
    return ThresholdFit(rules, [replace(part, threshold=cutoff)])


def _with_thresholds(base: Rules, parts: Sequence[ThresholdGroup]) -> Rules | None:
    """Each under its question. Any other question is deferred."""
    tables: dict[str, dict[str, object]] = {}
    for question in dict.fromkeys(part.question for part in parts if part.threshold is not None):
        own = {p.option: p.threshold for p in parts if p.question == question}
        found = {option: value for option, value in own.items() if value is not None}
        tables[question] = {"threshold": found[None]} if None in found else {"thresholds": found}
    return _by_question(base, tables) if tables else None


def _by_question(base: Rules, tables: Mapping[str, Mapping[str, object]]) -> Rules:
    questions = dict(base.questions)
    for name, table in tables.items():
        questions[name] = questions.get(name, QuestionRules()).model_copy(update=table)
    return base.model_copy(update={"questions": questions, "require_threshold": True})


def with_known_options(base: Rules, options: Mapping[str, Sequence[str]]) -> Rules:
    """So that, in each of these questions, any other option is deferred as new."""
    tables = {name: {"known_options": sorted(own)} for name, own in options.items()}
    return base.model_copy(update={"questions": _by_question(base, tables).questions})


def flatten_single_question(rules: Rules, question: str) -> Rules:
    """Its thresholds at the top, where they are plain to see and serve it under any name."""
    own = rules.questions[question].model_dump(include=set(_FITTED), exclude_unset=True)
    own |= {"require_threshold": "thresholds" in own, "max_risk": rules.max_risk}
    return strip_fitted_rules(rules).model_copy(update=own)
