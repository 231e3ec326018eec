import csv
import io
import json
import subprocess
import sys
from collections import Counter

import pyarrow.parquet as pq
import pytest

from decisiontool import Score
from decisiontool.workflows.catalogue import stored_question


@pytest.fixture
def simulate(cli_json, tickets, tiny_profile):
    return lambda *flags: cli_json("log", "simulate", tickets, "--profile", tiny_profile, *flags)


def test_an_outcome_says_whether_the_action_was_gold_and_gold_is_not_logged(
    logged, exported, labelled
):
    rows, gold = exported(), dict(labelled)
    assert len({row["id"] for row in rows}) == 400
    assert all(row["outcome"] == (row["action"] == gold[row["state"]]) for row in rows)
    assert all(row["correction"] is None and row["propensity"] >= 0.1 / 4 for row in rows)
    assert {key for row in rows for key in row} == {
        *("id", "state", "options", "action", "propensity", "outcome", "correction", "time"),
        "recommendation",
    }


def test_a_smaller_log_is_a_prefix_and_another_seed_is_another_log(logged, simulate, exported):
    whole = exported()
    simulate("--n", 100)
    prefix = exported()
    assert [(r["id"], r["action"]) for r in prefix] == [(r["id"], r["action"]) for r in whole[:100]]
    simulate("--n", 100, "--seed", 1)
    assert [row["id"] for row in exported()] != [row["id"] for row in prefix]


def test_flips_are_nested_and_change_no_action(logged, simulate, exported):
    clean, flipped = exported(), {}
    for rate in (0.1, 0.3):
        simulate("--n", 400, "--flip", rate)
        pairs = list(zip(clean, exported(), strict=True))
        assert all(a["action"] == b["action"] for a, b in pairs)
        flipped[rate] = {a["id"] for a, b in pairs if a["outcome"] != b["outcome"]}
        assert len(flipped[rate]) / 400 == pytest.approx(rate, abs=0.06)
    assert flipped[0.1] < flipped[0.3]


def test_every_log_of_a_data_set_has_the_same_test_questions(simulate, exported):
    splits = []
    for seed in (0, 1):
        simulate("--n", 20, "--options", 3, "--seed", seed)
        splits.append(exported("--split", "test"))
    assert splits[0] == splits[1]
    assert all({"other", row["label"]} < set(row["options"]) for row in splits[0])


def test_a_trained_head_logs_more_successes(logged, simulate):
    before = logged.log_stats().right
    logged.train(name="good")
    assert simulate("--n", 400, "--head", "good")["right"] > before + 60


def test_the_same_simulation_is_not_made_twice(logged, simulate, cli, cli_json):
    assert simulate("--n", 50)["log"] == "tickets-2"
    again = simulate("--n", 400)
    assert (again["log"], again["created"]) == ("tickets", False)
    listed = [(x["name"], x["current"], x["interactions"]) for x in cli_json("log", "list")["logs"]]
    assert listed == [("tickets", True, 400), ("tickets-2", False, 50)]
    cli("log", "use", "tickets-2")
    assert cli_json("log", "stats")["interactions"] == 50


def test_a_simulation_never_displaces_a_real_log(add_log, cli, cli_json, tickets, tiny_profile):
    add_log("real", [("help", "cards", True)])
    made = cli("log", "simulate", tickets, "--n", 20, "--profile", tiny_profile)
    assert "Next: decisiontool train --log tickets" in made.stderr
    assert cli_json("log", "stats")["log"] == "real"


def test_the_environment_names_the_workspace_and_the_log(logged, simulate, cli_json, monkeypatch):
    simulate("--n", 50)
    moved = logged.path.rename("elsewhere")
    assert cli_json("--workspace", moved, "log", "stats")["interactions"] == 50
    monkeypatch.setenv("DECISIONTOOL_WORKSPACE", str(moved))
    monkeypatch.setenv("DECISIONTOOL_LOG", "tickets")
    assert cli_json("log", "stats")["interactions"] == 400
    assert cli_json("log", "stats", "--log", "tickets-2")["interactions"] == 50


def test_stats_count_what_the_export_holds(logged, cli_json, exported):
    stats, rows = cli_json("log", "stats"), exported()
    right = Counter(row["action"] for row in rows if row["outcome"])
    expected = (400, right.total(), 400 - right.total(), 0, 0)
    keys = ("interactions", "right", "wrong", "pending", "orphan_outcomes")
    assert tuple(stats[key] for key in keys) == expected
    assert {option["option"]: option["right"] for option in stats["options"]} == right
    assert stats["min_propensity"] == min(row["propensity"] for row in rows)


def test_an_undefined_rate_is_null_and_untried_options_are_named(add_log, cli, cli_json):
    add_log("real", [("help", "cards", None)])
    assert cli_json("log", "stats")["success_rate"] is None
    assert "Never tried: billing, fraud, travel." in cli("log", "stats").stdout


def test_every_export_format_holds_the_same_rows(logged, cli, cli_json, exported):
    rows = exported()
    cli("log", "export", "-o", "log.parquet")
    table = pq.read_table("log.parquet").to_pylist()
    assert [row | {"options": json.loads(row["options"])} for row in table] == rows
    sheet = list(csv.DictReader(io.StringIO(cli("log", "export", "--format", "csv").stdout)))
    assert [float(row["propensity"]) for row in sheet] == [row["propensity"] for row in rows]
    assert cli_json("log", "export") == rows


def test_a_full_question_is_exported_in_full(add_log, exported):
    score = Score(instructions="How bad?", criteria=["mild", {"level": "severe"}])
    asked = {"asked": stored_question("score", score.instructions, score.options())}
    add_log("real", [({"a": 1}, "1", True, asked | {"question": "harm", "weight": 2.0})])
    (row,) = exported()
    assert Score(**row["question"]) == score
    assert (row["state"], row["question_name"], row["weight"]) == ({"a": 1}, "harm", 2)


def test_a_renamed_option_keeps_its_history(add_log, sql, exported):
    add_log("real", [("help", "cards", True)])
    sql("UPDATE options SET name = 'plastic' WHERE option_id = 'cards'")
    (row,) = exported()
    assert (row["action"], row["options"][1]) == ("plastic", "plastic")


def test_a_reader_that_leaves_early_ends_the_export_quietly(add_log):
    add_log("real", [(f"help {i} " * 40, "cards", True) for i in range(2000)])
    command = [sys.executable, "-m", "decisiontool", "log", "export"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as export:
        assert json.loads(export.stdout.readline())["id"] == "r0"
        export.stdout.close()
        assert (export.stderr.read(), export.wait(60)) == (b"", 0)
