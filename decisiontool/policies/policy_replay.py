"""`policy replay` and `policy diff`: stored decisions under another policy, with no model."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from decisiontool.context import Context, begin_read, find_log
from decisiontool.data import files
from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import DecisionToolError, InputError
from decisiontool.evaluation import routing_cases
from decisiontool.learning.predictions import number_keys
from decisiontool.logs import settling
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.policies import policy_versions
from decisiontool.policies.fit_targets import CostsInput
from decisiontool.policies.fitting import parse_costs
from decisiontool.routing.cases import Cases
from decisiontool.routing.ground_truth import NO_OPTION, GradedCases, compute_posterior
from decisiontool.routing.router import OTHER_HEAD, OVERLONG, PASSED, RETIRED, route
from decisiontool.routing.rules import ACT, DEFER, Costs, Rules
from decisiontool.runs import policy_lookup
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool.stats.scores import Flags, Ints
from decisiontool_store.serving import decisions, policies
from decisiontool_store.serving.decisions import DecisionColumns
from decisiontool_store.serving.policies import Policy

_EXAMPLES = 20


@dataclass(frozen=True)
class PolicyEffect:
    policy: int | None
    """None for each decision's own."""
    acted: int
    deferred: int
    coverage: float | None
    risk: Share
    """Errors among the answers taken, where the log shows whether they are right."""
    unjudged: int
    """Answers taken where it doesn't. `cost` takes the head's own word for these."""
    cost: float | None
    """For each case."""
    rules: dict[str, int]
    """How many each rule deferred."""


@dataclass(frozen=True)
class RouteChange:
    id: str
    question: str
    label: str
    answer: str
    confidence: float
    before: str
    after: str
    rule: str
    """The one that defers it, on whichever side does."""
    right: bool | None


@dataclass(frozen=True)
class PolicyReplayResult:
    n: int
    other_heads: int
    """Decisions that were left out, since a policy here belongs to another head than theirs."""
    before: PolicyEffect
    after: PolicyEffect
    changed: int
    newly_acted: int
    newly_deferred: int
    changes: list[RouteChange]
    """The first few."""
    costs: dict[str, Any]
    differences: dict[str, tuple[Any, Any]]
    """For `diff`: by dotted key, the rules that differ."""


def replay_policy(
    context: Context,
    /,
    policy: str | int | None = None,
    *,
    last: int | None = None,
    costs: CostsInput | None = None,
    output: str | Path | None = None,
) -> PolicyReplayResult:
    """Route the stored decisions again, and compare the result with their stored routes."""
    return _compare(context, None, policy, last, costs, output)


def diff_policies(
    context: Context,
    /,
    first: str | int,
    second: str | int | None = None,
    *,
    last: int | None = None,
    costs: CostsInput | None = None,
    output: str | Path | None = None,
) -> PolicyReplayResult:
    """Compare the rules of two policies, and their routes for the stored decisions."""
    names = ("live", first) if second is None else (first, second)
    return _compare(context, *names, last, costs, output)


def _compare(
    context: Context,
    first: str | int | None,
    second: str | int | None,
    last: int | None,
    given: CostsInput | None,
    output: str | Path | None,
) -> PolicyReplayResult:
    if last is not None and last < 1:
        raise InputError(f"--last is {last}, but must be at least 1.")
    if str(output) == files.STDIO_PATH:
        raise InputError("The summary goes to stdout, so --output needs a file's name.")
    writer = None if output is None else files.find_writer(output, None)
    with begin_read(context) as db:
        log = find_log(db, context)
        old, new = (
            None if x is None else policy_lookup.find_policy(db, log, x) for x in (first, second)
        )
        versions = policies.read_by_version(db, log.log_id)
        known = policy_versions.read_option_ids(db, log)
        ids = policy_versions.read_renamings(db, log, "option_id")
        catalogue = OptionCatalog.load(db, log.log_id)
    settling.store_inferred_outcomes(context, log)
    with begin_read(context) as db:
        decided = decisions.read(
            db, log.log_id, last, settling.get_settled_before(log) or datetime.max
        )
    named = [policy for policy in (new, old) if policy is not None]
    usual = (policy_lookup.parse_rules(policy).costs for policy in named)
    costs = parse_costs(given, known, ids) if given else next(filter(None, usual), Costs())
    rules = [policy_lookup.parse_rules(policy) for policy in named or versions.values()]
    try:
        columns, judged = decided.columns, _judged(decided, rules)
    except (ValueError, LookupError) as error:
        raise DecisionToolError("An audit record is damaged. Run `audit verify`.") from error
    run_ids = np.array(columns["run_id"], dtype=object)
    rows: Flags = np.ones(len(run_ids), dtype=bool)
    for policy in named:
        rows &= policy.run_id is None or run_ids == policy.run_id

    was = np.where(
        np.array(columns["route"], dtype=object) == ACT,
        PASSED,
        np.array(columns["rule"], dtype=object),
    )
    before = was if old is None else route(policy_lookup.parse_rules(old), judged.cases).rule
    if new is None:
        after = _under_their_own(judged.cases, columns["policy_version"], run_ids, versions)
    else:
        after = route(policy_lookup.parse_rules(new), judged.cases).rule
    changed = np.flatnonzero(rows & ((before == PASSED) != (after == PASSED)))
    changes = _changes(decided, judged, before, after, changed if output else changed[:_EXAMPLES])
    changes = [
        replace(each, answer=catalogue.get_name(each.question, each.answer)) for each in changes
    ]
    if writer is not None and output is not None:
        files.write_rows(output, writer, list(RouteChange.__annotations__), map(vars, changes))
    newly_acted = int((after[changed] == PASSED).sum())
    return PolicyReplayResult(
        n=int(rows.sum()),
        other_heads=int((~rows).sum()),
        before=_effect(old, judged, rows, before, costs),
        after=_effect(new, judged, rows, after, costs),
        changed=len(changed),
        newly_acted=newly_acted,
        newly_deferred=len(changed) - newly_acted,
        changes=changes[:_EXAMPLES],
        costs=costs.model_dump(),
        differences=_differences(old, new) if old and new else {},
    )


