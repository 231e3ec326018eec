import csv
from pathlib import Path

import pytest


def write_csv(path, rows, header=("text", "label")):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def test_an_audit_samples_uniformly_and_from_the_errors_that_heads_share(
    simulated_workspace, cli, cli_json, sql
):
    other = simulated_workspace.train(learner="caps-brier", n=100, settings={"train.steps": 3}).run
    flags = ("start", other, "--uniform", 40, "--shared-errors", 500)
    made = cli_json("data", "audit", "export", *flags, "-o", "audit.csv")
    with Path("audit.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    missed = {i for (i,) in sql("SELECT id FROM results GROUP BY id HAVING sum(correct) = 0")}
    assert {row["id"] for row in rows if row["sample"] != "uniform"} == missed != set()
    assert sum(row["sample"] != "shared-error" for row in rows) == made["uniform"] == 40
    gold = dict(sql("SELECT id, answer FROM gold WHERE split = 'test'"))
    assert all((row["label"], row["verdict"]) == (gold[row["id"]], "") for row in rows)
    assert "no verdict yet" in cli("data", "audit", "read", "audit.csv", code=2).stderr
    assert "may hold verdicts" in cli("data", "audit", "export", "-o", "audit.csv", code=2).stderr


def test_verdicts_give_the_published_ceilings(cli, cli_json):
    uniform = ["Convention"] * 10 + ["ambiguous"] * 6 + ["label correct"] * 33 + [" "]
    rows = [("uniform", v) for v in uniform] + [("both", "correct"), ("shared-error", "wrong")]
    write_csv("judge.csv", [(i, *row) for i, row in enumerate(rows)], ("id", "sample", "verdict"))
    (audit,) = cli_json("data", "audit", "read", "judge.csv")["audits"]
    assert (audit["ceiling"]["value"], round(audit["ceiling"]["low"], 2)) == (1, 0.93)
    assert audit["ceiling_without_conventions"]["value"] == 0.8
    summary = [(s["judged"], s["blank"], s["problem"]["value"]) for s in audit["samples"]]
    assert summary == [(50, 1, 0.32), (2, 0, 0.5)]
    page = cli("data", "audit", "read", "judge.csv")
    assert "ceiling at 1.000 [0.929, 1.000]" in page.stdout
    assert "1 of 52 rows" in page.stderr


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ((2, "uniform", "rong"), "row 3, column 'verdict'"),
        ((1, "uniform", "wrong"), "repeats row 2"),
    ],
)
def test_a_bad_verdict_is_named(cli, row, words):
    write_csv("judge.csv", [(1, "uniform", "wrong"), row], ("id", "sample", "verdict"))
    assert words in cli("data", "audit", "read", "judge.csv", code=2).stderr
