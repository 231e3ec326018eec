import pytest

from decisiontool import Note, Workspace


@pytest.fixture
def noisy(logged, tickets, tiny_profile):
    """A good head, in a log of its own actions with flips that nobody is told of."""
    logged.train(name="good")
    logged.simulate(tickets, head="good", profile=tiny_profile, epsilon=0.6, flip=(0.3, 0.1))
    return logged


def flipped_ids(sql):
    query = (
        "SELECT id, action = answer FROM (FROM interactions WHERE log_id = 2) "
        "JOIN gold USING (log_id, id) JOIN (SELECT log_id, id, outcome FROM outcomes) "
        "USING (log_id, id) WHERE outcome != (action = answer)"
    )
    return dict(sql(query))


def test_the_two_directions_flip_at_their_own_rates(logged, tickets, tiny_profile, cli, sql):
    cli("log", "simulate", tickets, "--profile", tiny_profile, "--flip", "1,0")
    assert set(flipped_ids(sql).values()) == {False}
    assert logged.log_stats().wrong == 0
    assert "flip [1.0, 0.0]" in cli("log", "list").stdout
    assert logged.diagnose().flip_rate == 0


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


def test_a_rate_that_was_given_to_train_is_kept(logged, cli_json):
    assert cli_json("train", "--flip-rate", "0.2,0.05")["false_wrong"] == 0.05
    for command in (["correct"], ["eval", "--off-policy"], ["select", "--promote", "--force"]):
        found = cli_json(*command)
        assert (found["false_right"], found["false_wrong"], found.get("noise")) == (0.2, 0.05, None)


@pytest.mark.parametrize("learner", ["auto", "caps-brier"])
def test_estimating_flips_changes_nothing_on_a_clean_log(logged, learner):
    estimated, clean = (logged.train(learner=learner, flip_rate=rate) for rate in ("auto", 0.0))
    assert estimated.weights_sha256 == clean.weights_sha256


def test_a_wrong_rate_makes_the_correction_worse_and_says_so(logged, cautions):
    logged.train(n=200)
    found = logged.correct(flip_rate=0.3)
    assert found.likelihood_after < found.likelihood_before
    assert "the flip rate is off" in cautions()


def test_a_learner_that_cant_use_the_rates_says_so(logged, cautions):
    logged.train(learner="positive-sft", flip_rate=0.1, settings={"train.steps": 1})
    assert "takes outcomes as they are" in cautions()


def test_the_suspects_are_the_flipped_rows(noisy, sql, cli, cli_json):
    found = cli_json("log", "suspects", "good", "--top", 40)["suspects"]
    assert len({each["id"] for each in found} & flipped_ids(sql).keys()) >= 38
    chances = [each["chance_flipped"] for each in found]
    assert chances == sorted(chances, reverse=True)
    cli("log", "outcome", found[0]["id"], "--correction", found[0]["answer"])
    assert found[0]["id"] not in cli("log", "suspects", "good").stdout.split()


def test_rounds_log_with_the_head_of_the_round_before(logged, tickets, tiny_profile, sql, cli_json):
    flags = ("--n", 400, "--rounds", 4, "--profile", tiny_profile)
    made = cli_json("log", "simulate", tickets, *flags)
    assert sql(
        "SELECT name, runs.n, count(*) FROM interactions LEFT JOIN runs USING (run_id) "
        "WHERE interactions.log_id = 2 GROUP BY ALL ORDER BY min(seq)"
    ) == [(None, None, 100), *((f"round-{k}", 100 * k, 100) for k in (1, 2, 3))]
    errors = [each["errors"] for each in made["rounds"]]
    assert sum(errors) == made["wrong"]
    assert errors[-1] < errors[0]
    first = "SELECT id, action FROM interactions WHERE log_id = ? ORDER BY seq LIMIT 100"
    assert sql(first, 1) == sql(first, 2)
    assert cli_json("eval")["head"] == "round-4"


def test_interrupted_rounds_go_on_to_the_same_result(empty, tickets, tiny_profile, tmp_path):
    given = {"n": 150, "rounds": 3, "profile": tiny_profile, "rule": "sharpened"}

    def interrupt(event):
        if isinstance(event, Note) and event.text.startswith("Round 2"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Workspace(empty.path, on_event=interrupt).simulate(tickets, **given)
    assert empty.log_stats().interactions == 100
    whole = Workspace(tmp_path / "whole")
    assert empty.simulate(tickets, **given).rounds == whole.simulate(tickets, **given).rounds
    hashes = [[run.weights_sha256 for run in each.list_runs()] for each in (empty, whole)]
    assert hashes[0] == hashes[1]


@pytest.mark.parametrize("rule", ["sharpened", "inverse-gap"])
def test_decide_logs_the_rules_own_propensity(logged, cli_json, sql, rule):
    flags = ("--options", "cards,fraud", "--rule", rule, "--explore", 0.5, "--seed", 1)
    reply = cli_json("decide", "urgent help", *flags)
    answer = reply["answers"]["answer"]
    low, high = sorted(answer["probabilities"].values())
    lesser = 1 / (2 + 2 * (high - low))
    if rule == "sharpened":
        lesser = 0.5 * low**2 / (low**2 + high**2) + 0.25
    expected = 1 - lesser if answer["action"] == answer["choice"] else lesser
    assert answer["propensity"] == pytest.approx(expected)
    logged.log_stats()
    stored = sql("SELECT propensity FROM interactions WHERE id = ?", reply["id"])
    assert stored == [(answer["propensity"],)]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train --flip-rate 0.5", "under 0.5"),
        ("train --flip-rate 0.7,0.4", "sum to under 1"),
        ("train --flip-rate nan", "at least 0"),
        ("train --flip-rate often", "must be auto"),
        ("train --set train.flip_rate=true", "train.flip_rate"),
        ("train --folds 0", "train.folds"),
        ("train --folds 5 --n 3", "5 folds take at least 5"),
        ("train --labels support_sample --folds 3", "not for --labels"),
        ("eval --flip-rate 0.1", "needs --off-policy"),
        ("eval --off-policy --split test", "can't be combined"),
        ("select --force", "--promote"),
        ("select --promote --require best", "Did you mean"),
        ("log simulate support_sample --rounds 0", "--rounds is 0"),
        ("log simulate support_sample --n 30 --rounds 3", "too few for 3 rounds"),
        ("log simulate support_sample --flip auto", "--flip is auto"),
        ("log simulate support_sample --rule greedy", "Unknown rule"),
        ("log suspects --top 0", "--top is 0"),
        ("decide hi --rule inverse-gap", "needs --explore"),
        ("decide hi --rule none --explore 0.1", "never explores"),
    ],
)
def test_bad_flags_change_nothing(logged, cli, command, words):
    assert words in cli(*command.split(), code=2).stderr
    assert (len(logged.list_logs()), logged.list_runs()) == (1, [])