def _judged(decided: DecisionColumns, rules: list[Rules]) -> GradedCases:
    columns = decided.columns
    keys = list(zip(columns["question"], columns["label"], columns["question_id"], strict=True))
    menu_of = number_keys(keys)
    menus = [
        routing_cases.build_stored_option_set(q, label, decided.asked[i])
        for q, label, i in dict.fromkeys(keys)
    ]
    wanted = {(each.channel, each.label) for own in rules for each in own.conditions}
    values = list(map(cache(json.loads), columns["auxiliary"])) if wanted else []
    cases = Cases(
        *(menus, menu_of, columns["probabilities"], columns["confidence"], columns["tbd"]),
        forced=[rule if rule in (OVERLONG, RETIRED) else None for rule in columns["rule"]],
        auxiliary={
            (channel, label): np.array([x.get(channel, {}).get(label, np.nan) for x in values])
            for channel, label in wanted
        },
    )
    if cases.sizes.sum() != len(cases.probabilities):
        raise ValueError("the probabilities don't fit the options")
    taken, correction = (
        routing_cases.find_option_indices(cases, columns[k]) for k in ("taken", "correction")
    )
    outcome = np.array(columns["outcome"], dtype=np.float64)
    truth = compute_posterior(
        cases, np.where(np.isnan(outcome), NO_OPTION, taken), outcome, correction
    )
    wrong = 1 - truth[cases.starts + cases.top]
    return GradedCases(cases, truth, [wrong], np.ones(len(cases)), np.arange(len(cases)))


def _under_their_own(cases: Cases, own: Ints, run_ids: Any, versions: dict[int, Policy]) -> Any:
    rule = np.full(len(cases), "unknown_policy", dtype=object)
    for version in set(own.tolist()) & versions.keys():
        policy, rows = versions[version], own == version
        part = cases.take(rows)
        if policy.run_id is not None:
            pairs = zip(part.forced, run_ids[rows], strict=True)
            part = replace(
                part, forced=[x or (None if i == policy.run_id else OTHER_HEAD) for x, i in pairs]
            )
        rule[rows] = route(policy_lookup.parse_rules(policy), part).rule
    return rule


def _is_settled(judged: GradedCases) -> Flags:
    """A probability is kept just short of 0 and 1, so only an outcome gives exactly those."""
    return np.isin(judged.worst_case_wrong, (0, 1)) & (judged.cases.sizes > 1)


def _effect(
    policy: Policy | None, judged: GradedCases, rows: Flags, rule: Any, costs: Costs
) -> PolicyEffect:
    acts = rows & (rule == PASSED)
    settled, size = acts & _is_settled(judged), int(rows.sum())
    return PolicyEffect(
        policy=policy.version if policy else None,
        acted=int(acts.sum()),
        deferred=size - int(acts.sum()),
        coverage=float(acts.sum() / size) if size else None,
        risk=estimate_share(int(judged.worst_case_wrong[settled].sum()), int(settled.sum())),
        unjudged=int((acts & ~settled).sum()),
        cost=float(np.where(acts, *judged.expected_costs(costs))[rows].mean()) if size else None,
        rules=dict(Counter(rule[rows & ~acts].tolist()).most_common()),
    )


def _changes(
    decided: DecisionColumns, judged: GradedCases, before: Any, after: Any, rows: Ints
) -> list[RouteChange]:
    cases, settled, wrong = judged.cases, _is_settled(judged), judged.worst_case_wrong
    return [
        RouteChange(
            **{key: decided.columns[key][row] for key in ("id", "question", "label")},
            answer=cases.option_sets[cases.option_set_index[row]].options[cases.top[row]],
            confidence=float(cases.confidence[row]),
            before=ACT if before[row] == PASSED else DEFER,
            after=ACT if after[row] == PASSED else DEFER,
            rule=after[row] if before[row] == PASSED else before[row],
            right=not wrong[row] if settled[row] else None,
        )
        for row in rows.tolist()
    ]


def _differences(old: Policy, new: Policy) -> dict[str, tuple[Any, Any]]:
    def keys(policy: Policy) -> Iterator[tuple[str, Any]]:
        yield from (("name", policy.name), ("head", policy.run_id))
        yield from flatten_keys(json.loads(policy.rules))

    first, second = dict(keys(old)), dict(keys(new))
    pairs = {key: (first.get(key), second.get(key)) for key in first | second}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
