import json
import re
import shlex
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
    logged, events, learner, step, settings, steps_left
):
    whole = logged.train(learner=learner, seed=4, settings=settings)
    curve = logged.select()
    interrupt_at(logged, step, learner=learner, seed=4, settings=settings, name="mine")
    assert [run.name for run in logged.list_runs()] == [whole.run]
    logged.log = "tickets"
    logged.log_outcome("early", True)
    logged.import_log([{"id": "early", "state": "my pin", "action": "cards"}])
    logged.export_log("log.jsonl")
    first = json.loads(Path("log.jsonl").read_text().splitlines()[0])
    logged.log_outcome(first["id"], not first["outcome"])
    events.clear()

    resumed = logged.train(resume=True)
    assert (resumed.run, resumed.weights_sha256) == ("mine", whole.weights_sha256)
    assert (logged.select().checkpoints, logged.select().gain) == (curve.checkpoints, curve.gain)
    taken = [e.done for e in events if isinstance(e, Progress) and e.task == "Training"]
    assert taken == list(steps_left)
    assert all(path.is_dir() for path in (logged.path / "runs" / resumed.run_id).iterdir())
    with pytest.raises(InputError, match="no interrupted training"):
        logged.train(resume=True)


def test_resume_picks_the_training_that_the_flags_describe(logged, cli, cli_json):
    for seed in (1, 2):
        interrupt_at(logged, 3, seed=seed)
    assert "those settings" in cli("train", "--resume", "--seed", 3, code=2).stderr
    assert [cli_json("train", "--resume", *flags)["seed"] for flags in (["--seed", 1], [])] == [
        1,
        2,
    ]


def test_ctrl_c_exits_with_130(logged, cli, monkeypatch):
    def interrupt(self, event):
        if isinstance(event, Progress):
            raise KeyboardInterrupt

    monkeypatch.setattr("decisiontool.cli.console.Listener.__call__", interrupt)
    cli("train", code=130)
    assert logged.list_runs() == []


def test_pruning_keeps_selected_weights_and_what_can_be_resumed(logged, tickets, tiny_profile):
    logged.simulate(tickets, n=300, flip=0.25, profile=tiny_profile)
    run = logged.train(learner="caps-brier", settings={"train.steps": 205})
    before = logged.evaluate().metrics
    interrupt_at(logged, 3)
    pruned = logged.prune()
    assert (pruned.checkpoints, pruned.interrupted, pruned.bytes > 0) == (1, 0, True)
    assert logged.evaluate().metrics == before
    assert logged.prune(interrupted=True).interrupted == 1
    assert [path.name for path in (logged.path / "runs").iterdir()] == [run.run_id]


@pytest.mark.parametrize(("learner", "midway", "steps"), [("auto", 3, 1), ("caps-brier", 15, 45)])
def test_pruning_leaves_a_running_training_alone(logged, learner, midway, steps):
    pruned = []

    def prune_midway(event):
        if isinstance(event, Progress) and event.task == "Training" and event.done == midway:
            pruned.append(logged.prune(interrupted=True).interrupted)

    assert Workspace(logged.path, on_event=prune_midway).train(learner=learner).steps == steps
    assert pruned == [0]


def test_a_run_is_removed_only_when_nothing_depends_on_it(logged, cli, sql):
    logged.train(name="base")
    logged.evaluate()
    logged.correct(name="fixed")
    logged.select(promote=True)
    assert "is the live head" in cli("runs", "remove", "fixed", "--yes", code=2).stderr
    logged.rollback()
    assert "fixed came from base" in cli("runs", "remove", "base", "--yes", code=2).stderr
    assert "Add --yes" in cli("runs", "remove", "base", "fixed", code=2).stderr
    cli("runs", "remove", "base", "fixed", "--yes")
    assert list((logged.path / "runs").iterdir()) == []
    for table in ("runs", "run_rows", "checkpoints", "evaluations", "results"):
        assert sql(f"SELECT count(*) FROM {table}") == [(0,)]
    assert logged.log_stats().interactions == 400


def test_removing_a_log_takes_all_that_is_its_own_and_nothing_else(logged, cli, sql, exported):
    logged.train()
    logged.evaluate()
    logged.decide("my pin", id="x")
    Workspace(logged.path, log="other").import_log([{"state": "my pin", "action": "a"}])
    cli("log", "remove", "tickets", "--yes")
    assert [row["state"] for row in exported()] == ["my pin"]
    sizes = {name: sql(f"SELECT count(*) FROM {name}")[0][0] for (name,) in sql("SHOW TABLES")}
    del sizes["workspace"], sizes["migrations"]
    kept = ("interactions", "logs", "options", "questions", "states")
    assert {name: size for name, size in sizes.items() if size} == dict.fromkeys(kept, 1)
    assert list((logged.path / "runs").iterdir()) == []


