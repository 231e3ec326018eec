"""Measures how often fitted policies exceed their limit, and how soon `policy check` notices.

    python benchmarks/guarantee.py [STUDY ...] [--split unlogged]

The whole population of answers is known, so every threshold's true risk is too. Each draw
samples rows from it with replacement.
"""

import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from estimates import predict_split
from mapie.risk_control import BinaryClassificationController
from quality import Bench, N, main
from scipy.stats import beta

from decisiontool.data.datasets import loader
from decisiontool.events import ignore_event
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.stats import monitoring, risk_control
from decisiontool.stats.inference.risk_curve import RiskCurve
from decisiontool_runtime.arrays import Floats

DRAWS, LIMIT, CONFIDENCE = 500, 0.05, 0.9


class Population(NamedTuple):
    confidence: Floats
    wrong: Floats
    """Each answer's chance of being wrong."""

    def summarise(self, thresholds: Sequence[float | None]) -> str:
        """Return the mean coverage, and the share of thresholds whose risk exceeds the limit."""
        answered = [self.confidence >= (np.inf if t is None else t) for t in thresholds]
        broken = np.mean([rows.any() and self.wrong[rows].mean() > LIMIT for rows in answered])
        return f"{np.mean(answered):.3f}, {broken:.1%}"


def _make_population(a: float, b: float, wrong: Callable[[Floats], Floats]) -> Population:
    confidence = 0.3 + 0.7 * beta.ppf((np.arange(50_000) + 0.5) / 50_000, a, b)
    return Population(confidence, wrong(confidence))


def _fit_with_mapie(confidence: Floats, wrong: Floats, method: str) -> float | None:
    controller = BinaryClassificationController(
        lambda x: np.c_[1 - x[:, 0], x[:, 0]],
        "precision",
        1 - LIMIT,
        CONFIDENCE,
        fwer_method=method,
    )
    with warnings.catch_warnings(action="ignore"):  # It warns when nothing qualifies.
        controller.calibrate(confidence[:, None], (1 - wrong).astype(int))
    best = controller.best_predict_param
    return None if best is None else float(best)


def exact(bench: Bench) -> Iterator[PageBlock]:
    bench.workspace.simulate("banking77", n=N, options="all")
    p, gold = predict_split(bench, bench.workspace.train(learner="caps-brier").run)
    populations = {
        "calibrated": _make_population(2.5, 0.5, lambda c: 1 - c),
        "overconfident": _make_population(4, 0.25, lambda c: np.minimum(1, 0.015 + 3 * (1 - c))),
        "near the limit throughout": _make_population(2.5, 0.5, lambda c: 0.035 + 0.1 * (1 - c)),
        "Banking77, all 77": Population(p.max(axis=1), (p.argmax(axis=1) != gold).astype(float)),
    }
    rows = []
    for name, population in populations.items():
        for n in (300, 1000, 5000):
            thresholds: list[list[float | None]] = [[], [], []]
            for seed in range(DRAWS):
                random = np.random.default_rng(seed)
                drawn = random.integers(len(population.wrong), size=n)
                c, w = (
                    population.confidence[drawn],
                    (random.random(n) < population.wrong[drawn]).astype(float),
                )
                curve = RiskCurve.from_errors(c, w, np.ones(n), np.arange(n))
                delta = risk_control.spend_delta(1 - CONFIDENCE, 0, n, LIMIT)
                thresholds[0].append(risk_control.find_threshold(curve, LIMIT, delta))
                thresholds[1].append(_fit_with_mapie(c, w, "bonferroni_holm"))
                thresholds[2].append(_fit_with_mapie(c, w, "fixed_sequence"))
            rows.append([name, f"{n:,}", *map(population.summarise, thresholds)])
    titles = ("rows", "policy fit", "MAPIE, default", "MAPIE, fixed sequence")
    yield Table("Coverage, and draws that break the limit", [label(""), *map(Column, titles)], rows)


def check(_: Bench) -> Iterator[PageBlock]:
    """Time the alarm when the error rate changes, after 20,000 answers at exactly the limit."""
    rows, before, needed = [], 20_000, np.log(20)
    for rate in (LIMIT, 0.075, 0.1, 0.2):
        delays = []
        for seed in range(DRAWS):
            rates = np.repeat([LIMIT, rate], before)
            errors = (np.random.default_rng(seed).random(len(rates)) < rates).astype(float)
            alarms = monitoring.log_wealth(errors, np.ones(len(rates)), LIMIT) >= needed
            delays.append(alarms.argmax() - before if alarms.any() else np.inf)
        later = [delay for delay in delays if delay >= 0]
        rows.append([f"{rate:g}", f"{np.isfinite(delays).mean():.1%}", f"{np.median(later):,.0f}"])
    yield Table("", [label("error rate then"), Column("ever fails"), Column("median delay")], rows)


def replay(bench: Bench) -> Iterator[PageBlock]:
    """Time policy commands on 100,000 decisions among 77 options, made under two policies."""
    workspace = bench.workspace
    workspace.simulate("banking77", n=N, options="all")
    workspace.select(workspace.train(learner="caps-brier").run, promote=True, force=True)
    texts = [row.state for row in loader.load("banking77", ignore_event).splits["test"]]
    decider = workspace.decider()
    for rules in ({"threshold": 0.9}, {"min_margin": 0.5, "max_entropy": 0.1}):
        workspace.set_policy(changes=rules, activate=True)
        decider.decide({"state": texts[i % len(texts)]} for i in range(50_000))
    workspace.verify_audit()
    rows = []
    for command in (
        "policy replay",
        "policy diff 2 3",
        "policy check --max-risk 0.1",
        "audit verify",
    ):
        began, words = time.perf_counter(), [*command.split(), "--workspace", str(workspace.path)]
        subprocess.run(
            [sys.executable, "-m", "decisiontool", *words], check=True, capture_output=True
        )
        rows.append([command, f"{time.perf_counter() - began:.1f}"])
    yield Table("100,000 decisions", [label("command"), Column("seconds")], rows)


if __name__ == "__main__":
    main({x.__name__: x for x in (exact, check, replay)}, __doc__)
