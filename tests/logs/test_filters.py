import json
from pathlib import Path

import pytest


@pytest.fixture
def rows(workspace, tiny_default_profile, router_rows):
    imported = router_rows(400, days=(40, 0))
    for i, row in enumerate(imported):
        row["meta"] = {"language": "de" if i % 4 else "en", "customer": {"vip": i % 2 == 0}}
    workspace.import_log(imported)
    return imported


FILTERS = [
    (("--since", "10d"), lambda i: i >= 300),
    (("--since", "2029-12-02", "--until", "2029-12-22"), lambda i: 100 <= i < 300),
    (("--where", "language=EN"), lambda i: i % 4 == 0),
    (("--where", "language=en,de", "--where", "customer.vip=false"), lambda i: i % 2),
    (("--where", "language=x' OR '1'='1"), lambda i: False),
    (("--since", "all", "--where", "question=answer"), lambda i: True),
]


def test_stats_and_export_read_the_same_rows(rows, cli_json, exported):
    for flags, matches in FILTERS:
        ids = [row["id"] for i, row in enumerate(rows) if matches(i)]
        assert [row["id"] for row in exported(*flags)] == ids, flags
        stats = cli_json("log", "stats", *flags)
        assert stats["interactions"] == sum(o["taken"] for o in stats["options"]) == len(ids), flags


def test_later_commands_inherit_the_filter_that_the_head_was_trained_with(rows, cli_json):
    assert cli_json("train", "--since", "30d", "--until", "10d")["n"] == 200
    later = 200 + 100  # The stack answers its own rows out of fold.
    assert cli_json("correct")["n"] == cli_json("eval")["n"] == later
    assert cli_json("policy", "fit", "--max-risk", "0.3")["n"] == later
    assert cli_json("eval", "--since", "all")["n"] == later + 100
    assert cli_json("policy", "fit", "--max-risk", "0.3", "--since", "5d")["n"] == 50
    assert cli_json("eval", "--since", "10d", "--where", "language=en")["n"] == 25
    assert cli_json("report")["estimates"][0]["n"] == later + 100


def test_a_breakdown_equals_each_part_on_its_own(rows, workspace, cli, cli_json):
    parts = cli_json("eval", "--by", "language")["breakdowns"]["language"]
    assert [(part["name"], part["n"]) for part in parts] == [("de", 300), ("en", 100)]
    lines = [json.dumps(row | {"label": row["correction"]}) for row in rows]
    Path("labels.jsonl").write_text("\n".join(lines))
    labelled = workspace.evaluate(data="labels.jsonl", by="language").breakdowns["language"]
    for part, truth in zip(parts, labelled, strict=True):
        alone = workspace.evaluate(where={"language": part["name"]}).metrics["accuracy"].value
        assert part["metrics"]["accuracy"] == pytest.approx(alone)
        assert alone == pytest.approx(truth.metrics["accuracy"])
    assert "By customer.vip" in cli("eval", "--by", "customer.vip").stdout


@pytest.mark.parametrize(("learner", "folds"), [("caps-brier", 1), ("caps-brier", 3), ("auto", 3)])
def test_a_group_stays_on_one_side_even_when_its_rows_come_later(
    workspace, tiny_default_profile, router_rows, sql, learner, folds
):
    def grouped(rows):
        return [row | {"group": f"g{i % 100}"} for i, row in enumerate(rows)]

    workspace.import_log(grouped(router_rows(300)))
    workspace.train(
        learner=learner, folds=folds, settings={} if learner == "auto" else {"train.steps": 2}
    )
    sides = "SELECT count(DISTINCT (role, fold)) FROM run_rows JOIN interactions USING (seq)"
    assert set(sql(sides + " GROUP BY group_id")) == {(1,)}
    workspace.import_log(grouped(router_rows(100, days=(5, 0), prefix="later")))
    result = workspace.evaluate(since="6d")
    assert (result.n, result.out_of_fold) == ((10, 0) if folds == 1 else (100, 100))


MISTAKES = [
    (("train", "--where", "langauge=en"), "language"),
    (("eval", "--by", "nope"), "--map meta="),
    (("train", "--since", "1d", "--until", "2d"), "must come before"),
    (("train", "--since", "soon"), "takes a date"),
    (("train", "--until", "2020-01-01"), "has no interaction before"),
    (("train", "--labels", "x.csv", "--since", "1d"), "--labels"),
    (("eval", "--data", "x.csv", "--since", "1d"), "--data"),
    (("train", "--reuse"), "needs --name"),
]


def test_a_mistake_is_named(rows, cli):
    for words, message in MISTAKES:
        assert message in " ".join(cli(*words, code=2).stderr.split())
