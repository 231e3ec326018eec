"""Counts requests, answers and outcomes for Prometheus. No label holds a client's text."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import choose_encoder
from starlette.responses import Response

from decisiontool_runtime.deciding.replies import Reply
from decisiontool_store.outcomes import OutcomeEvent

CLIENT_GONE_STATUS = 499
"""The status that is counted when a client leaves before its reply. nginx uses the same number."""

_PATHS = frozenset({"/v1/systemone", "/v1/outcomes", "/v1/models", "/health", "/metrics"})
_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_OUTCOME_LABELS = {True: "right", False: "wrong", None: "unstated"}


class ServerMetrics:
    """The metrics of one server, which start from zero with it."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "decisiontool_requests_total",
            f"HTTP requests. Status {CLIENT_GONE_STATUS} means that the client left.",
            ["path", "status"],
            registry=registry,
        )
        self._seconds = Histogram(
            "decisiontool_request_duration_seconds",
            "The time from a request's headers to its reply.",
            ["path"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.in_progress = Gauge(
            "decisiontool_requests_in_progress",
            "The requests that count towards --max-waiting now.",
            registry=registry,
        )
        answers = Counter(
            "decisiontool_answers_total",
            "Answered questions, by their route. In shadow mode, by the route they would take.",
            ["route"],
            registry=registry,
        )
        self._answers = {route: answers.labels(route) for route in ("act", "llm", "defer")}
        self._answer_count = self._deferred_count = 0
        Gauge(
            "decisiontool_deferral_share",
            "The share of answers that were deferred since the server started.",
            registry=registry,
        ).set_function(self._compute_deferral_share)
        self._llm_calls = Counter(
            "decisiontool_llm_calls_total",
            "Cases that were due to go to the language model, by `answered` or the reason why not.",
            ["result"],
            registry=registry,
        )
        self._llm_dollars = Counter(
            "decisiontool_llm_dollars_total", "The cost of those calls.", registry=registry
        )
        outcomes = Counter(
            "decisiontool_outcomes_total",
            "Recorded outcomes. An unstated outcome has only a correction or an action.",
            ["outcome"],
            registry=registry,
        )
        self._outcomes = {value: outcomes.labels(name) for value, name in _OUTCOME_LABELS.items()}

    def count_request(self, path: str, status: int, seconds: float) -> None:
        path = path if path in _PATHS else "other"
        self._requests.labels(path, status).inc()
        if status != CLIENT_GONE_STATUS:
            self._seconds.labels(path).observe(seconds)

    def count_answers(self, reply: Reply) -> None:
        if reply.get("repeated"):
            return
        for answer in reply["answers"].values():
            route = answer.get("would", answer["route"])
            self._answers[route].inc()
            self._answer_count += 1
            self._deferred_count += route == "defer"
            if calls := answer.get("llm"):
                for call in calls.values() if answer["type"] == "independent" else [calls]:
                    self._llm_calls.labels(call.get("reason", "answered")).inc()
                    self._llm_dollars.inc(call.get("cost", 0))

    def count_outcomes(self, events: Iterable[OutcomeEvent]) -> None:
        for event in events:
            self._outcomes[event.outcome].inc()

    def render(self, accept_header: str) -> Response:
        encode, content_type = choose_encoder(accept_header)
        return Response(encode(self._registry), headers={"content-type": content_type})

    def _compute_deferral_share(self) -> float:
        return self._deferred_count / self._answer_count if self._answer_count else float("nan")
