import csv
import io
import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from markdown_it import MarkdownIt

from decisiontool import Workspace
from decisiontool.report.blocks import Table, Verbose, label
from decisiontool.report.render import html_report, markdown, terminal


@pytest.fixture(scope="module")
def study_template(tmp_path_factory, simulated_template):
    workspace = Workspace(
        shutil.copytree(simulated_template, tmp_path_factory.mktemp("study") / "w")
    )
    for learner in ("temperature", "caps-brier"):
        for seed in range(3):
            workspace.train(learner=learner, seed=seed, name=f"{learner}.{seed}")
    workspace.train(learner="caps-log", name="single")
    workspace.evaluate_all()
    return workspace.path


@pytest.fixture
def study(workspace, study_template):
    """Three seeds of a weak learner and of a strong one, and one seed of a third."""
    shutil.copytree(study_template, workspace.path)
    return workspace


def read_accuracies(report):
    return {row["head"]: row["metrics"]["accuracy"]["value"] for row in report["evaluations"]}


def test_seed_means_carry_ranges_and_a_verdict(study, cli_json):
    report = cli_json("report")
    recipes = {row["recipe"]: row for row in report["recipes"]}
    per_seed = [read_accuracies(report)[f"caps-brier.{seed}"] for seed in range(3)]
    spread = {"mean": pytest.approx(fmean(per_seed)), "min": min(per_seed), "max": max(per_seed)}
    assert recipes["caps-brier"]["metrics"]["accuracy"] == spread
    assert {name: (row["seeds"], row["verdict"]) for name, row in recipes.items()} == {
        "temperature": ([0, 1, 2], None),
        "caps-brier": ([0, 1, 2], "better"),
        "caps-log": ([0], "unresolved"),
    }
    assert cli_json("report", "--baseline", "caps-brier")["recipes"][0]["verdict"] == "worse"


def test_repeating_a_seed_or_an_evaluation_adds_no_evidence(study, cli_json):
    for _ in range(2):
        study.train(learner="caps-log")
        study.evaluate()
        study.evaluate()
    report = cli_json("report")
    assert len(report["evaluations"]) == 10
    assert report["recipes"][2]["seeds"] == [0]
    assert report["recipes"][2]["verdict"] == "unresolved"


def test_runs_with_other_settings_are_another_recipe(study, cli, cli_json):
    for flags in (("--n", 200), ("--learning-rate", 0.001)):
        cli("train", "--learner", "caps-brier", "--seed", 7, *flags)
        cli("eval")
    names = [
        row["recipe"] for row in cli_json("report")["recipes"] if row["learner"] == "caps-brier"
    ]
    assert names == [
        "caps-brier,n=400,learning_rate=0.02",
        "caps-brier,n=200",
        "caps-brier,n=400,learning_rate=0.001",
    ]
    assert "caps-brier,n=200" in cli("report", "--compare", "caps-brier", "start", code=2).stderr


def test_compare_pairs_two_heads_or_two_recipes(study, cli_json):
    accuracy = read_accuracies(cli_json("report"))
    heads = cli_json("report", "--compare", "latest", "start")["metrics"]["accuracy"]
    assert heads["value"] == pytest.approx(accuracy["single"] - accuracy["start"])
    assert 0 < heads["low"] < heads["value"] < heads["high"]
    assert heads["verdict"] == "unresolved"
    recipes = cli_json("report", "--compare", "caps-brier", "temperature")["metrics"]
    assert recipes["nll"]["high"] < 0
    assert (recipes["accuracy"]["verdict"], recipes["nll"]["verdict"]) == ("better", "better")
    same = cli_json("report", "--compare", "single", "single")["metrics"]
    assert all(gap["low"] < gap["value"] == 0 < gap["high"] for gap in same.values())


