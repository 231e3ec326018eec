"""`options add`, `rename`, `merge`, `retire` and `list`."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from decisiontool.context import (
    Context,
    begin_read,
    begin_write,
    caution,
    find_log,
    get_or_create_log,
    resolve_log_name,
)
from decisiontool.data import cells, datetimes
from decisiontool.errors import InputError, build_unknown_error, join_names
from decisiontool.logs.filters import TimeBound
from decisiontool.routing.router import is_known_option
from decisiontool.runs import policy_lookup
from decisiontool.schema.records import DEFAULT_QUESTION, Content, encode_json
from decisiontool_store import content, counts, logs, options
from decisiontool_store.content import StoredOption
from decisiontool_store.names import normalise_name
from decisiontool_store.row_filters import WHOLE_LOG
from decisiontool_store.serving import promotions
from decisiontool_store.sql import Db, utc_now


@dataclass(frozen=True)
class OptionSummary:
    question: str
    id: str
    """The name that it was first seen under. Audit records and heads know it by this."""
    name: str
    description: Content | None
    status: Literal["active", "retired", "merged"]
    merged_into: str | None
    former_names: list[str]
    available_from: datetime | None
    retired_at: datetime | None
    confirmed: int
    """The rows on which it is known to have been right."""
    defers: bool
    """Whether the live policy defers it as new."""


@dataclass(frozen=True)
class OptionChange:
    log: str
    changed: bool
    """False if it was so already."""
    option: OptionSummary


def list_options(context: Context, /, *, question: str | None = None) -> list[OptionSummary]:
    """List the options of the log's choices, and the labels of its independent questions."""
    with begin_read(context) as db:
        log = find_log(db, context)
        found = _summaries(db, log, _changeable(db, log))
    if question is not None and question not in (known := {each.question for each in found}):
        raise build_unknown_error("question", question, sorted(known))
    return [each for each in found if question in (None, each.question)]


def _changeable(db: Db, log: logs.Log) -> list[StoredOption]:
    """A noul's yes and no, and a score's levels, are fixed."""
    kinds = options.read_question_kinds(db, log.log_id).items()
    fixed = {name for name, own in kinds if not own & {"choice", "independent"}}
    return [each for each in content.read_options(db, log.log_id) if each.question not in fixed]


def _summaries(db: Db, log: logs.Log, every: list[StoredOption]) -> list[OptionSummary]:
    confirmed = options.count_confirmations(db, log.log_id, WHOLE_LOG)
    rules = policy_lookup.parse_rules(promotions.get_live_policy(db, log.log_id))
    names = {(each.question, each.option_id): each.name for each in every}
    return [
        OptionSummary(
            *(o.question, o.option_id, o.name, json.loads(o.description or "null")),
            status="merged" if o.merged_into else "retired" if o.retired_at else "active",
            merged_into=names.get((o.question, o.merged_into or "")),
            former_names=list(o.former_names),
            available_from=o.available_from and o.available_from.replace(tzinfo=UTC),
            retired_at=o.retired_at and o.retired_at.replace(tzinfo=UTC),
            confirmed=confirmed.get((o.question, o.option_id), 0),
            defers=not (
                o.is_gone or is_known_option(rules.for_question(o.question), (o.option_id,))
            ),
        )
        for o in sorted(
            every, key=lambda each: (each.question, each.is_gone, normalise_name(each.name))
        )
    ]


class _OptionEditor:
    """One question's options, in a transaction."""

    def __init__(self, context: Context, db: Db, log: logs.Log, question: str | None) -> None:
        self._context, self.db, self.log = context, db, log
        every = _changeable(db, log)
        questions = sorted({each.question for each in every})
        if question is None and len(questions) > 1 and DEFAULT_QUESTION not in questions:
            raise InputError(f"Name a question with --question: {join_names(questions)}.")
        self.question = question or (questions[0] if len(questions) == 1 else DEFAULT_QUESTION)
        if self.question not in questions and self.question in options.read_question_kinds(
            db, log.log_id
        ):
            raise InputError(f"{self.question} is a noul or a score, whose options can't change.")
        if questions and self.question not in questions and counts.count_rows(db, log.log_id):
            raise build_unknown_error("question", self.question, questions)
        self.own = [each for each in every if each.question == self.question]

    def named(self, name: str) -> StoredOption | None:
        alike = [
            each for each in self.own if normalise_name(name) in map(normalise_name, each.names)
        ]
        return next((each for each in alike if each.name == name), alike[0] if alike else None)

    def find(self, name: str) -> StoredOption:
        if (found := self.named(name)) is None:
            raise build_unknown_error("option", name, [each.name for each in self.own])
        return found

    def unmerged(self, name: str) -> StoredOption:
        if (found := self.find(name)).merged_into is not None:
            raise InputError(f"{found.name} was merged into {self.find(found.merged_into).name}.")
        return found

    def change(self, option: StoredOption, **columns: object) -> None:
        options.update(self.db, self.log.log_id, option, **columns)

    def done(self, key: str) -> OptionChange:
        after = [
            o for o in content.read_options(self.db, self.log.log_id) if o.question == self.question
        ]
        if changed := after != self.own:
            promotions.update_change_stamp(self._context.path)
        (own,) = (each for each in _summaries(self.db, self.log, after) if each.id == key)
        return OptionChange(self.log.name, changed, own)


