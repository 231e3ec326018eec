"""`decide`: answer requests with a head, and log each decision before it is given out."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from io import BufferedIOBase
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from decisiontool import provenance
from decisiontool.data import cells, option_lists, requests
from decisiontool.errors import InputError
from decisiontool.events import Progress
from decisiontool.schema import replies
from decisiontool.schema.questions import Choice, choice_of
from decisiontool.schema.records import DEFAULT_QUESTION, Record, encoded
from decisiontool.schema.replies import Taken
from decisiontool.schema.requests import Request
from decisiontool.stats import simulation
from decisiontool.stats.scores import log_softmax
from decisiontool.workflows import heads, naming
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import (
    Context,
    log_to_write,
    note,
    reading,
    store_errors,
    writable_log,
    writing,
)
from decisiontool_store import inbox, interactions, logs, promotions
from decisiontool_store.connection import transaction
from decisiontool_store.content import StoredQuestion
from decisiontool_store.errors import BusyError
from decisiontool_store.sql import now

if TYPE_CHECKING:
    from decisiontool.learning.head import Fit

Reply = dict[str, Any]

_REQUESTS_PER_BATCH = 512
_DECISIONS_BETWEEN_DRAINS = 5000
_MOST_QUESTIONS_REMEMBERED = 1000


class _Slot(NamedTuple):
    """One field of a request, as the store keeps it."""

    id: str
    question: str
    label: str
    asked: StoredQuestion
    state: str


@dataclass(frozen=True)
class _Case:
    request: Request
    record: Record
    slots: list[_Slot]


class Decider:
    """A loaded head that answers for one log. Make one with `Workspace.decider`."""

    def __init__(
        self,
        context: Context,
        head: str | None,
        usual: Choice | None,
        explore: float,
        seed: int | None,
        logged: bool,
        profile: str | None,
    ) -> None:
        self._context, self._explore, self._logged = context, explore, logged
        self._random = np.random.default_rng(seed)
        self._ids: set[str] | None = None
        self._undrained = 0
        with reading(context) as db:
            self.log = log_to_write(db, context)
            log = logs.named(db, self.log)
            self._run = naming.find(db, log, head or (naming.START if profile else naming.LIVE))
            self._log_id = log.log_id if log else None
            self._catalogue = Catalogue.of(db, self._log_id)
            self._policy = promotions.policy_version(db, log.log_id) if log else None
        known = self._catalogue.names(DEFAULT_QUESTION)
        self._usual = usual or (choice_of(known) if known else None)
        self._profile = heads.start_profile(context, log, self._run, profile)
        # A bar for each batch would only get between the replies.
        quiet = copy(context)
        quiet.on_event = lambda event: (
            None if isinstance(event, Progress) else context.on_event(event)
        )
        self._head = heads.load_or_start(quiet, self._run, self._profile)

    @property
    def head(self) -> str:
        return self._run.name if self._run else naming.START

    def decide(self, batch: Iterable[Mapping[str, Any]]) -> list[Reply]:
        """One reply for each request, in order. A bad request's reply has `error` and no answers.

        When this returns, every decision in it is on disk.
        """
        values = list(batch)
        with store_errors():
            return [
                reply
                for start in range(0, len(values), _REQUESTS_PER_BATCH)
                for reply in self._batch(values[start : start + _REQUESTS_PER_BATCH])
            ]

    def stream(self, lines: BufferedIOBase) -> Iterator[list[Reply]]:
        """Replies to JSON Lines, in batches of whatever has arrived. Errors carry their `line`."""
        for waiting in requests.waiting_lines(lines):
            for start in range(0, len(waiting), _REQUESTS_PER_BATCH):
                numbers, values = [], []
                for number, line in waiting[start : start + _REQUESTS_PER_BATCH]:
                    numbers.append(number)
                    try:
                        values.append(requests.parse_line(line))
                    except ValueError as error:
                        values.append(error)
                yield [
                    {"line": number, **reply} if "error" in reply else reply
                    for number, reply in zip(numbers, self.decide(values), strict=True)
                ]

    def _batch(self, values: Sequence[Any]) -> list[Reply]:
        self._catalogue.trim(_MOST_QUESTIONS_REMEMBERED)
        answered: dict[int, Reply] = {}
        cases: dict[int, _Case] = {}
        for place, value in enumerate(values):
            try:
                cases[place] = self._case(value)
            except (ValueError, InputError) as error:
                answered[place] = _refusal(value, str(error))
        if cases:
            answered |= zip(cases, self._answer(list(cases.values())), strict=True)
        return [answered[place] for place in range(len(values))]

    def _case(self, value: Any) -> _Case:
        from decisiontool.learning.head import check_support

        if isinstance(value, ValueError):
            raise value
        request = requests.request_of(value, self._usual)
        if request.id is not None and self._logged and self._is_imported(request.id):
            raise ValueError("the log already has an interaction with this id")
        record_id, state = request.id or secrets.token_hex(8), encoded(request.state)
        slots = []
        for name, question in request.questions.items():
            asked = self._catalogue.stored_question(name, question)
            labels = asked.option_ids if question.type == "independent" else [""]
            slots += [_Slot(record_id, name, label, asked, state) for label in labels]
        record = Record(record_id, request.state, tuple(map(self._catalogue.field, slots)))
        check_support(self._head, [record])
        return _Case(request, record, slots)

    def _is_imported(self, record_id: str) -> bool:
        """Whether the id is taken by anything but a decision that a retry could be given again."""
        if self._log_id is None:
            return False
        if self._ids is None:
            with reading(self._context) as db:
                self._ids = interactions.ids(db, self._log_id)
        return record_id in self._ids and not inbox.has_receipt(
            self._context.path, self._log_id, record_id
        )

    def _answer(self, cases: list[_Case]) -> list[Reply]:
        fits = self._head.fits([case.record for case in cases])
        taken = self._take(cases, fits)
        earlier = self._record(cases, taken) if self._logged else [None] * len(cases)
        answered = []
        for case, fields, fit, receipt in zip(cases, taken, fits, earlier, strict=True):
            if receipt is None:
                answered.append(self._reply(case, fields, fit))
            elif receipt.digest == _digest(case):
                pairs = zip(fields, receipt.taken, strict=True)
                again = [replace(f, action=action, propensity=p) for f, (action, p) in pairs]
                answered.append(self._reply(case, again, fit) | {"repeated": True})
            else:
                why = "this id was already used for another request"
                answered.append(_refusal({"id": case.record.id}, why))
        return answered

    def _take(self, cases: list[_Case], fits: Sequence["Fit"]) -> list[list[Taken]]:
        from decisiontool.learning.inference import predict

        records = [case.record for case in cases]
        probabilities = np.exp(log_softmax(predict(self._head, records)))
        sizes = np.array([len(field.options) for record in records for field in record.fields])
        tops = probabilities.argmax(axis=1)
        confidences = self._head.confidence(probabilities.max(axis=1))
        actions, propensities = tops, np.ones(len(tops))
        if self._explore:
            uniforms = self._random.random(len(tops))
            actions, propensities = simulation.explore(
                probabilities, sizes, self._explore, uniforms
            )
        every = map(
            Taken,
            (row[:size].tolist() for row, size in zip(probabilities, sizes, strict=True)),
            *(column.tolist() for column in (tops, confidences, actions, propensities)),
        )
        taken = [[next(every) for _ in record.fields] for record in records]
        return [
            [replace(f, action=None, propensity=None) for f in fields] if fit.deferred else fields
            for fields, fit in zip(taken, fits, strict=True)
        ]

    def _open_log(self) -> int:
        """Made at the first good request, so that input with none changes nothing."""
        if self._log_id is None or self._policy is None:
            with writing(self._context) as db:
                self._log_id = writable_log(db, self.log).log_id
                self._policy = promotions.ensure_policy(db, self._log_id, provenance.user())
        if self._run is None:
            with reading(self._context) as db:
                log = writable_log(db, self.log)
            assert self._profile is not None
            self._run = heads.start_run(self._context, log, self._profile)
        return self._log_id

    def _record(self, cases: list[_Case], taken: list[list[Taken]]) -> list[inbox.Receipt | None]:
        log_id = self._open_log()
        if self._undrained >= _DECISIONS_BETWEEN_DRAINS:
            # Only if the lock is free, so that a long stream leaves no backlog for the next reader.
            self._undrained = 0
            with suppress(BusyError), transaction(self._context.path, wait=0):
                pass
        entries = []
        for case, fields in zip(cases, taken, strict=True):
            done = [(field.action, field.propensity) for field in fields]
            receipt = None if case.request.id is None else inbox.Receipt(_digest(case), done)
            entries.append((self._decision(case, fields), receipt))
        self._undrained += len(entries)
        return inbox.submit(self._context.path, log_id, entries)

    def _decision(self, case: _Case, taken: list[Taken]) -> inbox.Decision:
        assert self._run is not None and self._policy is not None
        fields = [
            inbox.DecidedField(
                question=slot.question,
                label=slot.label,
                asked=(
                    *(slot.asked.kind, slot.asked.instructions),
                    *(slot.asked.option_ids, slot.asked.descriptions),
                ),
                probabilities=each.probabilities,
                confidence=each.confidence,
                recommendation=field.keys[each.top],
                rule="overlong"
                if each.action is None
                else "explore"
                if self._explore
                else "always",
                route=each.route,
                action=None if each.action is None else field.keys[each.action],
                propensity=each.propensity,
            )
            for slot, field, each in zip(case.slots, case.record.fields, taken, strict=True)
        ]
        return inbox.Decision(
            token=secrets.token_hex(8),
            id=case.record.id,
            state=case.slots[0].state,
            time=now().isoformat(timespec="microseconds"),
            run_id=self._run.run_id,
            weights_sha256=self._run.weights_sha256,
            policy_version=self._policy,
            fields=fields,
            group_id=case.request.group,
            subject=case.request.subject,
            meta=None if case.request.meta is None else cells.json_of(case.request.meta),
        )

    def _reply(self, case: _Case, taken: list[Taken], fit: "Fit") -> Reply:
        by_question: dict[str, list[Taken]] = {}
        for slot, each in zip(case.slots, taken, strict=True):
            by_question.setdefault(slot.question, []).append(each)
        return {
            "id": case.record.id,
            "model": self.head,
            "policy": self._policy or promotions.FIRST_POLICY,
            "answers": {
                name: replies.answer(question, by_question[name])
                for name, question in case.request.questions.items()
            },
            "usage": {"input_tokens": fit.tokens, "output_tokens": 0},
            **({"overlong": fit.overlong} if fit.overlong else {}),
        }


def _digest(case: _Case) -> str:
    return provenance.sha256_of_rows(
        [(case.slots[0].state,), *((s.question, s.asked.question_id) for s in case.slots)]
    )


def _refusal(value: Any, why: str) -> Reply:
    record_id = None
    with suppress(ValueError):
        record_id = cells.text_of(value.get("id")) if isinstance(value, Mapping) else None
    return {"id": record_id, "error": why[:1000]}


def decider(
    context: Context,
    /,
    head: str | None = None,
    *,
    options: option_lists.Given | None = None,
    explore: float = 0.0,
    seed: int | None = None,
    logged: bool = True,
    profile: str | None = None,
) -> Decider:
    """Load `head` (default: the live one) once, to answer any number of requests.

    `options` are for requests that name none, and default to the log's. With `explore` above 0,
    actions are drawn from (1 - explore) p + explore / K; otherwise the top option is taken.
    """
    if not 0 <= explore <= 1:
        raise InputError(f"--explore is {explore}, but must be from 0 to 1.")
    if seed is not None and seed < 0:
        raise InputError(f"--seed is {seed}, but can't be negative.")
    usual = None if options is None else Choice(criteria=option_lists.read(options))
    made = Decider(context, head, usual, explore, seed, logged, profile)
    note(
        context,
        f"Deciding with {made.head}, " + (f"into the log {made.log}." if logged else "unlogged."),
    )
    return made


def decide(context: Context, /, state: Any, *, id: str | None = None, **given: Any) -> Reply:
    """Decide one case. `given` takes `questions`, or any argument of `decider`."""
    request = {"state": state, "id": id, "questions": given.pop("questions", None)}
    (reply,) = decider(context, **given).decide([request])
    if "error" in reply:
        raise InputError(f"Can't decide that: {reply['error']}.")
    return reply
