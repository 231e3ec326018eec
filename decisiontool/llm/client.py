"""Makes calls to a language model in the background, within a deadline and a spending cap."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from threading import Lock, Semaphore, Thread
from typing import Protocol

from decisiontool.errors import DecisionToolError
from decisiontool.llm import backends, prompts
from decisiontool.llm.backends import ERROR, TIMEOUT, Completion, LlmBackend, LlmCallError
from decisiontool.llm.prompts import LlmQuery
from decisiontool.llm.settings import LlmFunction, LlmSettings
from decisiontool_store.errors import StoreError

BUDGET, INVALID_REPLY = "budget", "invalid_reply"

# A reservation errs high: English has about 4 bytes in a token, and Chinese about 3.
_BYTES_PER_TOKEN = 3
_RESERVED_OUTPUT_TOKENS = 30


@dataclass(frozen=True)
class LlmResult:
    answer: str | None = None
    """The key of the option that the model picked."""
    reason: str | None = None
    """Why there is no answer."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None


class SpendingLedger(Protocol):
    def __call__(self, day: date, dollars: float, cap: float | None) -> bool:
        """Add to a day's durable total and return True, unless that would pass `cap`."""


class LlmClient:
    """Any thread may call it. A failed call gives a result with a reason, and never raises."""

    def __init__(
        self,
        settings: LlmSettings,
        function: LlmFunction | None,
        ledger: SpendingLedger,
        warn: Callable[[str], None],
        concurrency: int,
    ) -> None:
        self._settings, self._ledger, self._warn = settings, ledger, warn
        self._backend: LlmBackend = (
            backends.EndpointBackend(settings)
            if function is None
            else backends.FunctionBackend(function)
        )
        self._queue = deque[tuple[LlmQuery, Future[LlmResult]]]()
        self._lock, self._idle_workers, self._slots = Lock(), concurrency, Semaphore(concurrency)
        self._most_output_tokens = _RESERVED_OUTPUT_TOKENS

    def submit(self, query: LlmQuery) -> "Future[LlmResult]":
        future: Future[LlmResult] = Future()
        with self._lock:
            self._queue.append((query, future))
            if self._idle_workers:
                self._idle_workers -= 1
                # The threads of a ThreadPoolExecutor would keep the process alive after Ctrl-C.
                Thread(target=self._work, daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._idle_workers += 1
                    return
                query, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._ask(query))
                except Exception as error:
                    future.set_exception(error)

    def _ask(self, query: LlmQuery) -> LlmResult:
        settings, day = self._settings, datetime.now(UTC).date()
        reserved = 0.0 if settings.budget is None else self._estimate_cost(query)
        try:
            if settings.budget is not None and not self._ledger(day, reserved, settings.budget):
                raise LlmCallError(BUDGET, f"today's budget of ${settings.budget:g} is spent")
            # A call that timed out keeps its slot until it really ends.
            if not self._slots.acquire(timeout=settings.timeout):
                self._settle(day, -reserved)
                raise TimeoutError
            result: Future[LlmResult] = Future()
            # The call has a thread of its own, since nothing can interrupt a function or a reply
            # that trickles in.
            Thread(target=self._call, args=(query, day, reserved, result), daemon=True).start()
            return result.result(settings.timeout)
        except TimeoutError:
            failure = LlmCallError(TIMEOUT, backends.TIMEOUT_MESSAGE)
        except LlmCallError as error:
            failure = error
        except (DecisionToolError, StoreError):
            failure = LlmCallError(BUDGET, "its spending can't be recorded")
        self._warn(str(failure))
        return LlmResult(reason=failure.reason)

    def _call(
        self, query: LlmQuery, day: date, reserved: float, result: "Future[LlmResult]"
    ) -> None:
        try:
            outcome = self._read(self._backend.complete(query), query)
        except Exception as error:
            reason = TIMEOUT if isinstance(error, TimeoutError) else ERROR
            failure = LlmCallError(reason, f"the call raised {type(error).__name__}")
            failure = error if isinstance(error, LlmCallError) else failure
            if failure.reason != TIMEOUT:  # A call that timed out may still be billed.
                self._settle(day, -reserved)
            result.set_exception(failure)
        else:
            if outcome.cost is not None:
                self._settle(day, outcome.cost - reserved)
            result.set_result(outcome)
        finally:
            self._slots.release()

    def _read(self, completion: Completion, query: LlmQuery) -> LlmResult:
        reply, read, written = completion
        self._most_output_tokens = max(self._most_output_tokens, written or 0)
        cost = None if read is None else self._settings.compute_cost(read, written or 0)
        if (answer := prompts.parse_answer(reply, query)) is None:
            self._warn("its reply wasn't one of the options")
        return LlmResult(answer, INVALID_REPLY if answer is None else None, read, written, cost)

    def _estimate_cost(self, query: LlmQuery) -> float:
        messages = prompts.build_messages(query, self._settings.prompt)
        size = sum(len(message["content"].encode(errors="replace")) for message in messages)
        return self._settings.compute_cost(size / _BYTES_PER_TOKEN, self._most_output_tokens) or 0

    def _settle(self, day: date, dollars: float) -> None:
        """Record a cost even with no cap, so that a cap which is set later that day counts it."""
        if dollars:
            with suppress(DecisionToolError, StoreError):  # The answer is paid for, so it is used.
                self._ledger(day, dollars, None)
