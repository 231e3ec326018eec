import json
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import typesafe_sdk as sdk

from decisiontool.server import limits, parsing
from decisiontool.server.bodies import zstd

ASK = {"team": sdk.Choice(criteria={"cards": None, "fraud": None})}


def choice(count):
    return {"type": "choice", "criteria": {f"o{i}": None for i in range(count)}}


@pytest.mark.parametrize(
    ("client", "call", "error", "words"),
    [
        ({"model": "tulip"}, {}, sdk.TypeSafeBadRequestError, "no model is called tulip"),
        ({"api_key": "wrong"}, {}, sdk.TypeSafeAuthenticationError, "key is wrong"),
        ({}, {"extra_body": {"state": 7}}, sdk.TypeSafeUnprocessableEntityError, "state"),
    ],
)
def test_the_client_raises_its_own_class_with_our_reason(server, client, call, error, words):
    with pytest.raises(error, match=words) as raised:
        server.sdk(**client).system_one("pin", ASK, **call)
    assert raised.value.request_id


def test_a_base_url_that_ends_in_v1_gets_a_hint(server):
    with pytest.raises(sdk.TypeSafeNotFoundError, match="base URL has no /v1"):
        server.sdk(base_url=f"{server.url}/v1").system_one("pin", ASK)


@pytest.mark.parametrize(
    "path", ["/v1/systemone", "/v1/outcomes", "/v1/models", "/metrics", "/health/../v1"]
)
def test_no_key_is_403_and_a_wrong_one_401(server, path):
    headers = ("", "Bearer", f"Basic {server.key}", f"Bearer {server.key}x", "Bearer é")
    replies = [server.send(path, {}, authorization=header) for header in headers]
    assert [reply.status for reply in replies] == [403, 403, 403, 401, 401]
    assert {reply.body["detail"]["error_type"] for reply in replies} == {"authentication_error"}
    assert replies[-1].headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        ({"questions": {"q": choice(256)}}, "at most 255"),
        ({"questions": {"q": choice(0)}}, "at least one option"),
        ({"questions": {"q": {"type": "noul"}}}, "q: "),
        ({"questions": {"": choice(2)}}, "can't be empty"),
        ({"questions": {f"q{i}": choice(2) for i in range(513)}}, "more than 512 questions"),
        ({"questions": {f"q{i}": choice(251) for i in range(40)}}, "more than 10,000 options"),
        ({"questions": {"q": {"type": "box"}}}, {"error_type": "api_usage_error"}),
        ({"state": [float("nan")]}, "such as NaN"),
        ({"meta": float("inf")}, "such as NaN"),
        ({"state": "pin " * 20_000}, {"error_type": "max_tokens_exceeded"}),
        ({"temperature": 0}, {"error_type": "api_usage_error"}),
        ({"state": "a" * 256_001}, {"error_type": "max_tokens_exceeded"}),
        ({"state": [0] * 300_000}, {"error_type": "max_tokens_exceeded"}),
    ],
)
def test_a_request_past_a_limit_or_with_a_bad_question_is_400(server, change, detail):
    reply = server.ask(**change)
    assert reply.status == 400
    actual = reply.body["detail"]
    assert detail in actual if isinstance(detail, str) else detail.items() <= actual.items()


def test_the_long_context_header_lifts_the_limit_on_text(server, make_request):
    long = {"typesafe_danger_zone_long_context": "true"}
    assert server.send("/v1/systemone", make_request("a" * 300_000), **long).status == 200
    assert server.send("/v1/systemone", make_request("a" * 1_000_001), **long).status == 400


def test_a_body_of_long_numbers_is_refused_before_they_are_all_converted(server):
    """The body ends in broken JSON, which would give 422 if the parser reached it."""
    for number in (b"9" * 4000, b"0." + b"1" * 4000):
        reply = server.send("/v1/systemone", b"[" + (number + b",") * 100 + b"broken")
        assert (reply.status, reply.body["detail"]["error_type"]) == (400, "max_tokens_exceeded")


def test_a_schema_violation_is_422_with_its_location(server):
    reply = server.ask(questions={"harm": {"type": "score"}})
    (problem,) = reply.body["detail"]
    assert (reply.status, problem["type"]) == (422, "missing")
    assert problem["loc"] == ["body", "questions", "harm", "score", "criteria"]


@pytest.mark.parametrize(
    "state",
    [b"[" * 65 + b"]" * 65, b"[" * 100_000, b'"\xff"', b"null", b'"a'],
    ids=lambda state: repr(state[:8]),
)
def test_invalid_or_deeply_nested_json_is_422(server, make_request, state):
    sent = json.dumps(make_request("HERE")).encode().replace(b'"HERE"', state)
    assert server.send("/v1/systemone", sent).status == 422


def test_bodies_are_bounded_as_sent_and_as_decompressed(server, make_request):
    def status(content, **headers):
        return server.send("/v1/systemone", content, **headers).status

    good = json.dumps(make_request()).encode()
    packed, bomb = (zstd.compress(good + b" " * n) for n in (1000, limits.BODY_BYTES))
    assert len(bomb) < 2000
    statuses = [status(each, content_encoding="zstd") for each in (packed, bomb, packed[:-5], good)]
    assert statuses == [200, 413, 400, 400]
    empty = zstd.compress(b"")
    assert [status(empty * n + packed, content_encoding="zstd") for n in (3, 1000)] == [200, 400]
    # Refused by its header alone, before any of it is sent.
    assert status(b"", content_length=str(limits.BODY_BYTES + 1)) == 413
    assert status(good, content_encoding="gzip") == status(good, content_type="text/plain") == 415


