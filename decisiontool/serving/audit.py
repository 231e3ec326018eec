"""`audit show`, `verify` and `export`: the hash-chained record of a log's decisions."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from decisiontool.context import Context, begin_read, find_log
from decisiontool.data import files
from decisiontool.errors import DecisionToolError, InputError
from decisiontool.evaluation import routing_cases
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.routing.cases import Cases
from decisiontool.runs import policy_lookup
from decisiontool.schema.records import Content, Structured
from decisiontool.schema.stored_states import unpack_state
from decisiontool_store import content, logs
from decisiontool_store.content import StoredQuestion
from decisiontool_store.serving import audit_chain, decisions, policies
from decisiontool_store.serving.policies import Policy

# The store is let go between pages, so that a long chain holds up nobody.
_LINKS_PER_PAGE = 10_000


@dataclass(frozen=True)
class FieldExplanation:
    """One decided field."""

    link: int
    hash: str
    intact: bool
    """Whether this record still matches its hash. `verify_audit` checks the whole chain."""
    question: str
    label: str
    answer: str
    """The top option."""
    probabilities: dict[str, float]
    confidence: float
    margin: float
    entropy: float
    tbd: float | None
    threshold: float | None
    rule: str
    route: str
    action: str | None
    propensity: float | None
    limits: dict[str, Any]
    """The policy's rules for this question."""
    taken: str | None
    """What was really done. The outcome is about this."""
    outcome: bool | None
    correction: str | None
    suggestion: str | None = None
    """The option that a person or another system picked."""


@dataclass(frozen=True)
class DecisionExplanation:
    id: str
    log: str
    decided_at: str
    state: Content | None
    state_digest: str
    head: str
    run_id: str
    weights_sha256: str
    policy: int
    policy_name: str | None
    auxiliary: dict[str, dict[str, float]]
    fields: list[FieldExplanation]
    structured: Structured = field(default_factory=dict)
    """The request's `fields`. They are erased with the state."""


@dataclass(frozen=True)
class AuditVerifyResult:
    log: str
    passed: bool
    records: int
    """Those that were found intact."""
    chain_head: str
    """LINK:HASH of the last of them. Keep it elsewhere, and give it back as `expect`."""
    link: int | None = None
    """The first that is altered or missing."""
    id: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class AuditChainExport:
    log: str
    records: int
    chain_head: str


def show_decision(context: Context, /, id: str) -> DecisionExplanation:
    """Explain why a case was decided as it was."""
    with begin_read(context) as db:
        log = find_log(db, context)
        if not (known := decisions.read_outcomes(db, log.log_id, id)):
            raise InputError(
                f"The log {log.name} has no decision {id!r}. Only `decide` makes audit records; "
                "imported and simulated rows have none."
            )
    with begin_read(context, drain=False) as db:
        links = decisions.read_links(db, log.log_id, known[0].link - 1, known[-1].link)
        asked = content.read_questions(db, {link["question_id"] for link in links})
        first = links[0]
        policy = policies.read_by_version(db, log.log_id).get(first["policy_version"])
        head = policy_lookup.get_head_name(db, first["run_id"])
        catalogue = OptionCatalog.load(db, log.log_id)
    try:
        found = _decision(log, known, links, asked, policy, head)
        return replace(found, fields=[_by_name(each, catalogue) for each in found.fields])
    except (ValueError, LookupError) as error:
        raise DecisionToolError(f"The record of {id!r} is damaged. Run `audit verify`.") from error


def _by_name(field: FieldExplanation, catalogue: OptionCatalog) -> FieldExplanation:
    """With options under today's names."""
    name = partial(catalogue.get_name, field.question)
    keys = ("label", "answer", "action", "taken", "correction", "suggestion")
    named: dict[str, Any] = {key: (own := getattr(field, key)) and name(own) for key in keys}
    return replace(
        field, **named, probabilities={name(k): p for k, p in field.probabilities.items()}
    )


def _decision(
    log: logs.Log,
    known: list[decisions.DecisionOutcome],
    links: list[dict[str, Any]],
    asked: Mapping[str, StoredQuestion],
    policy: Policy | None,
    head: str,
) -> DecisionExplanation:
    first, by_link = links[0], {link["link"]: link for link in links}
    state, structured = unpack_state(known[0].state or "null")
    return DecisionExplanation(
        *(first["id"], log.name, first["decided_at"] + "Z", state),
        *(first["state_digest"], head, first["run_id"], first["weights_sha256"]),
        *(first["policy_version"], policy.name if policy else None, json.loads(first["auxiliary"])),
        fields=[_explained(by_link[each.link], each, asked, policy) for each in known],
        structured=structured,
    )


