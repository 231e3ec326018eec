import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from decisiontool import Workspace


@pytest.fixture(scope="module")
def noisy_template(tmp_path_factory, simulated_template, tickets, tiny_profile):
    workspace = Workspace(
        shutil.copytree(simulated_template, tmp_path_factory.mktemp("noisy") / "w")
    )
    workspace.train(name="good")
    workspace.simulate(tickets, head="good", profile=tiny_profile, epsilon=0.6, flip=(0.3, 0.1))
    return workspace.path


@pytest.fixture
def noisy(workspace, noisy_template):
    """A good head, and a log of its actions in which some outcomes are flipped."""
    shutil.copytree(noisy_template, workspace.path)
    return workspace


def flipped_ids(sql):
    query = (
        "SELECT id, action = answer FROM (FROM interactions WHERE log_id = 2) "
        "JOIN gold USING (log_id, id) JOIN (SELECT log_id, id, outcome FROM outcomes) "
        "USING (log_id, id) WHERE outcome != (action = answer)"
    )
    return dict(sql(query))


def test_the_two_directions_flip_at_their_own_rates(
    simulated_workspace, fake_predictor, tickets, tiny_profile, cli, sql
):
    cli("log", "simulate", tickets, "--profile", tiny_profile, "--flip", "1,0")
    assert set(flipped_ids(sql).values()) == {False}
    assert simulated_workspace.log_stats().wrong == 0
    assert "flip [1.0, 0.0]" in cli("log", "list").stdout
    assert simulated_workspace.diagnose().flip_rate == 0


def test_correct_train_and_eval_estimate_the_flip_rates(noisy, sql, cli, cli_json):
    sql("UPDATE logs SET settings = replace(settings, '[0.3, 0.1]', '0.0')")
    result = cli_json("correct", "good")
    for name, rate in (("false_right", 0.3), ("false_wrong", 0.1)):
        assert result["noise"][name]["low"] < rate < result["noise"][name]["high"]
        assert result[name] == result["noise"][name]["value"]
    assert result["likelihood_after"] > result["likelihood_before"]
    trained = cli_json("train", "--from", "good", "--learner", "caps-brier", "--flip-rate", "auto")
    assert trained["false_right"] == pytest.approx(result["false_right"])
    stacked = cli_json("train", "--from", "good")["noise"]
    for name, rate in (("false_right", 0.3), ("false_wrong", 0.1)):
        assert stacked[name]["low"] < rate < stacked[name]["high"]
    truth = noisy.evaluate("good").metrics["accuracy"].value
    allowing, raw = (cli_json("eval", "good", "--off-policy", *f) for f in ([], ["--flip-rate", 0]))
    assert allowing["metrics"]["accuracy"]["value"] == pytest.approx(truth, abs=0.03)
    assert raw["metrics"]["accuracy"]["value"] < truth - 0.05
    assert "flipped" in allowing["bounds"]["withheld"]
    assert "of wrong actions are logged as right" in cli("correct").stdout
    assert cli_json("correct")["false_right"] == pytest.approx(0.3, abs=0.1)


def test_a_rate_that_was_given_to_train_is_kept(simulated_workspace, cli_json):
    assert cli_json("train", "--n", 100, "--flip-rate", "0.2,0.05")["false_wrong"] == 0.05
    for command in (["correct"], ["eval", "--off-policy"], ["select", "--promote", "--force"]):
        result = cli_json(*command)
        assert (result["false_right"], result["false_wrong"], result.get("noise")) == (
            0.2,
            0.05,
            None,
        )


@pytest.mark.parametrize("learner", ["auto", "caps-brier"])
def test_estimating_flips_changes_nothing_on_a_clean_log(simulated_workspace, learner):
    estimated, clean = (
        simulated_workspace.train(learner=learner, flip_rate=rate, n=200) for rate in ("auto", 0.0)
    )
    assert estimated.weights_sha256 == clean.weights_sha256


def test_a_temperature_that_fits_worse_is_not_applied(trained_workspace, warning_codes):
    before = trained_workspace.evaluate().metrics["nll"].value
    result = trained_workspace.correct(flip_rate=0.3)  # The log has no flips.
    assert (result.temperature, result.worse) == (1, False)
    assert trained_workspace.evaluate(result.head).metrics["nll"].value == pytest.approx(before)
    assert warning_codes() == []


def test_a_learner_that_ignores_flips_warns(simulated_workspace, warning_codes):
    simulated_workspace.train(learner="positive-sft", flip_rate=0.1, settings={"train.steps": 1})
    assert "learner_ignores_flips" in warning_codes()


def test_the_suspects_are_the_flipped_rows(noisy, sql, cli, cli_json):
    result = cli_json("log", "suspects", "good", "--top", 40)["suspects"]
    assert len({each["id"] for each in result} & flipped_ids(sql).keys()) >= 38
    chances = [each["chance_flipped"] for each in result]
    assert chances == sorted(chances, reverse=True)
    cli("log", "outcome", result[0]["id"], "--correction", result[0]["answer"])
    assert result[0]["id"] not in cli("log", "suspects", "good").stdout.split()


@pytest.mark.parametrize(
    ("facts", "rate", "warns"),
    [([], 0, True), (["--one-right"], 0.3, False), (["--several-right"], 0, False)],
)
def test_a_file_of_predictions_follows_what_the_log_states(add_log, cli, facts, rate, warns):
    random, rows = np.random.default_rng(0), []
    for p in random.dirichlet([0.1] * 4, 3000):
        action = random.integers(4)
        outcome = (action == random.choice(4, p=p)) != (random.random() < 0.3)
        row = {"probabilities": dict(zip("abcd", p.tolist(), strict=True)), "propensity": 0.25}
        rows.append(row | {"action": "abcd"[action], "outcome": bool(outcome)})
    Path("p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    add_log("real", [("a text", "cards", True)])
    cli("log", "assume", *facts)
    result = cli("eval", "--predictions", "p.jsonl", "--off-policy", "--json")
    assert json.loads(result.stdout)["false_right"] == pytest.approx(rate, abs=0.04)
    assert ("look flipped" in result.stderr) == warns
