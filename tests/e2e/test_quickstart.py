"""The first commands that a new user runs, on tiny models and on the real default model."""

import datasets
import pytest

from decisiontool import ModelError
from decisiontool.events import ignore_event


def test_each_command_suggests_one_that_works(cli, tickets, tiny_profile):
    command = ["log", "simulate", tickets, "--profile", tiny_profile, "--workspace", "there"]
    for expected in ("train", "eval", "report"):
        command = cli(*command).stderr.splitlines()[-1].split()[2:]
        assert command[0] == expected
    result = cli(*command)
    assert "auto-tiny-n500-s0" in result.stdout
    assert "\x1b" not in result.stdout + result.stderr


@pytest.fixture(scope="session")
def minilm_available():
    from decisiontool.learning import backbones

    try:
        backbones.find_backbone("sentence-transformers/all-MiniLM-L6-v2", None, ignore_event)
    except ModelError as error:
        pytest.skip(str(error))


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.usefixtures("minilm_available")
def test_the_demo_falls_back_to_the_bundled_sample(cli, cli_json, monkeypatch):
    def unreachable(*arguments):
        raise ConnectionError("offline")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    result = cli("demo", "--quick")
    assert result.stderr.count("Banking77 didn't load") == 1
    start, positive, best = (
        row["metrics"]["accuracy"]["value"] for row in cli_json("report")["evaluations"]
    )
    assert best > start + 0.1
    sentence = result.stdout.splitlines()[-1]
    assert sentence.startswith("On the model-written sample")
    assert f"{cli_json('log', 'stats')['wrong']} failures" in sentence
    assert f" {100 * abs(best - positive):.1f} points" in sentence


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.usefixtures("minilm_available", "public_data")
def test_the_main_job_on_banking77(cli, cli_json):
    cli("log", "simulate", "banking77", "--n", 5000)
    trained = cli_json("train", "--learner", "caps-brier", "--n", 5000)
    assert (trained["n"], trained["steps"]) == (5000, 1407)
    evaluated = cli_json("eval")
    assert evaluated["n"] == 3080
    assert cli_json("report")["evaluations"][0]["metrics"] == evaluated["metrics"]

    # One seed of the default profile must beat the published figures for a 0.6B model.
    metrics = {name: estimate["value"] for name, estimate in evaluated["metrics"].items()}
    assert metrics["accuracy"] > 0.931
    assert metrics["ece"] < 0.025
    assert metrics["aurc"] < 0.0107

    off_policy = cli_json("eval", "--off-policy")["metrics"]["accuracy"]
    assert off_policy["low"] < metrics["accuracy"] < off_policy["high"]

    cli("log", "simulate", "banking77", "--n", 5000, "--flip", "0.3,0.02")
    corrected = cli_json("correct", "start")
    assert corrected["false_right"] == pytest.approx(0.3, abs=0.03)
    assert corrected["false_wrong"] == pytest.approx(0.02, abs=0.03)
