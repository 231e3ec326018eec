"""Measures the `pair` head for docs/results.md: inference, abstention baselines and ShARC.

    python benchmarks/deferral.py [STUDY ...] [--split validation]

It needs snli, multi_nli and sharc/sharc_dev.json.gz under DECISIONTOOL_DATA. Use `--split
validation` while choosing settings. Set DECISIONTOOL_CACHE to keep answers between calls.
"""

import gzip
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from quality import SEEDS, Bench, main

from decisiontool.artifacts import evidence_tables
from decisiontool.data.datasets import loader, sampling
from decisiontool.evaluation import prediction_records
from decisiontool.evaluation.labelled.results import EvaluationResult
from decisiontool.evaluation.prediction_records import PredictionTable
from decisiontool.events import ignore_event
from decisiontool.report import formatting
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.report.pages import artifacts
from decisiontool.stats import risk_control, task_metrics
from decisiontool_runtime.schema import claims
from decisiontool_store.tracking import evaluations

PROFILE = "deferral"
METRICS = ("accuracy", "macro_f1", "ece")
BINARY_ROWS, TUNING_ROWS = 3000, 2000


def _tabulate(title: str, rows: Mapping[str, EvaluationResult]) -> Table:
    return Table(
        title,
        [
            label(""),
            Column("n"),
            *(Column(formatting.format_metric_name(name)) for name in METRICS),
        ],
        [
            [name, f"{r.n:,}", *(formatting.format_estimate(r.metrics[m], m) for m in METRICS)]
            for name, r in rows.items()
        ],
    )


def _write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def _read_predictions(bench: Bench, result: EvaluationResult) -> PredictionTable:
    with bench.workspace.begin_read() as db:
        answers = evaluations.read_answers(db, result.evaluation_id)
    return PredictionTable(prediction_records.build_records(answers))


def inference(bench: Bench) -> Iterator[PageBlock]:
    """Evaluate the untrained head, raw and with a temperature from SNLI's validation split."""
    workspace, rows = bench.workspace, {}
    result = workspace.correct(profile=PROFILE, labels="snli")
    for data, split in (("snli", bench.split), ("multi_nli", "validation")):
        for name, head in (("raw", result.parent), ("with temperature", result.head)):
            rows[f"{data}, {name}"] = workspace.evaluate(head, data=data, split=split)
    yield _tabulate(f"deferral, at temperature {result.temperature:.3f}", rows)


def abstention(bench: Bench) -> Iterator[PageBlock]:
    """Compare other ways to abstain on SNLI. Every cut-off is chosen on the validation split."""
    workspace = bench.workspace
    result = workspace.correct(profile=PROFILE, labels="snli")
    tuning, test = (
        _read_predictions(bench, workspace.evaluate(result.head, data="snli", split=split))
        for split in ("validation", bench.split)
    )
    rows = evidence_tables.build_baseline_table(test)
    for miss in (0.05, 0.02):
        gold_probabilities = tuning.padded_probabilities[np.arange(len(tuning.gold)), tuning.gold]
        cutoff = risk_control.conformal_cutoff(
            gold_probabilities, np.ones(len(gold_probabilities)), miss
        )
        sets = test.padded_probabilities >= (cutoff or 0)
        coverage = sets[np.arange(len(test.gold)), test.gold].mean()
        name = f"conformal at {miss:.0%}; its sets hold gold in {coverage:.3f}"
        rows.append(
            evidence_tables.score_baseline(test, name, test.cases.top, sets.sum(axis=1) == 1)
        )
    rows += _score_binary_head(bench, test)
    keys = ("coverage", "accuracy", "macro_f1")
    columns = [label("method"), *(Column(formatting.format_metric_name(key)) for key in keys)]
    yield Table("", columns, [[r["method"], *(f"{r[k]:.3f}" for k in keys)] for r in rows])


