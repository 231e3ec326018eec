"""The example plugin package, installed with pip and used through the commands."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from decisiontool import registry

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/plugin"
BROKEN = """
[decisiontool.learners]
broken = absent_module:Learner
[decisiontool.formats]
broken = absent_module:Format
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the example package as pip installs it, and with a broken package."""
    folder = tmp_path_factory.mktemp("site")
    source = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("source") / "plugin")
    flags = ["--quiet", "--no-index", "--no-compile", "--no-build-isolation", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    (info := folder / "broken-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(BROKEN)
    return folder


@pytest.fixture(autouse=True)
def installed_plugins(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    registry._find_entry_points.cache_clear()
    yield
    registry._find_entry_points.cache_clear()


def test_the_example_learner_equals_caps_brier_without_smoothing(simulated_workspace, cli_json):
    smoothed = cli_json("train", "--learner", "smoothed", "--set", "learner.smoothing=0")
    caps_brier = simulated_workspace.train(learner="caps-brier")
    assert smoothed["weights_sha256"] == caps_brier.weights_sha256


def test_the_example_head_learns_from_a_log_in_the_example_format(cli, cli_json, labelled_texts):
    draw, lines = random.Random(0), []
    for text, label in labelled_texts[:400]:
        action = draw.choice(["billing", "cards", "fraud", "travel"])
        lines.append(f'text="{text}" action={action} outcome={action == label}\n')
    Path("bad.logfmt").write_text(f'{lines[0]}\ntext="unclosed\n')
    assert "row 3" in cli("log", "import", "bad.logfmt", code=2).stderr
    Path("log.logfmt").write_text("".join(lines))
    cli("log", "import", "log.logfmt")
    cli("log", "import", EXAMPLE / "tickets.logfmt")
    cli("train", "--profile", EXAMPLE / "words.toml")
    reply = cli_json("decide", "a thief and a scam", "--head", "latest")
    assert reply["answers"]["answer"]["choice"] == "fraud"


def test_a_broken_plugin_fails_only_the_commands_that_name_it(simulated_workspace, cli):
    assert "failed to load" in cli("train", "--learner", "broken", code=1).stderr
    cli("log", "export", "-o", "log.csv")
