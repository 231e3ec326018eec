"""`policy set`, `activate`, `list` and `show`: a log's numbered, immutable policies."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from decisiontool import profiles, provenance
from decisiontool.errors import InputError
from decisiontool.policy import files
from decisiontool.policy.rules import Rules
from decisiontool.workflows import channels, heads, naming, promote, standing
from decisiontool.workflows.context import (
    Context,
    caution,
    check_name,
    find_log,
    log_to_write,
    note,
    reading,
    writable_log,
    writing,
)
from decisiontool_store import content, logs, policies, promotions, runs
from decisiontool_store.names import fold
from decisiontool_store.policies import Policy
from decisiontool_store.runs import Run
from decisiontool_store.sql import Db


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
class Switch:
    number: int
    head: str
    policy: int
    rollback: bool
    author: str
    reason: str
    created_at: datetime | None


@dataclass(frozen=True)
class Policies:
    log: str
    policies: list[PolicySummary]
    switches: list[Switch]
    """Every change of the live head or policy, oldest first."""


def list_policies(context: Context, /) -> Policies:
    """List every policy version, and the history of which one was live."""
    with reading(context, drain=False) as db:
        log = find_log(db, context)
        switches = [
            Switch(
                each.number,
                standing.head_name(db, each.run_id),
                each.policy_version,
                each.restores is not None,
                each.author,
                each.reason,
                _utc(each.created_at),
            )
            for each in promotions.history(db, log.log_id)
        ]
        found = [summary(db, log, each) for each in policies.every(db, log.log_id).values()]
    return Policies(log.name, found, switches)


def show_policy(context: Context, /, policy: str | int | None = None) -> PolicySummary:
    """Return a policy by version number, by name, as `latest`, or by default as `live`."""
    with reading(context, drain=False) as db:
        log = find_log(db, context)
        return summary(db, log, standing.find(db, log, policy))


def summary(db: Db, log: logs.Log, policy: Policy) -> PolicySummary:
    rules = files.renamed(standing.rules_of(policy), renamings(db, log, "name"))
    evidence = json.loads(policy.evidence)
    head, made = policy.run_id and standing.head_name(db, policy.run_id), _utc(policy.created_at)
    by = f", by {policy.author} on {made:%Y-%m-%d at %H:%M} UTC" if made else ""
    remarks = [f"Version {policy.version} in the log {log.name}{by}.", policy.reason]
    if evidence:
        remarks += [f"Fitted on {evidence['data']}. Guarantee: {evidence['guarantee']}."]
        remarks += evidence["reasons"]
    weights = (r.weights_sha256[:16] for r in runs.every(db) if r.run_id == policy.run_id)
    about = {"name": policy.name, "head": head, "weights": next(weights, None)}
    return PolicySummary(
        policy=policy.version,
        name=policy.name,
        head=head,
        live=policy.version == promotions.standing(db, log.log_id)[-1].policy_version,
        threshold=rules.threshold,
        guarantee=evidence.get("guarantee"),
        rules=rules.as_table(),
        evidence=evidence,
        author=policy.author,
        reason=policy.reason,
        created_at=made,
        sha256=policy.sha256,
        toml=files.as_toml(about, rules, list(filter(None, remarks))),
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
    with reading(context) as db:
        log = logs.named(db, log_to_write(db, context))
        base, known = base_for(db, log, name, from_policy), known_options(db, log)
        to_names, to_ids = (renamings(db, log, key) for key in ("name", "option_id"))
        run = naming.find(db, log, head) if head else None
        if head is None and path is None:
            run = _owner(db, base)
    before = standing.rules_of(base)
    table = files.renamed(before, to_names).as_table() if path is None else table
    rules = files.renamed(files.rules_of(_changed(table, changes), origin), to_ids)
    rules = files.respelled(rules, with_names_of(before, known), origin)
    if run is None and head and log is not None:
        run = heads.start_run(context, log, heads.log_profile(context, log, None, {}))
    if weights and not (run and run.weights_sha256.startswith(weights)):
        raise InputError(
            f"{origin} was made for other weights than {head or 'any head'} has here, so its "
            "thresholds don't apply. Run `policy fit`, or insist with --head."
        )
    if run is None and rules.conditions:
        run = standing.live_run(context, log)
    channels.vet(context, log, rules, run)
    evidence = json.loads(base.evidence)
    if evidence and (_routing(rules), run and run.run_id) != (_routing(before), base.run_id):
        evidence = {}
        caution(
            context, f"This changes the fitted {standing.title(base)}, and loses its guarantee."
        )
    return store(context, name or base.name, run, rules, evidence, reason, activate)


def _owner(db: Db, policy: Policy) -> Run | None:
    run = next((each for each in runs.every(db) if each.run_id == policy.run_id), None)
    if run is None and policy.run_id is not None:
        raise InputError(
            f"The {standing.title(policy)} belongs to a head that was removed. Start from another, "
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
    if name.isdecimal() or name in (naming.LIVE, naming.LATEST):
        raise InputError(f"{name!r} already has a meaning for policies. Choose another name.")


def base_for(db: Db, log: logs.Log | None, name: str | None, given: str | int | None) -> Policy:
    """The version that a new one of this name starts from."""
    if name is not None:
        check_policy_name(name)
    named = [p for p in policies.every(db, log.log_id if log else None).values() if p.name == name]
    return named[-1] if named and given is None else standing.find(db, log, given)


def known_options(db: Db, log: logs.Log | None) -> dict[str, list[str]]:
    known = defaultdict(list)
    for option in content.options(db, log.log_id) if log else ():
        known[option.question].append(option.option_id)
    return dict(known)


def renamings(db: Db, log: logs.Log | None, wanted: str) -> dict[tuple[str, str], str]:
    """For `files.renamed`. A policy is stored with options by id, and shown with them by name."""
    own = (each for each in content.options(db, log.log_id if log else 0) if each.former_names)
    return {(o.question, fold(name)): getattr(o, wanted) for o in own for name in o.names}


def with_names_of(rules: Rules, known: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """A policy that was fitted on labels may name options that the log hasn't met yet."""
    questions, own = [*known, *rules.questions] or [""], sorted(files.named_in(rules))
    return {name: list(dict.fromkeys([*known.get(name, []), *own])) for name in questions}


def store(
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
        0, name, run.run_id if run else None, text, json.dumps(evidence), provenance.user(), reason
    )
    with reading(context) as db:
        log = logs.named(db, log_to_write(db, context))
    live = standing.live_run(context, log)
    with writing(context) as db:
        log = writable_log(db, log_to_write(db, context))
        newest = base_for(db, log, name, None)
        same = all(getattr(newest, k) == getattr(draft, k) for k in ("name", "run_id", "rules"))
        same = same and newest.evidence == draft.evidence
        policy = newest if same else policies.add(db, log.log_id, draft)
        if activate:
            promote.switch_policy(context, db, log, policy, live, reason)
        found = summary(db, log, policy)
    if same:
        note(context, f"That is {standing.title(policy)} already, so no new version was made.")
    return found


def activate_policy(context: Context, /, policy: str | int, *, reason: str = "") -> PolicySummary:
    """Make a policy live. A name means its newest version that suits the live head."""
    with reading(context) as db:
        log = find_log(db, context)
    live = standing.live_run(context, log)
    with reading(context) as db:
        found = standing.find(db, log, policy, live)
    if standing.suits(found, live):
        channels.vet(context, log, standing.rules_of(found), live)
    with writing(context) as db:
        promote.switch_policy(context, db, log, found, live, reason)
        return summary(db, log, found)
