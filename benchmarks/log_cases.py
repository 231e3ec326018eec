"""The logs of the real-log benchmark, each with the labelled rows that judge a head."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as parquet
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from decisiontool import Workspace

Row = dict[str, Any]

REAL_LOGS = ("llm_banking", "eclipse_jdt", "thunderbird")
SIMULATED_ROWS = 5000


@dataclass(frozen=True)
class Draw:
    """Where a case is built, and how."""

    workspace: Workspace
    seed: int
    tuning: bool
    """Whether to judge on rows that are split from the log, and so leave the test rows unread."""


@dataclass(frozen=True)
class Case:
    """The workspace's current log holds `log`. A test row may have the logger's `logger_pick`."""

    log: list[Row]
    test: list[Row]


def read(name: str, **renamed: str) -> list[Row]:
    path = Path(os.environ["DECISIONTOOL_DATA"], f"{name}.parquet")
    rows: list[Row] = parquet.read_table(path).to_pylist()
    names = {"text": "state"} | renamed
    return [{names.get(key, key): value for key, value in row.items()} for row in rows]


def _imported(draw: Draw, log: list[Row], test: list[Row]) -> Case:
    draw.workspace.import_log(log)
    return Case(log, test)


def real(name: str, draw: Draw, pending: float = 0.0, corrected: float = 0.0) -> Case:
    log, random = read(f"real_logs/{name}/log"), np.random.default_rng(draw.seed)
    truth = {row["id"]: row["label"] for row in read(f"real_logs/{name}/truth")}
    if draw.tuning:
        log, newest = log[: len(log) * 3 // 4], log[len(log) * 3 // 4 :]
        test = [
            {"state": r["state"], "label": truth[r["id"]], "logger_pick": r["action"]}
            for r in newest
        ]
    else:
        test = read(f"real_logs/{name}/test")
    for row, chance in zip(log, random.random(len(log)), strict=True):
        row["correction"] = truth[row["id"]] if not row["outcome"] and chance < corrected else None
        row["outcome"] = None if chance < pending else row["outcome"]
    return _imported(draw, log, test)


def simulated(dataset: str, draw: Draw, options: str | None = "all", flip: float = 0.0) -> Case:
    """The untrained head takes this log, and explores."""
    workspace = draw.workspace
    workspace.simulate(dataset, n=SIMULATED_ROWS, options=options, flip=flip, seed=draw.seed)
    parts = []
    for split in (None, "unlogged" if draw.tuning else "test"):
        workspace.export_log(path := workspace.path.with_name(f"{split}.jsonl"), split=split)
        parts.append(list(map(json.loads, path.read_bytes().splitlines())))
    return Case(*parts)


Logger = Callable[[Sequence[str]], Sequence[str]]


def keyword_rules(labelled: Sequence[Row]) -> Logger:
    """Picks the option with the largest share of its name in the text, or else the commonest."""
    labels = [row["label"] for row in labelled]
    options = sorted(set(labels), key=lambda option: (-labels.count(option), option))

    def words(text: str) -> set[str]:
        return set(re.findall("[a-z]+", text.lower()))

    def pick(text: str) -> str:
        own = words(text)
        return str(max(options, key=lambda option: len(words(option) & own) / len(words(option))))

    return lambda texts: list(map(pick, texts))


def weak_model(labelled: Sequence[Row]) -> Logger:
    model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10, max_iter=300))
    model.fit([row["state"] for row in labelled], [row["label"] for row in labelled])
    return lambda texts: list(model.predict(texts).tolist())


def _logged_by(logger: Logger, draw: Draw, rows: list[Row], test: list[Row], judge: str) -> Case:
    """A deterministic logger's log, whose outcomes compare its picks with the column `judge`."""
    if draw.tuning:
        rows, test = rows[: len(rows) * 3 // 4], rows[len(rows) * 3 // 4 :]
    picks, test_picks = (logger([row["state"] for row in each]) for each in (rows, test))
    log = [
        {"state": row["state"], "action": pick, "outcome": pick == row[judge]}
        for row, pick in zip(rows, picks, strict=True)
    ]
    options = sorted({row["label"] for row in rows} | set(picks))
    draw.workspace.import_log(log, options=options)
    pairs = zip(test, test_picks, strict=True)
    judged = [{"state": r["state"], "label": r["label"], "logger_pick": pick} for r, pick in pairs]
    return Case(log, [row for row in judged if row["label"] in options])


def skewed(dataset: str, make_logger: Callable[[Sequence[Row]], Logger], draw: Draw) -> Case:
    """Of K options, that of rank r keeps min(1, K / 8r) ** 1.5 of its rows, in both splits."""
    train, test = (read(f"{dataset}/{s}", utt="state", intent="label") for s in ("train", "test"))
    fixed = np.random.default_rng(0)
    order = fixed.permutation(sorted({row["label"] for row in train})).tolist()
    share = {option: (len(order) / 8 / rank) ** 1.5 for rank, option in enumerate(order, 1)}
    tested = {row["state"] for row in test}
    train, test = (
        [r for r in each if fixed.random() < share[r["label"]]] for each in (train, test)
    )
    train = [train[i] for i in np.random.default_rng(draw.seed).permutation(len(train))]
    train = [row for row in train if row["state"] not in tested]
    # The logger is built from 200 labelled rows, which stay out of the log.
    return _logged_by(make_logger(train[:200]), draw, train[200:], test, "label")


def noisy_news(draw: Draw) -> Case:
    """Outcomes come from crowd workers' labels, about a fifth of which are wrong."""
    rows = read("real_logs/noisy_news/rows", gold="label")
    rows = [rows[i] for i in np.random.default_rng(draw.seed).permutation(len(rows))]
    return _logged_by(
        weak_model(rows[:100]), draw, rows[100:], read("ag_news/test")[:3000], "human"
    )


CASES: dict[str, Callable[[Draw], Case]] = {
    **{name: partial(real, name) for name in REAL_LOGS},
    **{f"{name}-pending": partial(real, name, pending=0.5) for name in REAL_LOGS},
    **{f"{name}-corrected": partial(real, name, corrected=0.3) for name in REAL_LOGS},
    "noisy_news": noisy_news,
    "banking77-rules": partial(skewed, "banking77", keyword_rules),
    "massive-tfidf": partial(skewed, "massive_en", weak_model),
    "banking77-10": partial(simulated, "banking77", options=None),
    "banking77-10-flip20": partial(simulated, "banking77", options=None, flip=0.2),
    "banking77-10-flip30": partial(simulated, "banking77", options=None, flip=0.3),
    "banking77": partial(simulated, "banking77"),
    "clinc150": partial(simulated, "clinc150"),
    "massive": partial(simulated, "massive_en"),
    "emotion": partial(simulated, "emotion"),
}
