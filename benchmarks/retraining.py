"""Measures retraining in rounds, flipped outcomes and structured fields for docs/results.md.

    python benchmarks/retraining.py [STUDY ...] [--split unlogged]

Each seed draws its own log. See quality.py for the data and the cache.
"""

import tempfile
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from learners import export_rows
from quality import SEEDS, Bench, N, decide_all, main

from decisiontool import Workspace
from decisiontool.evaluation.comparison.paired_metrics import SeedSpread
from decisiontool.report import formatting
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, label
from decisiontool_runtime.routing.exploration import RULES

ROUNDS = 10
REPORTED_SHARE = 0.2
FLIPS = ((0.1, 0.1), (0.2, 0.2), (0.3, 0.3), (0.3, 0.02))


def _format_cell(values: Sequence[float], metric: str = "") -> Cell:
    return formatting.format_spread(SeedSpread.from_values(values), metric, len(values))


def rules(bench: Bench) -> Iterator[PageBlock]:
    """Compare exploration rules, when each round is logged by the previous round's head."""
    rows = []
    for rule in RULES:
        result = bench.workspace.simulate("banking77", n=N, options="all", rounds=ROUNDS, rule=rule)
        accuracy = bench.evaluate().metrics["accuracy"].value
        rows.append([rule, f"{accuracy:.3f}", f"{sum(r.errors for r in result.rounds):,}"])
    columns = [label("rule"), Column("accuracy"), Column("errors")]
    yield Table("banking77, all options, ten rounds", columns, rows)


def pending(bench: Bench) -> Iterator[PageBlock]:
    """Retrain a head on its own log, with no exploration and one outcome in five reported."""
    by_seed: list[list[Any]] = []
    for seed in SEEDS:
        bench.workspace.simulate("banking77", n=N, options="all", seed=seed)
        cases, random = export_rows(bench, "logged"), np.random.default_rng(seed)
        with tempfile.TemporaryDirectory() as folder:
            workspace, test, head = Workspace(folder), f"{folder}/test.jsonl", "start"
            bench.workspace.export_log(test, split=bench.split)
            by_seed.append([])
            for batch in np.array_split(np.arange(N), ROUNDS):
                requests = [
                    {"state": cases[i]["state"], "options": cases[i]["options"]} for i in batch
                ]
                replies = zip(decide_all(workspace.decider(head), requests), batch, strict=True)
                workspace.log_outcomes(
                    {
                        "id": r["id"],
                        "outcome": r["answers"]["answer"]["action"] == cases[i]["label"],
                    }
                    for r, i in list(replies)
                    if random.random() < REPORTED_SHARE
                )
                head = workspace.train(seed=seed).run
                by_seed[-1].append(workspace.evaluate(head, data=test).metrics)
    rows = [
        [
            Cell(str(number)),
            *(_format_cell([m[name].value for m in metrics]) for name in ("accuracy", "ece")),
        ]
        for number, metrics in enumerate(zip(*by_seed, strict=True), 1)
    ]
    columns = [label("round"), Column("accuracy"), Column("ECE")]
    yield Table("banking77, all options, four outcomes in five pending", columns, rows)


def flips(bench: Bench) -> Iterator[PageBlock]:
    """Train without giving the flip rate. All 77 options are offered, so they give no hint."""
    rows = []
    for flip in FLIPS:
        bench.workspace.simulate("banking77", n=N, options="all", flip=flip)
        trained, metrics = bench.workspace.train(), bench.evaluate().metrics
        as_if_clean = bench.train_and_evaluate("caps-brier", 0).metrics["accuracy"].value
        values = (trained.false_right, trained.false_wrong, metrics["accuracy"].value)
        rows.append(
            [str(flip), *(f"{v:.3f}" for v in (*values, metrics["ece"].value, as_if_clean))]
        )
    titles = ("false right", "false wrong", "accuracy", "ECE", "caps-brier")
    yield Table("banking77, all options", [label("true rates"), *map(Column, titles)], rows)


def fields(bench: Bench) -> Iterator[PageBlock]:
    """Learn a rule that depends on two fields and not on the text.

    A refund needs review if the tier is gold and the amount is over 500. The logger is right on
    70% of 2,000 rows, and otherwise takes one of the two other options.
    """
    bench.workspace.simulate("banking77", n=N, options="all")
    texts, options = (
        [row["state"] for row in export_rows(bench, "logged")],
        ["pay", "review", "reject"],
    )
    scores: dict[str, list[float]] = {"auto": [], "caps-brier": []}
    for seed in SEEDS:
        random, cases = np.random.default_rng(seed), list[dict[str, Any]]()
        for text in texts[:3000]:
            tier, amount = str(random.choice(["gold", "silver", "basic"])), random.uniform(0, 1000)
            right = int(tier == "gold" and amount > 500)
            action = right if random.random() < 0.7 else (right + random.integers(1, 3)) % 3
            case = {"state": text, "fields": {"tier": tier, "amount": round(amount, 2)}}
            cases.append(case | {"action": options[action], "right": options[right]})
        with tempfile.TemporaryDirectory() as folder:
            workspace = Workspace(folder)
            workspace.import_log(
                case | {"outcome": case["action"] == case["right"]} for case in cases[:2000]
            )
            requests = [{key: case[key] for key in ("state", "fields")} for case in cases[2000:]]
            for learner, accuracies in scores.items():
                head = workspace.train(learner=learner, seed=seed).run
                replies = zip(
                    decide_all(workspace.decider(head, logged=False), requests),
                    cases[2000:],
                    strict=True,
                )
                accuracies.append(
                    fmean(r["answers"]["answer"]["choice"] == c["right"] for r, c in replies)
                )
    rows = [[Cell(learner), _format_cell(accuracies)] for learner, accuracies in scores.items()]
    yield Table("A rule over two fields", [label("learner"), Column("accuracy")], rows)


if __name__ == "__main__":
    main({study.__name__: study for study in (rules, pending, flips, fields)}, __doc__)
