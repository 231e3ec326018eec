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

from decisiontool.data import files
from decisiontool.dotted import flattened
from decisiontool.errors import DecisionToolError, InputError
from decisiontool.policy.cases import Cases
from decisiontool.policy.judged import NONE, Judged, truth_of
from decisiontool.policy.routing import OTHER_HEAD, OVERLONG, PASSED, RETIRED, route
from decisiontool.policy.rules import ACT, DEFER, Costs, Rules
from decisiontool.stats.proportions import Share, share
from decisiontool.stats.scores import Flags, Ints
from decisiontool.workflows import policies, policy_cases, settling, standing
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import Context, find_log, reading
from decisiontool.workflows.policy_fit import costs_of
from decisiontool.workflows.policy_targets import GivenCosts
from decisiontool_store import decisions
from decisiontool_store import policies as stored
from decisiontool_store.decisions import Decided
from decisiontool_store.policies import Policy

_EXAMPLES = 20


@dataclass(frozen=True)
class Effect:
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
class Change:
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
class Replayed:
    n: int
    other_heads: int
    """Decisions that were left out, since a policy here belongs to another head than theirs."""
    before: Effect
    after: Effect
    changed: int
    newly_acted: int
    newly_deferred: int
    changes: list[Change]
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
    costs: GivenCosts | None = None,
    output: str | Path | None = None,
) -> Replayed:
    """Route the stored decisions again, and compare the result with their stored routes."""
    return _compare(context, None, policy, last, costs, output)


def diff_policies(
    context: Context,
    /,
    first: str | int,
    second: str | int | None = None,
    *,
    last: int | None = None,
    costs: GivenCosts | None = None,
    output: str | Path | None = None,
) -> Replayed:
    """Compare the rules of two policies, and their routes for the stored decisions."""
    names = ("live", first) if second is None else (first, second)
    return _compare(context, *names, last, costs, output)


def _compare(
    context: Context,
    first: str | int | None,
    second: str | int | None,
    last: int | None,
    given: GivenCosts | None,
    output: str | Path | None,
) -> Replayed:
    if last is not None and last < 1:
        raise InputError(f"--last is {last}, but must be at least 1.")
    if str(output) == files.STREAM:
        raise InputError("The summary goes to stdout, so --output needs a file's name.")
    writer = None if output is None else files.writer_for(output, None)
    with reading(context) as db:
        log = find_log(db, context)
        old, new = (None if x is None else standing.find(db, log, x) for x in (first, second))
        versions, known = stored.every(db, log.log_id), policies.known_options(db, log)
        ids, catalogue = policies.renamings(db, log, "option_id"), Catalogue.of(db, log.log_id)
    settling.catch_up(context, log)
    with reading(context) as db:
        decided = decisions.read(db, log.log_id, last, settling.horizon(log) or datetime.max)
    named = [policy for policy in (new, old) if policy is not None]
    usual = (standing.rules_of(policy).costs for policy in named)
    costs = costs_of(given, known, ids) if given else next(filter(None, usual), Costs())
    rules = [standing.rules_of(policy) for policy in named or versions.values()]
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
    before = was if old is None else route(standing.rules_of(old), judged.cases).rule
    if new is None:
        after = _under_their_own(judged.cases, columns["policy_version"], run_ids, versions)
    else:
        after = route(standing.rules_of(new), judged.cases).rule
    changed = np.flatnonzero(rows & ((before == PASSED) != (after == PASSED)))
    changes = _changes(decided, judged, before, after, changed if output else changed[:_EXAMPLES])
    changes = [replace(each, answer=catalogue.name(each.question, each.answer)) for each in changes]
    if writer is not None and output is not None:
        files.write_rows(output, writer, list(Change.__annotations__), map(vars, changes))
    newly_acted = int((after[changed] == PASSED).sum())
    return Replayed(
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


def _judged(decided: Decided, rules: list[Rules]) -> Judged:
    columns, numbers = decided.columns, dict[tuple[str, str, str], int]()
    keys = zip(columns["question"], columns["label"], columns["question_id"], strict=True)
    menu_of = np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)
    menus = [policy_cases.stored_menu(q, label, decided.asked[i]) for q, label, i in numbers]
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
    taken, correction = (policy_cases.places(cases, columns[k]) for k in ("taken", "correction"))
    outcome = np.array(columns["outcome"], dtype=np.float64)
    truth = truth_of(cases, np.where(np.isnan(outcome), NONE, taken), outcome, correction)
    wrong = 1 - truth[cases.starts + cases.top]
    return Judged(cases, truth, [wrong], np.ones(len(cases)), np.arange(len(cases)))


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
        rule[rows] = route(standing.rules_of(policy), part).rule
    return rule


def _is_settled(judged: Judged) -> Flags:
    """A probability is kept just short of 0 and 1, so only an outcome gives exactly those."""
    return np.isin(judged.worst, (0, 1)) & (judged.cases.sizes > 1)


def _effect(policy: Policy | None, judged: Judged, rows: Flags, rule: Any, costs: Costs) -> Effect:
    acts = rows & (rule == PASSED)
    settled, size = acts & _is_settled(judged), int(rows.sum())
    return Effect(
        policy=policy.version if policy else None,
        acted=int(acts.sum()),
        deferred=size - int(acts.sum()),
        coverage=float(acts.sum() / size) if size else None,
        risk=share(int(judged.worst[settled].sum()), int(settled.sum())),
        unjudged=int((acts & ~settled).sum()),
        cost=float(np.where(acts, *judged.costs(costs))[rows].mean()) if size else None,
        rules=dict(Counter(rule[rows & ~acts].tolist()).most_common()),
    )


def _changes(decided: Decided, judged: Judged, before: Any, after: Any, rows: Ints) -> list[Change]:
    cases, settled, wrong = judged.cases, _is_settled(judged), judged.worst
    return [
        Change(
            **{key: decided.columns[key][row] for key in ("id", "question", "label")},
            answer=cases.menus[cases.menu_of[row]].options[cases.top[row]],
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
        yield from flattened(json.loads(policy.rules))

    first, second = dict(keys(old)), dict(keys(new))
    pairs = {key: (first.get(key), second.get(key)) for key in first | second}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
