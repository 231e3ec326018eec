import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from decisiontool import InputError
from decisiontool.events import ignore_event
from decisiontool_runtime.arrays import log_softmax


@pytest.fixture
def file(tickets, tiny_default_profile):
    return shutil.copy(tickets / "train.csv", "labels.csv")


def test_a_labelled_file_gives_a_head_that_the_next_commands_find(cli, cli_json, file, tickets):
    run = cli_json("train", "--labels", file)
    assert (run["run"], run["n"], run["held_out"]) == ("full-sft-labels-s0", 450, 50)
    seen = cli("eval")
    assert "labels:validation: 50 answers" in seen.stdout
    assert "50 rows also served to tune" in seen.stdout
    fresh = cli("eval", "--data", tickets / "test.csv")
    assert "served to tune" not in fresh.stdout
    assert cli_json("eval", "--data", tickets)["metrics"]["accuracy"]["value"] > 0.95
    cli("select", "--promote")
    assert cli_json("decide", "stolen scam", "--options", "cards,fraud")["model"] == run["run"]


def test_the_checkpoint_has_the_lowest_validation_nll(workspace, tickets, tiny_default_profile):
    run = workspace.train(labels=tickets)
    assert workspace.evaluate(split="validation").metrics["nll"].value == pytest.approx(
        -run.criterion
    )
    assert run.criterion == max(point.criterion for point in workspace.select().checkpoints)
    assert workspace.evaluate().split == "tickets:test"


def test_a_general_head_logs_and_is_adapted_at_the_rates_of_train(
    workspace, tickets, tiny_default_profile, sql, warning_codes
):
    general = workspace.train(labels=tickets, n=40, name="general", settings={"train.steps": 7})
    simulation = workspace.simulate(tickets, n=200, head="general")
    assert simulation.current
    assert general.steps == 7
    assert sql("SELECT DISTINCT run_id FROM interactions") == [(general.run_id,)]
    stacked = workspace.train(from_head="general", folds=2)
    assert (stacked.learner, stacked.stacked) == ("auto", True)
    assert stacked.log == "tickets"
    adapted = workspace.train(from_head="general", learner="caps-brier")
    assert (adapted.learner, adapted.steps, adapted.log) == ("caps-brier", 40, "tickets")
    result = workspace.evaluate(data=tickets / "train.csv")
    assert 180 <= result.filtered["trained the head"] == 500 - result.n <= 220
    assert "leaked_rows" not in warning_codes()


def test_the_labels_table_is_for_a_new_head_and_flags_beat_it(workspace, tickets, tiny_profile):
    Path("mine.toml").write_text(f'extends = "{tiny_profile}"\n[labels]\nsteps = 3')
    options = {"labels": tickets, "profile": "mine.toml"}
    assert workspace.train(**options).steps == 3
    assert workspace.train(**options, settings={"train.steps": 5}).steps == 5
    assert workspace.train(**options, from_head="latest").steps == 57


def test_a_learners_settings_are_not_inherited_by_another_learner(simulated_workspace):
    settings = {"learner.clip": 2.0, "train.steps": 1}
    simulated_workspace.train(learner="ips-caps-log", settings=settings)
    assert simulated_workspace.train(from_head="latest", learner="caps-log").learner == "caps-log"


def test_seeds_of_one_data_set_are_one_recipe(workspace, tickets, tiny_default_profile):
    for seed in range(2):
        workspace.evaluate(workspace.train(labels=tickets, seed=seed, n=50).run)
    assert [(row.recipe, row.seeds) for row in workspace.report().recipes] == [("full-sft", [0, 1])]


