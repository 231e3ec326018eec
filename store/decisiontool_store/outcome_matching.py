"""Matching an outcome, as a user wrote it, to a field of its interaction.

One rule serves an outcome that comes late and one that comes early, so both end the same.
"""

from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from datetime import datetime

from decisiontool_store import content, outcomes
from decisiontool_store.content import StoredOption, StoredQuestion
from decisiontool_store.inbox import InboxEntry, InboxOutcome
from decisiontool_store.names import (
    YES_NO,
    OptionMismatchError,
    check_agreement,
    format_names,
    match_name,
    normalise_name,
)
from decisiontool_store.outcomes import OutcomeEvent
from decisiontool_store.sql import Db, stage_columns, transpose_rows


@dataclass
class _LoggedField:
    question: str
    label: str
    asked: StoredQuestion
    action: str | None
    """The one really taken, as far as is known."""


def convert_inbox_outcome(report: InboxOutcome) -> OutcomeEvent:
    told = (report.outcome, report.correction, report.action, datetime.fromisoformat(report.time))
    return OutcomeEvent(report.id, report.question, report.label, *told)


class OutcomeMatcher:
    def __init__(self, options: Collection[StoredOption]) -> None:
        """It knows no interaction until it has read or been told of some. Of the options, it
        needs only those that were renamed, merged or added late."""
        self._options = {(o.question, o.option_id): o for o in options}
        self._named = {(o.question, normalise_name(name)): o for o in options for name in o.names}
        self._fields: dict[str, list[_LoggedField]] = {}

    @classmethod
    def load(cls, db: Db, log_id: int, ids: Collection[str]) -> "OutcomeMatcher":
        """Reads all that it needs about these ids, so it can be used after the transaction."""
        addresser = cls(content.read_options(db, log_id, only_changed=True))
        if not ids:
            return addresser
        with stage_columns(db, {"id": list(ids)}):
            rows = db.execute(
                f"{outcomes.build_resolved_cte('id IN (SELECT id FROM staged)')} "
                "SELECT id, question, label, question_id, action FROM resolved ORDER BY seq",
                {"log": log_id, "cutoff": outcomes.read_latest_arrival(db)},
            ).fetchall()
        asked = content.read_questions(db, {row[3] for row in rows})
        for record_id, question, label, question_id, action in rows:
            field = _LoggedField(question, label, asked[question_id], action)
            addresser._fields.setdefault(record_id, []).append(field)
        return addresser

    def copy_empty(self) -> "OutcomeMatcher":
        """One with the same options, that knows no interaction."""
        other = copy(self)
        other._fields = {}
        return other

    def add_inbox_entries(self, entries: Iterable[InboxEntry]) -> None:
        """Take in what the inbox holds, in its order."""
        for entry in entries:
            if isinstance(entry, InboxOutcome):
                self.match_or_flag(convert_inbox_outcome(entry))
            elif entry.id not in self._fields:
                self._fields[entry.id] = [
                    _LoggedField(f.question, f.label, f.stored_question, f.action)
                    for f in entry.fields
                ]

    def match_all(self, events: Sequence[OutcomeEvent]) -> list[OutcomeEvent | OptionMismatchError]:
        """If any doesn't fit, none will be stored, so the actions that they name are forgotten."""
        before = [(f, f.action) for event in events for f in self._fields.get(event.id, ())]
        found: list[OutcomeEvent | OptionMismatchError] = []
        for event in events:
            try:
                found.append(self.match(event))
            except OptionMismatchError as error:
                found.append(error)
        if any(isinstance(each, OptionMismatchError) for each in found):
            for field, action in before:
                field.action = action
        return found

    def match_or_flag(self, event: OutcomeEvent) -> OutcomeEvent:
        """For one that is too late to refuse. If it doesn't fit, it counts for nothing."""
        try:
            return self.match(event)
        except OptionMismatchError:
            return event._replace(status=outcomes.MISMATCHED)

    def match(self, event: OutcomeEvent) -> OutcomeEvent:
        """With its field and options by id, or as it is if its interaction hasn't arrived."""
        if event.id not in self._fields:
            return event
        field = self._field(event, self._fields[event.id])
        keys = {side: side for side in YES_NO} if field.label else self._keys(field)
        correction, action = (
            None if name is None else self._key(field, name, keys, column)
            for column, name in (("correction", event.correction), ("action", event.action))
        )
        judged = action or field.action
        if judged is None and event.outcome is not None and correction is None:
            raise OptionMismatchError(
                "outcome", "no action was logged, so give the action or the correction"
            )
        own = (self._options.get((field.question, key or "")) for key in (judged, correction))
        first, second = (each and (each.merged_into or each.option_id) for each in own)
        if first is None or first != second or judged == correction:
            check_agreement(event.outcome, judged, correction)
        field.action = judged
        named = event._replace(question=field.question, label=field.label)
        return named._replace(
            correction=correction, action=action, judged=judged, status=outcomes.MATCHED
        )

    def _keys(self, field: _LoggedField) -> dict[str, str]:
        known = ((self._options.get((field.question, key)), key) for key in field.asked.option_ids)
        return {option.name if option else key: key for option, key in known}

    def _key(self, field: _LoggedField, name: str, keys: dict[str, str], column: str) -> str:
        """A former name will do, and so will an option that has come since the row was logged."""
        try:
            return keys[match_name(name, keys, column)]
        except OptionMismatchError:
            if (option := self._named.get((field.question, normalise_name(name)))) is None:
                raise
            if option.merged_into in keys.values() and option.option_id not in keys.values():
                return option.merged_into or name
            offered = (self._options.get((field.question, key)) for key in keys.values())
            later = option.available_from or any(
                each and each.merged_into == option.option_id for each in offered
            )
            if option.option_id in keys.values() or (later and field.asked.kind == "choice"):
                return option.option_id
            raise

    def _field(self, event: OutcomeEvent, fields: list[_LoggedField]) -> _LoggedField:
        questions = list(dict.fromkeys(field.question for field in fields))
        if not event.question and len(questions) > 1:
            raise OptionMismatchError(
                "question", f"it has several questions, so name one: {format_names(questions)}"
            )
        if event.question not in ("", *questions):
            why = f"it has no question {event.question!r}, only {format_names(questions)}"
            raise OptionMismatchError("question", why)
        by_label = {f.label: f for f in fields if f.question == (event.question or questions[0])}
        if "" in by_label:
            return by_label[""]
        every = self._keys(next(iter(by_label.values())))
        labels = {name: key for name, key in every.items() if key in by_label}
        if not event.label:
            why = f"each label has its own outcome, so name one: {format_names(labels)}"
            raise OptionMismatchError("label", why)
        return by_label[self._key(next(iter(by_label.values())), event.label, labels, "label")]


def match_early_outcomes(db: Db, log_id: int) -> None:
    """Match the early outcomes whose interactions have arrived.

    One that would have been refused, had it come late, stays on record and counts for nothing.
    """
    rows = db.execute(
        f"SELECT arrival, {', '.join(OutcomeEvent._fields)} FROM outcomes "
        "WHERE log_id = $1 AND status = $2 "
        "AND id IN (SELECT id FROM interactions WHERE log_id = $1) ORDER BY arrival",
        [log_id, outcomes.EARLY],
    ).fetchall()
    if not rows:
        return
    addresser = OutcomeMatcher.load(db, log_id, {row[1] for row in rows})
    settled = [
        (arrival, *addresser.match_or_flag(OutcomeEvent(*values))) for arrival, *values in rows
    ]
    changed = ("question", "label", "correction", "action", "judged", "status")
    with stage_columns(db, transpose_rows(settled, ("arrival", *OutcomeEvent._fields))):
        db.execute(
            f"UPDATE outcomes SET {', '.join(f'{name} = staged.{name}' for name in changed)} "
            "FROM staged WHERE outcomes.arrival = staged.arrival"
        )
