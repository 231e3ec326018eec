"""`policy set`, `activate`, `list` and `show`: a log's numbered, immutable policies."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from decisiontool import profiles, provenance
from decisiontool.context import (
    Context,
    begin_read,
    begin_write,
    caution,
    check_name,
    find_log,
    get_or_create_log,
    note,
    resolve_log_name,
)
from decisiontool.errors import InputError
from decisiontool.evaluation.labelled import channel_validation
from decisiontool.routing import rule_io
from decisiontool.routing.rules import Rules
from decisiontool.runs import heads, policy_lookup, promotion, run_lookup
from decisiontool_store import content, logs
from decisiontool_store.names import normalise_name
from decisiontool_store.serving import policies, promotions
from decisiontool_store.serving.policies import Policy
from decisiontool_store.sql import Db
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run


@dataclass(frozen=True)
class PolicySummary:
    policy: int
    """Its version."""
    name: str
    head: str | None
    """The head that it belongs to, or None if any may act under it."""
    live: bool
    threshold: float | None
    """The overall one."""
    guarantee: str | None
    rules: dict[str, Any]
    evidence: dict[str, Any]
    """What `policy fit` found, if it made this version."""
    author: str
    reason: str
    created_at: datetime | None
    sha256: str
    toml: str


@dataclass(frozen=True)
class PolicySwitch:
    number: int
    head: str
    policy: int
    rollback: bool
    author: str
    reason: str
    created_at: datetime | None


@dataclass(frozen=True)
class PolicyHistory:
    log: str
    policies: list[PolicySummary]
    switches: list[PolicySwitch]
    """Every change of the live head or policy, oldest first."""


def list_policies(context: Context, /) -> PolicyHistory:
    """List every policy version, and the history of which one was live."""
    with begin_read(context, drain=False) as db:
        log = find_log(db, context)
        switches = [
            PolicySwitch(
                each.number,
                policy_lookup.get_head_name(db, each.run_id),
                each.policy_version,
                each.restores is not None,
                each.author,
                each.reason,
                _utc(each.created_at),
            )
            for each in promotions.read_history(db, log.log_id)
        ]
        found = [
            summarise_policy(db, log, each)
            for each in policies.read_by_version(db, log.log_id).values()
        ]
    return PolicyHistory(log.name, found, switches)


def show_policy(context: Context, /, policy: str | int | None = None) -> PolicySummary:
    """Return a policy by version number, by name, as `latest`, or by default as `live`."""
    with begin_read(context, drain=False) as db:
        log = find_log(db, context)
        return summarise_policy(db, log, policy_lookup.find_policy(db, log, policy))


def summarise_policy(db: Db, log: logs.Log, policy: Policy) -> PolicySummary:
    rules = rule_io.rename_options(
        policy_lookup.parse_rules(policy), read_renamings(db, log, "name")
    )
    evidence = json.loads(policy.evidence)
    head = policy.run_id and policy_lookup.get_head_name(db, policy.run_id)
    made = _utc(policy.created_at)
    by = f", by {policy.author} on {made:%Y-%m-%d at %H:%M} UTC" if made else ""
    remarks = [f"Version {policy.version} in the log {log.name}{by}.", policy.reason]
    if evidence:
        remarks += [f"Fitted on {evidence['data']}. Guarantee: {evidence['guarantee']}."]
        remarks += evidence["reasons"]
    weights = (r.weights_sha256[:16] for r in runs.list_all(db) if r.run_id == policy.run_id)
    about = {"name": policy.name, "head": head, "weights": next(weights, None)}
    return PolicySummary(
        policy=policy.version,
        name=policy.name,
        head=head,
        live=policy.version == promotions.list_in_effect(db, log.log_id)[-1].policy_version,
        threshold=rules.threshold,
        guarantee=evidence.get("guarantee"),
        rules=rules.as_table(),
        evidence=evidence,
        author=policy.author,
        reason=policy.reason,
        created_at=made,
        sha256=policy.sha256,
        toml=rule_io.format_toml(about, rules, list(filter(None, remarks))),
    )


def _utc(time: datetime | None) -> datetime | None:
    return time and time.replace(tzinfo=UTC)


def set_policy(
    context: Context,
    /,
    path: str | Path | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    name: str | None = None,
    from_policy: str | int | None = None,
    head: str | None = None,
    reason: str = "",
    activate: bool = False,
) -> PolicySummary:
    """Store a new policy version. Giving the same policy again makes no new version."""
    if path is not None and from_policy is not None:
        raise InputError("A file is a whole policy, so it can't be combined with --from.")
    if path is None and not (changes or name or head):
        raise InputError("Nothing to set. Name a TOML file, or give a rule such as --threshold.")
    origin, table = "The policy" if path is None else str(path), {}
    weights = None
    if path is not None:
        table = profiles.read_toml(Path(path))
        weights = _either(None, table, "weights", origin)
        weights = None if head else weights
        name, head = _either(name, table, "name", origin), _either(head, table, "head", origin)
    with begin_read(context) as db:
        log = logs.find_by_name(db, resolve_log_name(db, context))
        base, known = find_base_policy(db, log, name, from_policy), read_option_ids(db, log)
        to_names, to_ids = (read_renamings(db, log, key) for key in ("name", "option_id"))
        run = run_lookup.find_run(db, log, head) if head else None
        if head is None and path is None:
            run = _owner(db, base)
    before = policy_lookup.parse_rules(base)
    table = rule_io.rename_options(before, to_names).as_table() if path is None else table
    rules = rule_io.rename_options(rule_io.parse_rules(_changed(table, changes), origin), to_ids)
    rules = rule_io.resolve_option_names(rules, add_rule_options(before, known), origin)
    if run is None and head and log is not None:
        run = heads.resolve_run(context, log, None)
    if weights and not (run and run.weights_sha256.startswith(weights)):
        raise InputError(
            f"{origin} was made for other weights than {head or 'any head'} has here, so its "
            "thresholds don't apply. Run `policy fit`, or insist with --head."
        )
    if run is None and rules.conditions:
        with begin_read(context) as db:
            run = policy_lookup.find_acting_run(context, db, log)
    channel_validation.check_conditions(context, log, rules, run)
    evidence = json.loads(base.evidence)
    if evidence and (_routing(rules), run and run.run_id) != (_routing(before), base.run_id):
        evidence = {}
        caution(
            context,
            f"This changes the fitted {policy_lookup.describe_policy(base)}, and loses its guarantee.",
            "guarantee_lost",
        )
    return save_policy(context, name or base.name, run, rules, evidence, reason, activate)


def _owner(db: Db, policy: Policy) -> Run | None:
    run = next((each for each in runs.list_all(db) if each.run_id == policy.run_id), None)
    if run is None and policy.run_id is not None:
        raise InputError(
            f"The {policy_lookup.describe_policy(policy)} belongs to a head that was removed. Start from another, "
            "with --from."
        )
    return run


def _either(flag: str | None, table: dict[str, Any], key: str, origin: str) -> str | None:
    if not isinstance(own := table.pop(key, None), str | None):
        raise InputError(f"{origin}: {key} is {own!r}, but should be text.")
    return flag or own


def _changed(table: Mapping[str, Any], changes: Mapping[str, Any] | None) -> dict[str, Any]:
    result = dict(table)
    for key, value in (changes or {}).items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            result[key] = _changed(result[key] if isinstance(result.get(key), dict) else {}, value)
        else:
            result[key] = value
    return result


def _routing(rules: Rules) -> dict[str, Any]:
    return _changed(rules.as_table(), {"fallback": None, "costs": None})


def check_policy_name(name: str) -> None:
    check_name("policy", name)
    if name.isdecimal() or name in (run_lookup.LIVE, run_lookup.LATEST):
        raise InputError(f"{name!r} already has a meaning for policies. Choose another name.")


def find_base_policy(
    db: Db, log: logs.Log | None, name: str | None, given: str | int | None
) -> Policy:
    """The version that a new one of this name starts from."""
    if name is not None:
        check_policy_name(name)
    named = [
        p
        for p in policies.read_by_version(db, log.log_id if log else None).values()
        if p.name == name
    ]
    return named[-1] if named and given is None else policy_lookup.find_policy(db, log, given)


def read_option_ids(db: Db, log: logs.Log | None) -> dict[str, list[str]]:
    known = defaultdict(list)
    for option in content.read_options(db, log.log_id) if log else ():
        known[option.question].append(option.option_id)
    return dict(known)


def read_renamings(db: Db, log: logs.Log | None, wanted: str) -> dict[tuple[str, str], str]:
    """For `files.renamed`. A policy is stored with options by id, and shown with them by name."""
    own = (each for each in content.read_options(db, log.log_id if log else 0) if each.former_names)
    return {(o.question, normalise_name(name)): getattr(o, wanted) for o in own for name in o.names}


def add_rule_options(rules: Rules, known: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """A policy that was fitted on labels may name options that the log hasn't met yet."""
    questions, own = [*known, *rules.questions] or [""], sorted(rule_io.collect_option_names(rules))
    return {name: list(dict.fromkeys([*known.get(name, []), *own])) for name in questions}


