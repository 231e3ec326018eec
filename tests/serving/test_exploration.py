import pytest


@pytest.mark.parametrize("rule", ["sharpened", "inverse-gap"])
def test_decide_logs_the_rules_own_propensity(workspace, fake_predictor, cli_json, sql, rule):
    flags = ("--options", "cards,fraud", "--rule", rule, "--explore", 0.5, "--seed", 1)
    reply = cli_json("decide", "urgent help", *flags)
    answer = reply["answers"]["answer"]
    low, high = sorted(answer["probabilities"].values())
    lesser = 1 / (2 + 2 * (high - low))
    if rule == "sharpened":
        lesser = 0.5 * low**2 / (low**2 + high**2) + 0.25
    expected = 1 - lesser if answer["action"] == answer["choice"] else lesser
    assert answer["propensity"] == pytest.approx(expected)
    workspace.log_stats()
    stored = sql("SELECT propensity FROM interactions WHERE id = ?", reply["id"])
    assert stored == [(answer["propensity"],)]
