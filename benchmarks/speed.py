"""Measures the time and memory of the main commands. Run it on an idle machine.

    python benchmarks/speed.py [--tuned | --best]

Each command is a new process in a new workspace, so nothing is cached but the downloaded model.
"""

import argparse
import os
import platform
import shlex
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
QUICK_COMMANDS = ("--help", "report")

# A child's peak memory starts from its parent's, so a small process in between does the measuring.
_WATCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
allow_gate, *arguments = sys.argv[1:]
command = [sys.executable, "-m", "decisiontool", *arguments]
result = subprocess.run(command, stdout=subprocess.DEVNULL)
if (allow_gate, result.returncode) != ("True", 3):
    result.check_returncode()
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(
    command: str, workspace: str, stdin: Path = Path(os.devnull), *, allow_gate: bool = False
) -> tuple[float, float]:
    """Run a command, and return its seconds and its peak resident megabytes.

    With `allow_gate`, exit code 3 (a gate that wasn't met) isn't an error.
    """
    shared = ("DECISIONTOOL_CACHE", "DECISIONTOOL_LOG")
    environment = {name: value for name, value in os.environ.items() if name not in shared}
    with stdin.open("rb") as lines:
        output = subprocess.check_output(
            [sys.executable, "-c", _WATCHER, str(allow_gate), *shlex.split(command)],
            env=environment | {"DECISIONTOOL_WORKSPACE": workspace},
            stdin=lines,
        )
    seconds, peak = map(float, output.split())
    return seconds, peak / (1 << (20 if sys.platform == "darwin" else 10))


def tabulate_timings(timings: Mapping[str, tuple[float, float]]) -> Table:
    return Table(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}",
        [label("command"), Column("seconds"), Column("peak MB")],
        [[command, f"{s:.2f}", f"{mb:,.0f}"] for command, (s, mb) in timings.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    job: tuple[str, ...]
    group = parser.add_mutually_exclusive_group()
    for flag, job in (("--tuned", TUNED_JOB), ("--best", BEST_JOB)):
        group.add_argument(flag, dest="job", action="store_const", const=job, help="; ".join(job))
    job = parser.parse_args().job or MAIN_JOB
    with tempfile.TemporaryDirectory() as folder:
        timings = {command: measure(command, folder) for command in job}
        seconds, megabytes = zip(*timings.values(), strict=True)
        timings["all of the above"] = sum(seconds), max(megabytes)
        for command in QUICK_COMMANDS if job == MAIN_JOB else ():
            seconds, megabytes = zip(*(measure(command, folder) for _ in range(5)), strict=True)
            timings[f"{command} (median of 5)"] = median(seconds), max(megabytes)
    print(markdown.render([tabulate_timings(timings)]))


if __name__ == "__main__":
    main()
