import shutil
from pathlib import Path

import pytest

from decisiontool import InputError, Workspace

LORA = {"head.lora.rank": 2, "head.lora.dropout": 0.1}
TWO_FOLDS = {"train.folds": 2}


@pytest.fixture(scope="module")
def small_template(tmp_path_factory, tickets, tiny_profile):
    """A short log with one described option, and a state that must never be exported."""
    workspace = Workspace(tmp_path_factory.mktemp("small") / "workspace")
    workspace.simulate(tickets, n=100, profile=tiny_profile)
    workspace.log = "tickets"
    workspace.import_log(
        [{"state": "secret text", "action": "cards"}], options={"cards": "pin chip"}
    )
    return workspace.path


@pytest.mark.parametrize(
    ("learner", "settings", "adapters"),
    [
        ("auto", TWO_FOLDS, []),
        ("auto", LORA | TWO_FOLDS, [f"inner/inner/inner/member-{fold}/adapter" for fold in (0, 1)]),
        ("caps-brier", {}, []),
        ("caps-brier", LORA, ["inner/adapter"]),
    ],
)
def test_an_exported_head_answers_the_same_in_another_workspace(
    workspace, small_template, cli, learner, settings, adapters
):
    shutil.copytree(small_template, workspace.path)

    workspace.train(learner=learner, settings=settings | {"train.steps": 3})
    workspace.correct()
    workspace.evaluate(sample=20)
    cli("runs", "export", "latest", "out")
    assert "20 answers: accuracy" in Path("out/README.md").read_text()
    found = sorted(path.parent for path in Path("out").rglob("adapter_config.json"))
    assert found == [Path("out", each) for each in adapters]
    assert not any(b"secret" in path.read_bytes() for path in Path("out").rglob("*.*"))

    other = Workspace("other")
    other.import_head("out")
    assert other.select(promote=True).verdict == "unresolved"
    here, there = workspace.decide("my pin", head="latest"), other.decide("my pin")
    assert there["model"] == here["model"]
    expected = pytest.approx(here["answers"]["answer"]["probabilities"], abs=1e-5)
    assert there["answers"]["answer"]["probabilities"] == expected


def test_an_export_that_was_altered_is_refused(trained_workspace):
    folders, runs = trained_workspace.path / "runs", trained_workspace.list_runs()
    before = set(folders.iterdir())
    trained_workspace.export_head("latest", "out")
    Path("out/options.json").write_text("[]")
    with pytest.raises(InputError, match="changed after the export"):
        trained_workspace.import_head("out")
    assert len(trained_workspace.list_runs()) == len(runs)
    assert set(folders.iterdir()) == before
