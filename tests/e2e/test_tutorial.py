import csv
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
        words = shlex.split(line, comments=True)
        piped = words[1] if words[0] == "echo" else None
        words = words[words.index("decisiontool") + 1 :]
        if words[:2] == ["review", "import"]:
            with Path(words[2]).open(newline="") as sheet:
                ids = [int(row["id"]) for row in csv.DictReader(sheet)]
            answers = [f"{i},{labelled_texts[i][1]}" for i in ids]
            Path(words[2]).write_text("\n".join(["id,label", *answers]))
        # Before the review, the open tickets leave no share that is shown to be safe.
        cli(*words, stdin=piped, code=3 if words[:2] == ["learn", "tickets.csv"] else 0)
    stats = workspace.log_stats()
    assert (stats.pending, stats.corrections, stats.orphan_outcomes) == (1, 501, 0)
    assert workspace.evaluate("live", data=tickets).metrics["accuracy"].value > 0.85
