"""Moving what waits in the inbox into the store."""

from collections.abc import Sequence
from pathlib import Path

from decisiontool_store import inbox, logs, outcome_matching, outcomes
from decisiontool_store.inbox import InboxDecision, InboxOutcome
from decisiontool_store.serving import audit_chain
from decisiontool_store.sql import Db

_ENTRIES_PER_TRANSACTION = 10_000


def flush_inbox(
    db: Db, workspace: Path, through: int, at_once: int = _ENTRIES_PER_TRANSACTION
) -> None:
    """Move in the entries up to number `through`. Killed halfway, it can simply run again."""
    known = {log.log_id for log in logs.list_all(db)}
    while entries := inbox.read_oldest(workspace, at_once):
        db.begin()
        # A log that was removed while `decide` ran takes its last decisions with it.
        for log_id in sorted(known & {log_id for _, log_id, _ in entries}):
            own = [entry for _, owner, entry in entries if owner == log_id]
            audit_chain.append(
                db, log_id, [each for each in own if isinstance(each, InboxDecision)]
            )
            _append_outcomes(db, log_id, [each for each in own if isinstance(each, InboxOutcome)])
        db.commit()
        inbox.discard(workspace, entries[-1][0])
        if entries[-1][0] >= through:
            break


def _append_outcomes(db: Db, log_id: int, reports: Sequence[InboxOutcome]) -> None:
    """Each has its time, so one that is moved in twice is a repeat, and counts once."""
    if reports:
        addresser = outcome_matching.OutcomeMatcher.load(db, log_id, {each.id for each in reports})
        events = [
            addresser.match_or_flag(outcome_matching.convert_inbox_outcome(each))
            for each in reports
        ]
        outcomes.append(db, log_id, events, dated_on_receipt=True)