def _score_binary_head(bench: Bench, test: PredictionTable) -> Iterator[dict[str, Any]]:
    """Score a head trained on yes and no alone, which says TBD below a threshold tuned for F1."""
    splits, workspace = loader.load("snli", ignore_event).splits, bench.workspace
    with tempfile.TemporaryDirectory() as folder:

        def write_binary(name: str, examples: Iterable[Any]) -> Path:
            # TBD is relabelled as no, to ask a two-way question. Scoring uses the true labels.
            rows = (e.state | {"label": e.label.replace(claims.TBD, claims.NO)} for e in examples)
            return _write_jsonl(Path(folder, f"{name}.jsonl"), rows)

        train = [e for e in splits["train"] if e.label != claims.TBD][:BINARY_ROWS]
        settings = {"train.epochs": 1, "train.validation_records": 300, **bench.settings}
        run = workspace.train(
            labels=write_binary("train", train), profile=PROFILE, settings=settings
        ).run
        sample = sampling.sample_records(splits["validation"], TUNING_ROWS)
        tuning, answers = (
            _read_predictions(bench, workspace.evaluate(run, data=write_binary(name, examples)))
            for name, examples in (("tuning", sample), ("asked", splits[bench.split]))
        )
    gold = [example.label for example in sample]

    def predict(table: PredictionTable, threshold: float) -> list[str]:
        tops = (claims.VERDICTS[top] for top in table.cases.top)
        return [
            x if c >= threshold else claims.TBD
            for x, c in zip(tops, table.cases.confidence, strict=True)
        ]

    grid = np.quantile(tuning.cases.confidence, np.linspace(0, 0.8, 81)).tolist()
    best = max(grid, key=lambda t: task_metrics.macro_f1_from_labels(gold, predict(tuning, t)) or 0)
    indices = np.array([claims.VERDICTS.index(x) for x in predict(answers, best)])
    yield evidence_tables.score_baseline(test, "separate binary head, rejections as TBD", indices)


def _write_sharc(folder: Path) -> Path:
    """Write ShARC's development set as splits that share no rule text, and return their folder.

    A follow-up question counts as TBD, and irrelevant questions are left out. ShARC's `evidence`
    column gives the answer away, so it isn't read.
    """
    path = Path(os.environ["DECISIONTOOL_DATA"], "sharc", "sharc_dev.json.gz")
    cases = [
        row
        for row in json.loads(gzip.decompress(path.read_bytes()))
        if row["answer"] != "Irrelevant"
    ]
    rules = sorted({row["snippet"] for row in cases})
    order = np.random.default_rng(0).permutation(len(rules)) / len(rules)
    split_by_rule = {
        r: "train" if x < 0.6 else "validation" if x < 0.75 else "test"
        for r, x in zip(rules, order, strict=True)
    }

    def to_example(row: Mapping[str, Any]) -> dict[str, str]:
        turns = [f"{x['follow_up_question']} {x['follow_up_answer']}." for x in row["history"]]
        return {
            "evidence": " ".join(filter(None, [row["snippet"], row["scenario"], *turns])),
            "claim": row["question"],
            "label": {"Yes": claims.YES, "No": claims.NO}.get(row["answer"], claims.TBD),
        }

    (target := folder / "sharc").mkdir()
    for split in ("train", "validation", "test"):
        _write_jsonl(
            target / f"{split}.jsonl",
            (to_example(r) for r in cases if split_by_rule[r["snippet"]] == split),
        )
    return target


def sharc(bench: Bench) -> Iterator[PageBlock]:
    """Measure transfer to another domain, before and after learning from its logged outcomes."""
    workspace = bench.workspace
    with tempfile.TemporaryDirectory() as folder:
        result = workspace.simulate(_write_sharc(Path(folder)), profile=PROFILE, epsilon=0.3)
    rows = {"untrained": bench.evaluate("start")}
    for seed in SEEDS:
        run = workspace.train(seed=seed, settings={"head.precision": "bfloat16"}).run
        rows[f"from outcomes, seed {seed}"] = bench.evaluate(run)
        rows[f"with temperature, seed {seed}"] = bench.evaluate(workspace.correct(run).head)
    yield _tabulate(f"ShARC: {result.interactions:,} logged, {result.wrong:,} of them wrong", rows)


def refinement(bench: Bench) -> Iterator[PageBlock]:
    workspace = bench.workspace
    parent = workspace.correct(profile=PROFILE, labels="snli").parent
    yield from artifacts.describe_refinement(
        workspace.refine(parent, labels="snli", mine=6000, sample=3000)
    )


if __name__ == "__main__":
    main({x.__name__: x for x in (inference, abstention, sharc, refinement)}, __doc__)
