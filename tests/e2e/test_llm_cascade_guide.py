import json
import re
import shlex
from pathlib import Path

import numpy as np

from tests.fixtures.llm import answer_with


def test_the_guide_goes_from_a_prompt_to_a_cascade_that_beats_the_model(
    tiny_default_profile, cli, workspace, labelled_texts, llm
):
    guide = (Path(__file__).parents[2] / "docs/guides/llm-cascade.md").read_text()
    profile = re.search(r"```toml\n(.*?)```", guide, re.S)[1]
    Path("router.toml").write_text(profile.replace("http://127.0.0.1:8080/v1", llm.url))
    labels = dict(labelled_texts)
    texts = list(labels)
    picks = {text: "travel" if i % 20 == 0 else labels[text] for i, text in enumerate(texts)}
    llm.respond = lambda request: answer_with(picks[request.case])
    lines = [json.dumps({"id": i, "state": text}) for i, text in enumerate(texts)]
    inputs = {"monday.jsonl": lines[:-100], "tuesday.jsonl": lines[-100:]}
    outcomes = (f"{i},{labels[text]}" for i, text in enumerate(texts))
    Path("outcomes.csv").write_text("\n".join(["id,correction", *outcomes]))

    shown = {}
    for line in "".join(re.findall(r"```console\n(.*?)```", guide, re.S)).splitlines():
        command, _, source = line.partition(" < ")
        words, stdin = shlex.split(command, comments=True)[1:], "\n".join(inputs.get(source, []))
        shown[source or words[0]] = cli(*words, stdin=stdin).stdout
    monday, tuesday = (
        [json.loads(x)["answers"]["answer"]["route"] for x in shown[day].splitlines()]
        for day in inputs
    )
    assert set(monday) == {"llm"} and tuesday.count("act") > 50
    assert f"avoided {tuesday.count('act')} calls" in shown["report"]
    assert llm.requests[0].body["messages"][0]["content"].startswith("You route a bank's")
    policy = workspace.show_policy()
    alone = np.mean([picks[text] == labels[text] for text in texts])
    assert policy.rules["llm_margin"] == 0.01 and policy.evidence["cascade"]["accuracy"] > alone

    exec(re.search(r"```python\n(.*?)```", guide, re.S)[1], names := {})
    assert names["reply"]["answers"]["answer"]["route"] in ("act", "llm")
    assert workspace.verify_audit().passed
