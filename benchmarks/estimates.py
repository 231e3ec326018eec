"""Measures the error of off-policy estimates, and how often their intervals contain the truth.

    python benchmarks/estimates.py [STUDY ...] [--split unlogged]

The split is the whole population, so a head's accuracy on it is the truth. Each simulated log draws
its rows from it with replacement, and the untrained head takes their actions.
"""

import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from quality import Bench, N, main

from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.stats import flip_estimation, off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import NO_FLIPS, Observations
from decisiontool_runtime.arrays import Floats, Ints
from decisiontool_runtime.routing.exploration import EPSILON, ExplorationRule

LOGS, ROWS = 500, 2000
NAMES = ("accuracy", "dm", "ips", "snips", "dr", "versus_logger")


def predict_split(bench: Bench, head: str) -> tuple[Floats, Ints]:
    """Return the head's probabilities on the split, and the index of each row's right option."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "answers.jsonl")
        bench.workspace.evaluate(head, split=bench.split, output=path)
        rows = list(map(json.loads, path.read_bytes().splitlines()))
    gold = [list(row["probabilities"]).index(row["label"]) for row in rows]
    return np.array([list(row["probabilities"].values()) for row in rows]), np.array(gold)


def run_trials(logits: Floats, logger: Floats, gold: Ints, flip: float) -> list[str]:
    """Return the true accuracy, each estimate's RMSE and coverage, and the interval's width."""
    rule, sizes = ExplorationRule(EPSILON, 0.1), np.full(len(gold), logger.shape[1])
    accuracy = float((logits.argmax(axis=1) == gold).mean())
    logger_accuracy = float(
        rule.action_probabilities(logger, sizes)[np.arange(len(gold)), gold].mean()
    )
    estimates: defaultdict[str, list[Estimate]] = defaultdict(list)
    for seed in range(LOGS):
        random = np.random.default_rng(seed)
        rows = random.integers(len(gold), size=ROWS)
        action, propensity = rule.draw(logger[rows], sizes[rows], random.random(ROWS))
        outcome = (action == gold[rows]) ^ (random.random(ROWS) < flip)
        observed = Observations(action, outcome.astype(float), np.ones(ROWS))
        flips = (
            flip_estimation.estimate_flip_rates(
                [flip_estimation.FlipEvidence(logits[rows], observed, propensity)]
            )
            if flip
            else None
        )
        logged = LoggedArrays(observed, propensity, np.full(ROWS, -1), np.arange(ROWS))
        replay = OffPolicyRows.from_logits(
            logits[rows], logged, flips.flip_rates if flips else NO_FLIPS
        )
        for name, estimate in off_policy.estimate_all(replay, flips).items():
            estimates[name].append(estimate)
    cells = []
    for name in NAMES:
        truth = accuracy - logger_accuracy if name == "versus_logger" else accuracy
        error = math.sqrt(np.mean([(e.value - truth) ** 2 for e in estimates[name]]))
        covered = np.mean([(e.low or 0) <= truth <= (e.high or 0) for e in estimates[name]])
        has_interval = any(e.low is not None for e in estimates[name])
        cells.append(f"{error:.3f}, {covered:.0%}" if has_interval else f"{error:.3f}")
    width = np.mean([(e.high or 0) - (e.low or 0) for e in estimates["accuracy"]])
    return [f"{accuracy:.3f}", *cells, f"{width:.3f}"]


def _run_study(bench: Bench, options: str | None) -> Iterator[PageBlock]:
    bench.workspace.simulate("banking77", n=N, options=options)
    logger, gold = predict_split(bench, "start")
    logits = np.log(predict_split(bench, bench.workspace.train(learner="caps-brier").run)[0])
    random = np.random.default_rng(0)
    heads = {
        "trained": (logits, 0.0),
        "overconfident": (3 * logits, 0.0),
        "underconfident": (logits / 3, 0.0),
        # No temperature can fix this head, because it is confident in random options.
        "biased": (logits + 8 * (random.random(logits.shape) < 1 / logits.shape[1]), 0.0),
        "trained, unknown flips of .2": (logits, 0.2),
    }
    columns = [label("head"), *map(Column, ("truth", *NAMES, "width"))]
    rows = [[name, *run_trials(head, logger, gold, flip)] for name, (head, flip) in heads.items()]
    yield Table(f"{options or 10} options: RMSE, and coverage of {LOGS} logs", columns, rows)


if __name__ == "__main__":
    main({"ten": lambda b: _run_study(b, None), "all": lambda b: _run_study(b, "all")}, __doc__)
