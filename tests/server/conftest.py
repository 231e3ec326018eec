import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest
from typesafe_sdk import RetryPolicy, TypeSafeClient

from decisiontool import Workspace

KEY = "a-key-that-is-long-enough"


class Server:
    """A real `serve` process, on a free port of loopback."""

    def __init__(self, process, workspace, key, stack):
        self.process, self.workspace, self.key, self._stack = process, workspace, key, stack
        self.url = process.stdout.readline().decode().removeprefix("Serving on ").strip()
        assert self.url.startswith("http://127.0.0.1:"), "the server didn't start"

    def sdk(self, **given):
        own = {"base_url": self.url, "api_key": self.key or "any", "timeout": 60}
        return self._stack.enter_context(
            TypeSafeClient(retry=RetryPolicy(max_retries=0), **own | given)
        )

    def connect(self):
        return HTTPConnection(self.url.removeprefix("http://"), timeout=60)

    def send(self, path, body=None, **headers):
        usual = {"content-type": "application/json"}
        usual |= {"authorization": f"Bearer {self.key}"} if self.key else {}
        headers = usual | {name.replace("_", "-"): value for name, value in headers.items()}
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
        with closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        parsed = json.loads(text) if "json" in reply.headers["content-type"] else text
        return SimpleNamespace(status=reply.status, body=parsed, headers=reply.headers)

    def ask(self, state="stolen wallet", **more):
        return self.send("/v1/systemone", request(state, **more))

    def report(self, body):
        return self.send("/v1/outcomes", body)


def request(state="stolen wallet", **more):
    options = dict.fromkeys(["billing", "cards", "fraud", "travel"])
    questions = {"answer": {"type": "choice", "criteria": options}}
    return {"model": "jev-latest", "state": state, "questions": questions} | more


@contextmanager
def running(workspace, *flags, key=""):
    command = [sys.executable, "-m", "decisiontool", "serve", "--port", "0", *map(str, flags)]
    own = {"DECISIONTOOL_WORKSPACE": str(workspace.path), "DECISIONTOOL_API_KEY": key}
    with ExitStack() as stack:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | own)
        stack.enter_context(process)
        stack.callback(process.kill)
        yield Server(process, workspace, key, stack)


@pytest.fixture
def make_request():
    return request


@pytest.fixture
def serve(workspace):
    """Starts a server of the test's own, on its workspace."""
    with ExitStack() as stack:
        yield lambda *flags, **given: stack.enter_context(running(workspace, *flags, **given))


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny_profile):
    """One with a key, for tests that change no head and no policy."""
    workspace = Workspace(tmp_path_factory.mktemp("served") / "workspace")
    (workspace.path / "profiles").mkdir(parents=True)
    shutil.copy(tiny_profile, workspace.path / "profiles/default.toml")
    with running(workspace, key=KEY) as own:
        yield own
