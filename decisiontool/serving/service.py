"""`serve` without its HTTP: many callers share one head and one log, a batch at a time."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from datetime import date
from threading import Event, Thread

from decisiontool.context import Context, caution, translate_store_errors
from decisiontool.errors import DecisionToolError, InputError, shorten_error
from decisiontool.runs import run_lookup
from decisiontool.schema.api import DecisionRequest
from decisiontool.schema.questions import Noul, Question, Score, build_choice
from decisiontool.schema.records import Record, build_fields
from decisiontool.serving.batcher import DynamicBatcher
from decisiontool.serving.outcome_intake import (
    OutcomeIntake,
    OutcomeIntakeResult,
    OutcomeMismatchError,
)
from decisiontool.serving.pipeline import DecideConfig, DecisionPipeline, Reply
from decisiontool.stats.exploration import NONE
from decisiontool_store.errors import StoreBusyError, StoreError
from decisiontool_store.outcomes import OutcomeEvent
from decisiontool_store.sql import utc_now

MODEL_ALIASES = ("jev-latest", run_lookup.LIVE)
"""What clients call whichever head answers. Any name that starts with `jev-` does too."""

_REQUESTS_PER_BATCH = 64
_OUTCOME_REQUESTS_PER_BATCH = 64
_ENTRIES_BETWEEN_FLUSHES = 2000
_FLUSH_POLL_SECONDS = 1.0
_FAILURE_EXPIRY_SECONDS = 10.0
_REFRESH_TIMEOUT_SECONDS = 3.0


class UnknownModelError(InputError):
    """A request named a head other than the one that answers."""


@dataclass(frozen=True)
class ServiceStatus:
    log: str
    model: str
    policy: int
    created_on: date


class DecisionService:
    """Any thread may call it."""

    def __init__(self, context: Context, config: DecideConfig) -> None:
        self._context = context = copy(context)
        self._fault, self._fault_at = "", -_FAILURE_EXPIRY_SECONDS
        with translate_store_errors():
            self._answerer = answerer = DecisionPipeline(context, config)
            answerer.open_log()
        if answerer.exploration_rule.name != NONE:
            caution(
                context,
                "Exploring changes an answer's `action`, and never its `choice`. A client that "
                "goes by `choice` must name that action in each outcome.",
                "exploration_changes_action",
            )
        self._warm_up()
        context.lock_timeout = _REFRESH_TIMEOUT_SECONDS
        self.status = self._as_now()
        self._decisions = DynamicBatcher(self._decide, _REQUESTS_PER_BATCH, self._follow)
        self._outcomes: DynamicBatcher[Sequence[OutcomeEvent], OutcomeIntakeResult] | None = None
        self._closing, self._keeper = Event(), Thread(target=self._keep, daemon=True)
        if answerer.decision_log is not None:
            self._reporting = OutcomeIntake(
                context.path, answerer.decision_log.log_id, answerer.live_model
            )
            self._outcomes = DynamicBatcher(self._record, _OUTCOME_REQUESTS_PER_BATCH)
        self._keeper.start()

    def decide(self, request: DecisionRequest, model: str) -> "Future[Reply | None]":
        """Done once the decision is on disk. A refusal is an InputError or a ValueError."""
        return self._decisions.submit((request, model))

    def request_refresh(self) -> "Future[Reply | None]":
        """Done once `serving` shows every switch made before this call."""
        return self._decisions.submit(None)

    def record_outcomes(self, events: Sequence[OutcomeEvent]) -> "Future[OutcomeIntakeResult]":
        if self._outcomes is None:
            raise InputError("This server was started with --no-log, so it takes no outcomes.")
        return self._outcomes.submit(events)

    @property
    def recent_failure(self) -> str | None:
        """What has just gone wrong with the head or the store. It lapses, since a server that is
        thought to be down gets no request with which to show that it is up again."""
        return self._fault if time.monotonic() - self._fault_at < _FAILURE_EXPIRY_SECONDS else None

    def close(self) -> None:
        self._decisions.close()
        if self._outcomes is not None:
            self._outcomes.close()
        self._closing.set()
        self._keeper.join()

    def _as_now(self) -> ServiceStatus:
        acting = self._answerer.live_model
        made = (acting.run and acting.run.created_at) or utc_now()
        return ServiceStatus(
            self._answerer.log_name, acting.name, acting.policy.version, made.date()
        )

    def _warm_up(self) -> None:
        """Load every backbone now, or some request would outwait its client."""
        self._warm = head = self._answerer.live_model.predictor
        questions: list[Question] = [
            build_choice(["yes", "no"]),
            Noul(instructions="Is it ready?"),
            Score(criteria=["low", "high"]),
        ]
        for q in questions:
            fields = build_fields(q.type, q.type, q.instructions, q.options())
            try:
                head.predict([Record("warm-up", "Ready.", tuple(fields))])
            except InputError:
                continue  # It doesn't take this type, which a request that asks it will be told.
            except DecisionToolError as error:
                if q is questions[0]:
                    raise
                caution(
                    self._context,
                    f"{q.type} questions can't be answered yet. {error.summary}",
                    "unanswerable_question_type",
                )

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            with translate_store_errors():
                yield
        except InputError as error:  # Only the server's own settings can be at fault here.
            self._note_fault(error)
            raise DecisionToolError(error.summary) from error
        except Exception as error:
            self._note_fault(error)
            raise

    def _note_fault(self, error: Exception) -> None:
        if (fault := shorten_error(error)) != self.recent_failure:
            caution(self._context, f"Requests are failing: {fault}.", "requests_failing")
        self._fault, self._fault_at = fault, time.monotonic()

    def _refresh(self) -> None:
        try:
            self._answerer.refresh()
        except StoreBusyError:
            # An import may hold the store for longer than any client waits.
            if self._context.lock_timeout:
                why = "Another command holds the store, so the last switch waits until it is done."
                caution(self._context, why, "refresh_failed")
            self._context.lock_timeout = 0
        else:
            self._context.lock_timeout = _REFRESH_TIMEOUT_SECONDS
            self.status = self._as_now()

    def _follow(self) -> None:
        """So that a promotion in a quiet hour costs no request its loading time."""
        with suppress(Exception), self._watched():
            self._refresh()
            if self._warm is not self._answerer.live_model.predictor:
                self._warm_up()

    def _decide(
        self, batch: list[tuple[DecisionRequest, str] | None]
    ) -> list[Reply | Exception | None]:
        with self._watched():
            self._refresh()
            answered = iter(self._isolated([self._named(*each) for each in batch if each]))
        return [next(answered) if each else None for each in batch]

    def _named(self, request: DecisionRequest, model: str) -> DecisionRequest | Exception:
        serving = self.status
        if model.startswith("jev-") or model in (*MODEL_ALIASES, serving.model):
            return request
        return UnknownModelError(
            f"no model is called {model[:100]} here. Use {MODEL_ALIASES[0]}, or {serving.model}"
        )

    def _isolated(self, requests: Sequence[DecisionRequest | Exception]) -> list[Reply | Exception]:
        """What breaks the head, such as a corrupt image, fails its own request and no other."""
        try:
            return self._answerer.answer(requests)
        except StoreError:
            raise
        except InputError as error:
            failure: Exception = error
        except ValueError as error:  # Not a refusal, which would have been returned.
            failure = RuntimeError(shorten_error(error))
        except Exception as error:
            failure = error
        if len(requests) > 1:
            return [self._isolated([each])[0] for each in requests]
        if not isinstance(failure, InputError):
            self._note_fault(failure)
        return [failure]

    def _record(
        self, sendings: list[Sequence[OutcomeEvent]]
    ) -> list[OutcomeIntakeResult | OutcomeMismatchError]:
        with self._watched():
            return self._reporting.record(sendings)

    def _keep(self) -> None:
        said = ""
        while (log := self._answerer.decision_log) and not self._closing.wait(_FLUSH_POLL_SECONDS):
            try:
                log.flush(_ENTRIES_BETWEEN_FLUSHES)
            except Exception as error:  # Requests are still answered, and safe in the inbox.
                if said != (said := shorten_error(error)):
                    caution(
                        self._context,
                        f"Decisions can't be moved into the store: {said}.",
                        "flush_failed",
                    )
