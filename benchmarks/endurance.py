"""Measures a server's memory, its losses when killed, and its speed as the store grows.

    python benchmarks/endurance.py [STUDY ...]

Run it on an idle machine. Every load is a fixed number of requests with 77 options, sent on
loopback by 16 clients.
"""

import json
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from http.client import HTTPException
from itertools import count, islice
from typing import Any

import learners
import load
import numpy as np
from quality import Bench, N, main
from speed import measure

from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool_store import connection, inbox

CLIENTS = 16


def _deploy(bench: Bench) -> tuple[Sequence[str], Iterator[str]]:
    """Train and promote a head. Return the options, and an endless stream of distinct messages."""
    bench.workspace.simulate("banking77", n=N, options="all")
    bench.workspace.select(bench.workspace.train().run, promote=True, force=True)
    rows = learners.export_rows(bench, None)
    return rows[0]["options"], (f"{rows[i % N]['state']} {i}" for i in count())


def memory(bench: Bench) -> Iterator[PageBlock]:
    (options, states), rows = _deploy(bench), []
    with load.start_server(bench.workspace.path) as server:
        rows.append(["0", f"{server.megabytes:,.0f}", "", ""])
        for done in range(5_000, 50_001, 5_000):
            result = load.measure_load(server, options, islice(states, 5_000), CLIENTS)
            figures = (server.megabytes, result.per_second, result.p99_ms)
            rows.append([f"{done:,}", *(f"{x:,.0f}" for x in figures)])
    yield Table("", [label("requests"), *map(Column, ("MB", "a second", "p99 ms"))], rows)


def kill(bench: Bench) -> Iterator[PageBlock]:
    """Kill the server at different points in emptying its inbox, and count the lost writes."""
    (options, states), decided, reported = _deploy(bench), set[str](), set[str]()
    for requests in (300, 1_050, 1_200, 1_400, 2_500):
        with load.start_server(bench.workspace.path) as server:

            def decide_and_report(
                client: load.Client, state: str, kill_at: int = len(decided) + requests
            ) -> None:
                decided.add(decision_id := client.ask(state)["id"])
                client.post("/v1/outcomes", {"id": decision_id, "outcome": True})
                reported.add(decision_id)
                if len(decided) >= kill_at:
                    server.process.kill()

            with suppress(OSError, HTTPException):
                load.measure_load(
                    server, options, islice(states, 2 * requests), CLIENTS, decide_and_report
                )
    logged = {row["id"]: row["outcome"] for row in learners.export_rows(bench, None)}
    lost = (
        len(decided - logged.keys()),
        sum(not logged.get(decision_id) for decision_id in reported),
    )
    yield (
        f"Five kills: {len(decided):,} decisions and {len(reported):,} outcomes acknowledged, "
        f"{lost[0]} and {lost[1]} lost. The audit passed: {bench.workspace.verify_audit().passed}."
    )


def growth(bench: Bench) -> Iterator[PageBlock]:
    """Fill the store through the inbox with copies of one decision, and time it at each size."""
    (options, states), path, rows, size = _deploy(bench), bench.workspace.path, [], 0
    bench.workspace.decide(next(states), options=list(options))
    ((_, log_id, template),) = inbox.read_oldest(path, 1)
    assert isinstance(template, inbox.InboxDecision)
    random = np.random.default_rng(0)

    def copy_decision(state: str) -> tuple[Any, None]:
        decision_id, probabilities = (
            secrets.token_hex(8),
            random.dirichlet([0.2] * len(options)).tolist(),
        )
        fields = [replace(template.fields[0], probabilities=probabilities)]
        return replace(
            template, id=decision_id, token=decision_id, state=json.dumps(state), fields=fields
        ), None

    def time_drain(decisions: int) -> float:
        inbox.append_decisions(path, log_id, list(map(copy_decision, islice(states, decisions))))
        began = time.perf_counter()
        with connection.transaction(path):
            return time.perf_counter() - began

    for target in (10_000, 100_000, 1_000_000):
        while size < target:
            time_drain(part := min(target - size, 50_000))
            size += part
        figures = [(path / connection.DATABASE_FILE).stat().st_size / (1 << 20), time_drain(2_000)]
        with load.start_server(path) as server:
            result = load.measure_load(server, options, islice(states, 5_000), CLIENTS)
            figures += [result.per_second, result.p99_ms, server.megabytes]
        for command in ("log stats", "audit verify"):
            figures += measure(command, str(path))
        rows.append([f"{target:,}", *(f"{x:,.1f}" for x in figures)])
        print(rows[-1], file=sys.stderr, flush=True)
    titles = ("store MB", "flush of 2,000, s", "served a second", "p99 ms", "server MB")
    more = ("log stats, s", "MB", "audit verify, s", "MB")
    yield Table("", [label("decisions"), *map(Column, (*titles, *more))], rows)


if __name__ == "__main__":
    main({x.__name__: x for x in (memory, kill, growth)}, __doc__)
