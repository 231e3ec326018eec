import numpy as np
import pytest


def get_values(result):
    return {name: estimate["value"] for name, estimate in result["metrics"].items()}


def test_a_temperature_recalibrates_an_overconfident_head_on_unseen_rows(
    simulated_workspace, cli_json, sql
):
    simulated_workspace.train(
        learner="caps-brier", n=100, settings={"head.scale": 200.0, "train.steps": 2}, name="bold"
    )
    before = get_values(cli_json("eval"))
    result = cli_json("correct")
    after = cli_json("eval")
    assert (result["head"], after["head"]) == ("bold+temperature", "bold+temperature")
    assert result["n"] == 310
    assert (result["false_right"], result["false_wrong"]) == (0, 0)
    assert sql("SELECT min(seq) FROM run_rows WHERE role = 'calibrate'") == [(91,)]
    assert result["temperature"] > 3
    assert get_values(after)["accuracy"] == before["accuracy"]
    assert get_values(after)["nll"] < before["nll"] / 2
    # Correcting again starts from the same run, and doesn't pile one temperature on another.
    again = cli_json("correct", "--name", "again")
    assert (again["parent"], again["temperature"]) == ("bold", result["temperature"])


def test_backward_correction_maps_the_top_probability(simulated_workspace, cli, cli_json, sql):
    cli("eval", "start")
    result = cli_json("correct", "start", "--method", "backward", "--flip-rate", 0.2)
    cli("eval")
    assert (result["temperature"], result["false_right"], result["false_wrong"]) == (1, 0.2, 0.2)
    query = "SELECT confidence FROM results NATURAL JOIN evaluations ORDER BY number, position"
    before, after = np.reshape(sql(query), (2, 120))
    np.testing.assert_allclose(after, np.clip((before - 0.2) / 0.6, 0, 1))


@pytest.mark.parametrize(("scale", "overshoots"), [(60.0, True), (4.0, False)])
def test_backward_correction_warns_when_it_overshoots(
    simulated_workspace, tickets, tiny_profile, warning_codes, scale, overshoots
):
    # The correction raises confidence, which hurts an overconfident head and helps a cautious one.
    fixed = {"head.scale": scale, "head.scale_rate": 0.0, "train.steps": 1 if overshoots else 60}
    simulated_workspace.train(learner="caps-brier", name="head", settings=fixed)
    simulated_workspace.simulate(tickets, flip=0.2, profile=tiny_profile)
    result = simulated_workspace.correct("head", method="backward", flip_rate=0.2)
    assert (result.likelihood_after < result.likelihood_before) == overshoots
    assert ("worse_calibration" in warning_codes()) == overshoots


def test_a_temperature_at_its_bound_is_flagged(add_log, workspace, tiny_profile, warning_codes):
    add_log("real", [("cards pin", "cards", True)] * 30)
    workspace.train(profile=tiny_profile, learner="temperature")
    assert "temperature_at_bound" in warning_codes()


def test_reuse_keeps_a_finished_correction(trained_workspace, cli):
    command = ("correct", "first", "--name", "fixed", "--reuse")
    cli(*command)
    before = trained_workspace.list_runs()
    cli(*command)
    assert trained_workspace.list_runs() == before
    assert "fixed" in [run.name for run in before]
