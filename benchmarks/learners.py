"""Every learner, and Vowpal Wabbit, on one Banking77 log.

    python benchmarks/learners.py [STUDY ...] [--split unlogged]

Vowpal Wabbit gets a grid of settings, and its best on unlogged rows is the one reported.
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
from decisiontool.schema.records import Record

Row = dict[str, Any]
Setting = tuple[str, float, int]
Writer = Callable[[Row], tuple[str, list[str]]]
"""A row's shared features, and those of each option."""

GRID = list(product(("mtr", "ips", "dr"), (0.005, 0.02, 0.1, 0.5), (1, 5)))
"""Estimator, learning rate and passes. The best three also get MOST_PASSES."""
MOST_PASSES = 20
CHOOSING_ROWS = 2000


def ours(bench: Bench, options: str | None) -> Iterator[PageBlock]:
    bench.workspace.simulate("banking77", n=N, options=options)
    rows = []
    # Without flips, soft-target is caps-brier. real_logs.py measures auto.
    for name in (
        each for each in registry.list_names("learner") if each not in ("soft-target", "auto")
    ):
        raw, corrected = [], []
        for seed in SEEDS:
            raw.append(bench.trained(name, seed).metrics)
            bench.workspace.correct(flip_rate=0)
            corrected.append(bench.judge().metrics)
        shown = ((raw, "accuracy"), (raw, "ece"), (corrected, "ece"))
        spreads = (
            SeedSpread.from_values([each[metric].value for each in found])
            for found, metric in shown
        )
        rows.append([Cell(name), *(formatting.format_spread(s, "", len(SEEDS)) for s in spreads)])
    columns = [label("learner"), *map(Column, ("accuracy", "ECE", "ECE after correct"))]
    yield Table(f"banking77, {options or 10} options", columns, rows)


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def with_words(row: Row) -> tuple[str, list[str]]:
    """Words and their pairs, crossed with each option; and how many words its name shares."""
    words = _words(row["state"])
    pairs = map("_".join, pairwise(words))
    return "|s " + " ".join([*words, *pairs]), [
        f"|a {'_'.join(_words(option))} |m shared:{len(set(words) & set(_words(option)))}"
        for option in row["options"]
    ]


def rows_of(bench: Bench, split: str | None) -> list[Row]:
    """A labelled split's, or the log's."""
    with tempfile.TemporaryDirectory() as name:
        bench.workspace.export_log(path := Path(name, "rows.jsonl"), split=split)
        return list(map(json.loads, path.read_bytes().splitlines()))


def embeddings(bench: Bench, rows: Sequence[Row]) -> dict[str, Any]:
    """The default profile's, of each state and each option."""
    texts = {option: option.replace("_", " ") for row in rows for option in row["options"]}
    texts |= {row["state"]: row["state"] for row in rows}
    head = heads.create_untrained_head(
        bench.workspace, profiles.load(profiles.DEFAULT, bench.workspace.path)
    )
    features = head.features([Record("", text, ()) for text in texts.values()])
    assert features is not None
    return dict(zip(texts, features.numpy(), strict=True))


def with_embeddings(bench: Bench, rows: Sequence[Row]) -> Writer:
    """The default profile's embedding, crossed with each option; and the cosine with its name."""
    vectors = embeddings(bench, rows)

    def write(row: Row) -> tuple[str, list[str]]:
        state = vectors[row["state"]]
        return "|s " + " ".join(f"{i}:{value:.4f}" for i, value in enumerate(state)), [
            f"|a {'_'.join(_words(option))} |m cosine:{state @ vectors[option]:.4f}"
            for option in row["options"]
        ]

    return write


def _write(path: Path, rows: Sequence[Row], writer: Writer) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            shared, lines = writer(row)
            if "action" in row:
                place = row["options"].index(row["action"])
                lines[place] = f"0:{-int(row['outcome'])}:{row['propensity']} {lines[place]}"
            file.write("\n".join([f"shared {shared}", *lines]) + "\n\n")
    return path


def _vw(*arguments: object) -> None:
    command = [sys.executable, "-m", "vowpalwabbit", "--quiet", *map(str, arguments)]
    subprocess.run(command, check=True)


def _accuracy(model: Path, examples: Path, rows: Sequence[Row]) -> float:
    answers = model.with_suffix(".answers")
    _vw("-t", "-i", model, "-d", examples, "-p", answers)
    tops = (int(line.partition(":")[0]) for line in answers.read_text().split())
    return float(np.mean([r["options"][k] == r["label"] for r, k in zip(rows, tops, strict=True)]))


def _flags(setting: Setting) -> str:
    return "--cb_adf --cb_type {} -q sa -b 22 -l {} --passes {}".format(*setting)


def _tried(
    grid: Sequence[Setting], log: Path, examples: Path, rows: Sequence[Row]
) -> list[tuple[float, Path, Setting]]:
    """Each setting's accuracy on the rows and its model, best first."""
    found = []
    for setting in dict.fromkeys(grid):
        model = log.with_name("{}-{}-{}-{}.model".format(log.stem, *setting))
        _vw(*_flags(setting).split(), "--holdout_off", "-c", "-d", log, "-f", model)
        found.append((_accuracy(model, examples, rows), model, setting))
    return sorted(found, reverse=True)


def vowpal_wabbit(bench: Bench, options: str | None) -> Iterator[PageBlock]:
    bench.workspace.simulate("banking77", n=N, options=options)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parts = [rows_of(bench, split) for split in (None, "unlogged", bench.split)]
        parts[1] = parts[1][:CHOOSING_ROWS]
        every = [row for part in parts for row in part]
        for kind, writer in (("words", with_words), ("embeddings", with_embeddings(bench, every))):
            log, choosing, judging = (
                _write(folder / f"{kind}-{i}.vw", part, writer) for i, part in enumerate(parts)
            )
            tried = _tried(GRID, log, choosing, parts[1])
            longer = [(*each[2][:2], MOST_PASSES) for each in tried[:3]]
            _, model, best = max([*tried, *_tried(longer, log, choosing, parts[1])])
            accuracy, flags = _accuracy(model, judging, parts[2]), _flags(best)
            yield f"Vowpal Wabbit, {options or 10} options, {kind}: {accuracy:.3f} with {flags}"


if __name__ == "__main__":
    main(
        {
            "ten": lambda bench: ours(bench, None),
            "all": lambda bench: ours(bench, "all"),
            "vw-ten": lambda bench: vowpal_wabbit(bench, None),
            "vw-all": lambda bench: vowpal_wabbit(bench, "all"),
        },
        __doc__,
    )
