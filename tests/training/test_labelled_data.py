import csv
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from decisiontool import InputError
from decisiontool.data import posing, sources
from decisiontool.events import ignore
from decisiontool.stats.scores import log_softmax


@pytest.fixture
def file(tickets, tiny_default):
    return shutil.copy(tickets / "train.csv", "labels.csv")


def test_a_labelled_file_gives_a_head_that_the_next_commands_find(cli, cli_json, file, tickets):
    run = cli_json("train", "--labels", file)
    assert (run["run"], run["n"], run["held_out"]) == ("full-sft-labels-s0", 450, 50)
    own = cli("eval")
    assert "labels:validation: 50 answers" in own.stdout
    assert "was made with 50 of these states" in own.stderr
    fresh = cli("eval", "--data", tickets / "test.csv")
    assert "was made with" not in fresh.stderr
    assert cli_json("eval", "--data", tickets)["metrics"]["accuracy"]["value"] > 0.95
    cli("select", "--promote")
    assert cli_json("decide", "stolen scam", "--options", "cards,fraud")["model"] == run["run"]


def test_the_checkpoint_has_the_lowest_validation_nll(empty, tickets, tiny_default):
    run = empty.train(labels=tickets)
    assert empty.evaluate(split="validation").metrics["nll"].value == pytest.approx(-run.criterion)
    assert run.criterion == max(point.criterion for point in empty.select().checkpoints)
    assert empty.evaluate().split == "tickets:test"


def test_a_general_head_logs_and_is_adapted_at_the_rates_of_train(
    empty, tickets, tiny_default, sql, cautions
):
    general = empty.train(labels=tickets, n=40, name="general", settings={"train.steps": 7})
    made = empty.simulate(tickets, n=200, head="general")
    assert (made.current, general.steps) == (True, 7)
    assert sql("SELECT DISTINCT run_id FROM interactions") == [(general.run_id,)]
    stacked = empty.train(from_head="general")
    assert (stacked.learner, stacked.stacked, stacked.log) == ("auto", True, "tickets")
    adapted = empty.train(from_head="general", learner="caps-brier")
    assert (adapted.learner, adapted.steps, adapted.log) == ("caps-brier", 40, "tickets")
    empty.evaluate(data=tickets / "train.csv")
    assert "was made with" in cautions()


def test_the_labels_table_is_for_a_new_head_and_flags_beat_it(empty, tickets, tiny_profile):
    Path("mine.toml").write_text(f'extends = "{tiny_profile}"\n[labels]\nsteps = 3')
    given = {"labels": tickets, "profile": "mine.toml"}
    assert empty.train(**given).steps == 3
    assert empty.train(**given, settings={"train.steps": 5}).steps == 5
    assert empty.train(**given, from_head="latest").steps == 57


def test_a_learners_settings_stay_behind_when_another_goes_on_from_its_run(logged):
    logged.train(learner="ips-caps-log", settings={"learner.clip": 2.0})
    assert logged.train(from_head="latest", learner="caps-log").learner == "caps-log"


def test_seeds_of_one_data_set_are_one_recipe(empty, tickets, tiny_default):
    for seed in range(2):
        empty.evaluate(empty.train(labels=tickets, seed=seed, n=50).run)
    assert [(row.recipe, row.seeds) for row in empty.report().recipes] == [("full-sft", [0, 1])]


def test_a_bandit_learner_becomes_an_arm_and_the_control_has_no_kl(empty, tickets, tiny_default):
    start = empty.train(labels=tickets, settings={"train.steps": 1}).run

    def go_on(learner, **arm):
        settings = {f"arm.{key}": value for key, value in arm.items()}
        run = empty.train(labels=tickets, from_head=start, learner=learner, settings=settings)
        return run, empty.select().checkpoints[-1].diagnostics

    (arm, loose), (_, held) = go_on("reinforce-outcome"), go_on("reinforce-outcome", kl=5.0)
    assert arm.criterion > arm.start_criterion
    assert loose["kl"] > 2 * held["kl"] > 0
    assert arm.counts == {"clipped": 0, "weights": 4 * 30 * 57}
    assert go_on("full-sft")[1] == {}


def test_a_head_trained_on_labels_gets_its_temperature_from_them(empty, tickets, tiny_default, sql):
    empty.train(labels=tickets, settings={"train.steps": 1, "train.learning_rate": 1e-9})
    empty.evaluate(split="validation")
    rows = sql(
        "SELECT logits, list_position(option_ids, gold) - 1 FROM results "
        "JOIN questions USING (question_id)"
    )
    logits, gold = map(np.array, zip(*rows, strict=True))
    grid = np.geomspace(0.05, 20, 3000)
    best = grid[np.argmax([log_softmax(logits / t)[np.arange(50), gold].sum() for t in grid])]
    assert empty.correct().temperature == pytest.approx(best, rel=0.01)
    assert empty.evaluate().split == "tickets:test"
    assert empty.correct(labels=tickets / "test.csv").n == 120


def test_an_interrupted_training_on_labels_resumes_unless_they_changed(empty, file):
    whole = empty.train(labels=file)

    def interrupt(event):
        if getattr(event, "task", "") == "Training" and event.done == 25:
            raise KeyboardInterrupt

    empty.on_event = interrupt
    with pytest.raises(KeyboardInterrupt):
        empty.train(labels=file)
    empty.on_event, text = ignore, Path(file).read_text()
    Path(file).write_text(text + "a new text,cards\n")
    with pytest.raises(InputError, match="have changed"):
        empty.train(resume=True)
    Path(file).write_text(text)
    assert empty.train(resume=True).weights_sha256 == whole.weights_sha256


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
def test_bad_labels_are_refused_and_leave_nothing(cli, file, empty, rows, flags, words):
    if rows:
        with Path(file).open("w", newline="") as stream:
            csv.writer(stream).writerows([("text", "label"), *rows])
    assert words in cli("train", "--labels", file, *flags, code=2).stderr
    assert not empty.list_logs()


