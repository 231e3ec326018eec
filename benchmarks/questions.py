"""Measures every question type, the `candidate` head, media and a mixture for docs/results.md.

    python benchmarks/questions.py [STUDY ...] [--split unlogged]

It needs the data sets that it names under DECISIONTOOL_DATA, and the media extra. Set
DECISIONTOOL_CACHE to keep features between calls.
"""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, cast

import numpy as np
from quality import SEEDS, Bench, N, decide_all, main
from scipy.special import expit

from decisiontool.data.datasets import loader, sampling
from decisiontool.evaluation.comparison.paired_metrics import SeedSpread
from decisiontool.evaluation.evaluate import LabelledEvaluation
from decisiontool.evaluation.labelled.results import EvaluationResult
from decisiontool.events import ignore_event
from decisiontool.report import formatting
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.report.pages import evaluation, labels

METRICS = ("accuracy", "macro_f1", "brier", "ece", "rps", "mae", "recall", "pr_auc")

# The frozen encoders take most of the time, and bfloat16 halves it on processors that support it.
PRECISION = "bfloat16"


def _tabulate(title: str, rows: Mapping[str, Sequence[EvaluationResult]]) -> Table:
    first = next(iter(rows.values()))[0]
    shown = [name for name in METRICS if name in first.metrics]

    def cells(results: Sequence[EvaluationResult]) -> Iterator[Any]:
        for name in shown:
            spread = SeedSpread.from_values([result.metrics[name].value for result in results])
            yield formatting.format_spread(spread, name, len(results))

    columns = [label("head"), *(Column(formatting.format_metric_name(name)) for name in shown)]
    return Table(
        f"{title}: {first.n:,} answers", columns, [[k, *cells(v)] for k, v in rows.items()]
    )


def _write_profile(bench: Bench, extends: str, table: str) -> str:
    path = bench.workspace.path / f"{extends}-{PRECISION}.toml"
    path.write_text(
        f'extends = "{extends}"\n[{table}]\nprecision = "{PRECISION}"\n', encoding="utf-8"
    )
    return str(path)


def _learn_from_log(
    bench: Bench,
    data: str,
    n: int | None,
    profile: str,
    learners: Sequence[str] = ("caps-brier", "full-sft"),
    seeds: Sequence[int] = SEEDS,
) -> Table:
    result = bench.workspace.simulate(data, n=n, profile=profile, options="all")
    rows = {"start": [bench.evaluate("start")]}
    rows |= {name: [bench.train_and_evaluate(name, seed) for seed in seeds] for name in learners}
    title = f"{data}, {Path(profile).stem}, {result.interactions:,} logged, {result.wrong:,} wrong"
    return _tabulate(title, rows)


def score(bench: Bench) -> Iterator[PageBlock]:
    for profile in (_write_profile(bench, "default", "head.score"), "encoder"):
        yield _learn_from_log(bench, "sst5", 2000, profile)


def noul(bench: Bench) -> Iterator[PageBlock]:
    learners = ("caps-brier", "caps-log", "full-sft")
    for profile in ("default", "encoder"):
        yield _learn_from_log(bench, "sms_spam", 2000, profile, learners)


def independent(bench: Bench) -> Iterator[PageBlock]:
    learners = ("caps-brier", "caps-log", "full-sft")
    yield _learn_from_log(bench, "go_emotions", 28 * N, "default", learners, SEEDS[:1])


def languages(bench: Bench) -> Iterator[PageBlock]:
    for data in ("massive_en", "massive_zh"):
        yield _learn_from_log(bench, data, N, "multilingual")


def candidate(bench: Bench) -> Iterator[PageBlock]:
    for data in ("banking77", "emotion"):
        yield _learn_from_log(bench, data, N, "candidate", ("caps-log", "full-sft"), SEEDS[:1])