def _log(context: Context) -> logs.Log:
    with begin_read(context) as db:
        return find_log(db, context)


def _name(given: str) -> str:
    try:
        return cells.parse_name(given)
    except ValueError as error:
        raise InputError(f"{given[:80]!r} can't name an option: {error}.") from None


def add_option(
    context: Context,
    /,
    name: str,
    description: Content | None = None,
    *,
    since: TimeBound = None,
    question: str | None = None,
) -> OptionChange:
    """Offer a new option, from now on or from the moment `since`."""
    name = _name(name)
    start = None if since is None else datetimes.parse_moment(since, "--since", utc_now())
    if start is not None and start > utc_now():
        raise InputError("--since lies in the future. Add the option on the day that it opens.")
    described = encode_json(description) if description else None
    with begin_write(context) as db:
        log = get_or_create_log(db, resolve_log_name(db, context))
        edit = _OptionEditor(context, db, log, question)
        if not any(each.usual for each in edit.own):
            for each in edit.own:  # Or the new one would be the only one that is offered.
                edit.change(each, usual=True)
        if edit.named(name) is None:
            start = start or (utc_now() if counts.count_rows(db, log.log_id) else None)
            new = StoredOption(edit.question, name, name, described, available_from=start)
            content.save_option_descriptions(db, log.log_id, [new])
            return edit.done(name)
        own = edit.unmerged(name)
        if normalise_name(own.name) != normalise_name(name):
            raise InputError(f"{name} is a former name of {own.name}, and goes on meaning it.")
        given = {"description": described, "available_from": start}
        edit.change(own, usual=True, retired_at=None, **{k: v for k, v in given.items() if v})
        result, promoted = edit.done(own.option_id), promotions.get_live_run_id(db, log.log_id)
    if promoted and described not in (None, own.description):
        caution(
            context,
            "Heads read descriptions, so this shifts the live one's answers. Retrain.",
            "description_changed",
        )
    return result


def rename_option(
    context: Context, /, old: str, new: str, *, question: str | None = None
) -> OptionChange:
    """Rename an option. No probability changes, and the old name still refers to the option."""
    new, log = _name(new), _log(context)
    with begin_write(context) as db:
        edit = _OptionEditor(context, db, log, question)
        own, other = edit.unmerged(old), edit.named(new)
        if other not in (None, own):
            raise InputError(
                f"{new} already means another option. If the two are one, use `options merge`."
            )
        former = [each for each in dict.fromkeys([*own.former_names, own.name]) if each != new]
        edit.change(own, name=new, former_names=former)
        return edit.done(own.option_id)


def merge_option(
    context: Context, /, option: str, into: str, *, question: str | None = None
) -> OptionChange:
    """Count the history and the probability of `option` for `into`. This can't be undone."""
    log = _log(context)
    with begin_write(context) as db:
        edit = _OptionEditor(context, db, log, question)
        own, target = edit.find(option), edit.unmerged(into)
        if own.merged_into == target.option_id:
            return edit.done(own.option_id)
        _check_merging(edit, edit.unmerged(option), target)
        for each in edit.own:
            if own.option_id in (each.option_id, each.merged_into):
                edit.change(
                    each, merged_into=target.option_id, retired_at=each.retired_at or utc_now()
                )
        if own.usual:
            edit.change(target, usual=True)
        return edit.done(own.option_id)


def _check_merging(edit: _OptionEditor, own: StoredOption, target: StoredOption) -> None:
    if own == target:
        raise InputError(f"Both names mean {own.name}, so there is nothing to merge.")
    if target.retired_at is not None:
        raise InputError(f"{target.name} is retired. `options add` brings it back.")
    if "independent" in options.read_question_kinds(edit.db, edit.log.log_id).get(
        edit.question, ()
    ):
        raise InputError("Independent labels each have their own outcome, and can't be merged.")
    policy = promotions.get_live_policy(edit.db, edit.log.log_id)
    deferred = policy_lookup.parse_rules(policy).for_question(edit.question).always_defer
    if own.option_id in deferred and target.option_id not in deferred:
        raise InputError(
            f"The live {policy_lookup.describe_policy(policy)} always defers {own.name}, but would act on those "
            f"cases as {target.name}. Change it first, with `policy set --always-defer`."
        )


def retire_option(
    context: Context, /, option: str, *, since: TimeBound = None, question: str | None = None
) -> OptionChange:
    """Stop offering an option and acting on it."""
    start = None if since is None else datetimes.parse_moment(since, "--since", utc_now())
    log = _log(context)
    if start is not None and start > utc_now():
        raise InputError("--since lies in the future. Retire the option on the day that it closes.")
    with begin_write(context) as db:
        edit = _OptionEditor(context, db, log, question)
        own = edit.unmerged(option)
        if all(each.is_gone for each in edit.own if each != own):
            raise InputError(f"{own.name} is the last option. Add another first.")
        edit.change(own, retired_at=start or own.retired_at or utc_now())
        return edit.done(own.option_id)
