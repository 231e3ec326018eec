import re
import shlex
from pathlib import Path


def test_the_helpdesk_guide_works_as_printed(
    tiny_default_profile, cli, workspace, labelled_texts, tickets
):
    guide = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
    header = re.search(r"```csv\n(.*)\n", guide)[1]
    teams = ["Billing", "Cards", "Fraud", "Travel"]
    lines = [
        f"{i},2026-03-01 09:00,help,{text},{'Open' if i % 10 == 0 else 'Solved'},{teams[i % 4]},"
        + (teams[i % 4] if i % 10 == 0 else label.title())
        for i, (text, label) in enumerate(labelled_texts)
    ]
    Path("tickets.csv").write_text("\n".join([header, *lines]))
    Path("teams.csv").write_text(re.findall(r"```csv\n(.*?)```", guide, re.S)[1])
    blocks = "".join(re.findall(r"```console\n(.*?)```", guide, re.S)).replace("\\\n", "")
    for line in blocks.splitlines():
        words = shlex.split(line)
        piped = words[1] if words[0] == "echo" else None
        cli(*words[words.index("decisiontool") + 1 :], stdin=piped)
    stats = workspace.log_stats()
    assert (stats.pending, stats.corrections, stats.orphan_outcomes) == (51, 451, 0)
    assert workspace.evaluate("live", data=tickets).metrics["accuracy"].value > 0.85
