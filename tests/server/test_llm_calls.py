"""Tests that a slow language model holds up nobody else, and that a retry isn't paid for twice."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Semaphore
from types import SimpleNamespace

import pytest

from decisiontool.llm.settings import LlmConfig
from tests.fixtures.llm import answer_with
from tests.server.conftest import read_metrics, wait_for_metric


@pytest.fixture
def slow(serve, workspace, fake_predictor, llm):
    """A server whose model holds each state that starts with "hold" until `release` is set."""
    entered, release = Semaphore(0), Event()

    def respond(request):
        if request.case.startswith("hold"):
            entered.release()
            assert release.wait(60)
        return answer_with("fraud")

    llm.respond = respond
    workspace.set_policy(changes={"threshold": 0.9}, activate=True)
    config = LlmConfig({"url": llm.url, "model": "big", "check_share": 0, "price": [1, 1]})
    server = serve(llm=config, max_llm_waiting=9)
    yield SimpleNamespace(server=server, entered=entered, release=release)
    release.set()


def get_answer(response):
    return response.body["answers"]["answer"]


def test_slow_calls_hold_up_neither_the_head_nor_other_calls(slow):
    server = slow.server
    with ThreadPoolExecutor(9) as pool:
        held = [pool.submit(server.ask, f"hold {i}") for i in range(8)]
        assert all(slow.entered.acquire(timeout=60) for _ in held)
        assert [get_answer(server.ask(x))["route"] for x in ("cards", "odd")] == ["act", "llm"]
        held.append(pool.submit(server.ask, "hold last"))
        assert slow.entered.acquire(timeout=60)
        assert get_answer(server.ask("odd"))["llm"]["reason"] == "busy"
        assert get_answer(server.ask("cards"))["route"] == "act"
        slow.release.set()
        assert {get_answer(each.result())["route"] for each in held} == {"llm"}
    assert get_answer(server.ask("odd"))["route"] == "llm"
    metric = read_metrics(server)
    assert metric("decisiontool_llm_calls_total", result="answered") == 11
    assert metric("decisiontool_llm_dollars_total") == pytest.approx(
        server.workspace.report().bill.spent
    )


@pytest.mark.parametrize("more", [{}, {"id": "a"}])
def test_a_client_that_gave_up_and_retries_pays_once(slow, llm, make_request, more):
    server, body = slow.server, json.dumps(make_request("hold", **more))
    (connection := server.connect()).request("POST", "/v1/systemone", body)
    assert slow.entered.acquire(timeout=60)
    connection.close()
    gone = {"path": "/v1/systemone", "status": "499"}
    wait_for_metric(server, "decisiontool_requests_total", gone, 1)
    slow.release.set()
    assert get_answer(server.ask("hold", **more))["route"] == "llm"
    assert len(llm.requests) == 1 == server.workspace.log_stats().interactions
    server.ask("hold")  # The same text as a new case gets a call of its own.
    assert len(llm.requests) == 2
