"""Outcomes that reach a server: checked if that can be done at once, and kept in the inbox."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from decisiontool.errors import InputError
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.serving.live_model import LiveModel
from decisiontool_store import inbox, outcomes
from decisiontool_store.connection import transaction
from decisiontool_store.errors import StoreBusyError
from decisiontool_store.names import OptionMismatchError
from decisiontool_store.outcome_matching import OutcomeMatcher
from decisiontool_store.outcomes import OutcomeEvent

_LOCK_TIMEOUT_SECONDS = 1.0


@dataclass(frozen=True)
class OutcomeIntakeResult:
    accepted: int
    orphans: list[str]
    """Ids that the log doesn't have. Their outcomes are kept, and count if it ever does."""
    unchecked: list[str]
    """Ids that weren't looked up, as the store was busy. Their outcomes count if they fit."""


class OutcomeMismatchError(InputError):
    def __init__(self, problems: Sequence[tuple[int, str, str]]) -> None:
        """Each has an outcome's place among those sent, the key at fault, and why."""
        super().__init__("Nothing was recorded.", [why for _, _, why in problems])
        self.problems = problems


class OutcomeIntake:
    def __init__(self, workspace: Path, log_id: int, acting: LiveModel) -> None:
        self._workspace, self._log_id, self._acting = workspace, log_id, acting
        self._rested_at = 0.0

    def record(
        self, sendings: Sequence[Sequence[OutcomeEvent]]
    ) -> list[OutcomeIntakeResult | OutcomeMismatchError]:
        """Of each sending, all or none. They are on disk when this returns."""
        ids = {event.id for events in sendings for event in events}
        # The inbox first: what is moved in meanwhile is then found in the store.
        waiting = inbox.find_entries(self._workspace, self._log_id, ids)
        older = ids - {entry.id for entry in waiting if isinstance(entry, inbox.InboxDecision)}
        stored = self._from_store(older) if older else None
        addresser = stored or _addresser(self._acting.catalog).copy_empty()
        addresser.add_inbox_entries(waiting)
        results = [_judged(addresser.match_all(each), stored is not None) for each in sendings]
        reports = [
            _report(event)
            for events, result in zip(sendings, results, strict=True)
            if isinstance(result, OutcomeIntakeResult)
            for event in events
        ]
        if reports:
            inbox.append_outcomes(self._workspace, self._log_id, reports)
        return results

    def _from_store(self, ids: Collection[str]) -> OutcomeMatcher | None:
        # The lock isn't a queue, so a stream of lookups with no rests would shut out every command.
        time.sleep(max(0.0, self._rested_at - time.monotonic()))
        try:
            with transaction(self._workspace, wait=_LOCK_TIMEOUT_SECONDS, drain=False) as db:
                began = time.monotonic()
                addresser = OutcomeMatcher.load(db, self._log_id, ids)
        except StoreBusyError:
            return None
        self._rested_at = time.monotonic() + min(time.monotonic() - began, _LOCK_TIMEOUT_SECONDS)
        return addresser


@lru_cache(maxsize=1)
def _addresser(catalogue: OptionCatalog) -> OutcomeMatcher:
    return OutcomeMatcher(catalogue.stored_options)


def _judged(
    found: Sequence[OutcomeEvent | OptionMismatchError], checked: bool
) -> OutcomeIntakeResult | OutcomeMismatchError:
    if problems := [(i, e.field, str(e)) for i, e in enumerate(found) if isinstance(e, Exception)]:
        return OutcomeMismatchError(problems)
    early = (e.id for e in found if isinstance(e, OutcomeEvent) and e.status == outcomes.EARLY)
    unknown = list(dict.fromkeys(early))
    return OutcomeIntakeResult(len(found), unknown if checked else [], [] if checked else unknown)


def _report(event: OutcomeEvent) -> inbox.InboxOutcome:
    assert event.event_time is not None
    told = (event.outcome, event.correction, event.action, event.event_time.isoformat())
    return inbox.InboxOutcome(event.id, event.question, event.label, *told)
