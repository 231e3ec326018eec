"""`serve` without its HTTP: many callers share one head and one log, a batch at a time."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from datetime import date
from threading import Event, Thread

from decisiontool.errors import DecisionToolError, InputError, first_line
from decisiontool.schema.questions import Noul, Question, Score, choice_of
from decisiontool.schema.records import Record, fields_of
from decisiontool.schema.requests import Request
from decisiontool.stats.exploration import NONE
from decisiontool.workflows import naming
from decisiontool.workflows.answering import Answerer, DecideConfig, Reply
from decisiontool.workflows.batcher import Batcher
from decisiontool.workflows.context import Context, caution, store_errors
from decisiontool.workflows.reporting import Accepted, MisfitError, Reporting
from decisiontool_store.errors import BusyError, StoreError
from decisiontool_store.outcomes import Outcome
from decisiontool_store.sql import now

ALIASES = ("jev-latest", naming.LIVE)
"""What clients call whichever head answers. Any name that starts with `jev-` does too."""

_REQUESTS_PER_BATCH = 64
_SENDINGS_PER_BATCH = 64
_ENTRIES_BETWEEN_DRAINS = 2000
_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_A_FAULT_SHOWS = 10.0
_SECONDS_TO_READ_A_SWITCH = 3.0


class UnknownModelError(InputError):
    """A request named a head other than the one that answers."""


@dataclass(frozen=True)
class Serving:
    log: str
    model: str
    policy: int
    made_on: date


class Service:
    """Any thread may call it."""

    def __init__(self, context: Context, config: DecideConfig) -> None:
        self._context = context = copy(context)
        self._fault, self._fault_at = "", -_SECONDS_A_FAULT_SHOWS
        with store_errors():
            self._answerer = answerer = Answerer(context, config)
            answerer.open_log()
        if answerer.rule.name != NONE:
            caution(
                context,
                "Exploring changes an answer's `action`, and never its `choice`. A client that "
                "goes by `choice` must name that action in each outcome.",
            )
        self._warm_up()
        context.patience = _SECONDS_TO_READ_A_SWITCH
        self.serving = self._as_now()
        self._decisions = Batcher(self._decide, _REQUESTS_PER_BATCH, self._follow)
        self._outcomes: Batcher[Sequence[Outcome], Accepted] | None = None
        self._closing, self._keeper = Event(), Thread(target=self._keep, daemon=True)
        if answerer.log is not None:
            self._reporting = Reporting(context.path, answerer.log.log_id, answerer.acting)
            self._outcomes = Batcher(self._record, _SENDINGS_PER_BATCH)
        self._keeper.start()

    def decide(self, request: Request, model: str) -> "Future[Reply | None]":
        """Done once the decision is on disk. A refusal is an InputError or a ValueError."""
        return self._decisions.submit((request, model))

    def caught_up(self) -> "Future[Reply | None]":
        """Done once `serving` shows every switch made before this call."""
        return self._decisions.submit(None)

    def report(self, events: Sequence[Outcome]) -> "Future[Accepted]":
        if self._outcomes is None:
            raise InputError("This server was started with --no-log, so it takes no outcomes.")
        return self._outcomes.submit(events)

    @property
    def fault(self) -> str | None:
        """What has just gone wrong with the head or the store. It lapses, since a server that is
        thought to be down gets no request with which to show that it is up again."""
        return self._fault if time.monotonic() - self._fault_at < _SECONDS_A_FAULT_SHOWS else None

    def close(self) -> None:
        self._decisions.close()
        if self._outcomes is not None:
            self._outcomes.close()
        self._closing.set()
        self._keeper.join()

    def _as_now(self) -> Serving:
        acting = self._answerer.acting
        made = (acting.run and acting.run.created_at) or now()
        return Serving(self._answerer.log_name, acting.name, acting.policy.version, made.date())

    def _warm_up(self) -> None:
        """Load every backbone now, or some request would outwait its client."""
        from decisiontool.learning.inference import answer

        self._warm = head = self._answerer.acting.head
        questions: list[Question] = [
            choice_of(["yes", "no"]),
            Noul(instructions="Is it ready?"),
            Score(criteria=["low", "high"]),
        ]
        for q in questions:
            fields = fields_of(q.type, q.type, q.instructions, q.options())
            try:
                answer(head, [Record("warm-up", "Ready.", tuple(fields))])
            except InputError:
                continue  # It doesn't take this type, which a request that asks it will be told.
            except DecisionToolError as error:
                if q is questions[0]:
                    raise
                caution(self._context, f"{q.type} questions can't be answered yet. {error.summary}")

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            with store_errors():
                yield
        except InputError as error:  # Only the server's own settings can be at fault here.
            self._note_fault(error)
            raise DecisionToolError(error.summary) from error
        except Exception as error:
            self._note_fault(error)
            raise

    def _note_fault(self, error: Exception) -> None:
        if (fault := first_line(error)) != self.fault:
            caution(self._context, f"Requests are failing: {fault}.")
        self._fault, self._fault_at = fault, time.monotonic()

    def _refresh(self) -> None:
        try:
            self._answerer.refresh()
        except BusyError:
            # An import may hold the store for longer than any client waits.
            if self._context.patience:
                why = "Another command holds the store, so the last switch waits until it is done."
                caution(self._context, why)
            self._context.patience = 0
        else:
            self._context.patience = _SECONDS_TO_READ_A_SWITCH
            self.serving = self._as_now()

    def _follow(self) -> None:
        """So that a promotion in a quiet hour costs no request its loading time."""
        with suppress(Exception), self._watched():
            self._refresh()
            if self._warm is not self._answerer.acting.head:
                self._warm_up()

    def _decide(self, batch: list[tuple[Request, str] | None]) -> list[Reply | Exception | None]:
        with self._watched():
            self._refresh()
            answered = iter(self._isolated([self._named(*each) for each in batch if each]))
        return [next(answered) if each else None for each in batch]

    def _named(self, request: Request, model: str) -> Request | Exception:
        serving = self.serving
        if model.startswith("jev-") or model in (*ALIASES, serving.model):
            return request
        return UnknownModelError(
            f"no model is called {model[:100]} here. Use {ALIASES[0]}, or {serving.model}"
        )

    def _isolated(self, requests: Sequence[Request | Exception]) -> list[Reply | Exception]:
        """What breaks the head, such as a corrupt image, fails its own request and no other."""
        try:
            return self._answerer.answer(requests)
        except StoreError:
            raise
        except InputError as error:
            failure: Exception = error
        except ValueError as error:  # Not a refusal, which would have been returned.
            failure = RuntimeError(first_line(error))
        except Exception as error:
            failure = error
        if len(requests) > 1:
            return [self._isolated([each])[0] for each in requests]
        if not isinstance(failure, InputError):
            self._note_fault(failure)
        return [failure]

    def _record(self, sendings: list[Sequence[Outcome]]) -> list[Accepted | MisfitError]:
        with self._watched():
            return self._reporting.record(sendings)

    def _keep(self) -> None:
        said = ""
        while (log := self._answerer.log) and not self._closing.wait(_SECONDS_BETWEEN_LOOKS):
            try:
                log.move_in(_ENTRIES_BETWEEN_DRAINS)
            except Exception as error:  # Requests are still answered, and safe in the inbox.
                if said != (said := first_line(error)):
                    caution(self._context, f"Decisions can't be moved into the store: {said}.")
