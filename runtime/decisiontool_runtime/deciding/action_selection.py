"""Turns a head's predictions into actions: the policy routes each field, then exploration draws."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from decisiontool_runtime.arrays import Flags, Floats, Ints
from decisiontool_runtime.deciding.option_resolver import OptionResolver
from decisiontool_runtime.deciding.prediction_cases import add_auxiliary_scores, build_cases
from decisiontool_runtime.heads.predictions import unflatten_rows
from decisiontool_runtime.heads.predictor import Predictor
from decisiontool_runtime.heads.support import Fit
from decisiontool_runtime.routing import pricing, router
from decisiontool_runtime.routing.cases import Cases
from decisiontool_runtime.routing.exploration import NONE, ExplorationRule
from decisiontool_runtime.routing.rules import Rules
from decisiontool_runtime.schema.api import FieldDecision
from decisiontool_runtime.schema.records import Record


class RecordDecision(NamedTuple):
    fields: list[FieldDecision]
    auxiliary: dict[str, dict[str, float]]
    """The probability of each label of each auxiliary channel."""
    familiarity: float | None


class DecisionSetup(NamedTuple):
    """A loaded head, with the policy and the options that it answers under."""

    predictor: Predictor
    head_name: str
    options: OptionResolver
    rules: Rules
    policy_version: int
    is_policy_compatible: bool = True
    """False if the policy belongs to another head, in which case every case is deferred."""
    has_llm: bool = False
    """Whether a language model may answer the cases that are deferred."""
    is_untrained: bool = False
    """Whether the head has yet to earn any case from that model."""


def select_actions(
    setup: DecisionSetup,
    records: Sequence[Record],
    fits: Sequence[Fit],
    rule: ExplorationRule,
    random: np.random.Generator,
    shadow: bool,
) -> list[RecordDecision]:
    """Predict, route and explore, and return one decision for each record."""
    head, rules = setup.predictor, setup.rules
    record_indices = [i for i, record in enumerate(records) for _ in record.fields]
    predicted = head.predict(records)
    fields, cases = predicted.fields, build_cases(predicted)
    cases = add_auxiliary_scores(head, cases, [records[i].state for i in record_indices])
    mismatch = None if setup.is_policy_compatible else router.OTHER_HEAD
    mismatch = router.UNTRAINED if setup.is_untrained else mismatch
    retired = [
        setup.options.flag_gone(s.question, [s.label] * len(s.options) if s.label else s.options)
        for s in cases.option_sets
    ]
    tops = zip(record_indices, cases.option_set_index.tolist(), cases.top.tolist(), strict=True)
    forced = [
        router.OVERLONG if fits[i].deferred else router.RETIRED if retired[s][top] else mismatch
        for i, s, top in tops
    ]
    cases = replace(cases, forced=forced)
    routes = router.route(rules, cases)
    acts = routes.acts
    best, actions, propensities = _choose(cases, acts, rules, rule, random, retired)
    taken = np.select([actions != best, best != cases.top], [router.EXPLORED, router.PRICED], "")
    picks = _list_allowed_picks(rules, cases, retired) if setup.has_llm else None
    question_rules = {name: rules.for_question(name) for name in {f.question for f in fields}}
    familiarity = dict(zip(record_indices, cases.familiarity.tolist(), strict=True))
    decisions = [RecordDecision([], {}, _nan_to_none(familiarity[i])) for i in range(len(records))]
    for case, (i, field) in enumerate(zip(record_indices, fields, strict=True)):
        top = int(cases.top[case])
        decision = FieldDecision(
            probabilities=cases.case_probabilities(case).tolist(),
            top=top,
            confidence=float(cases.confidence[case]),
            action=int(actions[case]) if acts[case] else None,
            propensity=float(propensities[case]) if acts[case] else None,
            rule=str(taken[case]) if acts[case] and taken[case] else routes.rule[case],
            threshold=_nan_to_none(routes.threshold[case]),
            tbd=_nan_to_none(cases.tbd[case]),
            fallback=question_rules[field.question].fallback,
            conformal=question_rules[field.question].conformal,
            separate=predicted.separate is not None and bool(predicted.separate[case]),
            shadow=shadow,
            priced=int(best[case]) if best[case] != top else None,
            needs_person=bool(routes.needs_person[case]),
            allowed_picks=picks[case] if picks else (),
        )
        decisions[i].fields.append(decision)
        for (channel, label), values in cases.auxiliary.items():
            decisions[i].auxiliary.setdefault(channel, {})[label] = float(values[case])
    return decisions


def _list_allowed_picks(
    rules: Rules, cases: Cases, retired: Sequence[list[bool]]
) -> list[list[bool]]:
    gone = np.concatenate([retired[index] for index in cases.option_set_index])
    allowed = router.flag_allowed_picks(rules, cases) & ~gone
    return [part.tolist() for part in np.split(allowed, cases.starts[1:])]


def _choose(
    cases: Cases,
    acts: Flags,
    rules: Rules,
    rule: ExplorationRule,
    random: np.random.Generator,
    retired: Sequence[list[bool]],
) -> tuple[Ints, Ints, Floats]:
    """Return each case's best option, the action that exploring draws, and its propensity."""
    if rule.name == NONE and not rules.prices:
        return cases.top, cases.top, np.ones(len(cases))
    offered = np.arange(cases.sizes.max()) < cases.sizes[:, None]
    probabilities, allowed = unflatten_rows(cases.probabilities, cases.sizes), offered.copy()
    explorable = [
        np.array(router.list_explorable(rules, option_set)) & ~np.array(is_retired)
        for option_set, is_retired in zip(cases.option_sets, retired, strict=True)
    ]
    allowed[offered] = np.concatenate([explorable[index] for index in cases.option_set_index])
    protected = router.has_protected_answer(rules, cases)
    allowed[protected] = np.arange(offered.shape[1]) == cases.top[protected, None]
    # A deferred case's draw is discarded, but it needs an option to draw from.
    allowed[~acts] = offered[~acts]
    mask, best = None if (allowed == offered).all() else allowed, cases.top
    if rules.prices:
        best = pricing.choose_by_price(rules, cases, allowed)
        probabilities = 1.0 * (np.arange(offered.shape[1]) == best[:, None])
    return best, *rule.draw(probabilities, cases.sizes, random.random(len(cases)), mask)


def _nan_to_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
