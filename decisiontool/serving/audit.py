"""Explains, verifies and exports the hash-chained audit trail of a log's decisions."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from decisiontool.context import Context
from decisiontool.data import files
from decisiontool.errors import DecisionToolError, InputError
from decisiontool.evaluation.routing_cases import build_stored_option_set
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.routing.cases import Cases
from decisiontool.runs import policy_lookup
from decisiontool.schema.records import Content, Structured
from decisiontool.schema.stored_states import unpack_state
from decisiontool_store import content, logs
from decisiontool_store.content import StoredQuestion
from decisiontool_store.serving import audit_chain, decisions, familiarity, policies
from decisiontool_store.serving.policies import Policy

# The store's lock is released between pages, so that a long chain blocks no other command.
_LINKS_PER_PAGE = 10_000


@dataclass(frozen=True)
class FieldExplanation:
    """The audit record of one field of a decision. Options have their current names."""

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
    """The action that was really taken, which is the one that the outcome judges."""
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
    familiarity: float | None = None
    """How like the head's training states the state is, from 0 to 1, if the head could say."""


@dataclass(frozen=True)
class AuditVerifyResult:
    log: str
    passed: bool
    records: int
    """The number of records that were found intact."""
    chain_head: str
    """The last intact record, as LINK:HASH. Keep it elsewhere, and pass it back as `expect`."""
    link: int | None = None
    """The number of the first record that is altered or missing."""
    id: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class AuditChainExport:
    log: str
    records: int
    chain_head: str


def show_decision(context: Context, id: str) -> DecisionExplanation:
    """Explain why a case was decided as it was."""
    with context.open_log() as (db, log):
        if not (outcomes := decisions.read_outcomes(db, log.log_id, id)):
            raise InputError(
                f"The log {log.name!r} has no decision {id!r}. Only `decide` and `serve` make "
                "audit records, so imported and simulated rows have none."
            )
        links = decisions.read_links(db, log.log_id, outcomes[0].link - 1, outcomes[-1].link)
        questions = content.read_questions(db, {link["question_id"] for link in links})
        first, by_number = links[0], {link["link"]: link for link in links}
        policy = policies.read_by_version(db, log.log_id).get(first["policy_version"])
        head = policy_lookup.get_head_name(db, first["run_id"])
        catalog = OptionCatalog.load(db, log.log_id)
    try:
        state, structured = unpack_state(outcomes[0].state or "null")
        auxiliary = json.loads(first["auxiliary"])
        return DecisionExplanation(
            id=first["id"],
            log=log.name,
            decided_at=first["decided_at"] + "Z",
            state=state,
            state_digest=first["state_digest"],
            head=head,
            run_id=first["run_id"],
            weights_sha256=first["weights_sha256"],
            policy=first["policy_version"],
            policy_name=policy.name if policy else None,
            auxiliary=familiarity.remove_score(auxiliary),
            fields=[_explain(by_number[o.link], o, questions, policy, catalog) for o in outcomes],
            structured=structured,
            familiarity=familiarity.get_score(auxiliary),
        )
    except (ValueError, LookupError) as error:
        raise DecisionToolError(f"The record of {id!r} is damaged. Run `audit verify`.") from error


def _explain(
    link: Mapping[str, Any],
    outcome: decisions.DecisionOutcome,
    questions: Mapping[str, StoredQuestion],
    policy: Policy | None,
    catalog: OptionCatalog,
) -> FieldExplanation:
    question, probabilities = link["question"], link["probabilities"]
    offered = build_stored_option_set(question, link["label"], questions[link["question_id"]])
    case = Cases.from_padded([offered], np.array([probabilities]), np.zeros(1), np.zeros(1))
    rules = policy and policy_lookup.parse_rules(policy).for_question(offered.question)
    name = partial(catalog.get_name, question)
    return FieldExplanation(
        link=link["link"],
        hash=link["hash"],
        intact=audit_chain.hash_link(link) == link["hash"],
        question=question,
        label=name(link["label"]),
        answer=name(offered.options[case.top[0]]),
        probabilities=dict(zip(map(name, offered.options), probabilities, strict=True)),
        confidence=link["confidence"],
        margin=float(case.margin[0]),
        entropy=float(case.entropy[0]),
        tbd=link["tbd"],
        threshold=link["threshold"],
        rule=link["rule"],
        route=link["route"],
        action=link["action"] and name(link["action"]),
        propensity=link["propensity"],
        limits=rules.model_dump(exclude={"questions", "costs"}) if rules else {},
        taken=outcome.taken and name(outcome.taken),
        outcome=outcome.outcome,
        correction=outcome.correction and name(outcome.correction),
        suggestion=link["suggestion"] and name(link["suggestion"]),
    )


