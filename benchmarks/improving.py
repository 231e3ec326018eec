"""The figures of docs/results.md on `best`, flipped outcomes, rounds and the 77-option gap.

    python benchmarks/improving.py [STUDY ...] [--split unlogged]

Each seed draws its own log. See quality.py for the data and the cache.
"""

import csv
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from quality import SEEDS, Bench, N, main, table

from decisiontool import Workspace
from decisiontool.report import figures
from decisiontool.report.blocks import Block, Cell, Column, Table, label
from decisiontool.stats.exploration import RULES
from decisiontool.workflows.compare import Spread
from decisiontool.workflows.results import Evaluated

Rows = defaultdict[str, list[Evaluated]]

FLIPS = ((0.0, 0.0), (0.1, 0.1), (0.2, 0.2), (0.3, 0.3), (0.3, 0.02))
MINILM = {"head.backbone": "sentence-transformers/all-MiniLM-L6-v2", "head.companions": []}
FOLDS_ONLY = {**MINILM, "train.learner": "caps-log"}
PARTS: dict[str, Mapping[str, Any]] = {
    "five folds": FOLDS_ONLY,
    "and self-training": {**MINILM, "learner.neighbours": 0, "learner.balance": 0.0},
    "and a prior on shares": {**MINILM, "learner.neighbours": 0},
    "and neighbours": {**MINILM, "learner.balance": 0.0},
    "and both": MINILM,
    "and a second encoder": {"train.learner": "caps-log"},
}


def _best(bench: Bench, seed: int, settings: Mapping[str, Any] | None = None) -> Evaluated:
    bench.workspace.train(profile="best", seed=seed, settings=settings)
    return bench.judge()


def _cell(values: Sequence[float], metric: str = "") -> Cell:
    return figures.spread_cell(Spread.of(values), metric, len(values))


def best(bench: Bench) -> Iterator[Block]:
    for options in (None, "all"):
        rows: Rows = defaultdict(list)
        for seed in SEEDS:
            bench.workspace.simulate("banking77", n=N, options=options, seed=seed)
            rows["default"].append(bench.trained("caps-brier", seed))
            rows["best"].append(_best(bench, seed))
        yield table(f"banking77, {options or 10} options", rows)


def flips(bench: Bench) -> Iterator[Block]:
    """No rate is told to the tool."""
    workspace, rates = bench.workspace, []
    for flip in FLIPS:
        rows: Rows = defaultdict(list)
        found = []
        for seed in SEEDS:
            workspace.simulate("banking77", n=N, flip=flip, seed=seed)
            rows["as if clean"].append(bench.trained("caps-brier", seed))
            found.append(workspace.correct())
            rows["then correct"].append(bench.judge())
            workspace.train(seed=seed, flip_rate="auto")
            rows["auto"].append(bench.judge())
            workspace.train(seed=seed, flip_rate="auto", folds=5)
            rows["auto, five folds"].append(bench.judge())
            if any(flip):
                rows["best"].append(_best(bench, seed))
        yield table(f"banking77, flips {flip}", rows)
        estimated = ([getattr(c, key) for c in found] for key in ("false_right", "false_wrong"))
        rates.append([Cell(str(flip)), *map(_cell, estimated)])
    yield Table("correct", [label("true"), Column("false right"), Column("false wrong")], rates)


def flips_all(bench: Bench) -> Iterator[Block]:
    """With one menu for every row, neighbours' menus say nothing about the answer."""
    rows: Rows = defaultdict(list)
    for seed in SEEDS:
        bench.workspace.simulate("banking77", n=N, options="all", flip=0.2, seed=seed)
        bench.workspace.train(seed=seed, flip_rate="auto", folds=5)
        rows["auto, five folds"].append(bench.judge())
        rows["best"].append(_best(bench, seed))
    yield table("banking77, all options, flips of 0.2", rows)


