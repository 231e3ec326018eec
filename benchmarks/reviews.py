"""Measures what one review gives on real logs, and the labels that other methods need.

    python benchmarks/reviews.py [--draws N] [--study loop|labels]

DECISIONTOOL_DATA must name a folder with `real_logs`. Each log's `truth.parquet` is the reviewer.
The study `labels` needs ppi-python. Install it in a separate environment, because it adds a package
named `tests`, which hides ours.
"""

import argparse
import csv
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from log_cases import REAL_LOGS, Row, read_rows

from decisiontool import Workspace
from decisiontool.report.blocks import Column, Table, label
from decisiontool.report.render import markdown
from decisiontool.review import drawing
from decisiontool.stats.inference.partial_labels import PartialValues, ReviewSample
from decisiontool.stats.proportions import Z_95, wilson_interval
from decisiontool.training.learn import LearnResult
from decisiontool_runtime.arrays import Floats

LIMIT = 0.05
# The share of outcomes that is pending, the labels of a review, and the width to reach.
SETTINGS = {"complete": (0.0, 100, 0.05), "half pending": (0.5, 300, 0.07), "none": (1.0, 300, 0.1)}
LABEL_COUNTS = (10, 25, 50, 75, 100, 150, 200, 250, 300, 400, 500, 600, 800, 1000, 1300, 1600)
RESAMPLES = 100


class RealLog(NamedTuple):
    workspace: Workspace
    first: LearnResult
    truth: dict[str, str]
    test: list[Row]


def learn_log(folder: Path, name: str, pending: float) -> RealLog:
    rows, draw = read_rows(f"real_logs/{name}/log"), random.Random(0)
    rows = [row | {"outcome": None} if draw.random() < pending else row for row in rows]
    truth = {str(row["id"]): row["label"] for row in read_rows(f"real_logs/{name}/truth")}
    workspace = Workspace(folder / "first")
    first = workspace.learn(rows, max_risk=LIMIT)
    return RealLog(workspace, first, truth, read_rows(f"real_logs/{name}/test"))


def review(
    workspace: Workspace, truth: dict[str, str], n: int, purpose: str | None, seed: int
) -> None:
    """Label an exported sheet. Seed 0 is the sample that a user gets, and the others differ."""
    original = drawing._get_random_number
    sheet = workspace.path / "sheet.csv"
    with patch.object(
        drawing, "_get_random_number", lambda row: original(row._replace(id=row.id + "'" * seed))
    ):
        known = workspace.export_review(sheet, n=n, purpose=purpose).options
    ids = [row["id"] for row in read_sheet(sheet)]
    for option in {truth[i] for i in ids}.difference(known):
        workspace.add_option(option)
    sheet.write_text("\n".join(["id,label", *(f'{i},"{truth[i]}"' for i in ids)]), "utf-8")
    workspace.import_review(sheet)