def _read_chain(
    context: Context, log: logs.Log, last: int
) -> Iterator[tuple[dict[str, Any], StoredQuestion | None]]:
    """Yield the records up to number `last`, each with its question if the store still has it."""
    for after in range(0, last, _LINKS_PER_PAGE):
        with context.begin_read(flush=False) as db:
            page = decisions.read_links(db, log.log_id, after, min(after + _LINKS_PER_PAGE, last))
            questions = content.read_questions(db, {link["question_id"] for link in page})
        if not page:
            return
        yield from ((link, questions.get(link["question_id"])) for link in page)


def verify_audit(context: Context, expect: str | None) -> AuditVerifyResult:
    """Check the audit chain, and each record's policy, question, state and logged action."""
    anchor = re.fullmatch(r"(?:(\d{1,18}):)?([0-9a-f]{64})", (expect or "").strip().lower())
    if expect is not None and anchor is None:
        raise InputError(f"--expect takes a chain head from `audit verify`, not {expect!r}.")
    with context.open_log() as (db, log):
        last = audit_chain.read_last_link(db, log.log_id)[0]
        versions = policies.read_by_version(db, log.log_id)
        unaudited_id = decisions.find_first_unaudited(db, log.log_id)
    digests = {version: policy.sha256 for version, policy in versions.items()}
    number, previous = 0, audit_chain.GENESIS_HASH
    # The expected chain head must turn up in the chain, at its own number if it names one.
    expected_hash, expected_link = (anchor[2], int(anchor[1] or 0)) if anchor else (previous, 0)
    anchored = expected_hash == previous and not expected_link

    def fail(problem: str, record_id: str | None, link: int | None = None) -> AuditVerifyResult:
        head, link = f"{number}:{previous}", link or number + 1
        return AuditVerifyResult(log.name, False, number, head, link, record_id, problem)

    for link, question in _read_chain(context, log, last):
        if link["link"] > number + 1:
            return fail("is missing", unaudited_id)
        if problem := _find_problem(link, number, previous, question, digests):
            return fail(problem, link["id"])
        anchored = anchored or link["hash"] == expected_hash
        if link["link"] == expected_link and not anchored:
            return fail("isn't the expected one: it or an earlier one was rewritten", link["id"])
        number, previous = link["link"], link["hash"]
    if number < max(last, expected_link) or unaudited_id is not None:
        return fail("is missing", unaudited_id)
    if not anchored:
        return fail("or an earlier one was rewritten or removed: none has that hash", None, number)
    return AuditVerifyResult(log.name, True, number, f"{number}:{previous}")


def _find_problem(
    link: Mapping[str, Any],
    number: int,
    previous: str,
    question: StoredQuestion | None,
    digests: Mapping[int, str],
) -> str | None:
    """Return what is wrong with a record, given the number and the hash of the one before it."""
    if link["link"] <= number:
        return "is preceded by a repeated record"
    if audit_chain.hash_link(link) != link["hash"]:
        return "was altered"
    if link["previous_hash"] != previous:
        return "doesn't follow the one before it: one of the two was rewritten"
    if link["policy_sha256"] not in (None, digests.get(link["policy_version"], "")):
        return f"was decided under policy {link['policy_version']}, which was altered"
    if question is None or question.question_id != link["question_id"]:
        return "has a question that was altered"
    if not link["state_agrees"]:
        return "has a state that was altered"
    return None if link["log_agrees"] else "disagrees with its row in the log"


def export_audit(context: Context, path: str | Path, format: str | None) -> AuditChainExport:
    """Write every audit record with its hash and its options. No state is written."""
    writer = files.find_writer(path, format)
    with context.open_log() as (db, log):
        last, head = audit_chain.read_last_link(db, log.log_id)
    columns, written = (*audit_chain.HASHED_COLUMNS, "hash", "options", "suggestion"), 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal written
        for link, question in _read_chain(context, log, last):
            offered = question and build_stored_option_set(
                link["question"], link["label"], question
            )
            link["options"] = offered and list(offered.options)
            written += 1
            # A record without a suggestion has exactly the values that its hash covers.
            yield {name: link[name] for name in columns if name != "suggestion" or link[name]}

    files.write_rows(path, writer, columns, rows())
    return AuditChainExport(log.name, written, f"{last}:{head}")
