"""decisiontool and each of its peers, side by side in one run. Run it on an idle machine.

    make bench
    python benchmarks/peers.py [STUDY ...] [--split unlogged]

All of it is on Banking77 with 77 options, N = 5,000 and the default profile.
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
from estimates import LOGS, ROWS, answers
from estimators.bandits import cressieread, gaussian, ips
from quality import Bench, N, main
from speed import measure

from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.stats import off_policy
from decisiontool.stats.exploration import EPSILON, ExplorationRule
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import Observations

ROUNDS, SINGLES, TURNS, CROWD_REQUESTS, CLIENTS = 3, 300, 4, 1200, 16
COLD_JOB = (f"log simulate banking77 --n {N} --options all", "train", "eval")


def _plain(texts: Path) -> dict[str, float]:
    began, script = time.time(), Path(__file__).with_name("plain.py")
    said = json.loads(subprocess.check_output([sys.executable, script, texts, str(SINGLES)]))
    encoding = said["ended"] - said["began"]
    return {"script": said["ended"] - began, "encode": encoding, "one": said["one"] * 1000}


def _ours(folder: Path, texts: Sequence[str], options: Sequence[str]) -> dict[str, float]:
    workspace, requests = folder / "workspace", folder / "requests.jsonl"
    shutil.rmtree(workspace, ignore_errors=True)
    found = {"cold": sum(measure(command, str(workspace))[0] for command in COLD_JOB)}
    found["train"] = measure("train --seed 1", str(workspace))[0]
    measure("select --promote --force", str(workspace))
    shutil.rmtree(workspace / "cache")
    requests.write_text("".join(json.dumps({"state": t, "options": options}) + "\n" for t in texts))
    found["bulk"] = measure("decide", str(workspace), requests)[0]
    return found | _served(workspace, texts, options)


def _served(workspace: Path, texts: Sequence[str], options: Sequence[str]) -> dict[str, float]:
    """The two servers take turns. Only one is ever asked at a time, and no text is sent twice."""
    found, crowds = {}, defaultdict[str, list[load.Timed]](list)
    with load.serving(workspace) as logged, load.serving(workspace, "--no-log") as unlogged:
        servers = {"logged": logged, "unlogged": unlogged}
        for turn in range(TURNS):
            for name, server in servers.items():
                own = texts[SINGLES + turn :: TURNS][:CROWD_REQUESTS]
                crowds[name].append(load.timed(server, options, own, CLIENTS))
        for name, server in servers.items():
            found[f"one {name}"] = load.timed(server, options, texts[:SINGLES], 1).median_ms
            found[name] = harmonic_mean(each.per_second for each in crowds[name])
            found[f"p99 {name}"] = max(each.p99_ms for each in crowds[name])
    return found


def speed(bench: Bench) -> Iterator[PageBlock]:
    """Each round times both, so that a slow minute doesn't fall on one side alone."""
    bench.workspace.simulate("banking77", n=N, options="all")
    rows = [row for split in (None, "test") for row in learners.rows_of(bench, split)]
    texts, found = [row["state"] for row in rows], defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as name:
        (path := Path(name, "texts.json")).write_text(json.dumps(texts))
        for _ in range(ROUNDS):
            for key, value in (_plain(path) | _ours(Path(name), texts, rows[0]["options"])).items():
                found[key].append(value)

    def shown(values: Any, digits: int = 1) -> str:
        return f"{median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"

    def line(what: str, ours: str, theirs: str, target: str) -> list[str]:
        ratio = np.divide(found[ours], found[theirs])
        return [what, shown(found[ours]), shown(found[theirs]), shown(ratio, 2), target]

    yield Table(
        f"{len(texts):,} messages; {os.cpu_count()} cores, {platform.machine()}; {ROUNDS} rounds",
        [label(""), *map(Column, ("ours", "against", "ratio", "target"))],
        [
            line("Cold simulate, train, eval; the whole script (s)", "cold", "script", "<= 1.5"),
            ["A further train (s)", shown(found["train"]), "", "", "<= 10 s"],
            line("decide, logged, with start-up; encode alone (s)", "bulk", "encode", "<= 1"),
            line("One request, logged; one encode (ms)", "one logged", "one", "<= 2.5"),
            line("The same; unlogged (ms)", "one logged", "one unlogged", ""),
            line(f"{CLIENTS} clients, logged; unlogged (per s)", "logged", "unlogged", ">= 0.8"),
            line("Their worst turn's 99th percentile (ms)", "p99 logged", "p99 unlogged", ""),
        ],
    )


def estimating(bench: Bench) -> Iterator[PageBlock]:
    """As in estimates.py: logs drawn from the split, whose actions the untrained head takes."""
    bench.workspace.simulate("banking77", n=N, options="all")
    logger, gold = answers(bench, "start")
    p, _ = answers(bench, bench.workspace.train(learner="caps-brier").run)
    truth, found = (p.argmax(axis=1) == gold).mean(), defaultdict[str, list[Any]](list)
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
        found["decisiontool"].append((ours.value, ours.low, ours.high))
        most, agrees = p.shape[1] / 0.1, p[rows].argmax(axis=1) == action
        for name, pair in {
            "IPS, Gaussian": (ips.Estimator(), gaussian.Interval()),
            "Cressie-Read": (cressieread.Estimator(0, most), cressieread.Interval(0, most)),
        }.items():
            for row in np.c_[propensity, observed.outcome, agrees].tolist():
                for each in pair:
                    each.add_example(*row)
            found[f"vw-estimators, {name}"].append((pair[0].get(), *pair[1].get()))

    def cells(value: Any, low: Any, high: Any) -> list[str]:
        error, held = np.sqrt(np.mean((value - truth) ** 2)), (low <= truth) & (truth <= high)
        return [f"{error:.3f}", f"{held.mean():.1%}", f"{np.mean(high - low):.3f}"]

    yield Table(
        f"Estimating an accuracy of {truth:.3f} from {ROWS:,} outcomes, {LOGS} times",
        [label(""), *map(Column, ("RMSE", "95% interval holds it", "width"))],
        [[name, *cells(*np.array(own).T)] for name, own in found.items()],
    )


if __name__ == "__main__":
    studies = {each.__name__: each for each in (speed, engines.engines, estimating)}
    main(studies | {"thresholds": guarantee.exact}, __doc__)
