"""Times the default path beside two embedding libraries and release 0.1, for peers.py."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import learners
import load
import numpy as np
from quality import Bench, N
from speed import measure

from decisiontool.report.blocks import Column, PageBlock, Table, label

ROUNDS, SINGLES, REQUESTS, CLIENTS = 3, 300, 3000, 16
LIBRARIES = ("sentence-transformers", "fastembed")
RELEASE = "e0353f54779ffe07781267f4ffdc514f414dd6d3"
COLD_JOB = (f"log simulate banking77 --n {N} --options all", "train", "eval")
COMPARISONS = (
    ("Cold simulate, train and eval; the whole script, s", "cold", "sentence-transformers script"),
    ("Bulk decide, logged, with start-up; encode alone, s", "bulk", "sentence-transformers encode"),
    ("The same; fastembed's embed alone, s", "bulk", "fastembed encode"),
    ("One served request, logged; one encode, ms", "one", "sentence-transformers one"),
    ("The same; one fastembed embed, ms", "one", "fastembed one"),
    (f"Requests a second from {CLIENTS} clients; release 0.1", "rate", "release rate"),
    ("Their 99th percentile; release 0.1, ms", "p99", "release p99"),
    ("The server's memory; release 0.1, MB", "memory", "release memory"),
    ('A cold decide "text"; release 0.1, s', "start", "release start"),
)


def _time_library(library: str, texts: Path, *, offline: bool = True) -> dict[str, float]:
    script = Path(__file__).with_name("plain.py")
    command = [sys.executable, str(script), library, str(texts), str(SINGLES)]
    environment = os.environ | ({"HF_HUB_OFFLINE": "1"} if offline else {})
    began = time.time()
    report = json.loads(subprocess.check_output(command, env=environment))
    return {
        f"{library} script": report["ended"] - began,
        f"{library} encode": report["ended"] - report["began"],
        f"{library} one": report["one"] * 1000,
    }


def _time_training(workspace: Path) -> float:
    """Return the seconds of the cold job in a new workspace, and leave its head live."""
    shutil.rmtree(workspace, ignore_errors=True)
    seconds = sum(measure(command, str(workspace))[0] for command in COLD_JOB)
    measure("select --promote --force", str(workspace))
    shutil.rmtree(workspace / "cache")
    return seconds


def _time_serving(
    workspace: Path, texts: Sequence[str], options: Sequence[str]
) -> dict[str, float]:
    """Time a cold `decide` and a server. No process gets the same text twice."""
    start = median(measure('decide "My card never came"', str(workspace))[0] for _ in range(5))
    with load.start_server(workspace) as server:
        one = load.measure_load(server, options, texts[:SINGLES], 1).median_ms
        busy = load.measure_load(server, options, texts[SINGLES:][:REQUESTS], CLIENTS)
        memory = server.megabytes
    return {
        "start": start,
        "one": one,
        "rate": busy.per_second,
        "p99": busy.p99_ms,
        "memory": memory,
    }


def _install_release(folder: Path) -> dict[str, str]:
    """Install release 0.1 from git, and return the variables that make Python run it."""
    source = f"git+{Path(__file__).resolve().parents[1].as_uri()}@{RELEASE}"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
    subprocess.run([*pip, str(folder), source], check=True, stdout=sys.stderr)
    return {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}


def speed(bench: Bench) -> Iterator[PageBlock]:
    """Time every side in every round, so that a slow spell doesn't affect only one of them."""
    bench.workspace.simulate("banking77", n=N, options="all")
    rows = [row for split in (None, "test") for row in learners.export_rows(bench, split)]
    texts, options = [row["state"] for row in rows], rows[0]["options"]
    timings = defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as name:
        ours, old, path, requests = (Path(name, x) for x in ("ours", "old", "texts", "requests"))
        path.write_text(json.dumps(texts[:1]))
        for library in LIBRARIES:  # No timed run includes a download.
            _time_library(library, path, offline=False)
        path.write_text(json.dumps(texts))
        requests.write_text(
            "".join(json.dumps({"state": x, "options": options}) + "\n" for x in texts)
        )
        release = _install_release(Path(name, "release"))
        with patch.dict(os.environ, release):
            _time_training(old)
        for _ in range(ROUNDS):
            figures = {k: v for x in LIBRARIES for k, v in _time_library(x, path).items()}
            figures["cold"] = _time_training(ours)
            figures |= _time_serving(ours, texts, options)
            measure("log stats", str(ours))  # The server's backlog isn't the next command's work.
            figures["bulk"] = measure("decide", str(ours), requests)[0]
            with patch.dict(os.environ, release):
                figures |= {
                    f"release {k}": v for k, v in _time_serving(old, texts, options).items()
                }
            print(figures, file=sys.stderr, flush=True)
            for key, value in figures.items():
                timings[key].append(value)

    def format_range(values: Any) -> str:
        digits = 0 if median(values) > 100 else 1 if median(values) > 10 else 2
        return f"{median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"

    yield Table(
        f"{len(texts):,} messages; {os.cpu_count()} cores, {platform.machine()}; {ROUNDS} rounds",
        [label(""), *map(Column, ("ours", "against", "ratio"))],
        [
            [title, *map(format_range, (timings[a], timings[b], np.divide(timings[a], timings[b])))]
            for title, a, b in COMPARISONS
        ],
    )
