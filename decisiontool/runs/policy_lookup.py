"""Resolves the names of policies, and checks whether a head may act under a policy."""

import json
from functools import lru_cache

from decisiontool.context import Context
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.runs import heads, run_lookup
from decisiontool_runtime.routing.rules import Rules
from decisiontool_store.logs import Log
from decisiontool_store.serving import policies, promotions
from decisiontool_store.serving.policies import Policy
from decisiontool_store.sql import Db
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run


def find_policy(db: Db, log: Log | None, name: str | int | None, run: Run | None = None) -> Policy:
    """Find a policy by version number, `live`, `latest` or name. A name means its newest version.

    If that version belongs to another head than `run`, the name means its newest version that
    belongs to `run`, if there is one. The search never falls back on an older version that belongs
    to no head, because such a version may have no rules at all.
    """
    log_id = log.log_id if log else None
    name = run_lookup.LIVE if name is None else str(name)
    if name == run_lookup.LIVE:
        return promotions.get_live_policy(db, log_id)
    versions = policies.read_by_version(db, log_id)
    named = [p for p in versions.values() if name in (p.name, str(p.version), run_lookup.LATEST)]
    if not named:
        names = dict.fromkeys([*(p.name for p in versions.values()), *map(str, reversed(versions))])
        raise build_unknown_error("policy", name, names)
    if run is None or name == run_lookup.LATEST or is_compatible(named[-1], run):
        return named[-1]
    return ([p for p in named if p.run_id == run.run_id] or named)[-1]


def parse_rules(policy: Policy) -> Rules:
    return _parse_rules_json(policy.rules)


@lru_cache(maxsize=64)
def _parse_rules_json(rules: str) -> Rules:
    return Rules.model_validate(json.loads(rules))


def describe_policy(policy: Policy) -> str:
    return f"policy {policy.version} ({policy.name})"


def is_compatible(policy: Policy, run: Run | None) -> bool:
    return policy.run_id is None or (run is not None and policy.run_id == run.run_id)


def get_head_name(db: Db, run_id: str | None) -> str:
    """Return the run's name, or its id if the run was removed. None means the untrained head."""
    if run_id is None:
        return run_lookup.START
    return next((run.name for run in runs.list_all(db) if run.run_id == run_id), run_id)


def find_acting_run(
    context: Context, db: Db, log: Log | None, name: str = run_lookup.LIVE
) -> Run | None:
    """Find the run that decisions of this head refer to. The untrained head may have none yet."""
    run = run_lookup.find_run(db, log, name)
    if log is None:
        return run
    return run_lookup.find_stored_run(db, log, heads.resolve_head(context, log, run))


def require_compatible(db: Db, policy: Policy, run: Run | None, advice: str = "") -> None:
    """Raise InputError, ending with `advice`, if the policy belongs to another head than `run`."""
    if is_compatible(policy, run):
        return
    owner = next((other for other in runs.list_all(db) if other.run_id == policy.run_id), None)
    if owner is None:
        raise InputError(f"The {describe_policy(policy)} belongs to a head that was removed.")
    raise InputError(
        f"The {describe_policy(policy)} belongs to {owner.name}, and its thresholds "
        f"mean nothing for {run.name if run else run_lookup.START}. {advice}".strip()
    )


def find_priced_policy(db: Db, log: Log, run: Run | None) -> Policy | None:
    """Find the run's policy with prices: the live one, or else the newest."""
    versions = reversed(policies.read_by_version(db, log.log_id).values())
    candidates = (promotions.get_live_policy(db, log.log_id), *versions)
    return next((x for x in candidates if is_compatible(x, run) and parse_rules(x).prices), None)
