"""Which policy a name refers to, and whether a head may act under it."""

import json
from functools import lru_cache

from decisiontool.context import Context
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.routing.rules import Rules
from decisiontool.runs import heads, run_lookup
from decisiontool_store import logs
from decisiontool_store.serving import policies, promotions
from decisiontool_store.serving.policies import Policy
from decisiontool_store.sql import Db
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run


def find_policy(
    db: Db, log: logs.Log | None, name: str | int | None, run: Run | None = None
) -> Policy:
    """A version's number, `live`, `latest`, or a name for its newest version.

    Where that doesn't suit `run`, a name means the newest one that belongs to `run`, if any does.
    It never falls back on an older one that belongs to no head, which may have no rules at all.
    """
    log_id = log.log_id if log else None
    known, name = (
        policies.read_by_version(db, log_id),
        run_lookup.LIVE if name is None else str(name),
    )
    if name == run_lookup.LIVE:
        return promotions.get_live_policy(db, log_id)
    named = [p for p in known.values() if name in (p.name, str(p.version), run_lookup.LATEST)]
    if not named:
        names = dict.fromkeys([*(p.name for p in known.values()), *map(str, reversed(known))])
        raise build_unknown_error("policy", name, names)
    if run is None or name == run_lookup.LATEST or is_compatible(named[-1], run):
        return named[-1]
    return ([p for p in named if p.run_id == run.run_id] or named)[-1]


def parse_rules(policy: Policy) -> Rules:
    return _parsed(policy.rules)


@lru_cache(maxsize=64)
def _parsed(rules: str) -> Rules:
    return Rules.model_validate(json.loads(rules))


def describe_policy(policy: Policy) -> str:
    return f"policy {policy.version} ({policy.name})"


def is_compatible(policy: Policy, run: Run | None) -> bool:
    return policy.run_id is None or (run is not None and policy.run_id == run.run_id)


def get_head_name(db: Db, run_id: str | None) -> str:
    """A removed head is known by its id."""
    return next(
        (r.name for r in runs.list_all(db) if r.run_id == run_id), run_id or run_lookup.START
    )


def find_acting_run(
    context: Context, db: Db, log: logs.Log | None, name: str = run_lookup.LIVE
) -> Run | None:
    """Find the run that decisions of this head refer to. The untrained head may have none yet."""
    run = run_lookup.find_run(db, log, name)
    return (
        run_lookup.find_stored_run(db, log, heads.resolve_head(context, log, run)) if log else run
    )


def require_compatible(db: Db, policy: Policy, run: Run | None, advice: str = "") -> None:
    if not is_compatible(policy, run):
        if all(each.run_id != policy.run_id for each in runs.list_all(db)):
            raise InputError(f"The {describe_policy(policy)} belongs to a head that was removed.")
        raise InputError(
            f"The {describe_policy(policy)} belongs to {get_head_name(db, policy.run_id)}, and its thresholds "
            f"mean nothing for {run.name if run else run_lookup.START}. {advice}".strip()
        )
