import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics


def test_breakdowns_agree_with_scikit_learn(workspace, mixed_dataset, by_type_profile):
    result = workspace.evaluate(profile=by_type_profile, data=mixed_dataset, output="answers.jsonl")
    rows = list(map(json.loads, Path("answers.jsonl").read_text().splitlines()))

    def read_question(question):
        asked = [row for row in rows if row["question"] == question]
        p = np.array([list(row["probabilities"].values()) for row in asked])
        return np.array([list(row["probabilities"]).index(row["label"]) for row in asked]), p

    parts = {part.name: part for part in result.breakdowns["type"]}
    gold, p = read_question("when")
    assert parts["score"].metrics == pytest.approx(
        parts["score"].metrics
        | {
            "accuracy": metrics.accuracy_score(gold, p.argmax(axis=1)),
            "macro_f1": metrics.f1_score(gold, p.argmax(axis=1), average="macro"),
            "nll": metrics.log_loss(gold, p),
            "mae": metrics.mean_absolute_error(gold, p @ [0, 1, 2]),
        }
    )
    assert parts["score"].majority == np.bincount(gold).max() / 80
    assert "pr_auc" not in parts["score"].metrics and "rps" not in parts["noul"].metrics
    tags = [read_question(f"tags/{name}") for name in ("flight", "hotel")]
    assert [parts["independent"].metrics[name] for name in ("pr_auc", "recall")] == pytest.approx(
        [
            np.mean([metrics.average_precision_score(y, p[:, 1]) for y, p in tags]),
            np.mean([metrics.recall_score(y, p.argmax(axis=1)) for y, p in tags]),
        ]
    )
    assert {part.name: part.n for part in result.breakdowns["options"]} == {"2": 240, "3": 160}
    counts = {(each.question, each.option): each.gold for each in result.classes}
    assert counts["tags", "hotel"] == tags[1][0].sum()
    assert sum(each.n for each in result.reliability) == 400


def test_option_order_affects_a_letter_head_but_not_an_encoder(
    simulated_workspace, letter_profile, cli_json
):
    steady = cli_json("eval", "start", "--full")
    assert steady["order_sensitivity"]["changed"]["count"] == 0
    assert steady["order_sensitivity"]["total_variation"] < 1e-5
    speed = steady["speed"]
    assert 0 < speed["p50_ms"] <= speed["p95_ms"] and speed["peak_memory_mb"] > 50
    assert (speed["timed_alone"], speed["batch"], speed["options"]) == (50, 69, 4)
    swayed = simulated_workspace.evaluate(
        profile=letter_profile, sample=30, full=True
    ).order_sensitivity
    assert swayed.changed.value > 0.2 and swayed.total_variation > 0.05
