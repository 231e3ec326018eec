import pytest


@pytest.fixture
def noisy(simulated_workspace, tickets, tiny_profile):
    """A good head, in a log of its own actions with flips that nobody is told of."""
    simulated_workspace.train(name="good")
    simulated_workspace.simulate(
        tickets, head="good", profile=tiny_profile, epsilon=0.6, flip=(0.3, 0.1)
    )
    return simulated_workspace


def flipped_ids(sql):
    query = (
        "SELECT id, action = answer FROM (FROM interactions WHERE log_id = 2) "
        "JOIN gold USING (log_id, id) JOIN (SELECT log_id, id, outcome FROM outcomes) "
        "USING (log_id, id) WHERE outcome != (action = answer)"
    )
    return dict(sql(query))


def test_the_two_directions_flip_at_their_own_rates(
    simulated_workspace, tickets, tiny_profile, cli, sql
):
    cli("log", "simulate", tickets, "--profile", tiny_profile, "--flip", "1,0")
    assert set(flipped_ids(sql).values()) == {False}
    assert simulated_workspace.log_stats().wrong == 0
    assert "flip [1.0, 0.0]" in cli("log", "list").stdout
    assert simulated_workspace.diagnose().flip_rate == 0


def test_correct_train_and_eval_find_the_rates_by_themselves(noisy, sql, cli, cli_json):
    sql("UPDATE logs SET settings = replace(settings, '[0.3, 0.1]', '0.0')")
    found = cli_json("correct", "good")
    for name, rate in (("false_right", 0.3), ("false_wrong", 0.1)):
        assert found["noise"][name]["low"] < rate < found["noise"][name]["high"]
        assert found[name] == found["noise"][name]["value"]
    assert found["likelihood_after"] > found["likelihood_before"]
    trained = cli_json("train", "--from", "good", "--learner", "caps-brier", "--flip-rate", "auto")
    assert trained["false_right"] == pytest.approx(found["false_right"])
    stacked = cli_json("train", "--from", "good")["noise"]
    for name, rate in (("false_right", 0.3), ("false_wrong", 0.1)):
        assert stacked[name]["low"] < rate < stacked[name]["high"]
    truth = noisy.evaluate("good").metrics["accuracy"].value
    allowing, raw = (cli_json("eval", "good", "--off-policy", *f) for f in ([], ["--flip-rate", 0]))
    assert allowing["metrics"]["accuracy"]["value"] == pytest.approx(truth, abs=0.03)
    assert raw["metrics"]["accuracy"]["value"] < truth - 0.05
    assert "flipped" in allowing["bounds"]["withheld"]
    assert "wrong, logged as right" in cli("correct").stdout
    assert cli_json("correct")["false_right"] == pytest.approx(0.3, abs=0.1)


def test_a_rate_that_was_given_to_train_is_kept(simulated_workspace, cli_json):
    assert cli_json("train", "--flip-rate", "0.2,0.05")["false_wrong"] == 0.05
    for command in (["correct"], ["eval", "--off-policy"], ["select", "--promote", "--force"]):
        found = cli_json(*command)
        assert (found["false_right"], found["false_wrong"], found.get("noise")) == (0.2, 0.05, None)


@pytest.mark.parametrize("learner", ["auto", "caps-brier"])
def test_estimating_flips_changes_nothing_on_a_clean_log(simulated_workspace, learner):
    estimated, clean = (
        simulated_workspace.train(learner=learner, flip_rate=rate) for rate in ("auto", 0.0)
    )
    assert estimated.weights_sha256 == clean.weights_sha256


def test_a_wrong_rate_makes_the_correction_worse_and_says_so(simulated_workspace, warnings_text):
    simulated_workspace.train(n=200)
    found = simulated_workspace.correct(flip_rate=0.3)
    assert found.likelihood_after < found.likelihood_before
    assert "the flip rate is off" in warnings_text()


def test_a_learner_that_cant_use_the_rates_says_so(simulated_workspace, warnings_text):
    simulated_workspace.train(learner="positive-sft", flip_rate=0.1, settings={"train.steps": 1})
    assert "takes outcomes as they are" in warnings_text()


def test_the_suspects_are_the_flipped_rows(noisy, sql, cli, cli_json):
    found = cli_json("log", "suspects", "good", "--top", 40)["suspects"]
    assert len({each["id"] for each in found} & flipped_ids(sql).keys()) >= 38
    chances = [each["chance_flipped"] for each in found]
    assert chances == sorted(chances, reverse=True)
    cli("log", "outcome", found[0]["id"], "--correction", found[0]["answer"])
    assert found[0]["id"] not in cli("log", "suspects", "good").stdout.split()
