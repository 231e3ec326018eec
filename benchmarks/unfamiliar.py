"""Measures how well fitted policies defer unfamiliar inputs, and what that costs, as Markdown.

    python benchmarks/unfamiliar.py [--tuning]

DECISIONTOOL_DATA must name a folder with `clinc150` and `real_logs`. Use `--tuning` while changing
the method: it scores CLINC150's validation split in place of its test split. Set DECISIONTOOL_CACHE
to keep embeddings between calls.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from log_cases import CaseSetup, fit_tfidf_logger, load_real, read_rows
from sklearn.metrics import roc_auc_score

from decisiontool import Workspace
from decisiontool.report.blocks import Column, Table, label
from decisiontool.report.render import markdown
from decisiontool_runtime.arrays import Flags, Floats
from decisiontool_store.serving import familiarity

LOGGER_ROWS = 3000
PROBES = ("What is the wifi password?", "asdf qwer zxcv", "lorem ipsum dolor sit amet", "????")
# The heads for the bug logs are too weak for a limit of 5%.
MAX_RISKS = {"llm_banking": 0.05, "eclipse_jdt": 0.2, "thunderbird": 0.4}


def train_and_fit(workspace: Workspace, max_risk: float) -> None:
    run = workspace.train().run
    policy = workspace.fit_policy(run, max_risk=max_risk).policy
    assert policy is not None


def decide(workspace: Workspace, texts: Sequence[str]) -> tuple[Floats, Floats, Flags, Flags]:
    """Decide under the newest head and policy, and read the audit records.

    Returns each text's familiarity and confidence, whether it was deferred as unfamiliar, and
    whether it was deferred at all.
    """
    workspace.decider("latest", policy="latest").decide({"state": text} for text in texts)
    workspace.export_audit(path := workspace.path.with_name("audit.jsonl"))
    records = list(map(json.loads, path.read_bytes().splitlines()))[-len(texts) :]
    path.unlink()
    return (
        np.array([familiarity.get_score(json.loads(r["auxiliary"])) for r in records]),
        np.array([record["confidence"] for record in records]),
        np.array([record["rule"] == "unfamiliar" for record in records]),
        np.array([record["route"] == "defer" for record in records]),
    )


def measure_clinc(workspace: Workspace, split: str) -> list[Table]:
    """Learn from a TF-IDF router's log of in-scope queries, and then decide a whole split."""
    train = [row for row in read_rows("clinc150/train", intent="label") if row["label"] != "oos"]
    train = [train[i] for i in np.random.default_rng(0).permutation(len(train))]
    logger, rows = fit_tfidf_logger(train[:LOGGER_ROWS]), train[LOGGER_ROWS:]
    picks = logger([row["state"] for row in rows])
    workspace.import_log(
        {"state": row["state"], "action": pick, "outcome": pick == row["label"]}
        for row, pick in zip(rows, picks, strict=True)
    )
    train_and_fit(workspace, 0.05)
    test = read_rows(f"clinc150/{split}", intent="label")
    outside = np.array([row["label"] == "oos" for row in test])
    score, confidence, unfamiliar, deferred = decide(workspace, [row["state"] for row in test])

    def rank(name: str, values: Floats) -> list[str]:
        caught = np.mean(values[outside] < np.quantile(values[~outside], 0.05))
        return [name, f"{roc_auc_score(outside, -values):.3f}", f"{caught:.3f}"]

    def count(name: str, flags: Flags) -> list[str]:
        return [name, f"{flags[~outside].mean():.3f}", f"{flags[outside].mean():.3f}"]

    title = f"CLINC150 {split}: {(~outside).sum():,} in scope, {outside.sum():,} out of scope"
    return [
        Table(
            title,
            [label("score"), Column("AUROC"), Column("out of scope deferred, at 5% of in scope")],
            [rank("familiarity", score), rank("confidence", confidence)],
        ),
        Table(
            "Shares deferred after `policy fit --max-risk 0.05`",
            [label("by"), Column("in scope"), Column("out of scope")],
            [count("the rule `unfamiliar`", unfamiliar), count("any rule", deferred)],
        ),
    ]


def measure_real_log(workspace: Workspace, name: str) -> list[str]:
    """Fit on the first three quarters of a log with every error corrected, and decide the rest."""
    case = load_real(name, CaseSetup(workspace, 0, tuning=True), corrected=1.0)
    train_and_fit(workspace, MAX_RISKS[name])
    texts = [*(row["state"] for row in case.test), *PROBES]
    unfamiliar, deferred = decide(workspace, texts)[2:]
    workspace.set_policy(changes={"min_familiarity": None}, from_policy="latest")
    deferred_without = decide(workspace, texts)[3]
    size = len(case.test)
    shares = (unfamiliar[:size], ~deferred[:size], ~deferred_without[:size])
    probes = (f"{x[size:].sum()} of {len(PROBES)}" for x in (deferred, deferred_without))
    return [name, f"{MAX_RISKS[name]:g}", *(f"{x.mean():.3f}" for x in shares), *probes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true")
    split = "validation" if parser.parse_args().tuning else "test"
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure_real_log(Workspace(Path(folder, name)), name) for name in MAX_RISKS]
        tables = measure_clinc(Workspace(Path(folder, "clinc150")), split)
    names = ("max risk", "unfamiliar", "coverage", "without the rule")
    columns = [label("log"), *map(Column, (*names, "probes deferred", "without the rule"))]
    print(markdown.render([*tables, Table("Real logs", columns, rows)]))


if __name__ == "__main__":
    main()
