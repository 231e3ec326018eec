import json

import pytest


@pytest.fixture
def two(logged, sql):
    """A good head, and one that learned from reversed outcomes. No label is left."""
    logged.train(n=200, name="good")
    sql("UPDATE outcomes SET outcome = NOT outcome")
    logged.train(n=250, name="bad")
    sql("UPDATE outcomes SET outcome = NOT outcome")
    sql("DELETE FROM gold")
    return logged


def test_heads_are_ranked_on_rows_that_none_trained_on(two, cli, cli_json):
    found = cli_json("select", "bad", "start", "good")
    assert [each["head"] for each in found["candidates"]] == ["good", "start", "bad"]
    assert (found["head"], found["ranked_on"], found["promoted"]) == ("good", 400, False)
    assert [each["verdict"] for each in found["candidates"]] == [None, "worse", "worse"]
    assert "400 rows that none of them trained on" in cli("select", "bad", "good").stdout


def test_rows_that_trained_either_head_by_gradient_rank_neither(logged, cli, cli_json):
    for name, n in (("first", 200), ("second", 250)):
        logged.train(learner="caps-brier", n=n, name=name)
    assert cli_json("select", "first", "start", "second")["ranked_on"] == 400 - 225
    assert "175 rows that none of them trained on" in cli("select", "first", "second").stdout


def test_a_worse_head_is_refused_unless_forced(two, cli, cli_json, sql):
    assert cli_json("select", "good", "--promote", "--require", "better")["promoted"]
    refusal = cli("select", "bad", "--promote", "--json", code=3)
    found = json.loads(refusal.stdout)
    assert (found["verdict"], found["against"], found["promoted"]) == ("worse", "good", False)
    assert found["accuracy_gain"]["high"] < 0
    assert "--force" in refusal.stderr
    assert [run.name for run in two.list_runs() if run.live] == ["good"]
    assert cli_json("select", "bad", "--promote", "--force", "--reason", "a drill")["promoted"]
    assert sql("SELECT reason FROM promotions WHERE number = 2") == [
        ("a drill (forced, though it is shown to be worse than good)",)
    ]


def test_an_unresolved_head_is_refused_only_where_better_is_required(logged, cli, cli_json):
    logged.train(name="first")
    logged.train(name="twin")
    for _ in range(2):  # Promoting the live head again is no failure.
        assert cli_json("select", "first", "--promote", "--require", "better")["promoted"]
    refusal = cli("select", "twin", "--promote", "--require", "better", code=3)
    assert "isn't shown to be better" in refusal.stderr
    found = cli_json("select", "twin", "--promote")
    assert (found["verdict"], found["promoted"], found["gain"]["value"]) == ("unresolved", True, 0)


def test_with_no_shared_unseen_row_nothing_is_shown_either_way(logged, sql, cli, cli_json):
    logged.train(learner="caps-brier", name="first")
    logged.select(promote=True)
    logged.train(learner="caps-brier", name="second", n=200)
    sql("DELETE FROM outcomes WHERE id IN (SELECT id FROM interactions WHERE seq > 360)")
    assert "none of these heads" in cli("select", "first", "second", code=2).stderr
    cli("select", "second", "--promote", "--require", "better", code=3)
    found = cli_json("select", "second", "--promote")
    assert (found["verdict"], found["gain"], found["against"]) == ("unresolved", None, "first")


def test_the_untrained_head_may_win_but_is_not_promoted(two, cli):
    assert "no run beats" in cli("select", "bad", "start", "--promote", code=3).stderr


def test_a_candidate_cant_set_the_rates_that_it_is_judged_by(logged):
    logged.train(name="live-head")
    logged.select(promote=True)
    logged.train(n=120, flip_rate=0.3)
    assert logged.select(promote=True, force=True).false_right == 0


@pytest.mark.parametrize(("learner", "unseen"), [("auto", 400), ("caps-brier", 40)])
def test_an_imported_head_keeps_its_rows_or_is_flagged(logged, cautions, learner, unseen):
    logged.export_head(logged.train(learner=learner).run, "out")
    assert logged.evaluate(logged.import_head("out", name="copy").head, off_policy=True).n == unseen
    assert "flatter" not in cautions()
    logged.remove_runs([run.name for run in logged.list_runs()])
    logged.import_head("out")
    logged.select(promote=True)
    assert "was imported after 400 of these rows" in cautions()


def test_a_head_that_met_the_states_as_labels_is_flagged(logged, tickets, cautions):
    logged.train(labels=tickets)
    logged.select(promote=True)
    assert "this comparison will flatter it" in cautions()


def test_rows_are_paired_when_records_are_answered_in_parts(
    add_log, labelled, empty, tiny_default, sql
):
    def rows(question, order):
        for i in order:
            text, label = labelled[i]
            yield text, "cards", label == "cards", {"id": f"r{i}", "question": question}

    add_log("real", [*rows("first", range(120)), *rows("second", reversed(range(120)))])
    empty.train(name="old", settings={"train.steps": 1})
    empty.select(promote=True, force=True)
    sql("DELETE FROM run_rows WHERE seq > 120")
    for seed in (0, 1):
        empty.train(name=f"new-{seed}", folds=2, seed=seed)
    several = empty.select(["new-0", "new-1"])
    alone = empty.select(several.head, promote=True, force=True)
    assert vars(several.gain) == pytest.approx(vars(alone.gain), abs=1e-5)
