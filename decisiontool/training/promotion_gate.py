"""Decides whether a head that isn't shown to be better may still go live, because of its policy."""

import json
from dataclasses import dataclass

import numpy as np

from decisiontool.evaluation.comparison.holdout_comparison import HeadScores
from decisiontool.policies import risk_monitor
from decisiontool.policies.policy_versions import PolicyEvidence
from decisiontool.runs import policy_lookup, run_lookup
from decisiontool_runtime.arrays import Flags
from decisiontool_runtime.deciding.prediction_cases import build_cases
from decisiontool_runtime.routing.router import route
from decisiontool_store.logs import Log
from decisiontool_store.serving import promotions
from decisiontool_store.serving.policies import Policy
from decisiontool_store.sql import Db
from decisiontool_store.tracking.runs import Run

_NOTABLE_FALL = 0.1


@dataclass(frozen=True)
class Incumbent:
    """The head and the policy that are live."""

    run: Run | None
    """None until a head is promoted."""
    policy: Policy
    alarmed: bool
    """Whether `policy check` fails."""

    @classmethod
    def read(cls, db: Db, log: Log, *, check: bool) -> "Incumbent":
        policy = promotions.get_live_policy(db, log.log_id)
        status = risk_monitor.read_status(db, log) if check and get_shown_limit(policy) else None
        alarmed = status is not None and status.passed is False
        return cls(run_lookup.find_run(db, log, run_lookup.LIVE), policy, alarmed)


def get_shown_limit(policy: Policy) -> float | None:
    """Return the limit that a fit showed the policy to keep within, if one did."""
    evidence: PolicyEvidence = json.loads(policy.evidence)
    # An estimated fit from release 0.1, which has no `rows_since`, may rest on the head's own word.
    is_valid = "rows_since" in evidence or evidence.get("guarantee") == "exact"
    return evidence.get("limit", evidence.get("max_risk")) if is_valid else None


def compare_policies(policy: Policy, incumbent: Incumbent, pair: list[HeadScores]) -> str | None:
    """Return why a fitted policy shouldn't replace the live one, or None if it should.

    `pair` has the scores of the two policies' heads on shared rows, or is empty if there are none.
    """
    limit, live = get_shown_limit(policy), incumbent.policy
    live_limit = get_shown_limit(live)
    if limit is None or live_limit is None or live_limit > limit or incumbent.alarmed:
        return None
    evidence = [json.loads(each.evidence) for each in (policy, live)]
    if (method := evidence[0]["method"]) != evidence[1]["method"]:
        return None  # The user has chosen another promise, which the live policy doesn't make.
    rules = [policy_lookup.parse_rules(each) for each in (policy, live)]
    ours, theirs = (each["coverage"] for each in evidence)
    if pair and not any(each.conditions for each in rules):
        acts = [
            route(r, build_cases(s.judged.predictions)).acts
            for r, s in zip(rules, pair, strict=True)
        ]
        if method == "risk" and _is_refuted(pair[1], acts[1], live_limit):
            return None
        ours, theirs = (np.average(each, weights=pair[0].judged.replay.weight) for each in acts)
    if ours > theirs:
        return None
    return (
        f"its policy takes {ours:.1%} of cases, and the live {policy_lookup.describe_policy(live)} "
        f"takes {theirs:.1%} and still holds"
    )


def describe_fall(policy: Policy, incumbent: Incumbent) -> str | None:
    """Say so if the head takes far fewer cases under this policy than under the live one."""
    ours, theirs = (json.loads(x.evidence).get("coverage") for x in (policy, incumbent.policy))
    if ours is None or theirs is None or ours > theirs - _NOTABLE_FALL:
        return None
    is_same_head = policy.run_id == incumbent.policy.run_id
    undo = f"policy activate {incumbent.policy.version}" if is_same_head else "select --rollback"
    return (
        f"The head now takes {ours:.0%} of cases, down from {theirs:.0%}. "
        f"`decisiontool {undo}` undoes this."
    )


def _is_refuted(scores: HeadScores, acts: Flags, limit: float) -> bool:
    """Whether the log's rows show that a policy breaks its limit, even if it didn't decide them."""
    return bool(acts.any()) and 1 - scores.judged.replay.right.take(acts).interval().high > limit
