import csv
import gzip
import json
import os
from pathlib import Path

import pytest
from estimators.bandits import ips, snips

AB = {"a": 0.7, "b": 0.2, "c": 0.1}


def row(action, propensity, outcome, probabilities=AB, **more):
    logged = {"action": action, "propensity": propensity, "outcome": outcome}
    return {"probabilities": probabilities, **logged, **more}


@pytest.fixture
def estimate(cli):
    def run(rows, *flags, code=0):
        Path("p.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
        result = cli(
            "eval", "--predictions", "p.jsonl", "--off-policy", *flags, "--json", code=code
        )
        return (json.loads(result.stdout) if not code else None), result.stderr

    return run


def test_two_agreeing_rows_by_hand(estimate):
    found, said = estimate([row("a", 0.1, 1), row("a", 0.9, 0)])
    assert found["metrics"]["ips"]["value"] == pytest.approx(5)
    assert found["metrics"]["snips"]["value"] == pytest.approx(0.9)
    assert (found["n"], found["effective_n"]) == pytest.approx((2, 1.22), abs=0.001)
    assert "Overlap is poor" in said


def test_with_no_agreement_snips_is_undefined(estimate, cli):
    found, said = estimate([row("b", 0.5, True), row("c", 0.5, False)])
    assert found["metrics"]["snips"] == {"value": None, "low": None, "high": None}
    assert (found["effective_n"], found["bounds"]["low"], found["bounds"]["high"]) == (0, 0, 0.5)
    assert "no overlap" in said
    assert "n/a" in cli("eval", "--predictions", "p.jsonl", "--off-policy").stdout


def test_doubly_robust_by_hand(estimate):
    found, _ = estimate([row("b", 0.5, "right", {"a": 0.6, "b": 0.2, "c": 0.2})])
    assert found["metrics"]["dr"]["value"] == pytest.approx(0.6)


def test_pending_rows_are_left_out_and_a_correction_is_a_label(estimate):
    rows = [row("b", None, None), row("b", None, None, correction="a"), row("a", None, False)]
    found, said = estimate(rows)
    assert (found["n"], found["corrections"], found["with_propensity"]) == (2, 1, 0)
    assert found["bounds"]["low"] == found["bounds"]["high"] == 0.5
    assert found["metrics"]["ips"]["value"] is None
    assert "33% of the interactions have no outcome" in said


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (row("z", 0.5, 1), "column 'action'"),
        (row("a", 0, 1), "column 'propensity'"),
        (row("a", 1.5, 1), "column 'propensity'"),
        (row("a", 0.5, 0.5), "column 'outcome'"),
        (row("a", 0.5, 1, correction="b"), "disagree"),
        ({"probabilities": AB, "label": "a"}, "no column for the action"),
    ],
)
def test_a_bad_row_is_named(estimate, bad, words):
    _, said = estimate([row("a", 0.5, 1), bad], code=2)
    assert "row 2" in said
    assert words in said


def test_logged_rows_without_the_flag_say_so(estimate, cli):
    estimate([row("a", 0.5, 1)])
    assert "Add --off-policy" in cli("eval", "--predictions", "p.jsonl", code=2).stderr


def test_open_bandit_agrees_with_vw_estimators(public_data, estimate):
    folder = Path(os.environ["DECISIONTOOL_DATA"], "open_bandit/bts/men")
    if not folder.is_dir():
        pytest.skip("needs open_bandit under DECISIONTOOL_DATA")
    with gzip.open(next(folder.glob("men*.gz")), "rt") as file:
        logged = list(csv.DictReader(file))
    items, rows = sorted({each["item_id"] for each in logged}), []
    references = {"ips": ips.Estimator(), "snips": snips.Estimator()}
    for each in logged:
        pick = {"1": "0", "2": "13", "3": "17"}[each["position"]]
        propensity, click = float(each["propensity_score"]), int(each["click"])
        rows.append(row(each["item_id"], propensity, click, {i: float(i == pick) for i in items}))
        for reference in references.values():
            reference.add_example(propensity, click, float(each["item_id"] == pick))
    found, _ = estimate(rows)
    for name, reference in references.items():
        assert found["metrics"][name]["value"] == pytest.approx(reference.get(), rel=1e-9)
        assert reference.get() > 0
    assert found["bounds"]["low"] is None  # Clicks have no one right answer.
    assert found["metrics"]["accuracy"]["value"] == pytest.approx(references["snips"].get())


