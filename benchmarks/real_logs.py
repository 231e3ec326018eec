"""Compares plain `train` with scikit-learn baselines on real and simulated logs, as Markdown.

    python benchmarks/real_logs.py [CASE ...] [--tuning] [--seeds N] [--profile best]

DECISIONTOOL_DATA must name a folder with `real_logs` and the public data sets; docs/results.md
describes them. Use `--tuning` while changing the method: it scores on rows that are split from the
logs, and never reads a test split. With `--profile`, that profile is compared with the default in
place of the baselines. Set DECISIONTOOL_CACHE to keep embeddings and baselines between calls.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from baselines import Texts, run_baselines
from log_cases import CASES, FLOAT32, CaseSetup, Row

from decisiontool import Workspace, profiles
from decisiontool.report.blocks import Column, Table, label
from decisiontool.report.render import markdown
from decisiontool.runs import heads
from decisiontool.stats.proportions import Z_95
from decisiontool_runtime.schema.records import Record

Figures = dict[str, Any]
"""Each table column's value: a number, or whether each test row was answered correctly."""


def evaluate(workspace: Workspace, head: str, test: Sequence[Row]) -> tuple[Any, float]:
    """Return whether each answer is right, and the ECE, as `eval --data` computes them.

    A row whose text trained the head isn't scored, and is NaN.
    """
    data, answers = (workspace.path.with_name(name) for name in ("data.jsonl", "answers.jsonl"))
    lines = (json.dumps(row | {"id": str(i)}) + "\n" for i, row in enumerate(test))
    data.write_text("".join(lines), encoding="utf-8")
    answers.unlink(missing_ok=True)
    result = workspace.evaluate(head, data=data, output=answers)
    right = np.full(len(test), np.nan)
    for row in map(json.loads, answers.read_bytes().splitlines()):
        right[int(row["id"])] = (
            max(row["probabilities"], key=row["probabilities"].get) == row["label"]
        )
    return right, result.metrics["ece"].value


def embed(workspace: Workspace, rows: Sequence[Row]) -> Texts:
    encoder = heads.create_untrained_head(workspace, profiles.load(FLOAT32, workspace.path))
    vectors = encoder.features([Record("", row["state"], ()) for row in rows])
    assert vectors is not None
    return Texts(rows, vectors.numpy())


def measure(name: str, seed: int, tuning: bool, profile: str | None) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder, "workspace"))
        case = CASES[name](CaseSetup(workspace, seed, tuning))
        labels = np.array([row["label"] for row in case.test])
        plain = [{k: v for k, v in row.items() if k != "logger_pick"} for row in case.test]
        figures: Figures = {}
        if profile is None:
            chosen, picks = run_baselines(*(embed(workspace, x) for x in (case.log, plain)))
            figures["rival"] = labels == picks[chosen]
            figures["best baseline"] = labels == max(picks, key=lambda x: np.mean(labels == x))
            exact = workspace.train(seed=seed, profile=FLOAT32).run
            figures["float32"] = evaluate(workspace, exact, plain)[0]
        else:
            figures["rival"] = evaluate(
                workspace, workspace.train(seed=seed, profile=profiles.DEFAULT).run, plain
            )[0]
        trained = workspace.train(seed=seed, profile=profile or profiles.DEFAULT)
        figures["train"], figures["ECE"] = evaluate(workspace, trained.run, plain)
        figures["seconds"], figures["tuned"] = trained.seconds, trained.tuned
        if "oos" in labels:
            figures["in scope"] = np.where(labels == "oos", np.nan, figures["train"])
        if "logger_pick" in case.test[0]:
            picked = [row["logger_pick"] for row in case.test]
            figures["logger"] = labels == picked
            suggested = [row | {"suggestion": p} for row, p in zip(plain, picked, strict=True)]
            figures["with suggestion"] = evaluate(workspace, trained.run, suggested)[0]
        else:
            figures["untrained"] = evaluate(workspace, "start", plain)[0]
        unscored = np.isnan(figures["train"])
        return {k: np.where(unscored, np.nan, x) if np.ndim(x) else x for k, x in figures.items()}


def format_difference(runs: Sequence[Figures], tuning: bool) -> str:
    """Format the paired difference in accuracy from the rival, with its 95% interval.

    Seeds share the test rows, so they are averaged row by row. Tuning rows differ by seed, so they
    are pooled.
    """
    by_seed = [run["train"] - run["rival"] for run in runs]
    gaps = np.concatenate(by_seed) if tuning else np.mean(by_seed, axis=0)
    gaps = gaps[~np.isnan(gaps)]
    margin = Z_95 * gaps.std(ddof=1) / np.sqrt(len(gaps))
    return f"{gaps.mean():+.3f} [{gaps.mean() - margin:+.3f}, {gaps.mean() + margin:+.3f}]"


def tabulate(results: Mapping[str, Sequence[Figures]], rival: str, tuning: bool) -> Table:
    keys = (
        "logger",
        "untrained",
        "rival",
        "best baseline",
        "train",
        "float32",
        "ECE",
        "with suggestion",
    )
    column_keys = [*keys, "in scope", "tuned", "seconds"]

    def cell(runs: Sequence[Figures], key: str) -> str:
        return f"{np.mean([np.nanmean(run[key]) for run in runs]):.3f}" if key in runs[0] else ""

    rows = [
        [name, *(cell(x, k) for k in column_keys), format_difference(x, tuning)]
        for name, x in results.items()
    ]
    averaged = [
        key for key in ("rival", "train", "float32") if key in next(iter(results.values()))[0]
    ]
    means = {key: np.mean([float(cell(x, key)) for x in results.values()]) for key in averaged}
    rows.append(["mean", *(f"{means[key]:.3f}" if key in means else "" for key in column_keys), ""])
    columns = (Column(rival if key == "rival" else key) for key in (*column_keys, f"minus {rival}"))
    return Table("", [label("log"), *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--profile")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    results, rival = defaultdict(list), "default" if arguments.profile else "baseline"
    for name in arguments.cases or CASES:
        for seed in range(arguments.seeds):
            results[name].append(measure(name, seed, arguments.tuning, arguments.profile))
        print(
            *tabulate({name: results[name]}, rival, arguments.tuning).rows[0],
            flush=True,
            file=sys.stderr,
        )
    print(markdown.render([tabulate(results, rival, arguments.tuning)]))


if __name__ == "__main__":
    main()
