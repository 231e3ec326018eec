import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score

from decisiontool import Workspace
from decisiontool.artifacts import evidence_tables
from decisiontool.evaluation.prediction_records import PredictionTable


@pytest.fixture(scope="module")
def evidence_template(tmp_path_factory, trained_template):
    """An evidence folder for a corrected head, and the metrics that `eval` gives that head."""
    root = tmp_path_factory.mktemp("evidence")
    workspace = Workspace(shutil.copytree(trained_template, root / "workspace"))
    workspace.correct("first")
    workspace.write_evidence(root / "proof")
    metrics = workspace.evaluate().metrics
    shutil.rmtree(workspace.path)
    return root / "proof", metrics


@pytest.fixture
def folder(evidence_template):
    return shutil.copytree(evidence_template[0], Path("proof"))


def test_the_folder_alone_gives_the_same_figures_as_eval_and_scikit_learn(
    folder, evidence_template, workspace, cli_json, tickets
):
    _, expected = evidence_template
    result = cli_json("report", "--verify", folder)
    assert not workspace.path.exists()
    figures = result["figures"]
    assert figures == json.loads((folder / "figures.json").read_text())
    metrics = {row.pop("metric"): row for row in figures["metrics"]}
    for name in ("accuracy", "macro_f1", "ece", "aurc"):
        assert metrics[name] == pytest.approx(vars(expected[name]))
    rows = list(map(json.loads, (folder / "records.jsonl").read_text().splitlines()))
    gold = [r["label"] for r in rows]
    predicted = [max(r["probabilities"], key=r["probabilities"].get) for r in rows]
    assert [row["f1"] for row in figures["classes"]] == pytest.approx(
        f1_score(gold, predicted, average=None)
    )
    assert [row["count"] for row in figures["confusion"]] == [
        x for x in confusion_matrix(gold, predicted).flat if x
    ]
    assert sum(row["n"] for row in figures["reliability"]) == 120
    assert figures["parent"][0]["difference"] == 0  # A temperature changes no answer.
    assert [row["changed_answers"] for row in figures["stability"]] == [0, 0, 0]
    text = (tickets / "test.csv").read_text().splitlines()[1].split(",")[0]
    assert not any(text in path.read_text() for path in folder.iterdir())
    assert "decisiontool report --verify" in (folder / "README.md").read_text()


def test_verify_fails_on_any_change(folder, trained_workspace, cli):
    def problems():
        return " ".join(
            json.loads(cli("report", "--verify", folder, "--json", code=3).stdout)["problems"]
        )

    figures, manifest = (
        json.loads((folder / f"{x}.json").read_text()) for x in ("figures", "manifest")
    )
    figures["classes"][0]["f1"] -= 0.01
    (folder / "figures.json").write_text(json.dumps(figures))
    assert "figures.json was altered" in problems()
    manifest["files"]["figures.json"] = hashlib.sha256(json.dumps(figures).encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert problems() == "The classes figures don't follow from the records."
    (folder / "records.jsonl").write_text("[1]\n")
    assert "can't be recomputed" in problems()
    (folder / "README.md").unlink()
    assert "README.md is missing" in problems()
    assert "already exists" in cli("report", "--evidence", folder, code=2).stderr
    assert "isn't a folder from" in cli("report", "--verify", ".", code=2).stderr
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format": 2}))
    assert "has format 2" in cli("report", "--verify", folder, code=2).stderr


def test_baselines_and_error_kinds_by_hand():
    answers = [([0.9, 0.05, 0.05], "yes")] * 4 + [([0.1, 0.8, 0.1], "no")] * 3
    answers += [([0.2, 0.1, 0.7], "tbd")] * 2 + [([0.5, 0.1, 0.4], "tbd")]
    rows = [
        {
            "id": str(i),
            "question": "q",
            "probabilities": dict(zip(("yes", "no", "tbd"), p, strict=True)),
        }
        | {"label": label, "confidence": max(p), "tbd": None, "trait": "other"}
        for i, (p, label) in enumerate(answers)
    ]
    tables = evidence_tables.build_tables(PredictionTable(rows), None, {})
    result = {row["method"]: (row["coverage"], row["macro_f1"]) for row in tables["baselines"]}
    assert result["top option"] == pytest.approx((1, np.mean([8 / 9, 1, 4 / 5])))
    assert result["forced binary"] == pytest.approx((1, np.mean([8 / 11, 1, 0])))
    assert {result[f"reject by {x}"] for x in ("confidence", "entropy", "margin")} == {(0.9, 1)}
    (error,) = tables["errors"]
    assert list(error.values()) == ["q", "tbd", "yes", 1, 0.5, pytest.approx(0.1)]
    sweep = {row.pop("threshold"): list(row.values()) for row in tables["thresholds"]}
    assert sweep[0][:2] == [0.8, 1 / 8]
    assert sweep[0.6] == [0.7, 0, 1]
    assert sweep[0.99][:2] == [0, None]
