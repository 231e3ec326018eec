"""Times the dashboard in a pseudo-terminal, with 200 runs and 1,000,000 per-record rows.

    python benchmarks/dashboard.py [WORKSPACE]

If a workspace is named, it is built once and kept. One run is trained on Banking77. The others are
copies of it, with noise added to its answers to 5,000 rows of 77 options. Each time is measured
from a key press, or from the start of the process, until the terminal receives the new figure.
"""

import csv
import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles
from typing import Any

RUNS, IMPORTED_ROWS = 200, 1_000_000
LEARNERS = ("caps-brier", "caps-log", "positive-sft", "kto", "poem")
COMMAND = [sys.executable, "-m", "decisiontool"]


def build(folder: Path) -> None:
    import numpy as np

    from decisiontool import Workspace
    from decisiontool.evaluation.labelled import results
    from decisiontool.evaluation.labelled.predictions import LabelledPredictions
    from decisiontool.labels import labelled_splits
    from decisiontool.learning.inference import predict_logits
    from decisiontool.logs.option_catalog import OptionCatalog
    from decisiontool.runs import heads, run_lookup
    from decisiontool.stats import bootstrap
    from decisiontool_runtime.heads.predictions import Predictions
    from decisiontool_store.tracking import runs

    workspace = Workspace(folder)
    workspace.simulate("banking77", n=4900, options="all")
    workspace.select(workspace.train(name="real").run, promote=True, force=True)
    with workspace.open_log() as (db, log):
        real = run_lookup.get_run(db, runs.list_all(db)[-1].run_id)
        checkpoints = runs.read_checkpoints(db, real.run_id)
    grouped = OptionCatalog().group_rows(
        labelled_splits.load_default_split(workspace, log, real, "unlogged").rows
    )
    base = predict_logits(heads.load_head(workspace, real), grouped.records)
    bootstrap.RESAMPLES = 20  # The intervals' precision doesn't affect the timings.
    for i in range(RUNS):
        run, learner, n = real, LEARNERS[i % 5], 500 * (1 + i // 20)
        if i:
            changes: dict[str, Any] = {"learner": learner, "seed": i // 5 % 4, "n": n}
            run = replace(
                real, run_id=f"r{i}", name=f"run-{i}", data_sha256=f"{learner}{n}", **changes
            )
            with workspace.begin_write() as db:
                runs.add(db, run, checkpoints, {}, {})
        logits = base + np.random.default_rng(i).normal(0, 2 - i / RUNS, base.shape).astype("f4")
        predicted = Predictions.from_logits(grouped.fields, logits)
        answered = LabelledPredictions.attach(grouped.rows, predicted)
        results.score_and_store(
            workspace, answered, results.EvaluationSubject(run.name, log, run), "unlogged"
        )
    with (folder / "requests.jsonl").open("w") as file:
        for record in grouped.records * 16:
            file.write(json.dumps({"state": record.state}) + "\n")
    with (folder / "tickets.csv").open("w", newline="") as file:
        rows = ((f"ticket {i}", f"queue {i % 40}", i % 7 > 0) for i in range(IMPORTED_ROWS))
        csv.writer(file).writerows([("text", "action", "outcome"), *rows])


def run_instrumented(notes: str) -> None:
    """Run the dashboard, and write its longest hold on the store's lock to the file `notes`."""
    from decisiontool.cli.main import main
    from decisiontool_store import connection

    held, locked = [], connection._locked

    @contextmanager
    def timed_lock(workspace: Path, wait: float) -> Iterator[None]:
        with locked(workspace, wait):
            began = time.perf_counter()
            yield
            held.append(time.perf_counter() - began)

    connection._locked, sys.argv[1:3] = timed_lock, ["dashboard"]
    try:
        main()
    finally:
        Path(notes).write_text(json.dumps({"held": max(held), "torch": "torch" in sys.modules}))


class Terminal:
    def __init__(self, folder: Path, columns: int, lines: int, *flags: str) -> None:
        self._notes, (self._fd, child_fd) = folder / "notes.json", pty.openpty()
        fcntl.ioctl(child_fd, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        command = [
            sys.executable,
            __file__,
            "--child",
            str(self._notes),
            "--workspace",
            str(folder),
        ]
        self._began = time.perf_counter()
        self._process = subprocess.Popen(
            [*command, *flags],
            stdin=child_fd,
            stdout=child_fd,
            stderr=child_fd,
            env=os.environ
            | {"TERM": "xterm-256color", "COLUMNS": str(columns), "LINES": str(lines)},
        )
        os.close(child_fd)

    def wait_for(self, words: str, keys: str = "") -> float:
        """Send `keys`, wait for `words`, and return the seconds since the keys or the start."""
        began, seen = time.perf_counter() if keys else self._began, b""
        os.write(self._fd, keys.encode())
        while words.encode() not in seen:
            if not select.select([self._fd], [], [], 120)[0]:
                raise TimeoutError(words)
            seen = seen[-200:] + os.read(self._fd, 1 << 16)
        return time.perf_counter() - began

    def idle(self, seconds: float) -> None:
        end = time.perf_counter() + seconds
        while (left := end - time.perf_counter()) > 0:
            if select.select([self._fd], [], [], left)[0]:
                os.read(self._fd, 1 << 16)

    def time_threshold_moves(self) -> str:
        """Move the threshold up thirty steps and down again, in bursts, and summarise the times."""
        times = []
        for i, stop in enumerate([*range(1, 31), *range(29, -1, -1)]):
            times.append(
                1000 * self.wait_for(f"Threshold 0.{stop:02}0", "\x1b[C" if i < 30 else "\x1b[D")
            )
            self.idle(0.6 if i % 6 == 5 else 0.08)
        return f"median {median(times):.0f} ms, 95th percentile {quantiles(times, n=20)[-1]:.0f} ms"

    def close(self) -> str:
        os.write(self._fd, b"q")
        try:
            while os.read(self._fd, 1 << 16):
                pass
        except OSError:
            self._process.wait()
        notes = json.loads(self._notes.read_text())
        return f"longest hold {1000 * notes['held']:.0f} ms; torch imported: {notes['torch']}"


def measure(folder: Path) -> None:
    # Each tab's key, and some text that appears once the tab has loaded.
    views = {"2": "At the cursor", "4": "Means over", "5": "Bins", "6": "errors in"}
    views |= {"7": "By option", "8": "Newest"}
    for size in ((80, 24), (200, 50)):
        paints = []
        for _ in range(5):
            paints.append((terminal := Terminal(folder, *size)).wait_for("run-5"))
            terminal.close()
        print(f"{size}: first paint, with the table filled: median {median(paints):.2f} s")
        (terminal := Terminal(folder, *size)).wait_for("run-5")
        opened = [f"{terminal.wait_for(words, key):.2f}" for key, words in views.items()]
        opened.append(f"{terminal.wait_for('All options', '3'):.2f}")
        terminal.idle(2)
        print(f"  opening tabs 2, 4 to 8 and 3: {', '.join(opened)} s")
        print(
            f"  threshold move: {terminal.time_threshold_moves()}; {terminal.close()}", flush=True
        )
    background = {
        "train": ["train", "--learner", "caps-brier", "--epochs", "100"],
        "decide": ["decide"],
        "log import": ["log", "import", str(folder / "tickets.csv"), "--log", "imported"],
    }
    for name, words in background.items():
        (terminal := Terminal(folder, 200, 50)).wait_for("run-5")
        terminal.wait_for("All options", "3")
        with (folder / "requests.jsonl").open() as requests:
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            command = [*COMMAND, *words, "--workspace", str(folder)]
            process = subprocess.Popen(command, stdin=requests, **quiet)
        terminal.idle(1 if name == "log import" else 8)
        moves, overlapped = terminal.time_threshold_moves(), process.poll() is None
        terminal.wait_for("Newest", "8")
        terminal.idle(3)
        print(f"beside {name} (throughout: {overlapped}): {moves}; {terminal.close()}", flush=True)
        process.wait()
        subprocess.run([*COMMAND, "log", "list", "--workspace", str(folder)], check=True, **quiet)
    seconds = (terminal := Terminal(folder, 200, 50, "--log", "imported")).wait_for("imported")
    print(
        f"Log tab of {IMPORTED_ROWS:,} interactions: {terminal.wait_for('By option', '7'):.1f} s",
        end="",
    )
    print(f", after {seconds:.2f} s to start; {terminal.close()}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        run_instrumented(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(sys.argv[1] if sys.argv[1:] else scratch)
        if not (path / "tickets.csv").exists():
            build(path)
        measure(path)