def save_policy(
    context: Context,
    name: str,
    run: Run | None,
    rules: Rules,
    evidence: Mapping[str, Any],
    reason: str,
    activate: bool,
) -> PolicySummary:
    """A version that can't be activated, though that was asked for, isn't stored either."""
    text = json.dumps(rules.as_table(), sort_keys=True)
    draft = Policy(
        0,
        name,
        run.run_id if run else None,
        text,
        json.dumps(evidence),
        provenance.get_user(),
        reason,
    )
    with begin_write(context) as db:
        log = get_or_create_log(db, resolve_log_name(db, context))
        newest = find_base_policy(db, log, name, None)
        same = all(getattr(newest, k) == getattr(draft, k) for k in ("name", "run_id", "rules"))
        same = same and newest.evidence == draft.evidence
        policy = newest if same else policies.add(db, log.log_id, draft)
        if activate:
            live = policy_lookup.find_acting_run(context, db, log)
            promotion.switch_policy(context, db, log, policy, live, reason)
        found = summarise_policy(db, log, policy)
    if same:
        note(
            context,
            f"That is {policy_lookup.describe_policy(policy)} already, so no new version was made.",
        )
    return found


def activate_policy(context: Context, /, policy: str | int, *, reason: str = "") -> PolicySummary:
    """Make a policy live. A name means its newest version that suits the live head."""
    with begin_read(context) as db:
        log = find_log(db, context)
        live = policy_lookup.find_acting_run(context, db, log)
        found = policy_lookup.find_policy(db, log, policy, live)
    if policy_lookup.is_compatible(found, live):
        channel_validation.check_conditions(context, log, policy_lookup.parse_rules(found), live)
    with begin_write(context) as db:
        promotion.switch_policy(context, db, log, found, live, reason)
        return summarise_policy(db, log, found)
