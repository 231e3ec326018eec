import json
from pathlib import Path

import pytest

from decisiontool import InputError, Progress, Workspace

LORA = {"head.lora.rank": 2, "head.lora.dropout": 0.1}


def interrupt_at(workspace, step, **given):
    def listener(event):
        if isinstance(event, Progress) and event.task == "Training" and event.done == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Workspace(workspace.path, on_event=listener).train(**given)


@pytest.mark.parametrize(
    ("learner", "step", "settings", "steps_left"),
    [
        ("caps-brier", 3, {}, range(1, 46)),
        ("caps-brier", 27, {}, range(21, 46)),
        ("caps-brier", 45, {}, ()),
        ("caps-brier", 27, LORA, range(21, 46)),
        ("auto", 3, {}, range(1, 7)),  # A stack starts again, with five folds and then all rows.
    ],
)
def test_a_resumed_run_ends_as_if_nothing_had_happened(
    simulated_workspace, events, learner, step, settings, steps_left
):
    whole = simulated_workspace.train(learner=learner, seed=4, settings=settings)
    curve = simulated_workspace.select()
    interrupt_at(simulated_workspace, step, learner=learner, seed=4, settings=settings, name="mine")
    assert [run.name for run in simulated_workspace.list_runs()] == [whole.run]
    simulated_workspace.log = "tickets"
    simulated_workspace.log_outcome("early", True)
    simulated_workspace.import_log([{"id": "early", "state": "my pin", "action": "cards"}])
    simulated_workspace.export_log("log.jsonl")
    first = json.loads(Path("log.jsonl").read_text().splitlines()[0])
    simulated_workspace.log_outcome(first["id"], not first["outcome"])
    events.clear()

    resumed = simulated_workspace.train(resume=True)
    assert (resumed.run, resumed.weights_sha256) == ("mine", whole.weights_sha256)
    assert (simulated_workspace.select().checkpoints, simulated_workspace.select().gain) == (
        curve.checkpoints,
        curve.gain,
    )
    taken = [e.done for e in events if isinstance(e, Progress) and e.task == "Training"]
    assert taken == list(steps_left)
    assert all(
        path.is_dir() for path in (simulated_workspace.path / "runs" / resumed.run_id).iterdir()
    )
    with pytest.raises(InputError, match="no interrupted training"):
        simulated_workspace.train(resume=True)


def test_resume_picks_the_training_that_the_flags_describe(simulated_workspace, cli, cli_json):
    for seed in (1, 2):
        interrupt_at(simulated_workspace, 3, seed=seed)
    assert "those settings" in cli("train", "--resume", "--seed", 3, code=2).stderr
    assert [cli_json("train", "--resume", *flags)["seed"] for flags in (["--seed", 1], [])] == [
        1,
        2,
    ]


def test_ctrl_c_exits_with_130(simulated_workspace, cli, monkeypatch):
    def interrupt(self, event):
        if isinstance(event, Progress):
            raise KeyboardInterrupt

    monkeypatch.setattr("decisiontool.cli.console.EventPrinter.__call__", interrupt)
    cli("train", code=130)
    assert simulated_workspace.list_runs() == []


def test_pruning_keeps_selected_weights_and_what_can_be_resumed(
    simulated_workspace, tickets, tiny_profile
):
    simulated_workspace.simulate(tickets, n=300, flip=0.25, profile=tiny_profile)
    run = simulated_workspace.train(learner="caps-brier", settings={"train.steps": 205})
    before = simulated_workspace.evaluate().metrics
    interrupt_at(simulated_workspace, 3)
    pruned = simulated_workspace.prune()
    assert (pruned.checkpoints, pruned.interrupted, pruned.bytes > 0) == (1, 0, True)
    assert simulated_workspace.evaluate().metrics == before
    assert simulated_workspace.prune(interrupted=True).interrupted == 1
    assert [path.name for path in (simulated_workspace.path / "runs").iterdir()] == [run.run_id]