def test_a_bare_name_never_removes_another_logs_run(logged):
    logged.train(name="mine", settings={"train.steps": 1})
    other = Workspace(logged.path, log="other")
    other.import_log([{"state": "hi", "action": "a"}])
    with pytest.raises(InputError, match="LOG/mine"):
        other.remove_runs("mine")
    assert other.remove_runs("tickets/mine").runs == ["mine"]


def test_numbers_that_a_removed_log_used_are_not_given_out_again(logged, sql):
    logged.remove_log("tickets")
    logged.import_log([{"state": "hi", "action": "a", "outcome": True}])
    assert sql("SELECT seq, arrival FROM interactions, outcomes") == [(401, 401)]


def test_a_backup_is_a_whole_workspace_with_the_newest_decisions(logged, cli, cli_json):
    logged.train()
    before = logged.evaluate().metrics
    logged.decide("my pin")
    cli("backup", "copy")
    assert "already exists" in cli("backup", "copy", code=2).stderr
    logged.remove_log("tickets")
    assert Workspace("copy").log_stats().interactions == 401
    assert Workspace("copy").evaluate().metrics == before


@pytest.mark.parametrize(
    ("learner", "settings", "adapters"),
    [
        ("auto", {}, []),
        ("auto", LORA, [f"inner/inner/inner/member-{fold}/adapter" for fold in range(5)]),
        ("caps-brier", {}, []),
        ("caps-brier", LORA, ["inner/adapter"]),
    ],
)
def test_an_exported_head_answers_the_same_in_another_workspace(
    logged, cli, learner, settings, adapters
):
    logged.log = "tickets"
    logged.import_log([{"state": "secret text", "action": "cards"}], options={"cards": "pin chip"})
    logged.train(learner=learner, settings=settings | {"train.steps": 10})
    logged.correct()
    logged.evaluate()
    cli("runs", "export", "latest", "out")
    assert "120 answers: accuracy" in Path("out/README.md").read_text()
    found = sorted(path.parent for path in Path("out").rglob("adapter_config.json"))
    assert found == [Path("out", each) for each in adapters]
    assert not any(b"secret" in path.read_bytes() for path in Path("out").rglob("*.*"))

    other = Workspace("other")
    other.import_head("out")
    assert other.select(promote=True).verdict == "unresolved"
    here, there = logged.decide("my pin", head="latest"), other.decide("my pin")
    assert there["model"] == here["model"]
    expected = pytest.approx(here["answers"]["answer"]["probabilities"], abs=1e-5)
    assert there["answers"]["answer"]["probabilities"] == expected


def test_an_export_that_was_altered_is_refused(logged):
    logged.train(settings={"train.steps": 1})
    logged.export_head("latest", "out")
    Path("out/options.json").write_text("[]")
    with pytest.raises(InputError, match="aren't those that were exported"):
        logged.import_head("out")
    assert len(logged.list_runs()) == len(list((logged.path / "runs").iterdir())) == 1


def test_the_helpdesk_guide_works_as_printed(tiny_default, cli, empty, labelled, tickets):
    guide = (Path(__file__).parents[2] / "docs/helpdesk.md").read_text()
    header = re.search(r"```csv\n(.*)\n", guide)[1]
    teams = ["Billing", "Cards", "Fraud", "Travel"]
    lines = [
        f"{i},2026-03-01 09:00,help,{text},{'Open' if i % 10 == 0 else 'Solved'},{teams[i % 4]},"
        + (teams[i % 4] if i % 10 == 0 else label.title())
        for i, (text, label) in enumerate(labelled)
    ]
    Path("tickets.csv").write_text("\n".join([header, *lines]))
    Path("teams.csv").write_text(re.findall(r"```csv\n(.*?)```", guide, re.S)[1])
    blocks = "".join(re.findall(r"```console\n(.*?)```", guide, re.S)).replace("\\\n", "")
    for line in blocks.splitlines():
        words = shlex.split(line)
        piped = words[1] if words[0] == "echo" else None
        cli(*words[words.index("decisiontool") + 1 :], stdin=piped)
    stats = empty.log_stats()
    assert (stats.pending, stats.corrections, stats.orphan_outcomes) == (51, 451, 0)
    assert empty.evaluate("live", data=tickets).metrics["accuracy"].value > 0.85
