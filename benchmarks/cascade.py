"""Measures cascades on a language model's recorded answers, and the choice among priced models.

    python benchmarks/cascade.py [STUDY ...] [--tuning] [--seeds N] [--first-seed S]

DECISIONTOOL_DATA must name a folder with `real_logs`. A stand-in on loopback replays the answers of
`llm_banking` over the real protocol, and fails on a few calls. Use `--tuning` while changing the
method: it scores on rows that are split from the logs, and never reads a test split.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
from stand_in_llm import ChatRequest, RawResponse, run_stand_in

from decisiontool import Workspace
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.report.render import markdown
from decisiontool.stats.proportions import Z_95

TIMEOUT_SECONDS, FAULT_SHARE = 2.0, 0.01
TUNING_ROWS, OUTCOME_SHARE, ROUND_SIZE, DISAGREEMENT = 700, 0.3, 500, 0.1
BUDGETS = (0.5, 1.0, 1.5, 2.0, 3.0, 4.0)
"""In dollars for 1,000 cases."""


class BankingCase(NamedTuple):
    text: str
    pick: str
    label: str


class Setup(NamedTuple):
    tuning: bool
    seeds: range


def read_rows(name: str) -> list[dict[str, Any]]:
    path = Path(os.environ["DECISIONTOOL_DATA"], "real_logs", f"{name}.parquet")
    rows = pq.read_table(path).to_pylist()
    # A state is stripped before it is sent, and the stand-in looks its answer up by that text.
    return [row | {"text": row["text"].strip()} if "text" in row else row for row in rows]


def load_banking(tuning: bool, seed: int) -> tuple[list[BankingCase], list[BankingCase]]:
    """Return the log's cases in the seed's order, and the cases to score on."""
    labels = {row["id"]: row["label"] for row in read_rows("llm_banking/truth")}
    log = [
        BankingCase(x["text"], x["action"], labels[x["id"]]) for x in read_rows("llm_banking/log")
    ]
    random.Random(seed).shuffle(log)
    if tuning:
        return log[TUNING_ROWS:], log[:TUNING_ROWS]
    test = read_rows("llm_banking/test")
    return log, [BankingCase(x["text"], x["logger_pick"], x["label"]) for x in test]


class Deployment:
    """A workspace in front of the stand-in."""

    def __init__(self, workspace: Workspace, url: str, options: list[str], seed: int) -> None:
        self.workspace, self.options, self._url = workspace, options, url
        self._random = random.Random(seed)

    def decide(self, cases: Sequence[BankingCase], *, logged: bool = True) -> list[dict[str, Any]]:
        decider = self.workspace.decider(
            options=self.options,
            logged=logged,
            seed=self._random.randrange(2**32),
            llm_url=self._url,
            llm_model="stand-in",
            llm_timeout=TIMEOUT_SECONDS,
        )
        replies: Any = decider.decide({"state": case.text} for case in cases)
        return [reply["answers"]["answer"] | {"id": reply["id"]} for reply in replies]

    def import_log(self, cases: Sequence[BankingCase], feedback: str | None) -> None:
        """`feedback` is what a random share of the rows gets: an `outcome` or a `correction`."""
        rows: list[dict[str, Any]] = []
        for i, case in enumerate(cases):
            rows.append({"id": str(i), "state": case.text, "action": case.pick})
            if feedback and self._random.random() < OUTCOME_SHARE:
                rows[-1][feedback] = (
                    case.pick == case.label if feedback == "outcome" else case.label
                )
        self.workspace.import_log(rows, options=self.options)

    def review(self, cases: Sequence[BankingCase], n: int) -> int:
        """Answer a review with the data set's labels, and return the number of rows."""
        session, labels = self.workspace.start_review(n=n), {x.text: x.label for x in cases}
        while (case := session.case) is not None:
            session.answer(labels[str(case.state)])
        return session.finish().labelled


