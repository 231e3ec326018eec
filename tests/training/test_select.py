import json
import shutil
from pathlib import Path

import pytest

from decisiontool import Workspace
from decisiontool_store.connection import transaction

ONE_STEP = {"train.steps": 1}


@pytest.fixture(scope="module")
def good_and_bad_template(tmp_path_factory, simulated_template):
    path = shutil.copytree(simulated_template, tmp_path_factory.mktemp("select") / "workspace")
    for name, n in (("good", 200), ("bad", 250)):
        Workspace(path).train(n=n, name=name)
        with transaction(path, write=True) as db:
            db.execute("UPDATE outcomes SET outcome = NOT outcome")
            db.execute("DELETE FROM gold")
    return path


@pytest.fixture
def good_and_bad(workspace, good_and_bad_template):
    """A workspace with no labels and two runs. The run `bad` learned from reversed outcomes."""
    shutil.copytree(good_and_bad_template, workspace.path)
    return workspace


def test_heads_are_ranked_on_rows_that_none_trained_on(good_and_bad, cli, cli_json):
    result = cli_json("select", "bad", "start", "good")
    assert [candidate["head"] for candidate in result["candidates"]] == ["good", "start", "bad"]
    assert (result["head"], result["ranked_on"], result["promoted"]) == ("good", 400, False)
    assert [candidate["verdict"] for candidate in result["candidates"]] == [None, "worse", "worse"]
    assert "400 rows that none of them trained on" in cli("select", "bad", "good").stdout


def test_rows_that_trained_either_head_by_gradient_rank_neither(simulated_workspace, cli, cli_json):
    for name, n in (("first", 200), ("second", 250)):
        simulated_workspace.train(learner="caps-brier", n=n, name=name, settings=ONE_STEP)
    assert cli_json("select", "first", "start", "second")["ranked_on"] == 400 - 225
    assert "175 rows that none of them trained on" in cli("select", "first", "second").stdout


def test_a_worse_head_is_refused_unless_forced(good_and_bad, cli, cli_json, sql):
    assert cli_json("select", "good", "--promote", "--require", "better")["promoted"]
    refusal = cli("select", "bad", "--promote", "--json", code=3)
    result = json.loads(refusal.stdout)
    assert (result["verdict"], result["against"], result["promoted"]) == ("worse", "good", False)
    assert result["accuracy_gain"]["high"] < 0
    assert "--force" in refusal.stderr
    assert [run.name for run in good_and_bad.list_runs() if run.live] == ["good"]
    assert cli_json("select", "bad", "--promote", "--force", "--reason", "a drill")["promoted"]
    assert sql("SELECT reason FROM promotions WHERE number = 2") == [
        ("a drill (forced, though it is shown to be worse than good)",)
    ]


def test_an_unresolved_head_is_refused_unless_forced(simulated_workspace, cli, cli_json):
    simulated_workspace.train(name="first", n=100, folds=2)
    simulated_workspace.train(name="twin", n=100, folds=2)
    for _ in range(2):  # Promoting the live head again is no failure.
        assert cli_json("select", "first", "--promote", "--require", "better")["promoted"]
    refusal = cli("select", "twin", "--promote", code=3)
    assert "isn't shown to be better" in refusal.stderr
    result = cli_json("select", "twin", "--promote", "--force")
    assert (result["verdict"], result["promoted"], result["gain"]["value"]) == (
        "unresolved",
        True,
        0,
    )


def test_with_no_shared_unseen_row_nothing_is_shown_either_way(
    simulated_workspace, sql, cli, cli_json
):
    simulated_workspace.train(learner="caps-brier", name="first", settings=ONE_STEP)
    simulated_workspace.select(promote=True, force=True)
    simulated_workspace.train(learner="caps-brier", name="second", n=200, settings=ONE_STEP)
    sql("DELETE FROM interactions WHERE seq > 360")
    assert "none of these heads" in cli("select", "first", "second", code=2).stderr
    cli("select", "second", "--promote", code=3)
    result = cli_json("select", "second", "--promote", "--force")
    assert (result["verdict"], result["gain"], result["against"]) == ("unresolved", None, "first")


