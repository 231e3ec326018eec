"""Times importing and deciding as the log grows. Run it on an idle machine.

    python benchmarks/scale.py

Rows are the bundled sample's messages, each made distinct by a number, with random actions.
"""

import csv
import json
import os
import tempfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from speed import measure, tabulate_timings

from decisiontool.data.datasets import loader
from decisiontool.events import ignore_event
from decisiontool.report.render import markdown

SAMPLE = loader.load("support_sample", ignore_event)
EXAMPLES, LABELS = SAMPLE.splits["train"], SAMPLE.labels


def make_state(i: int) -> str:
    return f"{EXAMPLES[i % len(EXAMPLES)].state} Order {i}."


def generate_rows(count: int) -> Iterator[tuple[object, ...]]:
    draws, began = np.random.default_rng(0).random((count, 2)), datetime(2026, 1, 1)
    yield "id", "state", "action", "propensity", "outcome", "time"
    for i, (pick, propensity) in enumerate(draws):
        gold = EXAMPLES[i % len(EXAMPLES)].label
        action = gold if pick < 0.6 else LABELS[int(pick * 1e6) % len(LABELS)]
        when = (began + timedelta(seconds=30 * i)).isoformat() + "Z"
        yield f"t-{i}", make_state(i), action, 1 - propensity, str(action == gold).lower(), when


def write_log(folder: Path, count: int) -> Path:
    with (path := folder / f"rows-{count}.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(generate_rows(count))
    return path


def main() -> None:
    os.environ.pop("DECISIONTOOL_CACHE", None)  # The commands use the workspace's cache.
    timings = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for count in (10_000, 100_000, 1_000_000):
            path, workspace = write_log(folder, count), str(folder / str(count))
            timings[f"log import, {count:,} rows"] = measure(f"log import {path}", workspace)
        timings["the same file again"] = measure(f"log import {path}", workspace)
        timings["log stats, 1,000,000 rows"] = measure("log stats", workspace)
        requests = folder / "requests.jsonl"
        requests.write_text(
            "".join(json.dumps({"state": make_state(-i)}) + "\n" for i in range(1, 5001))
        )
        timings["decide, 5,000 new texts"] = measure("decide", workspace, requests)
    print(markdown.render([tabulate_timings(timings)]))


if __name__ == "__main__":
    main()
