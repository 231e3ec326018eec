import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
    """The example package as pip installs it, beside one that is broken."""
    folder = tmp_path_factory.mktemp("site")
    source = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("source") / "plugin")
    flags = ["--quiet", "--no-index", "--no-build-isolation", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    (info := folder / "broken-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(BROKEN)
    return {"PYTHONPATH": str(folder)}


def test_the_examples_learner_is_caps_brier_when_it_doesnt_smooth(
    simulated_workspace, run_program, site
):
    flags = ("--learner", "smoothed", "--set", "learner.smoothing=0", "--json")
    theirs = json.loads(run_program("train", *flags, **site).stdout)
    assert (
        theirs["weights_sha256"] == simulated_workspace.train(learner="caps-brier").weights_sha256
    )


def test_the_examples_head_learns_from_a_log_in_its_format(run_program, site, labelled_texts):
    draw, lines = random.Random(0), []
    for text, label in labelled_texts[:400]:
        action = draw.choice(["billing", "cards", "fraud", "travel"])
        lines.append(f'text="{text}" action={action} outcome={action == label}\n')
    Path("bad.logfmt").write_text(f'{lines[0]}\ntext="unclosed\n')
    assert "row 3" in run_program("log", "import", "bad.logfmt", **site).stderr
    Path("log.logfmt").write_text("".join(lines))
    assert run_program("log", "import", "log.logfmt", **site).returncode == 0
    assert run_program("log", "import", EXAMPLE / "tickets.logfmt", **site).returncode == 0
    assert run_program("train", "--profile", EXAMPLE / "words.toml", **site).returncode == 0
    reply = run_program("decide", "a thief and a scam", "--head", "latest", "--json", **site)
    assert json.loads(reply.stdout)["answers"]["answer"]["choice"] == "fraud"


def test_a_broken_plugin_harms_only_those_who_ask_for_it(simulated_workspace, run_program, site):
    broken = run_program("train", "--learner", "broken", **site)
    assert (broken.returncode, "failed to load" in broken.stderr) == (1, True)
    assert run_program("log", "export", "-o", "log.csv", **site).returncode == 0