def test_the_untrained_head_may_win_but_is_not_promoted(good_and_bad, cli):
    assert "no run beats" in cli("select", "bad", "start", "--promote", code=3).stderr


def test_a_candidate_cant_set_the_rates_that_it_is_judged_by(simulated_workspace):
    simulated_workspace.train(name="live-head", n=120, folds=2)
    simulated_workspace.select(promote=True)
    simulated_workspace.train(n=120, folds=2, flip_rate=0.3)
    assert simulated_workspace.select(promote=True, force=True).false_right == 0


@pytest.mark.parametrize(("learner", "unseen"), [("auto", 400), ("caps-brier", 40)])
def test_an_imported_head_is_judged_only_on_rows_that_it_cant_have_seen(
    simulated_workspace, cli, labelled_texts, learner, unseen
):
    workspace = simulated_workspace
    workspace.export_head(workspace.train(learner=learner).run, "out")
    copy = workspace.import_head("out", name="copy").head
    assert workspace.evaluate(copy, off_policy=True).n == unseen
    workspace.remove_runs([run.name for run in workspace.list_runs()])
    workspace.import_head("out", name="foreign")
    refusal = cli("select", "--promote", code=3).stderr
    assert "400 rows from before foreign was imported" in refusal
    for command in (["eval", "--off-policy"], ["policy", "fit", "--max-risk", 0.5], ["correct"]):
        assert "--independent" in cli(*command, code=2).stderr
    cli("runs", "import", "out", "--name", "stated", "--independent")
    assert workspace.evaluate("stated", off_policy=True).n == 400
    rows = [{"state": text, "action": label, "outcome": True} for text, label in labelled_texts]
    dated = [row | {"time": "2020-01-01"} for row in rows[:30]]
    later = Workspace("later")  # Here the head comes first, so only dates show which rows are old.
    later.import_head("out")
    later.import_log([*dated, *(row | {"time": None} for row in rows[30:50])])
    assert later.evaluate(off_policy=True).n == 20


def test_rows_that_trained_a_head_as_labels_judge_no_head(simulated_workspace, sql, tiny_profile):
    query = "SELECT content, answer FROM gold JOIN states USING (state_id) WHERE split = 'logged'"
    rows = [{"text": json.loads(state).upper(), "label": label} for state, label in sql(query)]
    Path("labels.jsonl").write_text("\n".join(map(json.dumps, rows[:100])))
    run = simulated_workspace.train(labels="labels.jsonl", profile=tiny_profile, settings=ONE_STEP)
    assert run.n == 90
    estimate = simulated_workspace.evaluate(off_policy=True)
    assert (estimate.n, estimate.also_tuned) == (400 - 90, 10)
    assert simulated_workspace.select([run.run, "start"]).ranked_on == 400 - 90
    assert simulated_workspace.correct().n == 400 - 90


def test_a_promotion_is_suggested_only_if_it_passes(good_and_bad, cli):
    assert "Next: decisiontool select good --promote" in cli("select", "good", "bad").stderr
    cli("select", "good", "--promote")
    assert "--promote" not in cli("select", "bad").stderr
    assert "--promote" not in cli("select", "bad", "start").stderr


def test_rows_are_paired_when_records_are_answered_in_parts(
    add_log, labelled_texts, workspace, tiny_default_profile, sql
):
    def rows(question, order):
        for i in order:
            text, label = labelled_texts[i]
            yield text, "cards", label == "cards", {"id": f"r{i}", "question": question}

    add_log("real", [*rows("first", range(120)), *rows("second", reversed(range(120)))])
    workspace.train(name="old", settings=ONE_STEP)
    workspace.select(promote=True, force=True)
    sql("DELETE FROM run_rows WHERE seq > 120")
    for seed in (0, 1):
        workspace.train(name=f"new-{seed}", folds=2, seed=seed)
    several = workspace.select(["new-0", "new-1"])
    alone = workspace.select(several.head, promote=True, force=True)
    assert vars(several.gain) == pytest.approx(vars(alone.gain), abs=1e-5)