def test_decompressed_bytes_count_towards_the_limit_on_bytes_in_flight(server, make_request):
    """The inbox is locked, so that the requests pile up."""
    packed = zstd.compress(json.dumps(make_request()).encode() + b" " * (30 << 20))
    with ThreadPoolExecutor(9) as threads:
        with closing(sqlite3.connect(server.workspace.path / "inbox.sqlite")) as db:
            db.execute("BEGIN IMMEDIATE")
            send = partial(server.send, "/v1/systemone", packed, content_encoding="zstd")
            sent = [threads.submit(send) for _ in range(9)]
            assert next(as_completed(sent)).result().status == 429
        assert sorted(each.result().status for each in sent) == [200] * 8 + [429]


def test_a_long_placeholder_is_refused_before_it_is_looked_for(server):
    assert server.ask(assets={"p" * 101: {"type": "image", "part": "a"}}).status == 422


def test_a_head_that_fails_shows_in_the_health_route(serve, workspace, tiny_profile):
    Path("broken.toml").write_text(
        f'extends = "{tiny_profile}"\n[head.noul]\ntype = "pair"\nbackbone = "./absent"'
    )
    server = serve(profile="broken.toml")
    assert (server.ask().status, server.send("/health").status) == (200, 200)
    assert server.ask(questions={"q": {"type": "noul", "instructions": "urgent"}}).status == 503
    assert (server.send("/health").status, server.ask().status) == (503, 200)


def test_a_path_or_a_link_is_never_opened(server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (picture := tmp_path / "private.png").write_bytes(b"\x89PNG\r\n\x1a\n")
        link = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for state in ({"images": [str(picture)]}, {"audio": [link]}, {"videos": ["media:a.mp4"]}):
            reply = server.ask(state)
            assert (reply.status, "opens neither" in reply.body["detail"]) == (400, True)
        assert server.ask("p", assets={"p": {"type": "image", "url": link}}).status == 422
        assert server.ask([{"type": "image_url", "image_url": {"url": link}}]).status == 200
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_head_that_reads_no_images_says_so(serve, tiny_profile):
    server = serve(profile=tiny_profile)
    with pytest.raises(sdk.TypeSafeBadRequestError, match="images"):
        server.sdk().system_one({"photo": sdk.Image(b"\x89PNG\r\n\x1a\n")}, ASK)


def test_a_server_with_no_key_under_overload_and_failure(serve, fake_predictor, make_request):
    server = serve(max_waiting=1)
    client = server.sdk()
    for headers in ({"Host": "elsewhere.example"}, {"Origin": "https://elsewhere.example"}):
        with pytest.raises(sdk.TypeSafePermissionDeniedError, match="loopback"):
            client.system_one("pin", ASK, extra_headers=headers)

    sent = json.dumps(make_request()).encode()
    with closing(server.connect()) as slow:
        slow.putrequest("POST", "/v1/systemone")
        slow.putheader("content-length", len(sent))
        slow.putheader("expect", "100-continue")
        slow.endheaders()
        assert b"100 Continue" in slow.sock.recv(100)  # This request now fills the queue.
        with pytest.raises(sdk.TypeSafeRateLimitError) as raised:
            client.system_one("pin", ASK)
        assert (raised.value.headers["retry-after"], server.send("/health").status) == ("1", 200)
        assert server.send("/metrics").status == 200
        slow.send(sent)
        assert slow.getresponse().status == 200
    assert server.send("/health").status == 200
    assert client.system_one("pin", ASK).model == "start"

    server.workspace.remove_log("default")
    with pytest.raises(sdk.TypeSafeInternalServerError, match="log has been removed"):
        client.system_one("pin", ASK)
    assert server.send("/health").status == 503


def test_another_address_needs_a_key_and_a_taken_port_is_named(cli, monkeypatch, workspace):
    monkeypatch.delenv("DECISIONTOOL_API_KEY", raising=False)
    for host in ("0.0.0.0", "::", "192.0.2.1"):
        assert "needs an API key" in cli("serve", "--host", host, code=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli("serve", "--port", taken.getsockname()[1], code=1).stderr
    assert not workspace.path.exists()


def test_a_real_head_enforces_the_token_limit(serve, tiny_default_profile, make_request):
    server = serve()
    reply = server.ask(state="pin " * 20_000)
    assert (reply.status, reply.body["detail"]["error_type"]) == (400, "max_tokens_exceeded")
    long = {"typesafe_danger_zone_long_context": "true"}
    assert server.send("/v1/systemone", make_request("a" * 300_000), **long).status == 200


def test_an_unexpected_error_gives_a_json_500_and_a_warning(
    serve, fake_predictor, monkeypatch, warning_codes
):
    server = serve()
    monkeypatch.setattr(parsing, "validate_request", lambda *arguments: 1 / 0)
    reply = server.ask()
    assert reply.status == 500
    assert "detail" in reply.body
    assert warning_codes() == ["requests_failing"]
