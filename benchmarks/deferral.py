"""The `pair` head's figures in docs/results.md: inference, abstention baselines, and ShARC.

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
from decisiontool.context import begin_read
from decisiontool.data.datasets import loader, sampling
from decisiontool.evaluation import prediction_records
from decisiontool.evaluation.labelled.results import EvaluationResult
from decisiontool.evaluation.prediction_records import PredictionTable
from decisiontool.events import ignore_event
from decisiontool.report import formatting
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.report.pages import artifacts
from decisiontool.schema import claims
from decisiontool.stats import risk_control, task_metrics
from decisiontool_store.tracking import evaluations

PROFILE = "deferral"
METRICS = ("accuracy", "macro_f1", "ece")
BINARY_ROWS, TUNING_ROWS = 3000, 2000


def _table(title: str, rows: Mapping[str, EvaluationResult]) -> Table:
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


def _write(path: Path, rows: Iterable[Mapping[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def _scored(bench: Bench, result: EvaluationResult) -> PredictionTable:
    with begin_read(bench.workspace) as db:
        answers = evaluations.read_answers(db, result.evaluation_id)
    return PredictionTable(prediction_records.build_records(answers))


def inference(bench: Bench) -> Iterator[PageBlock]:
    """The untrained head, raw and at one temperature from SNLI's validation split."""
    workspace, rows = bench.workspace, {}
    made = workspace.correct(profile=PROFILE, labels="snli")
    for data, split in (("snli", bench.split), ("multi_nli", "validation")):
        for name, head in (("raw", made.parent), ("with temperature", made.head)):
            rows[f"{data}, {name}"] = workspace.evaluate(head, data=data, split=split)
    yield _table(f"deferral, at temperature {made.temperature:.3f}", rows)


def abstention(bench: Bench) -> Iterator[PageBlock]:
    """Other ways to abstain, on SNLI. Every cut-off is chosen on the validation split."""
    workspace = bench.workspace
    made = workspace.correct(profile=PROFILE, labels="snli")
    tuning, test = (
        _scored(bench, workspace.evaluate(made.head, data="snli", split=split))
        for split in ("validation", bench.split)
    )
    rows = evidence_tables.build_baseline_table(test)
    for miss in (0.05, 0.02):
        chances = tuning.padded_probabilities[np.arange(len(tuning.gold)), tuning.gold]
        cutoff = risk_control.conformal_cutoff(chances, np.ones(len(chances)), miss)
        sets = test.padded_probabilities >= (cutoff or 0)
        held = sets[np.arange(len(test.gold)), test.gold].mean()
        name = f"conformal at {miss:.0%}; its sets hold gold in {held:.3f}"
        rows.append(
            evidence_tables.score_baseline(test, name, test.cases.top, sets.sum(axis=1) == 1)
        )
    rows += _binary(bench, test)
    keys = ("coverage", "accuracy", "macro_f1")
    columns = [label("method"), *(Column(formatting.format_metric_name(key)) for key in keys)]
    yield Table("", columns, [[r["method"], *(f"{r[k]:.3f}" for k in keys)] for r in rows])


def _binary(bench: Bench, test: PredictionTable) -> Iterator[dict[str, Any]]:
    """A head trained on yes and no alone, which says TBD below the best threshold for macro F1."""
    splits, workspace = loader.load("snli", ignore_event).splits, bench.workspace
    with tempfile.TemporaryDirectory() as folder:

        def decided(name: str, examples: Iterable[Any]) -> Path:
            # Gold is kept apart, so a TBD pair can be asked as a two-way question.
            rows = (e.state | {"label": e.label.replace(claims.TBD, claims.NO)} for e in examples)
            return _write(Path(folder, f"{name}.jsonl"), rows)

        taught = [e for e in splits["train"] if e.label != claims.TBD][:BINARY_ROWS]
        plan = {"train.epochs": 1, "train.validation_records": 300, **bench.settings}
        run = workspace.train(labels=decided("train", taught), profile=PROFILE, settings=plan).run
        some = sampling.sample_records(splits["validation"], TUNING_ROWS)
        tuning, answers = (
            _scored(bench, workspace.evaluate(run, data=decided(name, examples)))
            for name, examples in (("tuning", some), ("asked", splits[bench.split]))
        )
    gold = [example.label for example in some]

    def said(own: PredictionTable, threshold: float) -> list[str]:
        tops = (claims.VERDICTS[top] for top in own.cases.top)
        return [
            x if c >= threshold else claims.TBD
            for x, c in zip(tops, own.cases.confidence, strict=True)
        ]

    grid = np.quantile(tuning.cases.confidence, np.linspace(0, 0.8, 81)).tolist()
    best = max(grid, key=lambda t: task_metrics.macro_f1_from_labels(gold, said(tuning, t)) or 0)
    places = np.array([claims.VERDICTS.index(each) for each in said(answers, best)])
    yield evidence_tables.score_baseline(test, "separate binary head, rejections as TBD", places)


def _sharc(folder: Path) -> Path:
    """Its development set, split by rule text, so that no test rule was ever seen.

    A follow-up question counts as TBD, and irrelevant questions are left out. ShARC's own
    `evidence` gives the answer away, so it isn't read.
    """
    path = Path(os.environ["DECISIONTOOL_DATA"], "sharc", "sharc_dev.json.gz")
    cases = [
        row
        for row in json.loads(gzip.decompress(path.read_bytes()))
        if row["answer"] != "Irrelevant"
    ]
    rules = sorted({row["snippet"] for row in cases})
    order = np.random.default_rng(0).permutation(len(rules)) / len(rules)
    side = {
        r: "train" if x < 0.6 else "validation" if x < 0.75 else "test"
        for r, x in zip(rules, order, strict=True)
    }

    def pair(row: Mapping[str, Any]) -> dict[str, str]:
        turns = [f"{x['follow_up_question']} {x['follow_up_answer']}." for x in row["history"]]
        return {
            "evidence": " ".join(filter(None, [row["snippet"], row["scenario"], *turns])),
            "claim": row["question"],
            "label": {"Yes": claims.YES, "No": claims.NO}.get(row["answer"], claims.TBD),
        }

    (target := folder / "sharc").mkdir()
    for split in ("train", "validation", "test"):
        _write(target / f"{split}.jsonl", (pair(r) for r in cases if side[r["snippet"]] == split))
    return target


def sharc(bench: Bench) -> Iterator[PageBlock]:
    """Transfer to another domain, before and after learning from logged outcomes there."""
    workspace = bench.workspace
    with tempfile.TemporaryDirectory() as folder:
        made = workspace.simulate(_sharc(Path(folder)), profile=PROFILE, epsilon=0.3)
    rows = {"untrained": bench.judge("start")}
    for seed in SEEDS:
        run = workspace.train(seed=seed, settings={"head.precision": "bfloat16"}).run
        rows[f"from outcomes, seed {seed}"] = bench.judge(run)
        rows[f"with temperature, seed {seed}"] = bench.judge(workspace.correct(run).head)
    yield _table(f"ShARC: {made.interactions:,} logged, {made.wrong:,} of them wrong", rows)


def refinement(bench: Bench) -> Iterator[PageBlock]:
    workspace = bench.workspace
    parent = workspace.correct(profile=PROFILE, labels="snli").parent
    yield from artifacts.describe_refinement(
        workspace.refine(parent, labels="snli", mine=6000, sample=3000)
    )


if __name__ == "__main__":
    main({each.__name__: each for each in (inference, abstention, sharc, refinement)}, __doc__)