def _rounds(bench: Bench, profile: str, rules: Sequence[str]) -> Table:
    rows = []
    for rule in rules:
        errors, judged, widths = [], [], []
        for seed in SEEDS:
            made = bench.workspace.simulate(
                "banking77", n=N, options="all", rounds=10, rule=rule, seed=seed, profile=profile
            )
            errors.append(sum(each.errors for each in made.rounds))
            judged.append(bench.judge().metrics)
            estimate = bench.workspace.evaluate(off_policy=True).metrics["accuracy"]
            widths.append((estimate.high or 0) - (estimate.low or 0))
        scores = (_cell([each[name].value for each in judged]) for name in ("accuracy", "ece"))
        rows.append([Cell(rule), *scores, _cell(errors, "steps"), Cell(f"{fmean(widths):.3f}")])
    columns = map(Column, ("accuracy", "ECE", "errors", "width of its estimate"))
    return Table(
        f"banking77, all options, ten rounds of {profile}", [label("rule"), *columns], rows
    )


def rules(bench: Bench) -> Iterator[Block]:
    yield _rounds(bench, "default", list(RULES))


def rounds(bench: Bench) -> Iterator[Block]:
    for rule in ("epsilon", "none"):
        yield _rounds(bench, "best", [rule])


def _described(bench: Bench, seed: int) -> Evaluated:
    """The same log, with one unlogged message as each option's description."""
    with tempfile.TemporaryDirectory() as name:
        log, spare, labels = (Path(name, f"{file}.jsonl") for file in ("log", "spare", "labels"))
        bench.workspace.export_log(log)
        bench.workspace.export_log(spare, split="unlogged")
        bench.workspace.export_log(labels, split=bench.split)
        examples = dict.fromkeys(next(_rows(spare))["options"])
        examples |= {row["label"]: row["state"] for row in _rows(spare)}
        with Path(name, "log.csv").open("w", newline="", encoding="utf-8") as file:
            columns = ((row["state"], row["action"], row["outcome"]) for row in _rows(log))
            csv.writer(file).writerows([("text", "action", "outcome"), *columns])
        other = Workspace(Path(name, "workspace"))
        other.import_log(Path(name, "log.csv"), options=examples)
        run = other.train(profile="best", seed=seed, settings=FOLDS_ONLY)
        return other.evaluate(run.run, data=labels)


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    return map(json.loads, path.read_bytes().splitlines())


def _gap(bench: Bench, dataset: str | Path, parts: Sequence[str], n: int = N) -> Table:
    rows: Rows = defaultdict(list)
    for seed in SEEDS:
        bench.workspace.simulate(dataset, n=n, options="all", seed=seed)
        for name in parts:
            rows[name].append(_best(bench, seed, PARTS[name]))
        rows["and descriptions"].append(_described(bench, seed))
    return table(f"{Path(dataset).name}, all options", rows)


def gap(bench: Bench) -> Iterator[Block]:
    yield _gap(bench, "banking77", list(PARTS))


def gap_elsewhere(bench: Bench) -> Iterator[Block]:
    parts = ("five folds", "and both")
    with tempfile.TemporaryDirectory() as name:
        yield _gap(bench, _skewed(bench, Path(name, "skewed")), parts, n=3000)
    for dataset in ("clinc150", "emotion", "ag_news"):
        yield _gap(bench, dataset, parts)


def _skewed(bench: Bench, folder: Path) -> Path:
    """Banking77, where the option of rank k keeps min(1, 20 / k) ** 2 of its rows."""
    bench.workspace.simulate("banking77", options="all")
    folder.mkdir()
    random = np.random.default_rng(0)
    ranks: dict[str, int] = {}
    for split, source in (("train", "logged"), ("test", "test")):
        bench.workspace.export_log(folder / "all.jsonl", split=source)
        rows = [(row["state"], row["label"]) for row in _rows(folder / "all.jsonl")]
        (folder / "all.jsonl").unlink()
        ranks = ranks or {o: k for k, o in enumerate(dict.fromkeys(o for _, o in rows), 1)}
        kept = [row for row in rows if random.random() < (20 / ranks[row[1]]) ** 2]
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *kept])
    return folder


if __name__ == "__main__":
    studies = (best, flips, flips_all, rules, rounds, gap, gap_elsewhere)
    main({study.__name__.replace("_", "-"): study for study in studies}, __doc__)
