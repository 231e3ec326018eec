"""The accuracy and calibration figures of docs/results.md, printed as Markdown.

    python benchmarks/quality.py [STUDY ...] [--split unlogged]

Data sets come from DECISIONTOOL_DATA or the Hub. Use `--split unlogged` while choosing settings,
and the test split only to report them. Set DECISIONTOOL_CACHE to keep embeddings between calls.
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from decisiontool import Workspace
from decisiontool.evaluation.comparison.paired_metrics import SeedSpread
from decisiontool.evaluation.labelled.results import EvaluationResult
from decisiontool.report import formatting
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, label
from decisiontool.report.render import markdown

N = 5000
SEEDS = (0, 1, 2)
METRICS = ("accuracy", "ece", "aurc", "coverage_at_0.05")
LEARNERS = ("temperature", "positive-sft", "caps-brier", "caps-log", "full-sft")
RIVALS = ("positive-sft", "caps-brier")


@dataclass(frozen=True)
class Bench:
    workspace: Workspace
    split: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    def judge(self, head: str | None = None) -> EvaluationResult:
        return self.workspace.evaluate(head, split=self.split)

    def trained(self, learner: str, seed: int, profile: str | None = None) -> EvaluationResult:
        self.workspace.train(learner=learner, seed=seed, profile=profile, settings=self.settings)
        return self.judge()


def table(title: str, rows: Mapping[str, Sequence[EvaluationResult]]) -> Table:
    def cells(results: Sequence[EvaluationResult]) -> Iterator[Cell]:
        for name in METRICS:
            spread = SeedSpread.from_values([result.metrics[name].value for result in results])
            yield formatting.format_spread(spread, name, len(results))

    columns = [label("head"), *(Column(formatting.format_metric_name(name)) for name in METRICS)]
    return Table(title, columns, [[name, *cells(results)] for name, results in rows.items()])


def learners(bench: Bench, dataset: str, options: str | None) -> Iterator[PageBlock]:
    """One log, and three training seeds of every learner."""
    made = bench.workspace.simulate(dataset, n=N, options=options)
    rows = {"start": [bench.judge("start")]}
    rows |= {name: [bench.trained(name, seed) for seed in SEEDS] for name in LEARNERS}
    yield table(f"{dataset}, {made.settings['options']} options, {made.wrong} failures", rows)
    gap = bench.workspace.compare(*reversed(RIVALS), split=bench.split).metrics["accuracy"]
    interval = formatting.format_interval(gap, sign="+")
    yield f"caps-brier less positive-sft: {gap.value:+.3f} {interval}, {gap.verdict}."


def draws(bench: Bench, dataset: str, options: str | None = None) -> Iterator[PageBlock]:
    """Three logs, each with its own training seed."""
    rows: dict[str, list[EvaluationResult]] = {name: [] for name in ("start", *RIVALS)}
    for seed in SEEDS:
        bench.workspace.simulate(dataset, n=N, options=options, seed=seed)
        rows["start"].append(bench.judge("start"))
        for name in RIVALS:
            rows[name].append(bench.trained(name, seed))
    yield table(f"{dataset}, {options or 'default'} options, three logs", rows)


def banking(bench: Bench) -> Iterator[PageBlock]:
    yield from learners(bench, "banking77", None)
    yield from learners(bench, "banking77", "all")


def other_draws(bench: Bench) -> Iterator[PageBlock]:
    for dataset in ("banking77", "clinc150", "ag_news", "emotion"):
        yield from draws(bench, dataset)
    yield from draws(bench, "banking77", "all")


def soft(bench: Bench) -> Iterator[PageBlock]:
    """How much of the gap between the learners is owed to their shared settings."""
    softer = {"head.scale": 20.0, "head.scale_rate": 0.1, "train.learning_rate": 3e-3}
    yield from draws(Bench(bench.workspace, bench.split, softer), "banking77")


def tuned(bench: Bench) -> Iterator[PageBlock]:
    bench.workspace.simulate("emotion", n=N)
    rows = {"start": [bench.judge("start")]}
    rows["caps-log"] = [bench.trained("caps-log", seed, "tuned") for seed in SEEDS]
    rows |= {name: [bench.trained(name, SEEDS[0], "tuned")] for name in RIVALS}
    yield table("emotion, profile tuned", rows)


def spreadsheet(bench: Bench) -> Iterator[PageBlock]:
    """The all-options log, cut down to three columns and imported into an empty workspace."""
    bench.workspace.simulate("banking77", n=N, options="all")
    with tempfile.TemporaryDirectory() as name:
        whole, three, labels = (Path(name, file) for file in ("a.jsonl", "b.csv", "c.jsonl"))
        bench.workspace.export_log(whole)
        bench.workspace.export_log(labels, split=bench.split)
        with three.open("w", newline="", encoding="utf-8") as file:
            logged = map(json.loads, whole.read_bytes().splitlines())
            columns = ((row["state"], row["action"], row["outcome"]) for row in logged)
            csv.writer(file).writerows([("text", "action", "outcome"), *columns])
        empty = Workspace(Path(name, "workspace"))
        empty.import_log(three)
        rows: dict[str, list[EvaluationResult]] = {"simulated": [], "imported": []}
        for seed in SEEDS:
            rows["simulated"].append(bench.trained("caps-brier", seed))
            rows["imported"].append(
                empty.evaluate(empty.train(learner="caps-brier", seed=seed).run, data=labels)
            )
    yield table("banking77, all options, from text, action and outcome alone", rows)


STUDIES: dict[str, Callable[[Bench], Iterator[PageBlock]]] = {
    "banking": banking,
    "draws": other_draws,
    "soft": soft,
    "spreadsheet": spreadsheet,
    "tuned": tuned,
}


def main(studies: Mapping[str, Callable[[Bench], Iterator[PageBlock]]], about: str | None) -> None:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(studies))
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(studies):
        parser.error(f"unknown studies: {', '.join(sorted(unknown))}")
    for name in arguments.studies or studies:
        with tempfile.TemporaryDirectory() as folder:
            for block in studies[name](Bench(Workspace(folder), arguments.split)):
                print(markdown.render([block]), flush=True)


if __name__ == "__main__":
    main(STUDIES, __doc__)
