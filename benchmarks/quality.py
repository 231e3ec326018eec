"""Prints the accuracy and calibration figures of docs/results.md, as Markdown.

    python benchmarks/quality.py [STUDY ...] [--split unlogged]

Data sets come from DECISIONTOOL_DATA or the Hub. Use `--split unlogged` while choosing settings,
and the test split only to report them. Set DECISIONTOOL_CACHE to keep embeddings between calls.
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from decisiontool import Workspace
from decisiontool.evaluation.comparison.paired_metrics import SeedSpread
from decisiontool.evaluation.labelled.results import EvaluationResult
from decisiontool.report import formatting
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, label
from decisiontool.report.render import markdown
from decisiontool.serving.decider import Decider
from decisiontool_runtime.deciding.replies import Reply

N = 5000
SEEDS = (0, 1, 2)
METRICS = ("accuracy", "ece", "aurc", "coverage_at_0.05")
LEARNERS = ("temperature", "positive-sft", "caps-brier", "caps-log", "full-sft")
MAIN_LEARNERS = ("positive-sft", "caps-brier")


def decide_all(decider: Decider, requests: Iterable[dict[str, Any]]) -> list[Reply]:
    """Return the replies to requests that must all be valid."""
    replies = decider.decide(requests)
    assert not any("error" in reply for reply in replies)
    return cast(list[Reply], replies)


@dataclass(frozen=True)
class Bench:
    """An empty workspace for one study, and the split that the study evaluates on."""

    workspace: Workspace
    split: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    def evaluate(self, head: str | None = None) -> EvaluationResult:
        return self.workspace.evaluate(head, split=self.split)

    def train_and_evaluate(
        self, learner: str, seed: int, profile: str | None = None
    ) -> EvaluationResult:
        self.workspace.train(learner=learner, seed=seed, profile=profile, settings=self.settings)
        return self.evaluate()


def tabulate(title: str, rows: Mapping[str, Sequence[EvaluationResult]]) -> Table:
    def cells(results: Sequence[EvaluationResult]) -> Iterator[Cell]:
        for name in METRICS:
            spread = SeedSpread.from_values([result.metrics[name].value for result in results])
            yield formatting.format_spread(spread, name, len(results))

    columns = [label("head"), *(Column(formatting.format_metric_name(name)) for name in METRICS)]
    return Table(title, columns, [[name, *cells(results)] for name, results in rows.items()])


def compare_learners(bench: Bench, dataset: str, options: str | None) -> Iterator[PageBlock]:
    """Train every learner with three seeds on one log."""
    log = bench.workspace.simulate(dataset, n=N, options=options)
    rows = {"start": [bench.evaluate("start")]}
    rows |= {name: [bench.train_and_evaluate(name, seed) for seed in SEEDS] for name in LEARNERS}
    yield tabulate(f"{dataset}, {log.settings['options']} options, {log.wrong} failures", rows)
    gap = bench.workspace.compare(*reversed(MAIN_LEARNERS), split=bench.split).metrics["accuracy"]
    interval = formatting.format_interval(gap, sign="+")
    yield f"caps-brier minus positive-sft: {gap.value:+.3f} {interval}, {gap.verdict}."


def compare_across_logs(
    bench: Bench, dataset: str, options: str | None = None
) -> Iterator[PageBlock]:
    """Simulate three logs, and train on each with its own seed."""
    rows: dict[str, list[EvaluationResult]] = {name: [] for name in ("start", *MAIN_LEARNERS)}
    for seed in SEEDS:
        bench.workspace.simulate(dataset, n=N, options=options, seed=seed)
        rows["start"].append(bench.evaluate("start"))
        for name in MAIN_LEARNERS:
            rows[name].append(bench.train_and_evaluate(name, seed))
    yield tabulate(f"{dataset}, {options or 'default'} options, three logs", rows)


def banking(bench: Bench) -> Iterator[PageBlock]:
    yield from compare_learners(bench, "banking77", None)
    yield from compare_learners(bench, "banking77", "all")


def draws(bench: Bench) -> Iterator[PageBlock]:
    for dataset in ("banking77", "clinc150", "ag_news", "emotion"):
        yield from compare_across_logs(bench, dataset)
    yield from compare_across_logs(bench, "banking77", "all")


def soft(bench: Bench) -> Iterator[PageBlock]:
    """Measure how much of the gap between the learners comes from their shared settings."""
    softer = {"head.scale": 20.0, "head.scale_rate": 0.1, "train.learning_rate": 3e-3}
    yield from compare_across_logs(Bench(bench.workspace, bench.split, softer), "banking77")


def tuned(bench: Bench) -> Iterator[PageBlock]:
    bench.workspace.simulate("emotion", n=N)
    rows = {"start": [bench.evaluate("start")]}
    rows["caps-log"] = [bench.train_and_evaluate("caps-log", seed, "tuned") for seed in SEEDS]
    rows |= {name: [bench.train_and_evaluate(name, SEEDS[0], "tuned")] for name in MAIN_LEARNERS}
    yield tabulate("emotion, profile tuned", rows)


def spreadsheet(bench: Bench) -> Iterator[PageBlock]:
    """Cut the all-options log down to three columns, and import it into an empty workspace."""
    bench.workspace.simulate("banking77", n=N, options="all")
    with tempfile.TemporaryDirectory() as name:
        full_log, small_log, labels = (Path(name, file) for file in ("a.jsonl", "b.csv", "c.jsonl"))
        bench.workspace.export_log(full_log)
        bench.workspace.export_log(labels, split=bench.split)
        with small_log.open("w", newline="", encoding="utf-8") as file:
            logged = map(json.loads, full_log.read_bytes().splitlines())
            columns = ((row["state"], row["action"], row["outcome"]) for row in logged)
            csv.writer(file).writerows([("text", "action", "outcome"), *columns])
        empty = Workspace(Path(name, "workspace"))
        empty.import_log(small_log)
        rows: dict[str, list[EvaluationResult]] = {"simulated": [], "imported": []}
        for seed in SEEDS:
            rows["simulated"].append(bench.train_and_evaluate("caps-brier", seed))
            rows["imported"].append(
                empty.evaluate(empty.train(learner="caps-brier", seed=seed).run, data=labels)
            )
    yield tabulate("banking77, all options, from text, action and outcome alone", rows)


STUDIES: dict[str, Callable[[Bench], Iterator[PageBlock]]] = {
    "banking": banking,
    "draws": draws,
    "soft": soft,
    "spreadsheet": spreadsheet,
    "tuned": tuned,
}


def main(
    studies: Mapping[str, Callable[[Bench], Iterator[PageBlock]]], description: str | None
) -> None:
    """Run the studies named on the command line, or all of them, and print their tables."""
    parser = argparse.ArgumentParser(description=description)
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
