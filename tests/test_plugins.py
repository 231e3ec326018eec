import json
import re
from pathlib import Path

ENTRY_POINTS = """
[decisiontool.learners]
smoothed = outside:Smoothed
broken = absent_module:Learner
[decisiontool.formats]
broken = absent_module:Format
"""


def test_the_manuals_learner_works_from_another_package(logged, process, tmp_path, tickets):
    manual = (Path(__file__).parents[1] / "docs/plugins.md").read_text()
    info = tmp_path / "site/outside-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (info.parent / "outside.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    site = {"PYTHONPATH": str(info.parent)}

    flags = ("--learner", "smoothed", "--set", "learner.smoothing=0", "--json")
    theirs = json.loads(process("train", *flags, **site).stdout)
    assert theirs["weights_sha256"] == logged.train(learner="caps-brier").weights_sha256

    broken = process("train", "--learner", "broken", **site)
    assert (broken.returncode, "failed to load" in broken.stderr) == (1, True)
    assert process("log", "export", "-o", "log.csv", **site).returncode == 0
