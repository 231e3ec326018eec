"""Real processes, run together, killed, and starved of disk space."""

import errno
import json
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from decisiontool.learning.wrappers import storage

PROGRAM = [sys.executable, "-m", "decisiontool"]


def start(*arguments, **pipes):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | pipes
    return subprocess.Popen([*PROGRAM, *map(str, arguments)], text=True, **pipes)


def interactions(name, ids):
    lines = (f"{i},help {i},cards,{i % 2}" for i in ids)
    Path(name).write_text("\n".join(["id,state,action,outcome", *lines]))
    return name


def requests(name, count):
    lines = (json.dumps({"id": f"{name}{i}", "state": f"my pin {i}"}) + "\n" for i in range(count))
    Path(name).write_text("".join(lines))
    return Path(name).open()


def chain_is_whole(sql):
    broken = """
        SELECT count(*) FROM (
            SELECT *, lag(hash, 1, repeat('0', 64)) OVER (ORDER BY link) AS before,
                row_number() OVER (ORDER BY link) AS place FROM audit
        ) WHERE previous_hash <> before OR link <> place
    """
    decided = sql("SELECT count(*) FROM interactions WHERE route IS NOT NULL")
    return sql(broken) == [(0,)] and sql("SELECT count(*) FROM audit") == decided


def wait_for(condition, process):
    while not condition() and process.poll() is None:
        time.sleep(0.002)


def test_eight_processes_beside_a_training_lose_and_duplicate_nothing(
    simulated_workspace, sql, monkeypatch
):
    monkeypatch.setenv("DECISIONTOOL_LOG", "tickets")
    with start("train", "--learner", "caps-brier", "--steps", 3000, "--n", 400) as training:
        deciders = []
        for name in "ab":
            with requests(name, 300) as lines, Path(f"{name}.out").open("w") as out:
                deciders.append(start("decide", stdin=lines, stdout=out))
        wait_for(lambda: any(simulated_workspace.path.glob("runs/*/step-*")), training)
        overlapping = [interactions(f"{i}.csv", range(500 * i, 500 * i + 1000)) for i in range(4)]
        importers = [start("log", "import", name, "--json") for name in overlapping]
        everyone = [*importers, *deciders, start("report"), start("log", "stats"), training]
        outputs = [process.communicate(timeout=250) for process in everyone]
    assert [process.returncode for process in everyone] == [0] * 9, outputs
    assert sum(json.loads(out)["added"] for out, _ in outputs[:4]) == 2500
    assert sql("SELECT count(*), count(DISTINCT id) FROM interactions") == [(3500, 3500)]
    assert sql("SELECT count(*) FROM outcomes") == [(2900,)]
    assert chain_is_whole(sql)


def kill_soon(process, draw, within):
    time.sleep(draw.uniform(0, within))
    process.send_signal(signal.SIGKILL)
    return process.communicate()[0]


def test_a_killed_import_adds_all_or_nothing(workspace, sql):
    draw, size = random.Random(0), 20_000
    for attempt in range(6):
        before = sql("SELECT count(*) FROM interactions")[0][0] if attempt else 0
        (lock := workspace.path / "store.lock").unlink(missing_ok=True)
        name = interactions("in.csv", range(attempt * size, (attempt + 1) * size))
        process = start("log", "import", name)
        wait_for(lock.exists, process)
        acknowledged = "Added" in kill_soon(process, draw, 1.2 if attempt else 0.1)
        ((rows, events),) = sql(
            "SELECT count(*), (SELECT count(*) FROM outcomes) FROM interactions"
        )
        assert rows == events
        assert rows - before in ((size,) if acknowledged else (0, size))


def test_a_killed_training_is_never_offered_and_resumes_to_the_same_head(simulated_workspace):
    settings, draw = {"train.steps": 1500}, random.Random(0)
    for flags in (["--learner", "caps-brier", "--steps", 1500], ["--resume"]):
        earlier = [
            path.stat().st_mtime
            for path in simulated_workspace.path.glob("runs/*/resume.safetensors")
        ]
        process = start("train", *flags)
        wait_for(
            lambda earlier=earlier: any(
                path.stat().st_mtime not in earlier
                for path in simulated_workspace.path.glob("runs/*/resume.safetensors")
            ),
            process,
        )
        kill_soon(process, draw, 0.2)
        assert simulated_workspace.list_runs() == []
    assert (
        simulated_workspace.train(resume=True).weights_sha256
        == simulated_workspace.train(learner="caps-brier", settings=settings).weights_sha256
    )


def test_every_reply_of_a_killed_decide_is_in_the_log(simulated_workspace, sql):
    draw = random.Random(0)
    for name in "ab":
        with requests(name, 30_000) as lines, (out := Path(f"{name}.out")).open("w") as file:
            process = start("decide", "--explore", 0.5, stdin=lines, stdout=file)
            wait_for(lambda out=out: out.stat().st_size, process)
            kill_soon(process, draw, 0.5)
        # A reader that is killed while it drains the inbox must do no harm either.
        kill_soon(start("log", "stats"), draw, 1.5)
        given = [json.loads(line) for line in out.read_text().split("\n")[:-1]]
        stored = dict(sql("SELECT id, action FROM interactions"))
        assert given
        assert all(stored[reply["id"]] == reply["answers"]["answer"]["action"] for reply in given)
    assert chain_is_whole(sql)


def test_a_store_that_cannot_grow_gives_one_error_and_stays_usable(simulated_workspace, sql):
    name = interactions("in.csv", range(60_000))

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process = start("log", "import", name, "--log", "big", preexec_fn=no_room)
    _, errors = process.communicate(timeout=120)
    assert (process.returncode, errors.count("\n"), errors[:7]) == (1, 1, "Error: "), errors
    assert [(log.name, log.interactions) for log in simulated_workspace.list_logs()] == [
        ("tickets", 400)
    ]
    assert simulated_workspace.import_log(name).added == 60_000


@pytest.mark.parametrize(("learner", "steps"), [("auto", 1), ("caps-brier", 45)])
def test_a_disk_that_fills_during_training_leaves_it_resumable(
    simulated_workspace, cli, monkeypatch, learner, steps
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(storage, "save_head", full)
        assert "The disk is full" in cli("train", "--learner", learner, code=1).stderr
    assert simulated_workspace.list_runs() == []
    assert simulated_workspace.train(resume=True).steps == steps
