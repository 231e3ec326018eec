"""Builds the logs for real_logs.py, each with the labelled rows that heads are evaluated on."""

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
FLOAT32 = str(Path(__file__).with_name("float32.toml"))
"""The profile of simulated loggers and baselines, so that neither depends on the processor."""

SIMULATED_ROWS = 5000


@dataclass(frozen=True)
class CaseSetup:
    """The workspace to build a case in, and the settings to build it with."""

    workspace: Workspace
    seed: int
    tuning: bool
    """Whether to evaluate on rows that are split from the log, leaving the test rows unread."""


@dataclass(frozen=True)
class Case:
    """An imported log and its test rows. A test row's `logger_pick` is the logger's answer."""

    log: list[Row]
    test: list[Row]


def read_rows(name: str, **renamed: str) -> list[Row]:
    path = Path(os.environ["DECISIONTOOL_DATA"], f"{name}.parquet")
    rows: list[Row] = parquet.read_table(path).to_pylist()
    names = {"text": "state"} | renamed
    return [{names.get(key, key): value for key, value in row.items()} for row in rows]


def load_real(name: str, setup: CaseSetup, pending: float = 0.0, corrected: float = 0.0) -> Case:
    log, random = read_rows(f"real_logs/{name}/log"), np.random.default_rng(setup.seed)
    truth = {row["id"]: row["label"] for row in read_rows(f"real_logs/{name}/truth")}
    if setup.tuning:
        log, newest = log[: len(log) * 3 // 4], log[len(log) * 3 // 4 :]
        test = [
            {"state": r["state"], "label": truth[r["id"]], "logger_pick": r["action"]}
            for r in newest
        ]
    else:
        test = read_rows(f"real_logs/{name}/test")
    for row, chance in zip(log, random.random(len(log)), strict=True):
        row["correction"] = truth[row["id"]] if not row["outcome"] and chance < corrected else None
        row["outcome"] = None if chance < pending else row["outcome"]
    setup.workspace.import_log(log)
    return Case(log, test)


def simulate(
    dataset: str, setup: CaseSetup, options: str | None = "all", flip: float = 0.0
) -> Case:
    """Simulate a log in which the untrained head acts, with exploration."""
    workspace = setup.workspace
    workspace.simulate(
        dataset, n=SIMULATED_ROWS, options=options, flip=flip, seed=setup.seed, profile=FLOAT32
    )
    parts = []
    for split in (None, "unlogged" if setup.tuning else "test"):
        workspace.export_log(path := workspace.path.with_name(f"{split}.jsonl"), split=split)
        parts.append(list(map(json.loads, path.read_bytes().splitlines())))
    return Case(*parts)


Logger = Callable[[Sequence[str]], Sequence[str]]


def make_keyword_logger(labelled: Sequence[Row]) -> Logger:
    """Make a logger that picks the option whose name best matches the text, or the commonest."""
    labels = [row["label"] for row in labelled]
    options = sorted(set(labels), key=lambda option: (-labels.count(option), option))

    def words(text: str) -> set[str]:
        return set(re.findall("[a-z]+", text.lower()))

    def pick(text: str) -> str:
        text_words = words(text)
        return str(
            max(options, key=lambda option: len(words(option) & text_words) / len(words(option)))
        )

    return lambda texts: list(map(pick, texts))


def fit_tfidf_logger(labelled: Sequence[Row]) -> Logger:
    model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10, max_iter=300))
    model.fit([row["state"] for row in labelled], [row["label"] for row in labelled])
    return lambda texts: list(model.predict(texts).tolist())


def _log_with(
    logger: Logger, setup: CaseSetup, rows: list[Row], test: list[Row], truth_key: str
) -> Case:
    """Import a deterministic logger's log. A pick is right if it equals the row's `truth_key`."""
    if setup.tuning:
        rows, test = rows[: len(rows) * 3 // 4], rows[len(rows) * 3 // 4 :]
    picks, test_picks = (logger([row["state"] for row in part]) for part in (rows, test))
    log = [
        {"state": row["state"], "action": pick, "outcome": pick == row[truth_key]}
        for row, pick in zip(rows, picks, strict=True)
    ]
    options = sorted({row["label"] for row in rows} | set(picks))
    setup.workspace.import_log(log, options=options)
    pairs = zip(test, test_picks, strict=True)
    scored = [{"state": r["state"], "label": r["label"], "logger_pick": pick} for r, pick in pairs]
    return Case(log, [row for row in scored if row["label"] in options])


def build_skewed(
    dataset: str, make_logger: Callable[[Sequence[Row]], Logger], setup: CaseSetup
) -> Case:
    """Skew both splits: of K options, the one of rank r keeps min(1, K / 8r) ** 1.5 of its rows."""
    train, test = (
        read_rows(f"{dataset}/{s}", utt="state", intent="label") for s in ("train", "test")
    )
    fixed = np.random.default_rng(0)
    order = fixed.permutation(sorted({row["label"] for row in train})).tolist()
    share = {option: (len(order) / 8 / rank) ** 1.5 for rank, option in enumerate(order, 1)}
    tested = {row["state"] for row in test}
    train, test = (
        [r for r in part if fixed.random() < share[r["label"]]] for part in (train, test)
    )
    train = [train[i] for i in np.random.default_rng(setup.seed).permutation(len(train))]
    train = [row for row in train if row["state"] not in tested]
    # The logger is built from 200 labelled rows, which stay out of the log.
    return _log_with(make_logger(train[:200]), setup, train[200:], test, "label")


def build_noisy_news(setup: CaseSetup) -> Case:
    """Build a log whose outcomes come from crowd workers' labels, about a fifth of them wrong."""
    rows = read_rows("real_logs/noisy_news/rows", gold="label")
    rows = [rows[i] for i in np.random.default_rng(setup.seed).permutation(len(rows))]
    return _log_with(
        fit_tfidf_logger(rows[:100]), setup, rows[100:], read_rows("ag_news/test")[:3000], "human"
    )


CASES: dict[str, Callable[[CaseSetup], Case]] = {
    **{name: partial(load_real, name) for name in REAL_LOGS},
    **{f"{name}-pending": partial(load_real, name, pending=0.5) for name in REAL_LOGS},
    **{f"{name}-corrected": partial(load_real, name, corrected=0.3) for name in REAL_LOGS},
    "noisy_news": build_noisy_news,
    "banking77-rules": partial(build_skewed, "banking77", make_keyword_logger),
    "massive-tfidf": partial(build_skewed, "massive_en", fit_tfidf_logger),
    "banking77-10": partial(simulate, "banking77", options=None),
    "banking77-10-flip20": partial(simulate, "banking77", options=None, flip=0.2),
    "banking77-10-flip30": partial(simulate, "banking77", options=None, flip=0.3),
    "banking77": partial(simulate, "banking77"),
    "clinc150": partial(simulate, "clinc150"),
    "massive": partial(simulate, "massive_en"),
    "emotion": partial(simulate, "emotion"),
}
