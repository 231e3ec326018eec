from pathlib import Path

import pytest

from decisiontool import InputError, Workspace

LORA = {"head.lora.rank": 2, "head.lora.dropout": 0.1}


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
    simulated_workspace, cli, learner, settings, adapters
):
    simulated_workspace.log = "tickets"
    simulated_workspace.import_log(
        [{"state": "secret text", "action": "cards"}], options={"cards": "pin chip"}
    )
    simulated_workspace.train(learner=learner, settings=settings | {"train.steps": 10})
    simulated_workspace.correct()
    simulated_workspace.evaluate()
    cli("runs", "export", "latest", "out")
    assert "120 answers: accuracy" in Path("out/README.md").read_text()
    found = sorted(path.parent for path in Path("out").rglob("adapter_config.json"))
    assert found == [Path("out", each) for each in adapters]
    assert not any(b"secret" in path.read_bytes() for path in Path("out").rglob("*.*"))

    other = Workspace("other")
    other.import_head("out")
    assert other.select(promote=True).verdict == "unresolved"
    here, there = simulated_workspace.decide("my pin", head="latest"), other.decide("my pin")
    assert there["model"] == here["model"]
    expected = pytest.approx(here["answers"]["answer"]["probabilities"], abs=1e-5)
    assert there["answers"]["answer"]["probabilities"] == expected


def test_an_export_that_was_altered_is_refused(simulated_workspace):
    simulated_workspace.train(settings={"train.steps": 1})
    simulated_workspace.export_head("latest", "out")
    Path("out/options.json").write_text("[]")
    with pytest.raises(InputError, match="aren't those that were exported"):
        simulated_workspace.import_head("out")
    assert (
        len(simulated_workspace.list_runs())
        == len(list((simulated_workspace.path / "runs").iterdir()))
        == 1
    )
