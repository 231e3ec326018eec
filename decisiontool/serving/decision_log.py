"""Logging decisions durably. Once the first is logged, nothing here waits for the store's lock."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from decisiontool import provenance
from decisiontool.context import Context, begin_read, begin_write, get_or_create_log
from decisiontool.data import cells
from decisiontool.runs import heads
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.schema.api import SHADOW, DecisionRequest, FieldDecision
from decisiontool.schema.records import Field, Record, encode_json
from decisiontool.serving.action_selection import AuxiliaryValues
from decisiontool_store import connection, inbox, logs
from decisiontool_store.connection import transaction
from decisiontool_store.content import StoredQuestion
from decisiontool_store.errors import StoreBusyError, StoreError
from decisiontool_store.serving import policies
from decisiontool_store.serving.id_index import LogIdIndex
from decisiontool_store.serving.policies import Policy
from decisiontool_store.sql import Db, utc_now
from decisiontool_store.tracking.runs import Run


class RequestField(NamedTuple):
    """One field of a request, as the store keeps it."""

    id: str
    question: str
    label: str
    asked: StoredQuestion
    state: str
    suggestion: str | None = None


@dataclass(frozen=True)
class PreparedRequest:
    request: DecisionRequest
    record: Record
    request_fields: list[RequestField]
    shadow: bool = False
    usual_options: bool = False
    """Whether it named none, and was offered the log's."""

    @property
    def digest(self) -> str:
        """Equal for a request and its retry, even if the log's options change in between."""
        asked = [(slot.question, slot.asked.question_id) for slot in self.request_fields]
        parts: list[tuple[str, ...]] = [(self.request_fields[0].state,), *[(SHADOW,)] * self.shadow]
        parts += [(s.question, s.label, s.suggestion) for s in self.request_fields if s.suggestion]
        return provenance.hash_rows([*parts, *([] if self.usual_options else asked)])


class DecisionLog:
    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name = context, name
        self._log: logs.Log | None = None
        self._has_policy = False
        self._ids = LogIdIndex()
        self._seen = connection.get_change_token(self._context.path)
        with begin_read(context) as db:
            self._catch_up(db)

    def _catch_up(self, db: Db) -> None:
        self._log = self._log or logs.find_by_name(db, self._name)
        if self._log is not None:
            self._ids.refresh(db, self._log.log_id)
            self._has_policy = self._has_policy or policies.has_stored(db, self._log.log_id)

    def refresh(self) -> None:
        """Learn of ids that were imported since, if the store is free to be read at once."""
        if (version := connection.get_change_token(self._context.path)) != self._seen:
            with suppress(StoreError), transaction(self._context.path, wait=0, drain=False) as db:
                self._catch_up(db)
                self._seen = version

    def flush(self, least: int) -> None:
        """Drain the inbox if that many entries wait and the store is free, so that a long stream
        leaves the next reader no backlog. Any thread may call it."""
        with suppress(StoreBusyError):
            if inbox.count_entries(self._context.path) >= least:
                with transaction(self._context.path, wait=0):
                    pass

    @property
    def log_id(self) -> int:
        """Once it is open."""
        assert self._log is not None
        return self._log.log_id

    def is_id_taken(self, record_id: str) -> bool:
        """Whether the id belongs to anything but a decision whose reply can be given again."""
        if self._log is None or record_id not in self._ids:
            return False
        return not inbox.has_receipt(self._context.path, self._log.log_id, record_id)

    def open(self, head: HeadRef) -> Run:
        """Make the log, and a run for an untrained head. It waits for the first good request, so
        that bad input makes nothing."""
        if self._log is None or not self._has_policy:
            with begin_write(self._context) as db:
                self._log = get_or_create_log(db, self._name)
                policies.ensure_initial(db, self._log.log_id, provenance.get_user())
            self._has_policy = True
        return heads.ensure_run(self._context, self._log, head)

    def append(
        self,
        cases: Sequence[PreparedRequest],
        taken: Sequence[tuple[list[FieldDecision], AuxiliaryValues]],
        replies: Sequence[Any],
        run: Run,
        policy: Policy,
    ) -> list[inbox.Receipt | None]:
        """Log these decisions. A case whose id was decided before gets that receipt instead."""
        entries = [
            (
                _decision(case, *fields, run, policy),
                None if case.request.id is None else inbox.Receipt(case.digest, reply),
            )
            for case, fields, reply in zip(cases, taken, replies, strict=True)
        ]
        return inbox.append_decisions(self._context.path, self.log_id, entries)


def _decision(
    case: PreparedRequest,
    taken: list[FieldDecision],
    auxiliary: AuxiliaryValues,
    run: Run,
    policy: Policy,
) -> inbox.InboxDecision:
    fields = zip(case.request_fields, case.record.fields, taken, strict=True)
    return inbox.InboxDecision(
        token=secrets.token_hex(8),
        id=case.record.id,
        state=case.request_fields[0].state,
        time=utc_now().isoformat(timespec="microseconds"),
        run_id=run.run_id,
        weights_sha256=run.weights_sha256,
        policy_version=policy.version,
        policy_sha256=policy.sha256,
        auxiliary=encode_json(auxiliary),
        fields=[_decided(slot, field, each) for slot, field, each in fields],
        group_id=case.request.group,
        subject=case.request.subject,
        meta=None if case.request.meta is None else cells.to_json_text(case.request.meta),
    )


def _decided(slot: RequestField, field: Field, taken: FieldDecision) -> inbox.InboxField:
    asked = slot.asked
    return inbox.InboxField(
        question=slot.question,
        label=slot.label,
        asked=(asked.kind, asked.instructions, asked.option_ids, asked.descriptions),
        probabilities=taken.probabilities,
        confidence=taken.confidence,
        recommendation=field.keys[taken.top],
        rule=taken.rule,
        threshold=taken.threshold,
        tbd=taken.tbd,
        suggestion=slot.suggestion,
        route=SHADOW if taken.shadow else taken.route,
        action=None if taken.shadow or taken.action is None else field.keys[taken.action],
        propensity=None if taken.shadow else taken.propensity,
    )