# Of the first 200 rows, a stack answers all out of fold, and gradient training holds out a tenth.
@pytest.mark.parametrize(("learner", "tuned"), [("auto", 200), ("caps-brier", 20)])
def test_a_heads_estimate_uses_only_unseen_rows_reads_no_gold_and_is_stored(
    simulated_workspace, sql, cli_json, learner, tuned
):
    run = simulated_workspace.train(learner=learner, n=200)
    truth = simulated_workspace.evaluate().metrics["accuracy"].value
    sql("DELETE FROM gold")
    found = cli_json("eval")
    assert (found["split"], found["n"], found["also_tuned"]) == ("off-policy", 200 + tuned, tuned)
    assert found["metrics"]["accuracy"]["low"] <= truth <= found["metrics"]["accuracy"]["high"]
    assert cli_json("eval", "--off-policy")["metrics"] == found["metrics"]
    stored = "FROM results JOIN evaluations USING (evaluation_id) WHERE kind = 'off-policy'"
    ((count, mean),) = sql(f"SELECT count(propensity), avg(correct) {stored}")
    assert (count, mean) == pytest.approx((200 + tuned, found["metrics"]["accuracy"]["value"]))
    report = cli_json("report")
    (listed,) = report["estimates"]
    assert (listed["head"], listed["metrics"]) == (run.run, found["metrics"])
    assert listed["risk_coverage"] == found["risk_coverage"]
    assert [each["split"] for each in report["evaluations"]] == ["test"]


def test_a_log_without_propensities_gets_bounds_and_advice(simulated_workspace, sql, cli, cli_json):
    simulated_workspace.train(n=100)
    sql("UPDATE interactions SET propensity = NULL")
    found = cli_json("eval", "--off-policy")
    ((truth,),) = sql("SELECT avg((predicted = answer)::INT) FROM results JOIN gold USING (id)")
    assert found["bounds"]["low"] < truth <= found["bounds"]["high"]
    assert found["exploring"]["margin_following"] > 0
    page = cli("eval", "--off-policy").stdout
    assert "no propensities" in page
    assert "Exploring would narrow this" in page
    assert cli_json("eval", "--off-policy", "--flip-rate", "0.1")["bounds"]["low"] is None


def test_bounds_are_withheld_where_one_state_has_two_right_options(
    add_log, tiny_default_profile, workspace
):
    add_log("real", [("cards pin", action, True) for action in ("cards", "fraud")] * 10)
    assert "repeats of a state disagree" in workspace.evaluate().bounds.withheld


def test_every_format_of_report_and_the_model_card_take_an_estimate(simulated_workspace, sql, cli):
    simulated_workspace.train(name="head")
    sql("DELETE FROM gold")
    assert "Estimated from logged outcomes" in cli("eval", "--all").stdout
    for style in ("table", "markdown", "csv"):
        assert cli("report", "--format", style).stdout.count("head") >= 2  # A column, and the run.
    assert "select A B" in cli("report", "--compare", "head", "start", code=2).stderr
    simulated_workspace.export_head("head", "out")
    assert "Estimated from logged outcomes, 400 answers" in Path("out/README.md").read_text()


@pytest.mark.filterwarnings("error")
def test_degenerate_rows_leave_finite_figures_and_valid_json(estimate, sql):
    found, said = estimate([row("a", 1e-200, 1), row("a", 1, 1, {"a": 1.0}), row("b", 0.5, 0)])
    assert (found["n"], found["effective_n"]) == (2, 1)
    assert "Overlap is poor" in said
    estimate([row("a", None, 1)])
    assert "NaN" not in sql("SELECT summary FROM evaluations")[0][0]