def test_labels_that_are_gone_are_named(cli, file):
    cli("train", "--labels", file, "--steps", 1)
    Path(file).unlink()
    assert "labels.csv, which is gone" in cli("eval", code=2).stderr


def test_removing_a_run_forgets_its_labelled_states(empty, file, sql):
    runs = [empty.train(labels=file, seed=seed, settings={"train.steps": 1}) for seed in range(2)]
    # Each of the 500 is noted as it is, and without its case and punctuation.
    for run, left in zip(runs, (1000, 0), strict=True):
        empty.remove_runs(run.run)
        assert sql("SELECT count(*) FROM labelled_states") == [(left,)]


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Invented stand-ins for the six data sets, in the shapes that their Hub copies have."""
    labels = {
        "clinc150": [f"intent_{i}" for i in range(150)] + ["oos"],
        "sst5": list("01234") * 120,
        "yelp": ["1 star", "2 star", "3 stars", "4 stars", "5 stars"] * 10,
        "ag_news": ["World", "Sports"] * 30,
        "emotion": ["joy", "fear", "anger"] * 20,
        "banking77": [f"queue_{i}" for i in range(77)],
    }
    for name, each in labels.items():
        (tmp_path / name).mkdir()
        for split in ("train", "validation", "test"):
            many = each * (10 if (name, split) == ("clinc150", "train") else 1)
            rows = [(f"{name} {split} {i} is {label}", label) for i, label in enumerate(many)]
            with (tmp_path / name / f"{split}.csv").open("w", newline="") as stream:
                header = ("text", "intent" if name == "clinc150" else "label")
                csv.writer(stream).writerows([header, *rows])
    monkeypatch.setenv("DECISIONTOOL_DATA", str(tmp_path))


def truth(example):
    return example.state.split()[-1]


def test_the_general_data_set_is_made_as_described(copies):
    splits = sources.load("general", ignore).splits
    unseen = {"unseen_intents", "ag_news", "yelp", "emotion", "banking77"}
    assert set(splits) == {"train", "validation", "test", "sst5", *unseen}
    intents = [e for e in splits["train"] if e.question == "intent"]
    held = {truth(e) for e in splits["unseen_intents"]}
    assert (len(held), len({truth(e) for e in intents})) == (20, 130)
    assert not held & {option for e in intents for option in e.options}
    assert {len(set(e.options)) for e in intents} == set(range(3, 11))
    assert all("other" in e.options for e in intents)
    assert all(e.label == (truth(e) if truth(e) in e.options else "other") for e in intents)
    assert np.mean([e.label != "other" for e in intents]) == pytest.approx(0.8, abs=0.04)

    checks = [e for e in splits["train"] if e.kind == "noul" and "intent" in e.state]
    negated = ["other than" in e.instructions for e in checks]
    assert np.mean(negated) == pytest.approx(0.5, abs=0.05)
    for e, flipped in zip(checks, negated, strict=True):
        about_it = e.instructions.endswith(f" {truth(e).replace('_', ' ')}?")
        assert e.label == str(about_it != flipped).lower()

    levels = [e for e in splits["train"] if e.kind == "score"]
    assert np.mean([len(e.options) == 3 for e in levels]) == pytest.approx(0.3, abs=0.05)
    for e in levels:
        side = ["negative", "negative", "neutral", "positive", "positive"][int(truth(e))]
        assert e.descriptions[int(e.label)].endswith(side)
    assert Counter(e.label for e in splits["yelp"]) == dict.fromkeys("01234", 10)
    assert {len(e.options) for e in splits["banking77"]} == {2, 10}


@pytest.mark.parametrize("head", ["encoder", "letter"])
def test_either_head_learns_the_general_data_set(copies, empty, tiny_profile, letter_profile, head):
    profile = letter_profile if head == "letter" else tiny_profile
    settings = {"train.steps": 2, "train.validation_records": 20}
    run = empty.train(labels="general", profile=profile, n=64, settings=settings)
    assert (run.n, run.criterion != run.start_criterion) == (64, True)
    assert empty.evaluate(split="unseen_intents", sample=30).n == 60
    assert list(empty.diagnose(split="sst5", sample=30).by_kind) == ["noul", "score"]


def test_the_real_general_data_set_passes_its_gates(public_data, empty):
    checked = empty.check_data("general", drop_duplicates=True)
    assert (checked.passed, len(checked.leaks)) == (True, 19)


def test_a_records_questions_stay_together_when_it_is_deduplicated_or_sampled(copies):
    data = sources.load("general", ignore)
    parts = posing.partition(data, ignore)
    assert (parts.train, parts.repeats) == (data.splits["train"], 0)
    small, large = (posing.sample(data.splits["test"], size) for size in (10, 20))
    assert (len(small), set(small) < set(large)) == (20, True)


@pytest.mark.parametrize("own", [[], ["cards", "loans"]])
def test_decide_offers_a_data_sets_labels_if_the_log_has_no_options(
    empty, tickets, tiny_profile, own
):
    if own:
        empty.import_log([{"state": "pin", "action": action, "outcome": 1} for action in own])
    empty.train(labels=tickets, profile=tiny_profile, settings={"train.steps": 1})
    reply = empty.decide("pin", head="latest", logged=False)
    expected = own or ["billing", "cards", "fraud", "travel"]
    assert sorted(reply["answers"]["answer"]["probabilities"]) == expected