def test_predictions_pair_with_a_head_by_id_or_else_by_position(study, cli, cli_json):
    cli("eval", "start", "-o", "all.jsonl")
    rows = [json.loads(line) for line in Path("all.jsonl").read_text().splitlines()]
    unnamed = [row | {"id": None} for row in rows]
    for name, chosen in {"some": rows[:40:-1], "unnamed": unnamed, "moved": unnamed[::-1]}.items():
        Path("p.json").write_text(json.dumps(chosen))
        cli("eval", "--predictions", "p.json", "--name", name)
    for name, size in (("some", 79), ("unnamed", 120)):
        result = cli_json("report", "--compare", name, "start")
        assert result["n"] == size
        # Paired rows never differ, so only the cases that the sample lacks leave any margin.
        assert result["metrics"]["brier"]["high"] == pytest.approx(2 * (1 - 0.025 ** (1 / size)))
    assert "can't be paired" in cli("report", "--compare", "moved", "start", code=2).stderr


def test_heads_evaluated_on_different_rows_are_not_compared(simulated_workspace, cli):
    simulated_workspace.train(learner="temperature", name="mine")
    assert "decisiontool eval mine" in cli("report", "--compare", "mine", "start", code=2).stderr
    assert "Not evaluated yet: mine" in cli("report").stderr
    cli("eval", "mine", "--split", "unlogged")
    cli("eval", "start")
    assert "same rows" in cli("report", "--compare", "mine", "start", code=2).stderr


def test_every_format_gives_the_same_figures(study, cli, cli_json):
    report = cli_json("report")
    accuracy = read_accuracies(report)
    assert json.loads(cli("report", "--format", "json").stdout) == report
    sheet = csv.DictReader(io.StringIO(cli("report", "--format", "csv").stdout))
    assert {row["head"]: float(row["accuracy"]) for row in sheet} == accuracy
    cli("report", "--output", "report.md")
    assert f"| start | {accuracy['start']:.3f} [" in Path("report.md").read_text()
    assert ["start", f"{accuracy['start']:.3f}"] in [
        line.split()[:2] for line in cli("report").stdout.splitlines()
    ]
    pair = ("report", "--compare", "single", "start", "--format", "csv")
    first = next(csv.DictReader(io.StringIO(cli(*pair).stdout)))
    assert float(first["difference"]) == pytest.approx(accuracy["single"] - accuracy["start"])


@pytest.mark.parametrize("flags", [(), ("--compare", "caps-brier", "temperature")])
def test_tables_fit_80_columns_with_no_figure_cut(study, cli, monkeypatch, flags):
    monkeypatch.setenv("COLUMNS", "80")
    lines = cli("report", *flags).stdout.splitlines()
    rows = [line for line in lines if "[" in line or "better" in line]
    assert len(rows) >= 9
    assert all(len(row) <= 80 and "\u2026" not in row for row in rows)


HOSTILE = "[red]a[/red] \x1b[2J <b>x</b> | *y* _z_ [l](u) `c` \u202e :smile:"
ESCAPED = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


def test_a_users_text_is_never_markup():
    table = Table(HOSTILE, [label(HOSTILE)], [[HOSTILE]])
    assert terminal.render([table, HOSTILE]).count(ESCAPED) == 4

    tokens = MarkdownIt().enable("table").parse(markdown.render([table, HOSTILE]))
    parts = [[(c.type, c.content) for c in t.children] for t in tokens if t.type == "inline"]
    assert parts == [[("text", ESCAPED)]] * 4


@pytest.mark.parametrize("render", [markdown.render, html_report.render, terminal.render])
def test_a_saved_report_includes_the_verbose_blocks(render):
    text = render([Verbose("every figure", brief="one figure")])
    assert "every figure" in text
    assert "one figure" not in text


def test_a_file_name_is_never_a_formula_or_sql(cli):
    name = "=1+1'); DROP TABLE runs;--.jsonl"
    Path(name).write_text('{"probabilities": {"a": 1}, "label": "a"}')
    cli("eval", "--predictions", name)
    (row,) = csv.DictReader(io.StringIO(cli("report", "--format", "csv").stdout))
    assert row["head"] == "'" + name
