import json
import socket
import time
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from threading import Thread
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typesafe_sdk import RetryPolicy, TypeSafeClient

from decisiontool import Workspace
from decisiontool.server import limits
from decisiontool.server.runner import create_server
from decisiontool.serving.pipeline import DecideConfig
from decisiontool.serving.service import DecisionService
from tests.serving.fake_program import start_program

KEY = "a-key-that-is-long-enough"


class Server:
    """Sends requests to a server on loopback, directly or through the official SDK."""

    def __init__(self, url, workspace, key, stack):
        assert url.startswith("http://127.0.0.1:"), "the server didn't start"
        self.url, self.workspace, self.key, self._stack = url, workspace, key, stack

    def sdk(self, **overrides):
        settings = {"base_url": self.url, "api_key": self.key or "any", "timeout": 60} | overrides
        client = TypeSafeClient(retry=RetryPolicy(max_retries=0), **settings)
        return self._stack.enter_context(client)

    def connect(self):
        return HTTPConnection(self.url.removeprefix("http://"), timeout=60)

    def send(self, path, body=None, **headers):
        defaults = {"content-type": "application/json"}
        defaults |= {"authorization": f"Bearer {self.key}"} if self.key else {}
        headers = defaults | {name.replace("_", "-"): value for name, value in headers.items()}
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
        with closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        parsed = json.loads(text) if "json" in reply.headers["content-type"] else text
        return SimpleNamespace(status=reply.status, body=parsed, headers=reply.headers)

    def ask(self, state="stolen wallet", **more):
        return self.send("/v1/systemone", build_request(state, **more))

    def report(self, body):
        return self.send("/v1/outcomes", body)


def build_request(state="stolen wallet", **more):
    options = dict.fromkeys(["billing", "cards", "fraud", "travel"])
    questions = {"answer": {"type": "choice", "criteria": options}}
    return {"model": "jev-latest", "state": state, "questions": questions} | more


def read_metrics(server):
    """Return a function that gives a sample's value by its name and labels, or None."""
    families = text_string_to_metric_families(server.send("/metrics").body)
    samples = [sample for family in families for sample in family.samples]
    return lambda name, **labels: next(
        (x.value for x in samples if (x.name, x.labels) == (name, labels)), None
    )


def wait_for_metric(server, name, labels, value):
    for _ in range(6000):
        if read_metrics(server)(name, **labels) == value:
            return
        time.sleep(0.01)
    pytest.fail(f"{name} never became {value}")


@contextmanager
def run_in_thread(workspace, key=None, max_waiting=limits.QUEUE_LENGTH, **settings):
    with ExitStack() as stack:
        config = DecideConfig(**{"max_tokens": limits.TOKENS} | settings)
        service = stack.enter_context(closing(DecisionService(workspace, config)))
        server = create_server(workspace, service, key, limits.OPTIONS, max_waiting)
        # asyncio turns off Nagle's algorithm only on a socket that names its protocol.
        listener = stack.enter_context(socket.socket(proto=socket.IPPROTO_TCP))
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        (thread := Thread(target=server.run, args=([listener],), daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        yield Server(f"http://127.0.0.1:{listener.getsockname()[1]}", workspace, key, stack)


@pytest.fixture
def make_request():
    return build_request


@pytest.fixture
def serve(workspace):
    """Starts a server on the test's workspace, in a thread."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(run_in_thread(workspace, **settings))


@pytest.fixture
def serve_process(workspace, fake_predictor):
    """A real `serve` process with a key and a `FakePredictor`. It has a `process` attribute."""
    workspace.decide("pin", options=["cards"])  # This stores a run for the untrained head.
    with ExitStack() as stack:
        process = start_program(workspace, "serve", "--port", 0, DECISIONTOOL_API_KEY=KEY)
        stack.enter_context(process)
        stack.callback(process.kill)
        url = process.stdout.readline().removeprefix("Serving on ").strip()
        server = Server(url, workspace, KEY, stack)
        server.process = process
        yield server


@pytest.fixture(scope="module")
def module_resources():
    with ExitStack() as stack:
        yield SimpleNamespace(stack=stack, server=None)


@pytest.fixture
def server(module_resources, fake_predictor, tmp_path_factory):
    """A server with a key and a `FakePredictor`, shared by tests that change no head or policy."""
    if module_resources.server is None:
        workspace = Workspace(tmp_path_factory.mktemp("served") / "workspace")
        module_resources.server = module_resources.stack.enter_context(
            run_in_thread(workspace, KEY)
        )
    return module_resources.server
