"""Compares decisiontool with similar tools in a single run. Run it on an idle machine.

    make bench
    python benchmarks/peers.py [STUDY ...] [--split unlogged]

Every study uses Banking77 with 77 options, N = 5,000 and the default profile.
"""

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
from statistics import harmonic_mean, median
from typing import Any

import engines
import guarantee
import learners
import load
import numpy as np
from estimates import LOGS, ROWS, predict_split
from estimators.bandits import cressieread, gaussian, ips
from quality import Bench, N, main
from speed import measure

from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.stats import off_policy
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import Observations
from decisiontool_runtime.routing.exploration import EPSILON, ExplorationRule

ROUNDS, SINGLES, TURNS, REQUESTS_PER_TURN, CLIENTS = 3, 300, 4, 1200, 16
COLD_JOB = (f"log simulate banking77 --n {N} --options all", "train", "eval")


def _time_baseline(texts: Path) -> dict[str, float]:
    began, script = time.time(), Path(__file__).with_name("plain.py")
    report = json.loads(subprocess.check_output([sys.executable, script, texts, str(SINGLES)]))
    encoding = report["ended"] - report["began"]
    return {"script": report["ended"] - began, "encode": encoding, "one": report["one"] * 1000}


def _time_commands(folder: Path, texts: Sequence[str], options: Sequence[str]) -> dict[str, float]:
    workspace, requests = folder / "workspace", folder / "requests.jsonl"
    shutil.rmtree(workspace, ignore_errors=True)
    timings = {"cold": sum(measure(command, str(workspace))[0] for command in COLD_JOB)}
    timings["train"] = measure("train --seed 1", str(workspace))[0]
    measure("select --promote --force", str(workspace))
    shutil.rmtree(workspace / "cache")
    requests.write_text("".join(json.dumps({"state": t, "options": options}) + "\n" for t in texts))
    timings["bulk"] = measure("decide", str(workspace), requests)[0]
    return timings | _time_servers(workspace, texts, options)


def _time_servers(
    workspace: Path, texts: Sequence[str], options: Sequence[str]
) -> dict[str, float]:
    """Load a logging and a non-logging server in turn. Neither gets the same text twice."""
    timings, loads = {}, defaultdict[str, list[load.LoadResult]](list)
    with (
        load.start_server(workspace) as logged,
        load.start_server(workspace, "--no-log") as unlogged,
    ):
        servers = {"logged": logged, "unlogged": unlogged}
        for turn in range(TURNS):
            for name, server in servers.items():
                batch = texts[SINGLES + turn :: TURNS][:REQUESTS_PER_TURN]
                loads[name].append(load.measure_load(server, options, batch, CLIENTS))
        for name, server in servers.items():
            timings[f"one {name}"] = load.measure_load(
                server, options, texts[:SINGLES], 1
            ).median_ms
            timings[name] = harmonic_mean(x.per_second for x in loads[name])
            timings[f"p99 {name}"] = max(x.p99_ms for x in loads[name])
    return timings


def speed(bench: Bench) -> Iterator[PageBlock]:
    """Time both sides in every round, so that a slow spell doesn't affect only one of them."""
    bench.workspace.simulate("banking77", n=N, options="all")
    rows = [row for split in (None, "test") for row in learners.export_rows(bench, split)]
    texts, timings = [row["state"] for row in rows], defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as name:
        (path := Path(name, "texts.json")).write_text(json.dumps(texts))
        for _ in range(ROUNDS):
            for key, value in (
                _time_baseline(path) | _time_commands(Path(name), texts, rows[0]["options"])
            ).items():
                timings[key].append(value)

    def format_range(values: Any, digits: int = 1) -> str:
        return f"{median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"

    def build_row(what: str, ours: str, theirs: str, target: str) -> list[str]:
        ratio = np.divide(timings[ours], timings[theirs])
        return [
            what,
            format_range(timings[ours]),
            format_range(timings[theirs]),
            format_range(ratio, 2),
            target,
        ]

    yield Table(
        f"{len(texts):,} messages; {os.cpu_count()} cores, {platform.machine()}; {ROUNDS} rounds",
        [label(""), *map(Column, ("ours", "against", "ratio", "target"))],
        [
            build_row(
                "Cold simulate, train, eval; the whole script (s)", "cold", "script", "<= 1.5"
            ),
            ["A further train (s)", format_range(timings["train"]), "", "", "<= 10 s"],
            build_row("decide, logged, with start-up; encode alone (s)", "bulk", "encode", "<= 1"),
            build_row("One request, logged; one encode (ms)", "one logged", "one", "<= 2.5"),
            build_row("The same; unlogged (ms)", "one logged", "one unlogged", ""),
            build_row(
                f"{CLIENTS} clients, logged; unlogged (per s)", "logged", "unlogged", ">= 0.8"
            ),
            build_row("Their worst turn's 99th percentile (ms)", "p99 logged", "p99 unlogged", ""),
        ],
    )


def estimating(bench: Bench) -> Iterator[PageBlock]:
    """Compare off-policy estimators on logs that are simulated as in estimates.py."""
    bench.workspace.simulate("banking77", n=N, options="all")
    logger, gold = predict_split(bench, "start")
    p, _ = predict_split(bench, bench.workspace.train(learner="caps-brier").run)
    truth, estimates = (p.argmax(axis=1) == gold).mean(), defaultdict[str, list[Any]](list)
    rule, sizes = ExplorationRule(EPSILON, 0.1), np.full(ROWS, p.shape[1])
    for seed in range(LOGS):
        random = np.random.default_rng(seed)
        rows = random.integers(len(gold), size=ROWS)
        action, propensity = rule.draw(logger[rows], sizes, random.random(ROWS))
        observed = Observations(action, (action == gold[rows]).astype(float), np.ones(ROWS))
        logged = LoggedArrays(observed, propensity, np.full(ROWS, -1), np.arange(ROWS))
        ours = off_policy.estimate_all(OffPolicyRows.from_logits(np.log(p[rows]), logged))[
            "accuracy"
        ]
        estimates["decisiontool"].append((ours.value, ours.low, ours.high))
        max_weight, agrees = p.shape[1] / 0.1, p[rows].argmax(axis=1) == action
        for name, pair in {
            "IPS, Gaussian": (ips.Estimator(), gaussian.Interval()),
            "Cressie-Read": (
                cressieread.Estimator(0, max_weight),
                cressieread.Interval(0, max_weight),
            ),
        }.items():
            for row in np.c_[propensity, observed.outcome, agrees].tolist():
                for x in pair:
                    x.add_example(*row)
            estimates[f"vw-estimators, {name}"].append((pair[0].get(), *pair[1].get()))

    def cells(value: Any, low: Any, high: Any) -> list[str]:
        error, covered = np.sqrt(np.mean((value - truth) ** 2)), (low <= truth) & (truth <= high)
        return [f"{error:.3f}", f"{covered.mean():.1%}", f"{np.mean(high - low):.3f}"]

    yield Table(
        f"Estimating an accuracy of {truth:.3f} from {ROWS:,} outcomes, {LOGS} times",
        [label(""), *map(Column, ("RMSE", "95% interval holds it", "width"))],
        [[name, *cells(*np.array(values).T)] for name, values in estimates.items()],
    )


if __name__ == "__main__":
    studies = {x.__name__: x for x in (speed, engines.engines, estimating)}
    main(studies | {"thresholds": guarantee.exact}, __doc__)
