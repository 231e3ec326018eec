"""The times and memory of docs/results.md, printed as Markdown. Run it on an idle machine.

    python benchmarks/speed.py [--tuned]

Each command is a new process in a new workspace, so nothing is cached but the downloaded model.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from statistics import median

from decisiontool.report import markdown
from decisiontool.report.blocks import Column, Table, label

MAIN_JOB = (
    "log simulate banking77 --n 5000",
    "train --learner caps-brier --n 5000",
    "eval",
    "report",
)
TUNED_JOB = ("log simulate emotion --n 5000", "train --profile tuned", "eval")
QUICK = ("--help", "report")


def measure(command: str, folder: str) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    shared = ("DECISIONTOOL_CACHE", "DECISIONTOOL_LOG")
    environment = {name: value for name, value in os.environ.items() if name not in shared}
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "decisiontool", *command.split()],
        env=environment | {"DECISIONTOOL_WORKSPACE": folder},
        stdout=sys.stderr,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"decisiontool {command} failed.")
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    return time.perf_counter() - began, kilobytes / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuned", action="store_true", help="time LoRA on emotion instead")
    tuned = parser.parse_args().tuned
    with tempfile.TemporaryDirectory() as folder:
        found = {
            command: measure(command, folder) for command in (TUNED_JOB if tuned else MAIN_JOB)
        }
        found["all of the above"] = (
            sum(s for s, _ in found.values()),
            max(m for _, m in found.values()),
        )
        for command in () if tuned else QUICK:
            seconds, megabytes = zip(*(measure(command, folder) for _ in range(5)), strict=True)
            found[f"{command} (median of 5)"] = median(seconds), max(megabytes)
    table = Table(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}",
        [label("command"), Column("seconds"), Column("peak MB")],
        [[command, f"{s:.2f}", f"{mb:,.0f}"] for command, (s, mb) in found.items()],
    )
    print(markdown.render([table]))


if __name__ == "__main__":
    main()
