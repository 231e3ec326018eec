"""Queues served requests by their length, so that short ones overtake long ones.

Each queue has its own threads, and a head works in runs of one chunk, option or pair, outside the
interpreter's lock. A short request therefore shares the cores with a long one, and never waits for
it. Between two runs, work that no client waits for is dropped. A request that waits for a language
model holds no thread.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from threading import Lock
from typing import NamedTuple

from decisiontool.errors import InputError, shorten_error
from decisiontool.runs import run_lookup
from decisiontool.serving import request_size
from decisiontool.serving.batcher import DynamicBatcher, Job
from decisiontool.serving.live_model import ModelSnapshot
from decisiontool.serving.pipeline import (
    DecisionPipeline,
    PendingDecision,
    UnloggedDecision,
    ValidRequest,
)
from decisiontool.serving.request_size import RequestSize, SizeEstimator
from decisiontool_runtime.deciding.replies import Reply
from decisiontool_runtime.engine.parallel import before_run, count_threads
from decisiontool_runtime.heads.support import Fit
from decisiontool_runtime.schema.api import DecisionRequest
from decisiontool_store.errors import StoreError

MODEL_ALIASES = ("jev-latest", run_lookup.LIVE)
"""Model names that mean whichever head answers. So does any name that starts with `jev-`."""

_SHORT, _MEDIUM, _LONG = range(3)
_MAX_TOKENS_BY_QUEUE = (160, 2048)
"""The most work, in tokens, of a short and of a medium request."""
_REQUESTS_PER_BATCH = 32


class UnknownModelError(InputError):
    """A request named a head other than the one that answers."""


class _QueuedRequest(NamedTuple):
    request: DecisionRequest
    model: str
    size: RequestSize


_RequestJob = Job[_QueuedRequest, Reply]


class RequestScheduler:
    """Answers and logs requests on background threads. Any thread may call it."""

    def __init__(
        self,
        pipeline: DecisionPipeline,
        refresh: Callable[[], ModelSnapshot],
        track_failures: Callable[[], AbstractContextManager[None]],
        record_failure: Callable[[Exception], None],
    ) -> None:
        self._pipeline, self._refresh = pipeline, refresh
        self._track_failures, self._record_failure = track_failures, record_failure
        self._sizes, self._log_lock = SizeEstimator(), Lock()
        self._head, self._answered_types = pipeline.model.snapshot.predictor, {"choice"}
        # A batch or a long request uses every core by itself. The second thread for short requests
        # keeps the cores busy while the first waits for the disk.
        self._queues: list[DynamicBatcher[_QueuedRequest, Reply]] = [
            DynamicBatcher(partial(self._work, _SHORT), _REQUESTS_PER_BATCH, threads=2),
            DynamicBatcher(partial(self._work, _MEDIUM), 1, threads=max(2, count_threads())),
            DynamicBatcher(partial(self._work, _LONG), 1),
        ]
        self._answered = DynamicBatcher(self._log_answered, _REQUESTS_PER_BATCH)
        self._pending: set[Future[Reply]] = set()

    def submit(self, request: DecisionRequest, model: str) -> "Future[Reply]":
        size = self._sizes.estimate(request)
        request_size.check_tokens(0, size, self._pipeline.config.max_tokens)
        # Some heads reread the state for each question, and even counting those tokens is work.
        queue = _choose_queue(size.state * len(request.questions) + size.question_work)
        if any(
            question.type not in self._answered_types for question in request.questions.values()
        ):
            queue = max(queue, _MEDIUM)  # The first question of a type may have to load a model.
        return self._queues[queue].submit(Job(_QueuedRequest(request, model, size)))

    def close(self) -> None:
        """Finish the queued requests, and stop the threads."""
        for queue in self._queues:  # A request only ever moves to a later queue.
            queue.close()
        for future in self._pending.copy():
            with suppress(CancelledError):
                future.exception()  # This waits, at most until the call's timeout.
        self._answered.close()

    def _work(self, queue: int, jobs: list[_RequestJob]) -> None:
        passed_on: list[tuple[_RequestJob, int]] = []
        with self._track_failures():
            model = self._refresh()
            if model.predictor is not self._head:
                self._head, self._answered_types = model.predictor, {"choice"}
                self._sizes.clear()
            if any(job.item.request.id is not None for job in jobs):
                self._pipeline.refresh_ids()
            ready = []
            for job, decided in self._decide(model, jobs, queue, passed_on):
                if isinstance(decided, PendingDecision):
                    self._await_llm(job, decided)
                else:
                    ready.append((job, decided))
            self._log(ready)
        for job, later_queue in passed_on:
            self._queues[later_queue].submit(job)

    def _await_llm(self, job: _RequestJob, pending: PendingDecision) -> None:
        def release(future: "Future[Reply]") -> None:
            self._pending.discard(future)
            is_answered = not future.cancelled() and future.exception() is None
            self._pipeline.release(pending, answered=is_answered)

        self._pending.add(job.future)
        job.future.add_done_callback(release)
        pending.escalation.when_done(
            partial(self._answered.submit, Job((job, pending), job.future))
        )

    def _log_answered(self, jobs: list[Job[tuple[_RequestJob, PendingDecision], Reply]]) -> None:
        with self._track_failures():
            items = (each.item for each in jobs)
            self._log([(job, self._pipeline.complete(pending)) for job, pending in items])

    def _decide(
        self,
        model: ModelSnapshot,
        jobs: Sequence[_RequestJob],
        queue: int,
        passed_on: list[tuple[_RequestJob, int]],
    ) -> list[tuple[_RequestJob, UnloggedDecision | PendingDecision]]:
        """Decide the jobs together, or one by one if that fails.

        A request that breaks the head, as a corrupt image does, then fails alone. A job that proves
        too long for this queue is appended to `passed_on`, with the queue that it needs.
        """
        before_run.set(partial(_require_client, jobs))
        try:
            batch, too_long = [], []
            for job, valid, fit in self._validate(model, jobs):
                if (needed := _choose_queue(fit.tokens + job.item.size.question_work)) > queue:
                    too_long.append((job, needed))
                else:
                    batch.append((job, valid, fit))
            decided = self._pipeline.decide(model, [x[1] for x in batch], [x[2] for x in batch])
            passed_on += too_long
            return [(job, decision) for (job, _, _), decision in zip(batch, decided, strict=True)]
        except StoreError:
            raise
        except Exception as error:
            failure = error
        # A cancelled job's error is no failure, since its images may have been deleted under it.
        waiting = [job for job in jobs if not job.future.done()]
        if len(jobs) > 1:
            return [x for job in waiting for x in self._decide(model, [job], queue, passed_on)]
        if waiting and not isinstance(failure, InputError):
            if isinstance(failure, ValueError):  # Refusals are handled above, so this is a bug.
                failure = RuntimeError(shorten_error(failure))
            self._record_failure(failure)
        jobs[0].finish(failure)
        return []

    def _validate(
        self, model: ModelSnapshot, jobs: Sequence[_RequestJob]
    ) -> list[tuple[_RequestJob, ValidRequest, Fit]]:
        """Refuse the requests that are invalid or too long, and return the others."""
        head, max_tokens = model.predictor, self._pipeline.config.max_tokens
        valid, accepted = [], []
        for job in jobs:
            request, name, size = job.item
            try:
                _check_model(name, model.deployment.head_name)
                checked = self._pipeline.validate(model, request)
                request_size.check_first_fields(head, checked.prepared, size, max_tokens)
                valid.append((job, checked))
            except (ValueError, InputError) as error:
                job.finish(error)
        fits = head.fits([checked.prepared.record for _, checked in valid]) if valid else []
        for (job, checked), fit in zip(valid, fits, strict=True):
            try:
                request_size.check_tokens(fit.tokens, job.item.size, max_tokens)
                accepted.append((job, checked, fit))
            except InputError as error:
                job.finish(error)
        return accepted

    def _log(self, decided: Sequence[tuple[_RequestJob, UnloggedDecision]]) -> None:
        if not decided:
            return
        for job, _ in decided:
            self._sizes.mark_answered(job.item.size)
            self._answered_types.update(q.type for q in job.item.request.questions.values())
        # Jobs are claimed inside the lock, so that a client can leave until its write begins.
        with self._log_lock:
            claimed = [(job, decision) for job, decision in decided if job.claim()]
            results = self._pipeline.log([decision for _, decision in claimed])
        for (job, _), result in zip(claimed, results, strict=True):
            job.finish(result)


def _choose_queue(tokens: int) -> int:
    return bisect_left(_MAX_TOKENS_BY_QUEUE, tokens)


def _require_client(jobs: Sequence[_RequestJob]) -> None:
    if all(job.future.done() for job in jobs):
        raise CancelledError


def _check_model(name: str, head: str) -> None:
    if not name.startswith("jev-") and name not in (*MODEL_ALIASES, head):
        message = f"no model is called {name[:100]} here. Use {MODEL_ALIASES[0]}, or {head}"
        raise UnknownModelError(message)
