"""Compares every learner, and Vowpal Wabbit, on one Banking77 log.

    python benchmarks/learners.py [STUDY ...] [--split unlogged]

Vowpal Wabbit is tuned over a grid of settings on unlogged rows, and its best setting is reported.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
from quality import SEEDS, Bench, N, main

from decisiontool import profiles, registry
from decisiontool.evaluation.comparison.paired_metrics import SeedSpread
from decisiontool.report import formatting
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, label
from decisiontool.runs import heads
from decisiontool_runtime.schema.records import Record

Row = dict[str, Any]
Setting = tuple[str, float, int]
Writer = Callable[[Row], tuple[str, list[str]]]
"""Returns a row's shared features and each option's features, in Vowpal Wabbit's format."""

GRID = list(product(("mtr", "ips", "dr"), (0.005, 0.02, 0.1, 0.5), (1, 5)))
"""Each setting is an estimator, a learning rate and passes. The best three also try MAX_PASSES."""
MAX_PASSES = 20
TUNING_ROWS = 2000


def compare_learners(bench: Bench, options: str | None) -> Iterator[PageBlock]:
    bench.workspace.simulate("banking77", n=N, options=options)
    rows = []
    for name in registry.list_names("learner"):
        # Without flips, soft-target equals caps-brier. real_logs.py measures auto.
        if name in ("soft-target", "auto"):
            continue
        raw, corrected = [], []
        for seed in SEEDS:
            raw.append(bench.train_and_evaluate(name, seed).metrics)
            bench.workspace.correct(flip_rate=0)
            corrected.append(bench.evaluate().metrics)
        shown = ((raw, "accuracy"), (raw, "ece"), (corrected, "ece"))
        spreads = (
            SeedSpread.from_values([x[metric].value for x in results]) for results, metric in shown
        )
        rows.append([Cell(name), *(formatting.format_spread(s, "", len(SEEDS)) for s in spreads)])
    columns = [label("learner"), *map(Column, ("accuracy", "ECE", "ECE after correct"))]
    yield Table(f"banking77, {options or 10} options", columns, rows)


def _tokenize(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def write_word_features(row: Row) -> tuple[str, list[str]]:
    """Use words and word pairs, and the number of words shared with each option's name."""
    words = _tokenize(row["state"])
    pairs = map("_".join, pairwise(words))
    return "|s " + " ".join([*words, *pairs]), [
        f"|a {'_'.join(_tokenize(option))} |m shared:{len(set(words) & set(_tokenize(option)))}"
        for option in row["options"]
    ]


def export_rows(bench: Bench, split: str | None) -> list[Row]:
    """Return the rows of a labelled split, or the log's rows if `split` is None."""
    with tempfile.TemporaryDirectory() as name:
        bench.workspace.export_log(path := Path(name, "rows.jsonl"), split=split)
        return list(map(json.loads, path.read_bytes().splitlines()))


def embed(bench: Bench, rows: Sequence[Row]) -> dict[str, Any]:
    """Return the default profile's embedding of each state and each option."""
    texts = {option: option.replace("_", " ") for row in rows for option in row["options"]}
    texts |= {row["state"]: row["state"] for row in rows}
    head = heads.create_untrained_head(
        bench.workspace, profiles.load(profiles.DEFAULT, bench.workspace.path)
    )
    features = head.features([Record("", text, ()) for text in texts.values()])
    assert features is not None
    return dict(zip(texts, features.numpy(), strict=True))


def make_embedding_writer(bench: Bench, rows: Sequence[Row]) -> Writer:
    """Use the state's embedding, and its cosine with the embedding of each option's name."""
    vectors = embed(bench, rows)

    def write(row: Row) -> tuple[str, list[str]]:
        state = vectors[row["state"]]
        return "|s " + " ".join(f"{i}:{value:.4f}" for i, value in enumerate(state)), [
            f"|a {'_'.join(_tokenize(option))} |m cosine:{state @ vectors[option]:.4f}"
            for option in row["options"]
        ]

    return write


def _write(path: Path, rows: Sequence[Row], writer: Writer) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            shared, lines = writer(row)
            if "action" in row:
                index = row["options"].index(row["action"])
                lines[index] = f"0:{-int(row['outcome'])}:{row['propensity']} {lines[index]}"
            file.write("\n".join([f"shared {shared}", *lines]) + "\n\n")
    return path


def _run_vw(*arguments: object) -> None:
    command = [sys.executable, "-m", "vowpalwabbit", "--quiet", *map(str, arguments)]
    subprocess.run(command, check=True)


def _accuracy(model: Path, examples: Path, rows: Sequence[Row]) -> float:
    answers = model.with_suffix(".answers")
    _run_vw("-t", "-i", model, "-d", examples, "-p", answers)
    tops = (int(line.partition(":")[0]) for line in answers.read_text().split())
    return float(np.mean([r["options"][k] == r["label"] for r, k in zip(rows, tops, strict=True)]))


def _format_flags(setting: Setting) -> str:
    return "--cb_adf --cb_type {} -q sa -b 22 -l {} --passes {}".format(*setting)


def _search_grid(
    grid: Sequence[Setting], log: Path, examples: Path, rows: Sequence[Row]
) -> list[tuple[float, Path, Setting]]:
    """Train with each setting, and return (accuracy, model, setting) triples, best first."""
    results = []
    for setting in dict.fromkeys(grid):
        model = log.with_name("{}-{}-{}-{}.model".format(log.stem, *setting))
        _run_vw(*_format_flags(setting).split(), "--holdout_off", "-c", "-d", log, "-f", model)
        results.append((_accuracy(model, examples, rows), model, setting))
    return sorted(results, reverse=True)


def vowpal_wabbit(bench: Bench, options: str | None) -> Iterator[PageBlock]:
    bench.workspace.simulate("banking77", n=N, options=options)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parts = [export_rows(bench, split) for split in (None, "unlogged", bench.split)]
        parts[1] = parts[1][:TUNING_ROWS]
        all_rows = [row for part in parts for row in part]
        for kind, writer in (
            ("words", write_word_features),
            ("embeddings", make_embedding_writer(bench, all_rows)),
        ):
            log, tuning, test = (
                _write(folder / f"{kind}-{i}.vw", part, writer) for i, part in enumerate(parts)
            )
            ranked = _search_grid(GRID, log, tuning, parts[1])
            longer = [(*x[2][:2], MAX_PASSES) for x in ranked[:3]]
            _, model, best = max([*ranked, *_search_grid(longer, log, tuning, parts[1])])
            accuracy, flags = _accuracy(model, test, parts[2]), _format_flags(best)
            yield f"Vowpal Wabbit, {options or 10} options, {kind}: {accuracy:.3f} with {flags}"


if __name__ == "__main__":
    main(
        {
            "ten": lambda bench: compare_learners(bench, None),
            "all": lambda bench: compare_learners(bench, "all"),
            "vw-ten": lambda bench: vowpal_wabbit(bench, None),
            "vw-all": lambda bench: vowpal_wabbit(bench, "all"),
        },
        __doc__,
    )
