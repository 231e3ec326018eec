"""From a head's answers to what is done about each: the policy first, and then any exploring."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from decisiontool.evaluation import routing_cases
from decisiontool.learning.predictions import unflatten_rows
from decisiontool.learning.predictor import Fit
from decisiontool.routing import router
from decisiontool.routing.cases import Cases
from decisiontool.routing.rules import Rules
from decisiontool.runs import policy_lookup
from decisiontool.schema.api import FieldDecision
from decisiontool.schema.records import Record
from decisiontool.serving.live_model import LiveModel
from decisiontool.stats.exploration import NONE, ExplorationRule
from decisiontool.stats.scores import Flags, Floats, Ints

AuxiliaryValues = dict[str, dict[str, float]]


def select_actions(
    acting: LiveModel,
    records: Sequence[Record],
    fits: Sequence[Fit],
    rule: ExplorationRule,
    random: Any,
    shadow: bool,
) -> list[tuple[list[FieldDecision], AuxiliaryValues]]:
    """For each record, its fields and its auxiliary values."""
    head, rules = acting.predictor, policy_lookup.parse_rules(acting.policy)
    owners = [place for place, record in enumerate(records) for _ in record.fields]
    predicted = head.predict(records)
    fields, cases = predicted.fields, routing_cases.build_cases(predicted)
    cases = routing_cases.with_auxiliary(head, cases, [records[i].state for i in owners])
    other = None if acting.is_policy_compatible else router.OTHER_HEAD
    gone = [
        [acting.catalog.is_gone(m.question, m.label or key) for key in m.options]
        for m in cases.option_sets
    ]
    forced = [
        router.OVERLONG if fits[i].deferred else router.RETIRED if gone[menu][top] else other
        for i, menu, top in zip(
            owners, cases.option_set_index.tolist(), cases.top.tolist(), strict=True
        )
    ]
    cases = replace(cases, forced=forced)
    routes = router.route(rules, cases)
    acts = routes.acts
    actions, propensities = _drawn(cases, acts, rules, rule, random.random(len(cases)), gone)
    limits = {name: rules.for_question(name) for name in {field.question for field in fields}}
    found: list[tuple[list[FieldDecision], AuxiliaryValues]] = [([], {}) for _ in records]
    for case, (owner, field) in enumerate(zip(owners, fields, strict=True)):
        own, top, (taken, auxiliary) = limits[field.question], int(cases.top[case]), found[owner]
        explored = acts[case] and actions[case] != top
        taken.append(
            FieldDecision(
                *(cases.case_probabilities(case).tolist(), top, float(cases.confidence[case])),
                action=int(actions[case]) if acts[case] else None,
                propensity=float(propensities[case]) if acts[case] else None,
                rule=router.EXPLORED if explored else routes.rule[case],
                threshold=_unless_nan(routes.threshold[case]),
                tbd=_unless_nan(cases.tbd[case]),
                fallback=own.fallback,
                conformal=own.conformal,
                separate=predicted.separate is not None and bool(predicted.separate[case]),
                shadow=shadow,
            )
        )
        for (channel, label), values in cases.auxiliary.items():
            auxiliary.setdefault(channel, {})[label] = float(values[case])
    return found


def _drawn(
    cases: Cases,
    acts: Flags,
    rules: Rules,
    rule: ExplorationRule,
    uniforms: Floats,
    gone: Sequence[list[bool]],
) -> tuple[Ints, Floats]:
    if rule.name == NONE:
        return cases.top, np.ones(len(cases))
    offered = np.arange(cases.sizes.max()) < cases.sizes[:, None]
    probabilities, allowed = unflatten_rows(cases.probabilities, cases.sizes), offered.copy()
    by_menu = [
        np.array(router.list_explorable(rules, menu)) & ~np.array(own)
        for menu, own in zip(cases.option_sets, gone, strict=True)
    ]
    allowed[offered] = np.concatenate([by_menu[number] for number in cases.option_set_index])
    allowed[~acts] = offered[~acts]  # Their draws are thrown away, but must be possible.
    narrowed = None if (allowed == offered).all() else allowed
    return rule.draw(probabilities, cases.sizes, uniforms, narrowed)


def _unless_nan(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
