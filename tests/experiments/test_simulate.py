import pytest


@pytest.fixture
def simulate(cli_json, tickets, tiny_profile):
    return lambda *flags: cli_json("log", "simulate", tickets, "--profile", tiny_profile, *flags)


def test_an_outcome_says_whether_the_action_was_gold_and_gold_is_not_logged(
    simulated_workspace, exported, labelled_texts
):
    rows, gold = exported(), dict(labelled_texts)
    assert len({row["id"] for row in rows}) == 400
    assert all(row["outcome"] == (row["action"] == gold[row["state"]]) for row in rows)
    assert all(row["correction"] is None and row["propensity"] >= 0.1 / 4 for row in rows)
    assert {key for row in rows for key in row} == {
        *("id", "state", "options", "action", "propensity", "outcome", "correction", "time"),
        "recommendation",
    }


def test_a_smaller_log_is_a_prefix_and_another_seed_is_another_log(
    simulated_workspace, simulate, exported
):
    whole = exported()
    simulate("--n", 100)
    prefix = exported()
    assert [(r["id"], r["action"]) for r in prefix] == [(r["id"], r["action"]) for r in whole[:100]]
    simulate("--n", 100, "--seed", 1)
    assert [row["id"] for row in exported()] != [row["id"] for row in prefix]


def test_flips_are_nested_and_change_no_action(simulated_workspace, simulate, exported):
    clean, flipped = exported(), {}
    for rate in (0.1, 0.3):
        simulate("--n", 400, "--flip", rate)
        pairs = list(zip(clean, exported(), strict=True))
        assert all(a["action"] == b["action"] for a, b in pairs)
        flipped[rate] = {a["id"] for a, b in pairs if a["outcome"] != b["outcome"]}
        assert len(flipped[rate]) / 400 == pytest.approx(rate, abs=0.06)
    assert flipped[0.1] < flipped[0.3]


def test_every_log_of_a_data_set_has_the_same_test_questions(simulate, exported):
    splits = []
    for seed in (0, 1):
        simulate("--n", 20, "--options", 3, "--seed", seed)
        splits.append(exported("--split", "test"))
    assert splits[0] == splits[1]
    assert all({"other", row["label"]} < set(row["options"]) for row in splits[0])


def test_a_trained_head_logs_more_successes(simulated_workspace, simulate):
    before = simulated_workspace.log_stats().right
    simulated_workspace.train(name="good", learner="caps-brier")
    assert simulate("--n", 400, "--head", "good")["right"] > before + 60


def test_the_same_simulation_is_not_made_twice(simulated_workspace, simulate, cli, cli_json):
    assert simulate("--n", 50)["log"] == "tickets-2"
    again = simulate("--n", 400)
    assert (again["log"], again["created"]) == ("tickets", False)
    listed = [(x["name"], x["current"], x["interactions"]) for x in cli_json("log", "list")["logs"]]
    assert listed == [("tickets", True, 400), ("tickets-2", False, 50)]
    cli("log", "use", "tickets-2")
    assert cli_json("log", "stats")["interactions"] == 50


def test_a_simulation_never_displaces_a_real_log(add_log, cli, cli_json, tickets, tiny_profile):
    add_log("real", [("help", "cards", True)])
    result = cli("log", "simulate", tickets, "--n", 20, "--profile", tiny_profile)
    assert "Next: decisiontool train --log tickets" in result.stderr
    assert cli_json("log", "stats")["log"] == "real"


def test_the_environment_names_the_workspace_and_the_log(
    simulated_workspace, simulate, cli_json, monkeypatch
):
    simulate("--n", 50)
    moved = simulated_workspace.path.rename("elsewhere")
    assert cli_json("--workspace", moved, "log", "stats")["interactions"] == 50
    monkeypatch.setenv("DECISIONTOOL_WORKSPACE", str(moved))
    monkeypatch.setenv("DECISIONTOOL_LOG", "tickets")
    assert cli_json("log", "stats")["interactions"] == 400
    assert cli_json("log", "stats", "--log", "tickets-2")["interactions"] == 50
