"""The main job's times and memory, printed as Markdown. Run it on an idle machine.

    python benchmarks/speed.py [--tuned | --best]

Each command is a new process in a new workspace, so nothing is cached but the downloaded model.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import median

from decisiontool.report.blocks import Column, Table, label
from decisiontool.report.render import markdown

MAIN_JOB = (
    "log simulate banking77 --n 5000",
    "train --learner caps-brier --n 5000",
    "eval",
    "report",
)
TUNED_JOB = ("log simulate emotion --n 5000", "train --profile tuned", "eval")
BEST_JOB = (
    "log simulate banking77 --n 5000 --options all",
    "train --profile best",
    "eval --off-policy",
    "eval",
)
QUICK = ("--help", "report")

# A child's peak memory starts from its parent's, so a small process in between does the measuring.
_WATCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
command = [sys.executable, "-m", "decisiontool", *sys.argv[1:]]
subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(command: str, workspace: str, stdin: Path = Path(os.devnull)) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    shared = ("DECISIONTOOL_CACHE", "DECISIONTOOL_LOG")
    environment = {name: value for name, value in os.environ.items() if name not in shared}
    with stdin.open("rb") as lines:
        output = subprocess.check_output(
            [sys.executable, "-c", _WATCHER, *command.split()],
            env=environment | {"DECISIONTOOL_WORKSPACE": workspace},
            stdin=lines,
        )
    seconds, peak = map(float, output.split())
    return seconds, peak / (1 << (20 if sys.platform == "darwin" else 10))


def table_of(found: Mapping[str, tuple[float, float]]) -> Table:
    return Table(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}",
        [label("command"), Column("seconds"), Column("peak MB")],
        [[command, f"{s:.2f}", f"{mb:,.0f}"] for command, (s, mb) in found.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    job: tuple[str, ...]
    other = parser.add_mutually_exclusive_group()
    for flag, job in (("--tuned", TUNED_JOB), ("--best", BEST_JOB)):
        other.add_argument(flag, dest="job", action="store_const", const=job, help="; ".join(job))
    job = parser.parse_args().job or MAIN_JOB
    with tempfile.TemporaryDirectory() as folder:
        found = {command: measure(command, folder) for command in job}
        seconds, megabytes = zip(*found.values(), strict=True)
        found["all of the above"] = sum(seconds), max(megabytes)
        for command in QUICK if job == MAIN_JOB else ():
            seconds, megabytes = zip(*(measure(command, folder) for _ in range(5)), strict=True)
            found[f"{command} (median of 5)"] = median(seconds), max(megabytes)
    print(markdown.render([table_of(found)]))


if __name__ == "__main__":
    main()
