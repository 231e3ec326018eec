import json
from pathlib import Path

import numpy as np
import pytest

from decisiontool import InputError
from decisiontool.stats import diagnostics


def test_a_head_that_always_picks_the_first_option_shows_it():
    found = diagnostics.accuracy_by_position(np.array([0, 1, 1, 2]), np.zeros(4, dtype=int))
    assert [(p.accuracy.value, p.picked) for p in found] == [(1, 4), (0, 0), (0, 0)]


def test_a_noisy_run_is_diagnosed_from_its_stored_results(
    workspace, tickets, tiny_profile, sql, cli, cli_json
):
    workspace.simulate(tickets, n=300, flip=0.3, options=3, profile=tiny_profile)
    run = workspace.train(
        learner="caps-brier", settings={"train.steps": 100, "train.learning_rate": 0.2}
    )
    found = cli_json("diagnose", "--threshold", 0.7, "--rewards")
    criteria = dict(sql("SELECT step, criterion FROM checkpoints"))
    assert found["training"]["criterion_growth"] == max(criteria.values()) - criteria[100] > 0
    assert found["training"]["selected_epochs"] == run.selected_step / 9

    mine = f"results JOIN evaluations USING (evaluation_id) WHERE step = {run.selected_step}"
    ((kept, right),) = sql(f"SELECT count(*), sum(correct) FROM {mine} AND confidence >= 0.7")
    assert (found["threshold"]["kept"]["count"], found["threshold"]["accuracy"]["count"]) == (
        kept,
        right,
    )
    places = sql(
        f"SELECT avg(correct) FROM (FROM {mine}) JOIN questions USING (question_id) "
        "GROUP BY list_position(option_ids, gold) ORDER BY list_position(option_ids, gold)"
    )
    assert [(p["accuracy"]["value"],) for p in found["positions"]] == places

    selected, last = (cli_json("eval", *flags)["metrics"] for flags in ((), ("--last",)))
    gap = last["nll"]["value"] - selected["nll"]["value"]
    assert found["last_step"]["metrics"]["nll"]["value"] == pytest.approx(gap)
    assert found["selective"]["aurc_entropy"] == selected["aurc_entropy"]
    assert {row.recipe for row in workspace.report().recipes} == {"caps-brier", "caps-brier@last"}
    backward = workspace.evaluate(workspace.correct(method="backward", flip_rate=0.3).head)
    assert found["noise"]["backward_ece"]["value"] == pytest.approx(backward.metrics["ece"].value)

    page = cli("diagnose", run.run, "--rewards", "--threshold", 1)
    assert "Evaluating" not in page.stderr
    for words in ("flip rate of 0.3", "Position bias: accuracy", "last step", "reinforce-log"):
        assert words in page.stdout


def test_a_stack_is_described_without_steps_or_checkpoints(simulated_workspace, cli, cli_json):
    run = simulated_workspace.train()
    facts = cli_json("diagnose")["training"]
    assert (facts["criterion"], facts["epochs"]) == (run.criterion, None)
    page = cli("diagnose").stdout
    assert f"out-of-fold log-likelihood is {run.criterion:.3f}" in page
    assert "was selected" not in page
    page = cli("select").stdout
    assert "Against start it is better" in page
    assert "checkpoint" not in page.lower()


def test_forgetting_is_measured_on_the_log_that_the_starting_head_learned_from(
    simulated_workspace, tickets, tiny_profile
):
    first = simulated_workspace.train().run
    before = simulated_workspace.evaluate().metrics["nll"].value
    assert (
        simulated_workspace.diagnose(simulated_workspace.train(from_head=first).run).forgetting
        == []
    )
    simulated_workspace.simulate(tickets, n=200, flip=1.0, options=3, profile=tiny_profile)
    simulated_workspace.train(
        from_head=first, learner="caps-log", settings={"train.learning_rate": 0.2}
    )
    (change,) = simulated_workspace.diagnose().forgetting
    assert (change.split, change.metrics["nll"].second.mean) == (
        "tickets:test",
        pytest.approx(before),
    )
    assert change.metrics["nll"].low > 0


def test_what_cant_be_measured_is_left_out_and_never_zero(simulated_workspace, cli):
    found = simulated_workspace.diagnose(threshold=1.0)
    assert (found.training, found.last_step, found.positions, found.noise) == (None, None, [], {})
    assert (found.threshold.kept.count, found.threshold.accuracy.value) == (0, None)
    assert "keeps none" in cli("diagnose", "--threshold", 1).stdout
    simulated_workspace.train(learner="caps-brier", settings={"train.learning_rate": 5.0})
    simulated_workspace.prune()
    assert simulated_workspace.diagnose().last_step is None
    with pytest.raises(InputError, match="start has no last checkpoint"):
        simulated_workspace.evaluate("start", last=True)


def test_another_model_is_compared_on_the_sample_that_it_answered(
    simulated_workspace, cli, cli_json, exported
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
    assert (paired["n"], paired["metrics"]["accuracy"]["value"]) == (
        30,
        pytest.approx(ours - theirs),
    )
