"""Tests outcomes, promotions and signals against a running server."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from pathlib import Path
from threading import Event, Lock

import pytest
from typesafe_sdk import Choice, RetryPolicy, TypeSafeBadRequestError, TypeSafeClient

from decisiontool.server import runner
from decisiontool.serving.pipeline import DecideConfig
from decisiontool_store.connection import transaction
from decisiontool_store.serving import promotions

# Names that give the untrained head little to go on.
QUEUES = {"billing": "today", "cards": "again", "fraud": "now", "travel": "urgent"}
ASK = {"queue": Choice(criteria=dict.fromkeys(QUEUES.values()))}


def test_served_outcomes_train_a_better_head_that_goes_live_with_no_request_lost(
    serve, tiny_default_profile, labelled_texts
):
    server = serve(explore=0.8, seed=0)
    client, workspace = server.sdk(), server.workspace

    held_out = labelled_texts[400:500]

    def accuracy():
        texts, labels = zip(*held_out, strict=True)
        with ThreadPoolExecutor(8) as threads:
            replies = list(threads.map(lambda text: client.system_one(text, ASK), texts))
        choices = [reply.answers["queue"].choice for reply in replies]
        right = [choice == QUEUES[label] for choice, label in zip(choices, labels, strict=True)]
        return sum(right) / len(right), {reply.model for reply in replies}

    outcomes = []
    for text, label in labelled_texts[:400]:
        reply = client.system_one(text, ASK)
        action = reply.raw_http_response.json()["answers"]["queue"]["action"]
        target = {"request_id": reply.request_id, "question": "queue"}
        outcomes.append(target | {"outcome": action == QUEUES[label]})
    assert server.report(outcomes).body == {"accepted": 400, "orphans": [], "unchecked": []}
    before, _ = accuracy()
    run = workspace.train()
    assert run.n == 400

    def send_until_promoted(_):
        models = []
        while not (done.is_set() and models[-1:] == [run.run]) and len(models) < 5000:
            models.append(client.system_one("pin", ASK).model)
            begun.set()
            time.sleep(0.02)  # The promotion shares this process's GIL.
        return models

    begun, done = Event(), Event()
    with ThreadPoolExecutor(2) as threads:
        streams = threads.map(send_until_promoted, range(2))
        begun.wait(60)
        try:
            assert workspace.select(promote=True).promoted
            assert client.system_one("pin", ASK).model == run.run
        finally:
            done.set()
        seen = list(streams)
    assert {model for models in seen for model in models} == {"start", run.run}
    assert all(models == sorted(models, key=run.run.__eq__) for models in seen)
    after, models = accuracy()
    assert before < 0.5
    assert after > 0.8
    assert models == {run.run}

    policy = workspace.set_policy(changes={"threshold": 1.0}, reason="An audit", activate=True)
    reply = client.system_one("please", ASK).raw_http_response.json()
    assert (reply["policy"], reply["answers"]["queue"]["route"]) == (policy.policy, "defer")
    assert workspace.verify_audit().passed


def read_outcomes(workspace, *ids):
    workspace.export_log("rows.jsonl")
    with Path("rows.jsonl").open() as file:
        rows = {row["id"]: row for row in map(json.loads, file)}
    return [rows[each]["outcome"] for each in ids]


@pytest.mark.parametrize("flushed", [False, True])
def test_a_list_of_outcomes_is_recorded_whole_or_not_at_all(server, flushed):
    first, second = (server.ask(state).body["id"] for state in ("pin", "hotel"))
    if flushed:
        server.workspace.log_stats()
    good = {"id": first, "outcome": True}
    for bad, key in [
        ({"correction": "no such option"}, "correction"),
        ({"question": "other", "outcome": True}, "question"),
        ({"outcome": 1}, "outcome"),
        ({"outcom": True}, "outcom"),
    ]:
        reply = server.report([good, {"id": second} | bad])
        assert (reply.status, reply.body["detail"][0]["loc"][:3]) == (422, ["body", 1, key])
    assert server.report([good, {"id": second}]).status == server.report([good, 7]).status == 422
    assert server.report([good] * 1001).status == 400
    assert read_outcomes(server.workspace, first, second) == [None, None]

    reply = server.report([good, {"id": second, "outcome": "wrong"}])
    assert reply.body["accepted"] == 2
    assert read_outcomes(server.workspace, first, second) == [True, False]


def test_an_outcome_may_come_before_its_decision(server):
    assert server.report({"id": "early", "outcome": False}).body["orphans"] == ["early"]
    server.ask(id="early")
    assert read_outcomes(server.workspace, "early") == [False]


def test_the_server_goes_on_while_another_command_holds_the_store(server):
    old = server.ask().body["id"]
    with transaction(server.workspace.path, write=True):
        promotions.update_change_stamp(server.workspace.path)  # A change that can't be read yet.
        new = server.ask().body["id"]
        results = [server.report({"id": each, "outcome": True}).body for each in (old, new)]
    assert [each["unchecked"] for each in results] == [[old], []]
    assert read_outcomes(server.workspace, old, new) == [True, True]


def test_a_request_whose_client_has_left_is_dropped_from_the_queue(server, make_request):
    def send(name):
        (connection := server.connect()).request("POST", "/v1/systemone", *build_arguments(name))
        time.sleep(0.3)
        return connection

    def build_arguments(name):
        return json.dumps(make_request(id=name)), {"authorization": f"Bearer {server.key}"}

    server.ask()
    with closing(sqlite3.connect(server.workspace.path / "inbox.sqlite")) as db:
        db.execute("BEGIN IMMEDIATE")  # The first request now blocks the second.
        first = send("stays")
        send("leaves").close()
        time.sleep(0.3)
    with closing(first):
        assert first.getresponse().status == 200
    assert "repeated" not in server.ask(id="leaves").body


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_stop_under_load_loses_nothing_that_was_acknowledged(serve_process, stop):
    server, decided, reported, once = serve_process, [], {}, Lock()
    assert server.send("/v1/models", authorization="").status == 403

    def work(client):
        with suppress(OSError, HTTPException):
            for i in range(200):
                decided.append(record_id := server.ask(f"pin {client} {i}").body["id"])
                assert server.report({"id": record_id, "outcome": i % 3 == 0}).status == 200
                reported[record_id] = i % 3 == 0
                if len(reported) >= 120 and once.acquire(blocking=False):
                    getattr(server.process, stop)()

    with ThreadPoolExecutor(8) as threads:
        working = threads.map(work, range(8))
        while len(reported) < 40 and server.process.poll() is None:
            time.sleep(0.01)
        server.workspace.log_stats()  # So that some are in the store, and some in the inbox.
        list(working)
    assert server.process.wait(60) == (0 if stop == "terminate" else -signal.SIGKILL)
    assert 120 <= len(reported) < 1600
    stored = dict(zip(decided, read_outcomes(server.workspace, *decided), strict=True))
    assert reported.items() <= stored.items()
    assert server.workspace.verify_audit().passed


def test_the_commands_flags_reach_the_server(cli, monkeypatch):
    received = {}
    monkeypatch.setattr(
        runner, "serve", lambda _, config, **keywords: received.update(keywords, config=config)
    )
    flags = "--explore 0.3 --seed 4 --profile tuned --max-tokens 9 --max-options 5 --max-waiting 7"
    cli("serve", *flags.split())
    assert received["config"] == DecideConfig(profile="tuned", explore=0.3, seed=4, max_tokens=9)
    assert (received["max_options"], received["max_waiting"]) == (5, 7)

    monkeypatch.setenv("DECISIONTOOL_API_KEY", "")
    cli("serve")
    assert received["config"] == DecideConfig(max_tokens=16_384)
    assert (received["max_options"], received["max_waiting"], received["key"]) == (255, 256, None)

    cli("serve", "--llm-url", "http://127.0.0.1:1/v1", "--llm-model", "m", "--llm-price", "$1, 2")
    keys = {"url": "http://127.0.0.1:1/v1", "model": "m", "price": [1, 2]}
    assert received["config"].llm.overrides == keys


def test_the_real_program_serves_a_real_head_with_no_key(workspace, tiny_default_profile):
    command = [sys.executable, "-m", "decisiontool", "serve", "--port", "0", "--max-options", "4"]
    env = os.environ | {"DECISIONTOOL_WORKSPACE": str(workspace.path), "DECISIONTOOL_API_KEY": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            url = process.stdout.readline().removeprefix("Serving on ").strip()
            assert url.startswith("http://127.0.0.1:")
            retry = RetryPolicy(max_retries=0)
            with TypeSafeClient(base_url=url, api_key="any", retry=retry) as client:
                assert client.system_one("pin", ASK).model == "start"
                with pytest.raises(TypeSafeBadRequestError, match="at most 4"):
                    client.system_one("pin", {"q": Choice(criteria=dict.fromkeys("abcde"))})
        finally:
            process.kill()