def cost(bench: Bench) -> Iterator[PageBlock]:
    """Time single unlogged requests of 1 and 16 questions, each with a state that isn't cached."""
    data = loader.load("ag_news", ignore_event)
    intents = loader.load("clinc150", ignore_event).labels
    states, stamp = iter(sampling.sample_records(data.splits["train"], 400)), time.time_ns()
    questions = {
        f"q{i}": {
            "type": "choice",
            "instructions": f"Which of these fits best, for team {i}?",
            "criteria": dict.fromkeys(intents[4 * i : 4 * i + 4]),
        }
        for i in range(16)
    }
    decider = bench.workspace.decider(profile="candidate", logged=False)
    times: dict[int, list[float]] = {1: [], 16: []}
    for count in [16, 1] * 100:
        subset = dict(list(questions.items())[:count])
        request = {"state": f"{next(states).state} {stamp % 1000}", "questions": subset}
        began = time.perf_counter()
        (reply,) = decide_all(decider, [request])
        times[count].append(1000 * (time.perf_counter() - began))
        assert len(reply["answers"]) == count
    one, many = median(times[1]), median(times[16])
    yield f"One question takes {one:.1f} ms, and 16 take {many:.1f}: {many / one:.2f} times."


def media(bench: Bench) -> Iterator[PageBlock]:
    workspace, profile = bench.workspace, _write_profile(bench, "media", "head")
    for data in ("cifar10_sample", "fsdd_sample"):
        result = workspace.simulate(data, profile=profile)
        rows = {"reference": [bench.evaluate("start")]}
        rows["caps-log, from outcomes"] = [
            bench.train_and_evaluate("caps-log", seed) for seed in SEEDS
        ]
        runs = [workspace.train(labels=data, seed=seed).run for seed in SEEDS]
        rows["from labels"] = list(map(bench.evaluate, runs))
        yield _tabulate(f"{data}, {result.interactions:,} logged, {result.wrong:,} wrong", rows)
        for name, results in list(rows.items())[1:]:
            checks = [cast(LabelledEvaluation, r).media for r in results]
            for condition in ("missing", "mismatched"):
                values = ", ".join(f"{getattr(check, condition).value:.3f}" for check in checks)
                yield f"{name}, with media {condition}: {values}"


def general(bench: Bench) -> Iterator[PageBlock]:
    workspace = bench.workspace
    with tempfile.TemporaryDirectory() as folder:
        result = workspace.prepare_data(Path(__file__).with_name("mixture.toml"), folder)
        yield from labels.describe_preparation(result)
        run = workspace.train(labels=result.path, profile="candidate")
        yield f"{run.steps:,} steps in {run.seconds:.0f} s, at temperature {run.temperature:.3f}."
        yield from evaluation.describe_details(cast(LabelledEvaluation, bench.evaluate(run.run)))


def clicks(bench: Bench) -> Iterator[PageBlock]:
    """Simulate offers for real messages, so that each offer's true click rate is known."""
    data, random = loader.load("banking77", ignore_event), np.random.default_rng(0)
    offers = [f"offer {letter}" for letter in "ABCDEF"]
    truth = {intent: expit(random.normal(-1, 1.5, len(offers))) for intent in data.labels}
    taken = random.integers(len(offers), size=len(data.splits["train"]))
    bench.workspace.import_log(
        {"state": e.state, "options": offers, "action": offers[k], "propensity": 1 / len(offers)}
        | {"outcome": bool(random.random() < truth[e.label][k])}
        for e, k in zip(sampling.shuffle_records(data.splits["train"], random), taken, strict=True)
    )
    true, rows = np.array([truth[e.label] for e in data.splits["test"]]), []
    for several in (False, True):
        run = bench.workspace.train(learner="caps-log", several_right=several).run
        requests = ({"state": e.state, "options": offers} for e in data.splits["test"])
        replies = decide_all(bench.workspace.decider(run, logged=False), requests)
        key = "success" if several else "probabilities"
        predicted = np.array([list(reply["answers"]["answer"][key].values()) for reply in replies])
        top = np.arange(len(true)), predicted.argmax(axis=1)
        values = (abs(predicted - true).mean(), predicted[top].mean(), true[top].mean())
        rows.append(["--several-right" if several else "softmax", *(f"{x:.3f}" for x in values)])
    titles = ("mean error", "top offer's chance, as it says", "in truth")
    title = (
        f"A random offer is clicked {true.mean():.3f}, and the best {true.max(axis=1).mean():.3f}"
    )
    yield Table(title, [label(""), *map(Column, titles)], rows)


if __name__ == "__main__":
    studies = (score, noul, independent, languages, candidate, cost, media, general, clicks)
    main({study.__name__: study for study in studies}, __doc__)
