import csv
import io
import json
import subprocess
import sys
from collections import Counter

import pyarrow.parquet as pq

from decisiontool import Score
from decisiontool_runtime.deciding.option_resolver import make_stored_question


def test_stats_count_what_the_export_holds(simulated_workspace, cli_json, exported):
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


def test_every_export_format_holds_the_same_rows(simulated_workspace, cli, cli_json, exported):
    rows = exported()
    cli("log", "export", "-o", "log.parquet")
    table = pq.read_table("log.parquet").to_pylist()
    assert [row | {"options": json.loads(row["options"])} for row in table] == rows
    sheet = list(csv.DictReader(io.StringIO(cli("log", "export", "--format", "csv").stdout)))
    assert [float(row["propensity"]) for row in sheet] == [row["propensity"] for row in rows]
    assert cli_json("log", "export") == rows


def test_a_full_question_is_exported_in_full(add_log, exported):
    score = Score(instructions="How bad?", criteria=["mild", {"level": "severe"}])
    asked = {"asked": make_stored_question("score", score.instructions, score.options())}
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
    add_log("real", [(f"help {i} " * 40, "cards", True) for i in range(500)])
    command = [sys.executable, "-m", "decisiontool", "log", "export"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as export:
        assert json.loads(export.stdout.readline())["id"] == "r0"
        export.stdout.close()
        assert (export.stderr.read(), export.wait(60)) == (b"", 0)