@contextmanager
def deploy(cases: Sequence[BankingCase], seed: int) -> Iterator[Deployment]:
    picks, faults = {case.text: case.pick for case in cases}, random.Random(seed)

    def respond(request: ChatRequest) -> str | RawResponse:
        if faults.random() >= FAULT_SHARE:
            return json.dumps({"answer": picks[request.case]})
        if faults.random() < 0.1:
            time.sleep(TIMEOUT_SECONDS + 0.1)
        responses: list[str | RawResponse] = [RawResponse(429), RawResponse(500), "I can't say."]
        return faults.choice(responses)

    options = sorted({case.label for case in cases} | set(picks.values()))
    with tempfile.TemporaryDirectory() as folder, run_stand_in(respond) as llm:
        yield Deployment(Workspace(folder), llm.url, options, seed)


def score(cases: Sequence[BankingCase], answers: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Score the cascade, and the model alone on the cases that the cascade automated."""
    pairs = [(x, a) for x, a in zip(cases, answers, strict=True) if a["action"] is not None]
    differs = [x.pick != a["action"] for x, a in pairs if a["route"] == "act"]
    return {
        "calls avoided": float(np.mean([a["route"] == "act" and "llm" not in a for a in answers])),
        "to people": 1 - len(pairs) / len(cases),
        "accuracy": float(np.mean([x.label == a["action"] for x, a in pairs])),
        "model alone": float(np.mean([x.label == x.pick for x, _ in pairs])),
        "disagreement": float(np.mean(differs or [0])),
    }


def tabulate(title: str, results: dict[str, list[dict[str, float]]]) -> Table:
    def cell(values: list[float]) -> str:
        digits = 0 if max(values) > 1 else 3
        return f"{np.mean(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"

    keys = list(next(iter(results.values()))[0])
    rows = [[name, *(cell([x[k] for x in runs]) for k in keys)] for name, runs in results.items()]
    return Table(title, [label(""), *map(Column, keys)], rows)


def promises(setup: Setup) -> Iterator[PageBlock]:
    """Import the model's log, learn under each promise, and send new cases through the cascade."""
    results: dict[str, list[dict[str, float]]] = {}
    no_worse: dict[str, Any] = {"no_worse_than_llm": True}
    plans: list[tuple[str, str | None, int, dict[str, Any]]] = [
        *((f"disagreement {x}", None, 0, {"max_disagreement": x}) for x in (0.05, DISAGREEMENT)),
        ("no worse; right or wrong", "outcome", 0, no_worse),
        ("no worse; right or wrong, and a review", "outcome", 300, no_worse),
        ("no worse; corrections", "correction", 0, no_worse),
        ("risk 0.1; right or wrong", "outcome", 0, {"max_risk": 0.1, "cascade": True}),
        ("risk 0.1; corrections", "correction", 0, {"max_risk": 0.1, "cascade": True}),
    ]
    for seed in setup.seeds:
        log, test = load_banking(setup.tuning, seed)
        for name, feedback, labels, promise in plans:
            with deploy([*log, *test], seed) as live:
                live.import_log(log, feedback)
                if feedback:
                    live.workspace.assume(one_right=True, random_outcomes=True)
                if labels:
                    live.workspace.learn(**promise)
                    labels = live.review(log, labels)
                live.workspace.learn(**promise, activate=True)
                figures = score(test, live.decide(test)) | {"labels": labels}
            print(seed, name, figures, file=sys.stderr, flush=True)
            results.setdefault(name, []).append(figures)
    yield tabulate(f"{len(setup.seeds)} seeds", results)


def rounds(setup: Setup) -> Iterator[PageBlock]:
    """Start from an empty log with no outcomes, and learn after each round."""
    results: dict[str, list[dict[str, float]]] = {}
    worst = []
    for seed in setup.seeds:
        log, test = load_banking(setup.tuning, seed)
        with deploy([*log, *test], seed) as live:
            on_test = [0.0]
            for start in range(0, len(log), ROUND_SIZE):
                cases = log[start : start + ROUND_SIZE]
                name = f"{start + 1}-{start + len(cases)}"
                results.setdefault(name, []).append(score(cases, live.decide(cases)))
                if live.workspace.learn(max_disagreement=DISAGREEMENT, activate=True).activated:
                    on_test.append(score(test, live.decide(test, logged=False))["disagreement"])
            final = score(test, live.decide(test, logged=False))
        results.setdefault("afterwards", []).append(final)
        worst.append(max(on_test))
        curve = [round(runs[-1]["calls avoided"], 2) for runs in results.values()]
        print(seed, curve, np.round(on_test, 3), file=sys.stderr, flush=True)
    yield tabulate(f"{len(setup.seeds)} seeds, at a disagreement of {DISAGREEMENT}", results)
    held = sum(x <= DISAGREEMENT for x in worst)
    yield f"Every live policy kept its promise on held-out rows in {held} of {len(worst)} seeds."


def routing(setup: Setup) -> Iterator[PageBlock]:
    """Log one random model's score for each row, and choose models within each budget."""
    rows = read_rows("llm_routing/rows")
    models = [key.removeprefix("score|") for key in rows[0] if key.startswith("score|")]
    scores, costs = (
        np.array([[x[f"{k}|{m}"] for m in models] for x in rows]) for k in ("score", "cost")
    )
    costs *= 1000
    is_train = np.array([row["split"] == "train" for row in rows])
    results: dict[str, list[dict[str, float]]] = {}
    gaps: dict[float, list[Any]] = {budget: [] for budget in BUDGETS}
    for seed in setup.seeds:
        generator = np.random.default_rng(seed)
        train, test = generator.permutation(np.flatnonzero(is_train)), np.flatnonzero(~is_train)
        if setup.tuning:
            train, test = train[TUNING_ROWS:], train[:TUNING_ROWS]
        logged = zip(train.tolist(), generator.integers(len(models), size=len(train)), strict=True)
        prices = dict(zip(models, costs[train].mean(axis=0).tolist(), strict=True))
        with tempfile.TemporaryDirectory() as folder:
            workspace = Workspace(folder)
            workspace.import_log(
                {"state": rows[i]["text"], "options": models, "action": models[m]}
                | {"propensity": 1 / len(models), "outcome": bool(scores[i, m])}
                for i, m in logged
            )
            workspace.assume(one_right=False)
            head = workspace.train(seed=seed).run
            for budget in BUDGETS:
                fit = workspace.fit_policy(head, max_spend=budget, prices=prices)
                decider = workspace.decider(head, policy=fit.policy, logged=False)
                replies: Any = decider.decide({"state": rows[i]["text"]} for i in test)
                picks = [models.index(reply["answers"]["answer"]["choice"]) for reply in replies]
                right, spend = scores[test, picks], float(costs[test, picks].mean())
                mix = mix_best_models(scores[test], costs[test].mean(axis=0), spend)
                gaps[budget].append(right - mix)
                assert fit.priced is not None
                figures = {
                    "dollars x 100": 100 * spend,
                    "accuracy": right.mean(),
                    "mix": mix.mean(),
                }
                figures["estimate"] = fit.priced.chosen.success.value
                results.setdefault(f"${budget:g}", []).append(figures)
        print(seed, np.round([x[-1].mean() for x in gaps.values()], 3), file=sys.stderr, flush=True)
    yield tabulate(f"{len(setup.seeds)} seeds", results)
    for budget, by_seed in gaps.items():
        gap = np.array(by_seed)
        # Both the rows and the seeds' logs are samples.
        variance = sum(x.var(ddof=1) / len(x) for x in (gap.mean(axis=0), gap.mean(axis=1)))
        yield f"${budget:g}: {gap.mean():+.3f} +- {Z_95 * np.sqrt(variance):.3f} over the mix."


def mix_best_models(scores: Any, prices: Any, spend: float) -> Any:
    """Return each row's expected score under the best random mix of models, chosen in hindsight."""
    from scipy.optimize import linprog

    ones = np.ones((1, len(prices)))
    return scores @ linprog(-scores.mean(axis=0), [prices], [spend], ones, [1.0]).x


def main() -> None:
    studies = {study.__name__: study for study in (promises, rounds, routing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(studies))
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(studies):
        parser.error(f"unknown studies: {', '.join(sorted(unknown))}")
    first = arguments.first_seed
    setup = Setup(arguments.tuning, range(first, first + arguments.seeds))
    for name in arguments.studies or studies:
        print(markdown.render(studies[name](setup)), flush=True)


if __name__ == "__main__":
    main()
