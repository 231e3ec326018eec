import json
import pickle
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from decisiontool import DecisionToolError, InputError, Workspace
from decisiontool.experiments import ray_cluster
from decisiontool.learning.trainer import executor

GRID = '[grid]\nlearner = ["start", "positive-sft", "caps-brier"]\nn = 150\nseed = [0, 1]\n'


@pytest.fixture
def study(tickets, tiny_profile):
    Path("mine.toml").write_text(f'data = "{tickets}"\n{GRID}profile = "{tiny_profile}"\n')
    return "mine.toml"


def results(workspace):
    return {run.name: run.weights_sha256 for run in workspace.list_runs()}


@pytest.mark.slow
def test_a_local_cluster_gives_the_same_results_and_stays_on_loopback(study, run_watched, cli):
    flags = ("--ray", "--workspace", "spread", "--json")
    spread = run_watched("-m", "decisiontool", "sweep", study, *flags)
    swept = json.loads(spread.stdout)
    assert (swept["failed"], swept["done"]) == (0, len(Workspace("plain").sweep(study).cells))
    tables = [cli("report", "--study", "mine", "--workspace", each) for each in ("spread", "plain")]
    assert "caps-brier" in tables[0].stdout
    assert tables[0].stdout == tables[1].stdout
    log = swept["cells"][0]["log"]
    assert results(Workspace("spread", log=log)) == results(Workspace("plain", log=log))

    assert any(command.startswith("ray::_carry_out") for command in spread.commands)
    assert not any("dashboard/dashboard.py" in command for command in spread.commands)
    assert spread.outside == set()


def test_a_worker_needs_none_of_the_workspaces_files(workspace, study, monkeypatch):
    """Each parcel is opened while the workspace is out of reach."""

    class Away(ray_cluster.RayExecutor):
        max_concurrent_cells = 1

        def __init__(self):
            self.sent = 0

        def _send(self, parcel, on_event):
            self.sent += 1
            content = pickle.dumps(parcel)
            assert str(workspace.path).encode() not in content
            shutil.move(workspace.path, "hidden")
            try:
                return pickle.loads(content).run(None)
            finally:
                assert not workspace.path.exists()
                shutil.move("hidden", workspace.path)

    monkeypatch.setattr(ray_cluster, "open_executor", lambda *_: nullcontext(away))
    away = Away()
    swept = workspace.sweep(study, ray="far:6379")
    assert (swept.failed, away.sent >= 8) == (0, True)
    Workspace("plain").sweep(study)
    log = swept.cells[0].log
    assert results(Workspace(workspace.path, log=log)) == results(Workspace("plain", log=log))


def test_a_bad_address_is_refused_at_once(workspace, study, free_port):
    with pytest.raises(InputError, match="HOST:PORT"):
        workspace.sweep(study, ray="no port")
    with pytest.raises(DecisionToolError, match="No Ray cluster answers"):
        workspace.sweep(study, ray=f"127.0.0.1:{free_port()}")


def test_files_from_a_worker_stay_in_their_folder(tmp_path):
    with pytest.raises(ValueError, match="outside"):
        executor.unpack_folder({"../escaped": b""}, tmp_path / "run")
    assert not (tmp_path / "escaped").exists()