def test_a_bandit_learner_becomes_an_arm_and_the_control_has_no_kl(
    workspace, tickets, tiny_default_profile
):
    start = workspace.train(labels=tickets, settings={"train.steps": 1}).run

    def train_arm(learner, **arm):
        settings = {f"arm.{key}": value for key, value in arm.items()}
        run = workspace.train(labels=tickets, from_head=start, learner=learner, settings=settings)
        return run, workspace.select().checkpoints[-1].diagnostics

    (arm, loose), (_, held) = train_arm("reinforce-outcome"), train_arm("reinforce-outcome", kl=5.0)
    assert arm.criterion > arm.start_criterion
    assert loose["kl"] > 2 * held["kl"] > 0
    assert arm.counts == {"clipped": 0, "weights": 4 * 30 * 57}
    assert train_arm("full-sft")[1] == {}


def test_a_head_trained_on_labels_gets_its_temperature_from_them(
    workspace, tickets, tiny_default_profile, sql
):
    workspace.train(labels=tickets, settings={"train.steps": 1, "train.learning_rate": 1e-9})
    workspace.evaluate(split="validation")
    rows = sql(
        "SELECT logits, list_position(option_ids, gold) - 1 FROM results "
        "JOIN questions USING (question_id)"
    )
    logits, gold = map(np.array, zip(*rows, strict=True))
    grid = np.geomspace(0.05, 20, 3000)
    best = grid[np.argmax([log_softmax(logits / t)[np.arange(50), gold].sum() for t in grid])]
    assert workspace.correct().temperature == pytest.approx(best, rel=0.01)
    assert workspace.evaluate().split == "tickets:test"
    assert workspace.correct(labels=tickets / "test.csv").n == 120


def test_an_interrupted_training_on_labels_resumes_unless_they_changed(workspace, file):
    whole = workspace.train(labels=file)

    def interrupt(event):
        if getattr(event, "task", "") == "Training" and event.done == 25:
            raise KeyboardInterrupt

    workspace.on_event = interrupt
    with pytest.raises(KeyboardInterrupt):
        workspace.train(labels=file)
    workspace.on_event, text = ignore_event, Path(file).read_text()
    Path(file).write_text(text + "a new text,cards\n")
    with pytest.raises(InputError, match="have changed"):
        workspace.train(resume=True)
    Path(file).write_text(text)
    assert workspace.train(resume=True).weights_sha256 == whole.weights_sha256


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        ([("a", "x"), ("b", "x")], (), "only the label 'x'"),
        ([("a", "x"), ("b", "y")], (), "too few rows"),
        (None, ("--learner", "ips-caps-log"), "which labels don't have"),
        (None, ("--map", "label=team"), "team"),
        (None, ("--epochs", "-1"), "labels.epochs is -1"),
    ],
)
def test_bad_labels_are_refused_and_leave_nothing(cli, file, workspace, rows, flags, words):
    if rows:
        with Path(file).open("w", newline="") as stream:
            csv.writer(stream).writerows([("text", "label"), *rows])
    assert words in cli("train", "--labels", file, *flags, code=2).stderr
    assert not workspace.list_logs()


def test_labels_that_are_gone_are_named(cli, file):
    cli("train", "--labels", file, "--steps", 1)
    Path(file).unlink()
    assert "labels.csv, which is gone" in cli("eval", code=2).stderr


def test_removing_a_run_forgets_its_labelled_states(workspace, file, sql):
    runs = [
        workspace.train(labels=file, seed=seed, settings={"train.steps": 1}) for seed in range(2)
    ]
    # Each of the 500 is noted as it is, and without its case and punctuation.
    for run, left in zip(runs, (1000, 0), strict=True):
        workspace.remove_runs(run.run)
        assert sql("SELECT count(*) FROM labelled_states") == [(left,)]


@pytest.mark.parametrize("logged", [[], ["cards", "loans"]])
def test_decide_offers_a_data_sets_labels_if_the_log_has_no_options(
    workspace, tickets, tiny_profile, logged
):
    if logged:
        workspace.import_log(
            [{"state": "pin", "action": action, "outcome": 1} for action in logged]
        )
    workspace.train(labels=tickets, profile=tiny_profile, settings={"train.steps": 1})
    reply = workspace.decide("pin", head="latest", logged=False)
    expected = logged or ["billing", "cards", "fraud", "travel"]
    assert sorted(reply["answers"]["answer"]["probabilities"]) == expected
