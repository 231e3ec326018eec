import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from decisiontool.stats import levels, ranking


def test_errors_of_levels_by_hand():
    p = np.array([[0.2, 0.5, 0.3], [0.4, 0.6, 0.0]])
    sizes, gold = np.array([3, 2]), np.array([2, 0])
    expected = [(0.2**2 + 0.7**2) / 2, 0.6**2]
    assert levels.ranked_probability_score(p, sizes, gold) == pytest.approx(expected)
    assert levels.absolute_error(p, gold) == pytest.approx([0.9, 0.6])


def test_average_precision_is_scikit_learns_with_ties_and_counts():
    random = np.random.default_rng(0)
    scores, counts = random.random(200).round(1), random.integers(3, size=(4, 200)).astype(float)
    positive = random.random(200) < scores / 2
    expected = [metrics.average_precision_score(positive, scores, sample_weight=w) for w in counts]
    assert ranking.average_precision(scores, positive, counts) == pytest.approx(expected)
    assert np.isnan(ranking.average_precision(scores, positive & False, counts)).all()


def test_breakdowns_agree_with_scikit_learn(empty, mixed, routed_profile):
    result = empty.evaluate(profile=routed_profile, data=mixed, output="answers.jsonl")
    rows = list(map(json.loads, Path("answers.jsonl").read_text().splitlines()))

    def of(question):
        own = [row for row in rows if row["question"] == question]
        p = np.array([list(row["probabilities"].values()) for row in own])
        return np.array([list(row["probabilities"]).index(row["label"]) for row in own]), p

    parts = {part.name: part for part in result.breakdowns["type"]}
    gold, p = of("when")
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
    tags = [of(f"tags/{name}") for name in ("flight", "hotel")]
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


def test_order_sensitivity_tells_a_letter_head_from_an_encoder(logged, letter_profile, cli_json):
    steady = cli_json("eval", "start", "--full")
    assert steady["order_sensitivity"]["changed"]["count"] == 0
    assert steady["order_sensitivity"]["total_variation"] < 1e-5
    speed = steady["speed"]
    assert 0 < speed["p50_ms"] <= speed["p95_ms"] and speed["peak_memory_mb"] > 50
    assert (speed["timed_alone"], speed["batch"], speed["options"]) == (50, 69, 4)
    swayed = logged.evaluate(profile=letter_profile, sample=30, full=True).order_sensitivity
    assert swayed.changed.value > 0.2 and swayed.total_variation > 0.05
