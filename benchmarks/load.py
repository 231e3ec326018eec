"""Starts a server on loopback, and loads it with clients that each send one request at a time."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import psutil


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
    def __init__(self, server: Server, options: Sequence[str]) -> None:
        self._connection = HTTPConnection(server.url.removeprefix("http://"), timeout=60)
        self._questions = {"answer": {"type": "choice", "criteria": dict.fromkeys(options)}}

    def ask(self, state: str) -> Any:
        body = {"model": "jev-latest", "state": state, "questions": self._questions}
        return self.post("/v1/systemone", body)

    def post(self, path: str, body: Any) -> Any:
        headers = {"content-type": "application/json"}
        self._connection.request("POST", path, json.dumps(body).encode(), headers)
        response = self._connection.getresponse()
        reply = json.loads(response.read())
        if response.status != 200:
            raise RuntimeError(f"{response.status}: {reply}")
        return reply

    def close(self) -> None:
        self._connection.close()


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
    send: Callable[[Client, str], object] = Client.ask,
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
