"""Measures what the store costs a decision: the append, the flush and `audit verify`.

    python benchmarks/storage.py [DECISIONS] [WORKSPACE]

No model runs. Each decision has 77 options and a text of its own. Times are CPU time over all
threads and child processes, beside the wall clock. Pass a new WORKSPACE folder to keep the store.
"""

import json
import resource
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from decisiontool.context import Context
from decisiontool.serving.audit_verification import verify_audit
from decisiontool_store import connection, inbox, logs
from decisiontool_store.inbox_file import get_inbox_file
from decisiontool_store.serving import policies
from decisiontool_store.sql import utc_now

OPTIONS = tuple(f"a_customer_intent_{number}" for number in range(77))
QUESTION = ("choice", "null", OPTIONS, json.dumps([None] * len(OPTIONS), separators=(",", ":")))
RANDOM = np.random.default_rng(0)


def make_entries(count: int, policy_sha256: str) -> list[tuple[inbox.InboxDecision, None]]:
    entries = []
    for row in RANDOM.dirichlet([0.2] * len(OPTIONS), count):
        token, top = secrets.token_hex(8), OPTIONS[row.argmax()]
        field = inbox.InboxField(
            "answer", "", QUESTION, row.tolist(), float(row.max()), top, "passed", "act", top, 1.0
        )
        state = json.dumps(f"My card hasn't arrived yet, and I ordered it as {token}.")
        now = utc_now().isoformat(timespec="microseconds")
        decision = inbox.InboxDecision(
            token, token, state, now, "run", "0" * 64, 1, [field], policy_sha256=policy_sha256
        )
        entries.append((decision, None))
    return entries


def read_cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@contextmanager
def report(title: str, count: int) -> Iterator[None]:
    """Print the block's cost for each of `count` decisions, and the process's peak memory."""
    cpu, wall = read_cpu_seconds(), time.perf_counter()
    yield
    cpu, wall = read_cpu_seconds() - cpu, time.perf_counter() - wall
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    figures = f"{1000 * cpu / count:.3f} | {1000 * wall / count:.3f} | {peak:.0f}"
    print(f"| {title} | {figures} |", flush=True)


def measure(path: Path, total: int) -> None:
    with connection.transaction(path, write=True) as db:
        log_id = logs.create(db, "default", simulated=False, settings={}).log_id
        policies.ensure_initial(db, log_id, "benchmark")
        digest = policies.read_by_version(db, log_id)[1].sha256

    inbox_file = get_inbox_file(path)  # A server holds this too, which keeps its connection open.

    def flush(title: str, count: int) -> None:
        with report(f"{title} of {count:,}", count), connection.transaction(path):
            pass

    def append(count: int) -> None:
        for done in range(0, count, 500):
            inbox.append_decisions(path, log_id, make_entries(min(500, count - done), digest))

    print("| Step | CPU, ms a decision | Wall, ms a decision | Peak MB so far |\n|---|--:|--:|--:|")
    entries = make_entries(1000, digest)
    with report("Append one at a time", 1000):
        for entry in entries:
            inbox.append_decisions(path, log_id, [entry])
    flush("First flush", 1000)
    entries = make_entries(1000, digest)
    with report("Append 500 at a time", 1000):
        inbox.append_decisions(path, log_id, entries[:500])
        inbox.append_decisions(path, log_id, entries[500:])
    flush("Flush", 1000)
    append(5000)
    flush("Flush", 5000)
    for done in range(8000, total, 20_000):
        append(min(20_000, total - done))
        with connection.transaction(path):
            pass
    append(1000)
    flush(f"With {total:,} stored, a flush", 1000)
    inbox_file.close()
    with report(f"`audit verify` of {total:,}", total):
        result = verify_audit(Context(path), None)
    assert (result.passed, result.records) == (True, total), result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        decisions = int(sys.argv[1]) if sys.argv[1:] else 100_000
        measure(Path(sys.argv[2] if sys.argv[2:] else folder), max(decisions, 9000))
