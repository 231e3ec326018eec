"""Logging decisions durably. Once the first is logged, nothing here waits for the store's lock."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from decisiontool import provenance
from decisiontool.data import cells
from decisiontool.profiles import Profile
from decisiontool.schema.records import Field, Record, encoded
from decisiontool.schema.replies import SHADOW, Taken
from decisiontool.schema.requests import Request
from decisiontool.workflows import heads
from decisiontool.workflows.context import Context, reading, writable_log, writing
from decisiontool.workflows.taking import Auxiliary
from decisiontool_store import connection, inbox, logs, policies
from decisiontool_store.connection import transaction
from decisiontool_store.content import StoredQuestion
from decisiontool_store.errors import BusyError, StoreError
from decisiontool_store.known_ids import KnownIds
from decisiontool_store.policies import Policy
from decisiontool_store.runs import Run
from decisiontool_store.sql import Db, now


class Slot(NamedTuple):
    """One field of a request, as the store keeps it."""

    id: str
    question: str
    label: str
    asked: StoredQuestion
    state: str
    suggestion: str | None = None


@dataclass(frozen=True)
class Case:
    request: Request
    record: Record
    slots: list[Slot]
    shadow: bool = False
    usual_options: bool = False
    """Whether it named none, and was offered the log's."""

    @property
    def digest(self) -> str:
        """Equal for a request and its retry, even if the log's options change in between."""
        asked = [(slot.question, slot.asked.question_id) for slot in self.slots]
        parts: list[tuple[str, ...]] = [(self.slots[0].state,), *[(SHADOW,)] * self.shadow]
        parts += [(s.question, s.label, s.suggestion) for s in self.slots if s.suggestion]
        return provenance.sha256_of_rows([*parts, *([] if self.usual_options else asked)])


class DecisionLog:
    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name = context, name
        self._log: logs.Log | None = None
        self._has_policy = False
        self._ids = KnownIds()
        self._seen = connection.version(self._context.path)
        with reading(context) as db:
            self._catch_up(db)

    def _catch_up(self, db: Db) -> None:
        self._log = self._log or logs.named(db, self._name)
        if self._log is not None:
            self._ids.catch_up(db, self._log.log_id)
            self._has_policy = self._has_policy or policies.any_stored(db, self._log.log_id)

    def refresh(self) -> None:
        """Learn of ids that were imported since, if the store is free to be read at once."""
        if (version := connection.version(self._context.path)) != self._seen:
            with suppress(StoreError), transaction(self._context.path, wait=0, drain=False) as db:
                self._catch_up(db)
                self._seen = version

    def move_in(self, least: int) -> None:
        """Drain the inbox if that many entries wait and the store is free, so that a long stream
        leaves the next reader no backlog. Any thread may call it."""
        with suppress(BusyError):
            if inbox.backlog(self._context.path) >= least:
                with transaction(self._context.path, wait=0):
                    pass

    @property
    def log_id(self) -> int:
        """Once it is open."""
        assert self._log is not None
        return self._log.log_id

    def is_taken(self, record_id: str) -> bool:
        """Whether the id belongs to anything but a decision whose reply can be given again."""
        if self._log is None or record_id not in self._ids:
            return False
        return not inbox.has_receipt(self._context.path, self._log.log_id, record_id)

    def open(self, run: Run | None, start: Profile | None) -> Run:
        """Make the log, and a run for an untrained head. It waits for the first good request, so
        that bad input makes nothing."""
        if self._log is None or not self._has_policy:
            with writing(self._context) as db:
                self._log = writable_log(db, self._name)
                policies.ensure_first(db, self._log.log_id, provenance.user())
            self._has_policy = True
        if run is None:
            assert start is not None
            run = heads.start_run(self._context, self._log, start)
        return run

    def record(
        self,
        cases: Sequence[Case],
        taken: Sequence[tuple[list[Taken], Auxiliary]],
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
        return inbox.submit(self._context.path, self.log_id, entries)


def _decision(
    case: Case, taken: list[Taken], auxiliary: Auxiliary, run: Run, policy: Policy
) -> inbox.Decision:
    fields = zip(case.slots, case.record.fields, taken, strict=True)
    return inbox.Decision(
        token=secrets.token_hex(8),
        id=case.record.id,
        state=case.slots[0].state,
        time=now().isoformat(timespec="microseconds"),
        run_id=run.run_id,
        weights_sha256=run.weights_sha256,
        policy_version=policy.version,
        policy_sha256=policy.sha256,
        auxiliary=encoded(auxiliary),
        fields=[_decided(slot, field, each) for slot, field, each in fields],
        group_id=case.request.group,
        subject=case.request.subject,
        meta=None if case.request.meta is None else cells.json_of(case.request.meta),
    )


def _decided(slot: Slot, field: Field, taken: Taken) -> inbox.DecidedField:
    asked = slot.asked
    return inbox.DecidedField(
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
