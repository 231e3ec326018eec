"""Logging decisions durably. Once the first is logged, nothing here waits for the store's lock."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from decisiontool import provenance
from decisiontool.data import cells
from decisiontool.profiles import Profile
from decisiontool.schema.records import Field, Record
from decisiontool.schema.replies import Taken
from decisiontool.schema.requests import Request
from decisiontool.workflows import heads
from decisiontool.workflows.context import Context, reading, writable_log, writing
from decisiontool_store import inbox, interactions, logs, promotions
from decisiontool_store.connection import DATABASE, transaction
from decisiontool_store.content import StoredQuestion
from decisiontool_store.errors import StoreError
from decisiontool_store.runs import Run
from decisiontool_store.sql import Db, now

_DECISIONS_BETWEEN_DRAINS = 5000


class Slot(NamedTuple):
    """One field of a request, as the store keeps it."""

    id: str
    question: str
    label: str
    asked: StoredQuestion
    state: str


@dataclass(frozen=True)
class Case:
    request: Request
    record: Record
    slots: list[Slot]

    @property
    def digest(self) -> str:
        """Equal for a request and its retry."""
        asked = ((slot.question, slot.asked.question_id) for slot in self.slots)
        return provenance.sha256_of_rows([(self.slots[0].state,), *asked])


class DecisionLog:
    def __init__(self, context: Context, name: str, run: Run | None, start: Profile | None) -> None:
        """Decisions are `run`'s, or else those of the untrained head of the profile `start`."""
        self._context, self._name, self._run, self._start = context, name, run, start
        self._log: logs.Log | None = None
        self._policy: int | None = None
        self._ids: set[str] = set()
        self._last_seq = self._undrained = 0
        self._seen = self._version()
        with reading(context) as db:
            self._catch_up(db)

    def _version(self) -> list[tuple[int, int]]:
        files = sorted(self._context.path.glob(f"{DATABASE}*"))
        with suppress(FileNotFoundError):
            return [(info.st_mtime_ns, info.st_size) for info in (file.stat() for file in files)]
        return []

    def _catch_up(self, db: Db) -> None:
        self._log = self._log or logs.named(db, self._name)
        if self._log is not None:
            self._ids |= interactions.ids(db, self._log.log_id, self._last_seq)
            self._last_seq = interactions.last_seq(db)
            self._policy = self._policy or promotions.policy_version(db, self._log.log_id)

    def refresh(self) -> None:
        """Learn of ids that were imported since, if the store is free to be read at once."""
        if (version := self._version()) != self._seen:
            with suppress(StoreError), transaction(self._context.path, wait=0, drain=False) as db:
                self._catch_up(db)
                self._seen = version

    def is_taken(self, record_id: str) -> bool:
        """Whether the id belongs to anything but a decision whose reply can be given again."""
        if self._log is None or record_id not in self._ids:
            return False
        return not inbox.has_receipt(self._context.path, self._log.log_id, record_id)

    def open(self) -> tuple[logs.Log, Run, int]:
        """The log, head and policy. Made at the first good request, so bad input makes nothing."""
        if self._log is None or self._policy is None:
            with writing(self._context) as db:
                self._log = writable_log(db, self._name)
                self._policy = promotions.ensure_policy(db, self._log.log_id, provenance.user())
        if self._run is None:
            assert self._start is not None
            self._run = heads.start_run(self._context, self._log, self._start)
        return self._log, self._run, self._policy

    def record(
        self, cases: Sequence[Case], taken: Sequence[list[Taken]], replies: Sequence[Any], rule: str
    ) -> list[inbox.Receipt | None]:
        """Log these decisions. A case whose id was decided before gets that receipt instead."""
        log, run, policy = self.open()
        if self._undrained >= _DECISIONS_BETWEEN_DRAINS:
            # Only if the store is free, so that a long stream leaves the next reader no backlog.
            self._undrained = 0
            with suppress(StoreError), transaction(self._context.path, wait=0):
                pass
        entries = [
            (
                _decision(case, fields, run, policy, rule),
                None if case.request.id is None else inbox.Receipt(case.digest, reply),
            )
            for case, fields, reply in zip(cases, taken, replies, strict=True)
        ]
        self._undrained += len(entries)
        return inbox.submit(self._context.path, log.log_id, entries)


def _decision(case: Case, taken: list[Taken], run: Run, policy: int, rule: str) -> inbox.Decision:
    fields = zip(case.slots, case.record.fields, taken, strict=True)
    return inbox.Decision(
        token=secrets.token_hex(8),
        id=case.record.id,
        state=case.slots[0].state,
        time=now().isoformat(timespec="microseconds"),
        run_id=run.run_id,
        weights_sha256=run.weights_sha256,
        policy_version=policy,
        fields=[_decided(slot, field, each, rule) for slot, field, each in fields],
        group_id=case.request.group,
        subject=case.request.subject,
        meta=None if case.request.meta is None else cells.json_of(case.request.meta),
    )


def _decided(slot: Slot, field: Field, taken: Taken, rule: str) -> inbox.DecidedField:
    asked = slot.asked
    return inbox.DecidedField(
        question=slot.question,
        label=slot.label,
        asked=(asked.kind, asked.instructions, asked.option_ids, asked.descriptions),
        probabilities=taken.probabilities,
        confidence=taken.confidence,
        recommendation=field.keys[taken.top],
        rule="overlong" if taken.action is None else rule,
        route=taken.route,
        action=None if taken.action is None else field.keys[taken.action],
        propensity=taken.propensity,
    )
