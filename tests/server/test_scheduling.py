"""Tests that short requests overtake long ones, and that abandoned work is dropped."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event, Semaphore

import pytest

from decisiontool.server import parsing
from decisiontool_runtime.engine.parallel import map_runs
from decisiontool_runtime.heads.support import Fit
from tests.server.conftest import wait_for_metric

LONG_STATE = "hold " + "pin " * 5000
GONE = ("decisiontool_requests_total", {"path": "/v1/systemone", "status": "499"})
IN_PROGRESS = ("decisiontool_requests_in_progress", {})


class BlockingHead:
    """Makes a state that starts with "hold" take 100 runs, which wait until `release` is set."""

    def __init__(self, predictor, monkeypatch):
        self.entered, self.release, self.runs, self.states = Semaphore(0), Event(), 0, []
        self._predict = predictor.predict
        monkeypatch.setattr(predictor, "predict", self.predict)

    def predict(self, records, folds=None):
        self.states += [record.state for record in records]
        if any(record.state.startswith("hold") for record in records):
            map_runs(self._run, range(100))
        return self._predict(records, folds)

    def _run(self, _):
        self.runs += 1
        self.entered.release()
        assert self.release.wait(60)


@pytest.fixture
def head(serve, fake_predictor, monkeypatch):
    """It needs `serve`, so that it is released before the servers are stopped."""
    head = BlockingHead(fake_predictor, monkeypatch)
    yield head
    head.release.set()


def describe_options(count, words):
    criteria = {f"option {i}": "word " * words for i in range(count)}
    return {"answer": {"type": "choice", "criteria": criteria}}


def start_request(server, body):
    (connection := server.connect()).request("POST", "/v1/systemone", json.dumps(body))
    return connection


@pytest.mark.parametrize("kind", ["state", "options", "pairs"])
def test_shorter_requests_overtake_several_long_ones(
    serve, head, fake_predictor, monkeypatch, make_request, kind
):
    body = make_request(LONG_STATE if kind == "state" else "hold")
    if kind == "options":
        body["questions"] = describe_options(100, 100)
    if kind == "pairs":  # Only the head knows that this request is long.
        monkeypatch.setattr(
            fake_predictor,
            "fits",
            lambda records: [Fit(9000 * (r.state == "hold")) for r in records],
        )
    server = serve()
    connections = [start_request(server, body) for _ in range(5)]
    assert head.entered.acquire(timeout=60)
    wait_for_metric(server, *IN_PROGRESS, 5)
    assert server.ask("cards").body["answers"]["answer"]["choice"] == "cards"
    assert server.ask("fraud " * 1000).body["answers"]["answer"]["choice"] == "fraud"
    wait_for_metric(server, *IN_PROGRESS, 5)
    head.release.set()
    for connection in connections:
        with closing(connection):
            assert connection.getresponse().status == 200


def test_a_short_request_is_answered_while_a_large_body_is_parsed(serve, head, monkeypatch):
    validate = parsing.validate_request

    def validate_slowly(value, *limits):
        if "meta" in value:
            head.entered.release()
            assert head.release.wait(60)
        return validate(value, *limits)

    monkeypatch.setattr(parsing, "validate_request", validate_slowly)
    server = serve()
    with ThreadPoolExecutor(1) as threads:
        large = threads.submit(server.ask, meta="m" * 100_000)
        assert head.entered.acquire(timeout=60)
        assert (server.ask().status, large.done()) == (200, False)
        head.release.set()
        assert large.result().status == 200


def test_long_work_stops_when_its_client_leaves(serve, head, make_request, warning_codes):
    server = serve()
    running = start_request(server, make_request(LONG_STATE, id="running"))
    assert head.entered.acquire(timeout=60)
    queued = start_request(server, make_request(LONG_STATE + "queued", id="queued"))
    wait_for_metric(server, *IN_PROGRESS, 2)
    running.close()
    queued.close()
    wait_for_metric(server, *GONE, 2)
    head.release.set()

    assert server.ask("pin " * 5000).status == 200  # It waits in the same queue as the other two.
    assert head.runs < 100
    assert sum(state.startswith("hold") for state in head.states) == 1
    assert ["repeated" in server.ask(id=name).body for name in ("running", "queued")] == [False] * 2
    assert (server.send("/health").status, warning_codes()) == (200, [])


def test_a_decision_is_not_logged_if_its_client_leaves_during_the_last_run(
    serve, fake_predictor, monkeypatch, make_request
):
    server, predict, entered, release = serve(), fake_predictor.predict, Event(), Event()

    def predict_in_one_run(records):
        entered.set()
        assert release.wait(60)
        return predict(records)

    monkeypatch.setattr(fake_predictor, "predict", predict_in_one_run)
    with closing(start_request(server, make_request(LONG_STATE, id="leaves"))):
        assert entered.wait(60)
    wait_for_metric(server, *GONE, 1)
    release.set()
    assert server.ask(LONG_STATE, id="stays").status == 200
    assert server.report([{"id": x, "outcome": True} for x in ("leaves", "stays")]).body == {
        "accepted": 2,
        "orphans": ["leaves"],
        "unchecked": [],
    }


def test_a_long_request_keeps_its_policy_while_a_new_one_goes_live(serve, head, make_request):
    server = serve()
    with closing(start_request(server, make_request(LONG_STATE))) as connection:
        assert head.entered.acquire(timeout=60)
        server.workspace.set_policy(changes={"threshold": 1.0}, reason="An audit", activate=True)
        short = server.ask().body
        head.release.set()
        long = json.load(connection.getresponse())
    routes = [(reply["policy"], reply["answers"]["answer"]["route"]) for reply in (long, short)]
    assert routes == [(1, "act"), (2, "defer")]
    assert server.workspace.verify_audit().passed


def test_options_count_towards_the_token_limit_but_not_towards_usage(serve, head):
    server = serve(max_tokens=100)
    # Each option has 2 tokens in its name and 7 in its description, so the ten have 90.
    questions = describe_options(10, 7)
    assert server.ask("pin " * 10, questions=questions).body["usage"]["input_tokens"] == 10
    head.states.clear()
    for state, asked in (("pin " * 11, questions), ("pin", describe_options(255, 150))):
        detail = server.ask(state, questions=asked).body["detail"]
        assert detail["error_type"] == "max_tokens_exceeded"
        assert "fewer options" in detail["message"]
    assert head.states == []


def test_a_request_that_breaks_the_head_fails_alone(serve, head, fake_predictor, monkeypatch):
    def predict(records):
        if any(record.state == "breaks" for record in records):
            raise RuntimeError("a corrupt input")
        return head.predict(records)

    server = serve()
    monkeypatch.setattr(fake_predictor, "predict", predict)
    monkeypatch.setattr("decisiontool_runtime.engine.parallel.count_threads", lambda: 1)
    with ThreadPoolExecutor(5) as threads:
        for _ in range(2):  # Both threads for short requests are held, so the rest form a batch.
            threads.submit(server.ask, "hold")
            assert head.entered.acquire(timeout=60)
        replies = threads.map(server.ask, ["pin", "breaks", "cards"])
        wait_for_metric(server, *IN_PROGRESS, 5)
        head.release.set()
        assert [reply.status for reply in replies] == [200, 500, 200]
