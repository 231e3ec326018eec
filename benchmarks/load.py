"""Starts a server on loopback, and loads it with clients that each send one request at a time."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

_TIMEOUT_SECONDS = 300
_HEADERS = (
    b"POST %s HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\n\r\n"
)
_REQUEST = b'{"model": "jev-latest", "state": %s, "questions": %s}'


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    url: str

    @property
    def megabytes(self) -> float:
        return float(psutil.Process(self.process.pid).memory_info().rss / (1 << 20))


@contextmanager
def start_server(workspace: Path, *flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "decisiontool", "serve", "--port", "0", *flags]
    variables = {"DECISIONTOOL_WORKSPACE": str(workspace), "DECISIONTOOL_API_KEY": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as process:
        try:
            assert process.stdout is not None
            # The first line is "Serving on URL".
            yield Server(process, process.stdout.readline().split()[-1].decode())
        finally:
            process.terminate()


class Client:
    """Sends requests on one connection.

    It writes HTTP by hand, because the clients share the server's cores, and `http.client` spends
    several times as much processor time on a request.
    """

    def __init__(self, server: Server, options: Sequence[str]) -> None:
        host, _, port = server.url.removeprefix("http://").rpartition(":")
        self._socket = socket.create_connection((host, int(port)), timeout=_TIMEOUT_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")
        questions = {"answer": {"type": "choice", "criteria": dict.fromkeys(options)}}
        self._questions = json.dumps(questions).encode()

    def ask(self, state: str) -> Any:
        return json.loads(self.ask_unparsed(state))

    def ask_unparsed(self, state: str) -> bytes:
        body = _REQUEST % (json.dumps(state).encode(), self._questions)
        return self._exchange("/v1/systemone", body)

    def post(self, path: str, body: Any) -> Any:
        return json.loads(self._exchange(path, json.dumps(body).encode()))

    def close(self) -> None:
        self._replies.close()
        self._socket.close()

    def _exchange(self, path: str, body: bytes) -> bytes:
        self._socket.sendall(_HEADERS % (path.encode(), len(body)) + body)
        status, length = self._replies.readline(), None
        while (line := self._replies.readline()).strip():
            if line.startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        if length is None or len(reply := self._replies.read(length)) < length:
            raise ConnectionError("The server closed the connection before it had replied.")
        if not status.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"{status.decode().strip()}: {reply.decode()}")
        return reply


@dataclass(frozen=True)
class LoadResult:
    per_second: float
    median_ms: float
    p99_ms: float


def measure_load(
    server: Server,
    options: Sequence[str],
    states: Iterable[str],
    clients: int,
    send: Callable[[Client, str], object] = Client.ask_unparsed,
) -> LoadResult:
    """Call `send` once for each state, from `clients` threads, and time the calls."""
    queue, latencies = iter(list(states)), list[float]()

    def work(_: int) -> None:
        with closing(Client(server, options)) as client:
            for state in queue:
                began = time.perf_counter()
                send(client, state)
                latencies.append(time.perf_counter() - began)

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(work, range(clients)))
    median, p99 = np.percentile(latencies, [50, 99]) * 1000
    return LoadResult(len(latencies) / (time.perf_counter() - began), median, p99)
