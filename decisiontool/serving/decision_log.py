"""Turns a request and its decision into the entry that the store keeps."""

import secrets
from dataclasses import dataclass
from functools import cached_property

from decisiontool import provenance
from decisiontool.serving.store import DecisionEntry, Deployment
from decisiontool_runtime.deciding.action_selection import RecordDecision
from decisiontool_runtime.deciding.requests import RequestField
from decisiontool_runtime.parsing import cells
from decisiontool_runtime.schema.api import SHADOW, DecisionRequest, FieldDecision
from decisiontool_runtime.schema.records import Field, Record, encode_json
from decisiontool_store.inbox import InboxDecision, InboxField, Receipt
from decisiontool_store.serving import familiarity
from decisiontool_store.sql import utc_now


@dataclass(frozen=True)
class PreparedRequest:
    """A valid request, with the record that the head reads and the fields that the log stores."""

    request: DecisionRequest
    record: Record
    fields: list[RequestField]
    shadow: bool
    uses_log_options: bool
    """Whether the request named no options, and so was offered the log's."""

    @cached_property
    def digest(self) -> str:
        """A hash that a request shares with its retry, even if the log's options change between."""
        parts: list[tuple[str, ...]] = [(self.fields[0].state,)]
        if self.shadow:
            parts.append((SHADOW,))
        parts += [(f.question, f.label, f.suggestion) for f in self.fields if f.suggestion]
        if not self.uses_log_options:
            parts += [(f.question, f.asked.question_id) for f in self.fields]
        return provenance.hash_rows(parts)


def build_entry(
    prepared: PreparedRequest, decision: RecordDecision, reply: object, deployment: Deployment
) -> DecisionEntry:
    """Build a decision's entry. The reply is kept for retries if the caller chose the id."""
    assert deployment.run is not None
    request = prepared.request
    entry = InboxDecision(
        token=secrets.token_hex(8),
        id=prepared.record.id,
        state=prepared.fields[0].state,
        time=utc_now().isoformat(timespec="microseconds"),
        run_id=deployment.run.run_id,
        weights_sha256=deployment.run.weights_sha256,
        policy_version=deployment.policy.version,
        policy_sha256=deployment.policy.sha256,
        auxiliary=encode_json(familiarity.add_score(decision.auxiliary, decision.familiarity)),
        fields=list(map(_build_field, prepared.fields, prepared.record.fields, decision.fields)),
        group_id=request.group,
        subject=request.subject,
        meta=None if request.meta is None else cells.to_json_text(request.meta),
    )
    return entry, None if request.id is None else Receipt(prepared.digest, reply)


def _build_field(stored: RequestField, field: Field, decision: FieldDecision) -> InboxField:
    asked, shadow = stored.asked, decision.shadow
    return InboxField(
        question=stored.question,
        label=stored.label,
        asked=(asked.kind, asked.instructions, asked.option_ids, asked.descriptions),
        probabilities=decision.probabilities,
        confidence=decision.confidence,
        recommendation=field.keys[decision.top],
        rule=decision.rule,
        threshold=decision.threshold,
        tbd=decision.tbd,
        suggestion=stored.suggestion,
        route=SHADOW if shadow else decision.route,
        action=None if shadow or decision.action is None else field.keys[decision.action],
        propensity=None if shadow else decision.propensity,
        llm=decision.llm and encode_json(decision.llm.as_table(field.keys)),
    )
