"""Sends deferred cases to a language model, with a random few of the head's own as checks."""

import math
import random
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace
from threading import Lock

from decisiontool.context import Context
from decisiontool.llm.client import LlmClient, LlmResult, SpendingLedger
from decisiontool.llm.prompts import LlmQuery
from decisiontool.llm.settings import LlmFunction, LlmSettings
from decisiontool.serving.decision_log import PreparedRequest
from decisiontool_runtime.deciding.action_selection import RecordDecision
from decisiontool_runtime.routing.router import PASSED
from decisiontool_runtime.schema.api import FieldDecision, LlmCall
from decisiontool_runtime.schema.records import Field

BUSY, NOT_ALLOWED = "busy", "not_allowed"
MAX_CALLS_PER_REQUEST = 64

_REMEMBERED_REQUESTS = 2000
_BATCH_CONCURRENCY = 8


@dataclass
class _RequestCalls:
    """The calls for one request, which its retries share."""

    draws: list[float]
    """A uniform number for each field. A field is sent if this is below its chance."""
    futures: dict[int, "Future[LlmResult]"] = field(default_factory=dict)
    waiters: int = 0


@dataclass(frozen=True)
class Escalation:
    """A decision whose calls to the model may still be running."""

    prepared: PreparedRequest
    decision: RecordDecision
    chances: list[float]
    calls: _RequestCalls
    futures: dict[int, "Future[LlmResult]"]
    is_waiting: bool
    """Whether it had calls running when it began."""

    @property
    def is_done(self) -> bool:
        return all(future.done() for future in self.futures.values())

    def when_done(self, callback: Callable[[], object]) -> None:
        """Call back once, on any thread, when every call has ended."""
        waiting = [future for future in self.futures.values() if not future.done()]
        if waiting:
            waiting[0].add_done_callback(lambda _: self.when_done(callback))
        else:
            callback()


class Cascade:
    """Any thread may call it. Every `start` must be followed by one `release`."""

    def __init__(
        self,
        context: Context,
        settings: LlmSettings,
        function: LlmFunction | None,
        ledger: SpendingLedger,
        seed: int | None,
        max_waiting: int | None,
    ) -> None:
        """Beyond `max_waiting` requests with calls, further cases get no call."""
        self._context, self.settings, self._max_waiting = context, settings, max_waiting or math.inf
        # A server's clients set its pace, and one of them must not queue behind another's call.
        concurrency = settings.concurrency or max_waiting or _BATCH_CONCURRENCY
        self._client = LlmClient(settings, function, ledger, self._warn, concurrency)
        self._random, self._lock, self._waiting = random.Random(seed), Lock(), 0
        self._by_request = OrderedDict[tuple[str | None, str], _RequestCalls]()
        self._warned: set[str] = set()

    def start(self, prepared: PreparedRequest, decision: RecordDecision) -> Escalation:
        """Begin the request's calls, or join those that an earlier try of it began."""
        record, share = prepared.record, self.settings.check_share
        chances = [
            share if each.action is not None else 0.0 if each.needs_person else 1.0
            for each in decision.fields
        ]
        key = prepared.request.id, prepared.digest
        with self._lock:
            calls = self._by_request.pop(key, None)
            if calls is None or len(calls.draws) != len(chances):
                calls = _RequestCalls([self._random.random() for _ in chances])
            chosen = [i for i, chance in enumerate(chances) if calls.draws[i] < chance]
            is_busy = len(chosen) > MAX_CALLS_PER_REQUEST or self._waiting >= self._max_waiting
            for index in chosen:
                if not _is_reusable(calls.futures.get(index)):
                    query = LlmQuery(record.state, record.structured, record.fields[index])
                    calls.futures[index] = _refuse() if is_busy else self._client.submit(query)
            futures = {index: calls.futures[index] for index in chosen}
            calls.waiters += 1
            is_waiting = not all(future.done() for future in futures.values())
            self._waiting += is_waiting
            if prepared.request.id is not None:
                self._remember(key, calls)
        if len(chosen) > MAX_CALLS_PER_REQUEST:
            self._warn(f"a request needed over {MAX_CALLS_PER_REQUEST} calls")
        elif chosen and is_busy:
            self._warn("too many calls were waiting for it")
        return Escalation(prepared, decision, chances, calls, futures, is_waiting)

    def finish(self, escalation: Escalation) -> RecordDecision:
        """Wait for the calls, and return the decision with the model's picks."""
        decision, fields = escalation.decision, escalation.prepared.record.fields
        results = {index: _wait(future) for index, future in escalation.futures.items()}
        return decision._replace(
            fields=[
                self._apply(each, fields[index], escalation.chances[index], results.get(index))
                for index, each in enumerate(decision.fields)
            ]
        )

    def release(self, escalation: Escalation, *, answered: bool) -> None:
        """End a request. If its client got no reply, a retry may use what was paid for."""
        prepared, calls = escalation.prepared, escalation.calls
        with self._lock:
            calls.waiters -= 1
            self._waiting -= escalation.is_waiting
            if not answered:
                self._remember((prepared.request.id, prepared.digest), calls)
            unwanted = [] if calls.waiters else list(calls.futures.values())
        for future in unwanted:
            future.cancel()  # This stops only a call that hasn't begun.

    def _remember(self, key: tuple[str | None, str], calls: _RequestCalls) -> None:
        if calls.futures:
            self._by_request[key] = calls
            if len(self._by_request) > _REMEMBERED_REQUESTS:
                self._by_request.popitem(last=False)

    def _apply(
        self, decision: FieldDecision, asked: Field, chance: float, result: LlmResult | None
    ) -> FieldDecision:
        call = LlmCall(self.settings.model or "", self.settings.check_share, chance)
        if result is None:
            return replace(decision, llm=call)
        pick = asked.keys.index(result.answer) if result.answer in asked.keys else None
        is_taken = pick is not None and decision.allowed_picks[pick]
        call = call._replace(
            answer=pick,
            reason=None if is_taken else result.reason or NOT_ALLOWED,
            input_tokens=result.input_tokens,
            output_tokens=result.output_tokens,
            cost=result.cost,
        )
        if not is_taken:  # A deferred case stays with people, and a checked one with the head.
            return replace(decision, llm=call)
        rule = decision.rule if decision.action is None else PASSED
        return replace(decision, llm=call, action=pick, propensity=None, rule=rule)

    def _warn(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            text = f"The language model failed: {cause}. Such cases go to people."
            self._context.caution(text, "llm_failed")


def _refuse() -> "Future[LlmResult]":
    future: Future[LlmResult] = Future()
    future.set_result(LlmResult(reason=BUSY))
    return future


def _wait(future: "Future[LlmResult]") -> LlmResult:
    try:
        return future.result()
    except CancelledError:
        return LlmResult(reason=BUSY)


def _is_reusable(future: "Future[LlmResult] | None") -> bool:
    """Whether a call is still running, or was answered and so was paid for."""
    if future is None or not future.done():
        return future is not None
    result = _wait(future)
    return result.answer is not None or result.input_tokens is not None
