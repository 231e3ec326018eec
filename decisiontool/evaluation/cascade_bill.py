"""Sums what a cascade spent and saved on its language model, loading no head."""

import json
from collections import Counter
from dataclasses import dataclass

from decisiontool.context import Context, find_log
from decisiontool_store.logs import Log
from decisiontool_store.serving import llm_calls, policies, promotions
from decisiontool_store.sql import Db

_NOT_SENT = ("budget", "busy")


@dataclass(frozen=True)
class CascadePoint:
    """What one setting of the thresholds would do. The first three are shares of all cases."""

    head: float
    called: float
    """The cases that the head defers to the model. Checks come on top of these."""
    people: float
    agreement: float | None = None
    """The share of automated answers that are the model's own pick."""
    accuracy: float | None = None
    """The estimated accuracy of the automated answers, or None if the log has no outcome."""
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, kw_only=True)
class CascadeBill:
    models: list[str]
    cases: int
    """The fields that were decided with a language model at hand."""
    by_head: int
    by_llm: int
    to_people: int
    calls: int
    checks: int
    """The calls on cases that the head could have answered."""
    calls_avoided: int
    """The cases that the head answered with no call."""
    failures: dict[str, int]
    """The number of cases on which the model gave no action, by reason."""
    input_tokens: int
    output_tokens: int
    spent: float | None
    """In dollars. This and the next two are None if no call had a price."""
    cost_per_call: float | None
    saved: float | None
    """The avoided calls, at the mean cost of those that were made."""
    policy: int | None
    """The policy whose fit gave `curve`: the live one, or else the newest that has a curve."""
    live: bool
    curve: list[CascadePoint]
    chosen: CascadePoint | None


def load_bill(context: Context) -> CascadeBill | None:
    with context.begin_read() as db:
        return read_bill(db, find_log(db, context))


def read_bill(db: Db, log: Log) -> CascadeBill | None:
    """Return None if the log has neither a cascade's decision nor a cascade's policy."""
    totals, live = llm_calls.sum_calls(db, log.log_id), promotions.get_live_policy(db, log.log_id)
    candidates = [live, *reversed(policies.read_by_version(db, log.log_id).values())]
    policy = next((x for x in candidates if json.loads(x.evidence).get("curve")), None)
    if not totals and policy is None:
        return None
    evidence = json.loads(policy.evidence) if policy else {}
    routes, failures = Counter[str](), Counter[str]()
    calls = checks = avoided = 0
    for part in totals:
        routes[part.route] += part.fields
        if part.reason is not None:
            failures[part.reason] += part.fields
        if part.route == "llm" or part.reason not in (None, *_NOT_SENT):
            calls += part.fields
            checks += part.fields if part.head_acts else 0
        elif part.route == "act":
            avoided += part.fields
    spent, priced = sum(x.cost for x in totals), sum(x.priced for x in totals)
    return CascadeBill(
        models=list(dict.fromkeys(x.model for x in [x for x in totals if x.answers] or totals)),
        cases=routes.total(),
        by_head=routes["act"],
        by_llm=routes["llm"],
        to_people=routes["defer"],
        calls=calls,
        checks=checks,
        calls_avoided=avoided,
        failures=dict(failures.most_common()),
        input_tokens=sum(part.input_tokens for part in totals),
        output_tokens=sum(part.output_tokens for part in totals),
        spent=spent if priced else None,
        cost_per_call=spent / priced if priced else None,
        saved=avoided * spent / priced if priced else None,
        policy=policy.version if policy else None,
        live=policy is live,
        curve=[CascadePoint(**point) for point in evidence.get("curve", ())],
        chosen=CascadePoint(**evidence["cascade"]) if policy else None,
    )