def read_sheet(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def decide_test(workspace: Workspace, test: list[Row], run: str, policy: int | None) -> Floats:
    """Return the accuracy, the share of cases taken, and the error rate among those."""
    decider = workspace.decider(run, policy=policy or 1, logged=False)
    replies: list[Any] = decider.decide({"state": row["state"]} for row in test)
    answers = [reply["answers"]["answer"] for reply in replies]
    right = np.array([a["choice"] == x["label"] for a, x in zip(answers, test, strict=True)])
    acts = np.array([bool(policy) and answer["route"] == "act" for answer in answers])
    return np.array([right.mean(), acts.mean(), 1 - right[acts].mean() if acts.any() else np.nan])


def run_loop(log: RealLog, labels: int, purpose: str | None, draws: int) -> list[str]:
    """Review, learn again, and compare the policy with the same head's fit on all labels."""
    figures = []
    for seed in range(draws):
        path = shutil.copytree(log.workspace.path, log.workspace.path.with_name(f"{purpose}{seed}"))
        workspace = Workspace(path)
        review(workspace, log.truth, labels, purpose, seed)
        result = workspace.learn(max_risk=LIMIT)
        assert result.policy is not None
        tested = decide_test(workspace, log.test, result.run, result.policy.policy)
        for option in set(log.truth.values()) - {row.name for row in workspace.list_options()}:
            workspace.add_option(option)
        workspace.log_outcomes({"id": i, "correction": x} for i, x in log.truth.items())
        full = workspace.fit_policy(result.run, max_risk=LIMIT).coverage
        value, low, high = (x or 0 for x in vars(result.metrics["accuracy"]).values())
        error = Z_95 * np.sqrt(tested[0] * (1 - tested[0]) / len(log.test))
        agrees = abs(value - tested[0]) <= np.hypot(error, (high - low) / 2)
        coverage, better = result.policy.coverage, result.verdict == "better"
        figures.append([value, high - low, agrees, better, coverage > 0, coverage, full, *tested])
    values, before = np.array(figures, dtype=float), log.first.metrics["accuracy"]
    value, width, agree, wins, found, coverage, full, accuracy, taken = values[:, :-1].mean(axis=0)
    risks = values[:, -1][~np.isnan(values[:, -1])]
    return [
        f"{(before.high or 0) - (before.low or 0):.3f}",
        f"{log.first.policy.coverage if log.first.policy else 0:.3f}",
        f"{value:.3f}{', drift' if result.drift else ''}",
        f"{width:.3f} ({values[:, 1].max():.3f})",
        f"{accuracy:.3f}",
        *(f"{round(share * draws)}/{draws}" for share in (agree, wins, found)),
        f"{coverage:.3f}",
        f"{full:.3f}",
        f"{taken:.3f}",
        f"{risks.mean():.3f} ({risks.max():.3f})" if len(risks) else "",
    ]


def count_labels(log: RealLog, width: float) -> list[str]:
    """Give each method's labels for a mean width, and how often its interval then holds the truth.

    The log is the population, and each resample draws as many rows from it. Drift is ignored.
    """
    from ppi_py import ppi_mean_ci

    judged = drawing.draw_review(log.workspace, drawing.ReviewConfig()).judged
    pairs = zip(judged.predictions.fields, judged.replay.top, judged.rows, strict=True)
    right = np.array([field.keys[top] == log.truth[row.id] for field, top, row in pairs], float)
    size, population = len(right), judged.reviewable.right

    def by_review(values: PartialValues, truth: Floats, n: int) -> tuple[float, float]:
        drawn = values.open & (values.open.cumsum() <= n)
        sample = ReviewSample(np.full(size, drawn.sum() / values.open.sum()), drawn, 1)
        low, high = (np.where(drawn, truth, end) for end in (values.low, values.high))
        return replace(values, label_low=low, label_high=high, sample=sample).interval()

    def by_ppi(values: PartialValues, truth: Floats, n: int) -> tuple[float, float]:
        low, high = ppi_mean_ci(truth[:n], values.guess[:n], values.guess[n:], alpha=0.05)
        return float(low[0]), float(high[0])

    def by_chance(values: PartialValues, truth: Floats, n: int) -> tuple[float, float]:
        return wilson_interval(float(truth[:n].mean()), n)

    def measure(method: Callable[[PartialValues, Floats, int], tuple[float, float]]) -> str:
        for n in LABEL_COUNTS:
            rows = np.random.default_rng(0).integers(size, size=(RESAMPLES, size))
            samples = ((replace(population.take(i), unit=np.arange(size)), right[i]) for i in rows)
            low, high = np.array([method(*sample, n) for sample in samples]).T
            if (high - low).mean() <= width:
                return f"{n:,}, {((low <= right.mean()) & (right.mean() <= high)).mean():.0%}"
        return f"over {LABEL_COUNTS[-1]:,}"

    return [f"{width:g}", *map(measure, (by_review, by_ppi, by_chance))]


def run_studies(studies: list[str], draws: int) -> Iterator[Table]:
    rows: dict[str, list[list[str]]] = {study: [] for study in studies}
    for name in REAL_LOGS:
        for outcomes, (pending, labels, width) in SETTINGS.items():
            with tempfile.TemporaryDirectory() as folder:
                log = learn_log(Path(folder), name, pending)
                if "labels" in rows:
                    rows["labels"].append([name, outcomes, *count_labels(log, width)])
                # A threshold is hardest to show with pending outcomes, so a review for it is tried.
                purposes = (None, "policy") if pending else (None,)
                for purpose in purposes if "loop" in rows else ():
                    title = f"{outcomes}, for {purpose}" if purpose else outcomes
                    rows["loop"].append([name, title, *run_loop(log, labels, purpose, draws)])
    titles = {
        "loop": (
            "width before|taken before|accuracy|width (widest)|on test|agrees|better than logger|"
            "threshold|taken|with all labels|taken on test|risk on test (highest)"
        ),
        "labels": "width|review|ppi-python|random labels",
    }
    for study, cells in rows.items():
        columns = [label("log"), label("outcomes"), *map(Column, titles[study].split("|"))]
        yield Table("", columns, cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--study", choices=("loop", "labels"))
    arguments = parser.parse_args()
    studies = [arguments.study] if arguments.study else ["loop", "labels"]
    print(markdown.render(list(run_studies(studies, arguments.draws))))
