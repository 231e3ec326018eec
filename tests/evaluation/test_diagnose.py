import json
from pathlib import Path

import numpy as np
import pytest

from decisiontool import InputError
from decisiontool.stats import diagnostics


def test_accuracy_by_position_reveals_a_head_that_always_picks_the_first_option():
    result = diagnostics.accuracy_by_position(np.array([0, 1, 1, 2]), np.zeros(4, dtype=int))
    assert [(p.accuracy.value, p.picked) for p in result] == [(1, 4), (0, 0), (0, 0)]


def test_a_noisy_run_is_diagnosed_from_its_stored_results(
    workspace, tickets, tiny_profile, sql, cli, cli_json
):
    workspace.simulate(tickets, n=300, flip=0.3, options=3, profile=tiny_profile)
    run = workspace.train(
        learner="caps-brier", settings={"train.steps": 100, "train.learning_rate": 0.2}
    )
    result = cli_json("diagnose", "--threshold", 0.7, "--rewards")
    criteria = dict(sql("SELECT step, criterion FROM checkpoints"))
    assert result["training"]["criterion_growth"] == max(criteria.values()) - criteria[100] > 0
    assert result["training"]["selected_epochs"] == run.selected_step / 9

    selected_rows = (
        f"results JOIN evaluations USING (evaluation_id) WHERE step = {run.selected_step}"
    )
    ((kept, right),) = sql(
        f"SELECT count(*), sum(correct) FROM {selected_rows} AND confidence >= 0.7"
    )
    assert result["threshold"]["kept"]["count"] == kept
    assert result["threshold"]["accuracy"]["count"] == right
    by_position = sql(
        f"SELECT avg(correct) FROM (FROM {selected_rows}) JOIN questions USING (question_id) "
        "GROUP BY list_position(option_ids, gold) ORDER BY list_position(option_ids, gold)"
    )
    assert [(p["accuracy"]["value"],) for p in result["positions"]] == by_position

    selected, last = (cli_json("eval", *flags)["metrics"] for flags in ((), ("--last",)))
    gap = last["nll"]["value"] - selected["nll"]["value"]
    assert result["last_step"]["metrics"]["nll"]["value"] == pytest.approx(gap)
    assert result["selective"]["aurc_entropy"] == selected["aurc_entropy"]
    assert {row.recipe for row in workspace.report().recipes} == {"caps-brier", "caps-brier@last"}
    backward = workspace.evaluate(workspace.correct(method="backward", flip_rate=0.3).head)
    assert result["noise"]["backward_ece"]["value"] == pytest.approx(backward.metrics["ece"].value)

    page = cli("diagnose", run.run, "--rewards", "--threshold", 1)
    assert "Evaluating" not in page.stderr
    for words in ("flip rate of 0.3", "Position bias: accuracy", "last step", "reinforce-log"):
        assert words in page.stdout


def test_a_stack_is_described_without_steps_or_checkpoints(simulated_workspace, cli, cli_json):
    run = simulated_workspace.train(n=200)
    facts = cli_json("diagnose")["training"]
    assert (facts["criterion"], facts["epochs"]) == (run.criterion, None)
    page = cli("diagnose").stdout
    assert f"out-of-fold log-likelihood is {run.criterion:.3f}" in page
    assert "was selected" not in page
    selection = cli("select", "--verbose")
    page = selection.stdout
    assert "differs from that of start" in page
    assert "better" not in page  # The likelihood can't say that, and a promotion may be refused.
    assert f"Next: decisiontool eval {run.run}" in selection.stderr
    assert "checkpoint" not in page.lower()


def test_forgetting_is_measured_on_the_log_that_the_starting_head_learned_from(
    trained_workspace, tickets, tiny_profile
):
    workspace = trained_workspace
    before = workspace.evaluate("first").metrics["nll"].value
    workspace.train(from_head="first", learner="caps-log", settings={"train.steps": 1})
    assert workspace.diagnose().forgetting == []
    workspace.simulate(tickets, n=200, flip=1.0, options=3, profile=tiny_profile)
    workspace.train(from_head="first", learner="caps-log", settings={"train.learning_rate": 0.2})
    (change,) = workspace.diagnose().forgetting
    assert change.split == "tickets:test"
    assert change.metrics["nll"].second.mean == pytest.approx(before)
    assert change.metrics["nll"].low > 0


def test_diagnostics_that_cant_be_measured_are_empty_rather_than_zero(simulated_workspace, cli):
    result = simulated_workspace.diagnose(threshold=1.0)
    assert (result.training, result.last_step, result.positions, result.noise) == (
        None,
        None,
        [],
        {},
    )
    assert (result.threshold.kept.count, result.threshold.accuracy.value) == (0, None)
    assert "keeps none" in cli("diagnose", "--threshold", 1).stdout
    simulated_workspace.train(learner="caps-brier", settings={"train.learning_rate": 5.0})
    simulated_workspace.prune()
    assert simulated_workspace.diagnose().last_step is None
    with pytest.raises(InputError, match="start has no last checkpoint"):
        simulated_workspace.evaluate("start", last=True)


def test_another_model_is_compared_on_the_sample_that_it_answered(
    simulated_workspace, fake_predictor, cli, cli_json, exported
):
    rows = exported("--split", "test", "--sample", 30)
    with Path("theirs.jsonl").open("w") as file:
        for row in rows[::-1]:
            sure = {option: float(option == "cards") for option in row["options"]}
            print(json.dumps(row | {"probabilities": sure}), file=file)
    cli("eval", "start")
    cli("eval", "--predictions", "theirs.jsonl", "--name", "theirs")
    paired = cli_json("report", "--compare", "start", "theirs")
    ours = cli_json("eval", "start", "--sample", 30)["metrics"]["accuracy"]["value"]
    theirs = np.mean([row["label"] == "cards" for row in rows])
    assert paired["n"] == 30
    assert paired["metrics"]["accuracy"]["value"] == pytest.approx(ours - theirs)
