"""A server under load: its memory, a kill, and a store that grows. Run it on an idle machine.

    python benchmarks/endurance.py [STUDY ...]

Every load is a fixed number of requests on loopback, from 16 clients, with 77 options.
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


def _ready(bench: Bench) -> tuple[Sequence[str], Iterator[str]]:
    """The options, and endless distinct messages."""
    bench.workspace.simulate("banking77", n=N, options="all")
    bench.workspace.select(bench.workspace.train().run, promote=True, force=True)
    rows = learners.rows_of(bench, None)
    return rows[0]["options"], (f"{rows[i % N]['state']} {i}" for i in count())


def memory(bench: Bench) -> Iterator[PageBlock]:
    (options, states), rows = _ready(bench), []
    with load.serving(bench.workspace.path) as server:
        rows.append(["0", f"{server.megabytes:,.0f}", "", ""])
        for done in range(5_000, 50_001, 5_000):
            took = load.timed(server, options, islice(states, 5_000), CLIENTS)
            figures = (server.megabytes, took.per_second, took.p99_ms)
            rows.append([f"{done:,}", *(f"{each:,.0f}" for each in figures)])
    yield Table("", [label("requests"), *map(Column, ("MB", "a second", "p99 ms"))], rows)


def kill(bench: Bench) -> Iterator[PageBlock]:
    """Each decision is followed by its outcome. The kills fall at different points of a drain."""
    (options, states), decided, reported = _ready(bench), set[str](), set[str]()
    for most in (300, 1_050, 1_200, 1_400, 2_500):
        with load.serving(bench.workspace.path) as server:

            def both(client: load.Client, state: str, until: int = len(decided) + most) -> None:
                decided.add(own := client.ask(state)["id"])
                client.post("/v1/outcomes", {"id": own, "outcome": True})
                reported.add(own)
                if len(decided) >= until:
                    server.process.kill()

            with suppress(OSError, HTTPException):
                load.timed(server, options, islice(states, 2 * most), CLIENTS, both)
    logged = {row["id"]: row["outcome"] for row in learners.rows_of(bench, None)}
    lost = len(decided - logged.keys()), sum(not logged.get(own) for own in reported)
    yield (
        f"Five kills: {len(decided):,} decisions and {len(reported):,} outcomes acknowledged, "
        f"{lost[0]} and {lost[1]} lost. The audit passed: {bench.workspace.verify_audit().passed}."
    )


def growth(bench: Bench) -> Iterator[PageBlock]:
    """The store is filled through the inbox, with one real decision under new ids and states."""
    (options, states), path, rows, size = _ready(bench), bench.workspace.path, [], 0
    bench.workspace.decide(next(states), options=list(options))
    ((_, log_id, model),) = inbox.read_oldest(path, 1)
    assert isinstance(model, inbox.InboxDecision)
    random = np.random.default_rng(0)

    def made_up(state: str) -> tuple[Any, None]:
        own, chances = secrets.token_hex(8), random.dirichlet([0.2] * len(options)).tolist()
        fields = [replace(model.fields[0], probabilities=chances)]
        return replace(model, id=own, token=own, state=json.dumps(state), fields=fields), None

    def drained(decisions: int) -> float:
        inbox.append_decisions(path, log_id, list(map(made_up, islice(states, decisions))))
        began = time.perf_counter()
        with connection.transaction(path):
            return time.perf_counter() - began

    for wanted in (10_000, 100_000, 1_000_000):
        while size < wanted:
            drained(part := min(wanted - size, 50_000))
            size += part
        figures = [(path / connection.DATABASE_FILE).stat().st_size / (1 << 20), drained(2_000)]
        with load.serving(path) as server:
            took = load.timed(server, options, islice(states, 5_000), CLIENTS)
            figures += [took.per_second, took.p99_ms, server.megabytes]
        for command in ("log stats", "audit verify"):
            figures += measure(command, str(path))
        rows.append([f"{wanted:,}", *(f"{each:,.1f}" for each in figures)])
        print(rows[-1], file=sys.stderr, flush=True)
    titles = ("store MB", "drain of 2,000, s", "served a second", "p99 ms", "server MB")
    more = ("log stats, s", "MB", "audit verify, s", "MB")
    yield Table("", [label("decisions"), *map(Column, (*titles, *more))], rows)


if __name__ == "__main__":
    main({each.__name__: each for each in (memory, kill, growth)}, __doc__)
