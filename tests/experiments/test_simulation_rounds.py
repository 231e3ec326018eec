import pytest

from decisiontool import Note, Workspace


def test_rounds_log_with_the_head_of_the_round_before(
    simulated_workspace, tickets, tiny_profile, sql, cli_json
):
    flags = ("--n", 400, "--rounds", 4, "--profile", tiny_profile)
    result = cli_json("log", "simulate", tickets, *flags)
    assert sql(
        "SELECT name, runs.n, count(*) FROM interactions LEFT JOIN runs USING (run_id) "
        "WHERE interactions.log_id = 2 GROUP BY ALL ORDER BY min(seq)"
    ) == [(None, None, 100), *((f"round-{k}", 100 * k, 100) for k in (1, 2, 3))]
    errors = [x["errors"] for x in result["rounds"]]
    assert sum(errors) == result["wrong"]
    assert errors[-1] < errors[0]
    first = "SELECT id, action FROM interactions WHERE log_id = ? ORDER BY seq LIMIT 100"
    assert sql(first, 1) == sql(first, 2)
    assert cli_json("eval")["head"] == "round-4"


def test_interrupted_rounds_go_on_to_the_same_result(workspace, tickets, tiny_profile, tmp_path):
    options = {"n": 150, "rounds": 3, "profile": tiny_profile, "rule": "sharpened"}
    options["settings"] = {"train.folds": 2}

    def interrupt(event):
        if isinstance(event, Note) and event.text.startswith("Round 2"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Workspace(workspace.path, on_event=interrupt).simulate(tickets, **options)
    assert workspace.log_stats().interactions == 100
    uninterrupted = Workspace(tmp_path / "whole")
    assert (
        workspace.simulate(tickets, **options).rounds
        == uninterrupted.simulate(tickets, **options).rounds
    )
    hashes = [[run.weights_sha256 for run in x.list_runs()] for x in (workspace, uninterrupted)]
    assert hashes[0] == hashes[1]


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
def test_bad_flags_change_nothing(simulated_workspace, cli, command, words):
    assert words in cli(*command.split(), code=2).stderr
    assert len(simulated_workspace.list_logs()) == 1
    assert simulated_workspace.list_runs() == []