def _explained(
    link: Mapping[str, Any],
    known: decisions.DecisionOutcome,
    asked: Mapping[str, StoredQuestion],
    policy: Policy | None,
) -> FieldExplanation:
    menu = routing_cases.build_stored_option_set(
        link["question"], link["label"], asked[link["question_id"]]
    )
    case = Cases.from_padded([menu], np.array([link["probabilities"]]), np.zeros(1), np.zeros(1))
    limits = policy and policy_lookup.parse_rules(policy).for_question(menu.question)
    shared = ("link", "hash", "question", "label", "confidence", "tbd", "threshold", "rule")
    return FieldExplanation(
        **{key: link[key] for key in (*shared, "route", "action", "propensity", "suggestion")},
        intact=audit_chain.hash_link(link) == link["hash"],
        answer=menu.options[case.top[0]],
        probabilities=dict(zip(menu.options, link["probabilities"], strict=True)),
        margin=float(case.margin[0]),
        entropy=float(case.entropy[0]),
        limits=limits.model_dump(exclude={"questions", "costs"}) if limits else {},
        taken=known.taken,
        outcome=known.outcome,
        correction=known.correction,
    )


def _links(
    context: Context, log: logs.Log, last: int
) -> Iterator[tuple[dict[str, Any], StoredQuestion | None]]:
    after = 0
    while after < last:
        with begin_read(context, drain=False) as db:
            page = decisions.read_links(db, log.log_id, after, min(after + _LINKS_PER_PAGE, last))
            asked = content.read_questions(db, {link["question_id"] for link in page})
        yield from ((link, asked.get(link["question_id"])) for link in page)
        after = after + _LINKS_PER_PAGE if page else last


def verify_audit(context: Context, /, *, expect: str | None = None) -> AuditVerifyResult:
    """Check the audit chain, and each record's policy, question, state and logged action."""
    anchor = re.fullmatch(r"(?:(\d{1,18}):)?([0-9a-f]{64})", (expect or "").strip().lower())
    if expect is not None and anchor is None:
        raise InputError(
            f"--expect takes a chain head as `audit verify` prints it, not {expect!r}."
        )
    with begin_read(context) as db:
        log = find_log(db, context)
        last = audit_chain.read_last_link(db, log.log_id)[0]
        versions = policies.read_by_version(db, log.log_id)
        unrecorded = decisions.find_first_unaudited(db, log.log_id)
    digests = {version: policy.sha256 for version, policy in versions.items()}
    number, previous = 0, audit_chain.GENESIS_HASH
    wanted, place = (anchor[2], int(anchor[1] or 0)) if anchor else (audit_chain.GENESIS_HASH, 0)
    anchored = wanted == previous and not place

    def failure(problem: str, record_id: str | None, link: int | None = None) -> AuditVerifyResult:
        head = f"{number}:{previous}"
        return AuditVerifyResult(
            log.name, False, number, head, link or number + 1, record_id, problem
        )

    for link, asked in _links(context, log, last):
        if link["link"] > number + 1:
            return failure("is missing", unrecorded)
        if problem := _fault(link, number, previous, asked, digests):
            return failure(problem, link["id"])
        anchored = anchored or link["hash"] == wanted
        if link["link"] == place and not anchored:
            return failure("isn't the expected one: it or an earlier one was rewritten", link["id"])
        number, previous = link["link"], link["hash"]
    if number < max(last, place) or unrecorded is not None:
        return failure("is missing", unrecorded)
    if not anchored:
        return failure(
            "or one before it was rewritten or removed: none has that hash", None, number
        )
    return AuditVerifyResult(log.name, True, number, f"{number}:{previous}")


def _fault(
    link: Mapping[str, Any],
    number: int,
    previous: str,
    asked: StoredQuestion | None,
    digests: Mapping[int, str],
) -> str | None:
    if link["link"] <= number:
        return "is preceded by a repeated record"
    if audit_chain.hash_link(link) != link["hash"]:
        return "was altered"
    if link["previous_hash"] != previous:
        return "doesn't follow the one before it: one of the two was rewritten"
    if link["policy_sha256"] not in (None, digests.get(link["policy_version"], "")):
        return f"was decided under policy {link['policy_version']}, which was altered"
    if asked is None or asked.question_id != link["question_id"]:
        return "has a question that was altered"
    if not link["state_agrees"]:
        return "has a state that was altered"
    return None if link["log_agrees"] else "disagrees with its row in the log"


def export_audit(
    context: Context, /, path: str | Path = "-", *, format: str | None = None
) -> AuditChainExport:
    """Write every audit record with its hash and its options. No state is written."""
    writer = files.find_writer(path, format)
    with begin_read(context) as db:
        log = find_log(db, context)
        last, head = audit_chain.read_last_link(db, log.log_id)
    columns, written = (*audit_chain.HASHED_COLUMNS, "hash", "options", "suggestion"), 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal written
        for link, asked in _links(context, log, last):
            menu = asked and routing_cases.build_stored_option_set(
                link["question"], link["label"], asked
            )
            link["options"], written = menu and list(menu.options), written + 1
            # A record without a suggestion has exactly the values that its hash covers.
            yield {name: link[name] for name in columns if name != "suggestion" or link[name]}

    files.write_rows(path, writer, columns, rows())
    return AuditChainExport(log.name, written, f"{last}:{head}")
