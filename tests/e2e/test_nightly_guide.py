"""Runs the nightly guide's script in bash, exactly as printed, over simulated weeks."""

import json
import os
import random
import re
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
from typer.testing import CliRunner

from decisiontool import Progress, Workspace
from decisiontool.cli.main import app

GUIDE = Path(__file__).parents[2] / "docs/guides/nightly.md"
TICKETS_PER_DAY = 70

# Each command is relayed to the test's process, which has the fake clock and has imported torch.
RELAY = """
decisiontool() { printf '%s\\t' "$@"; echo; read -r status; return "$status"; }
source nightly.sh
"""


def run_script(*arguments):
    """Run the script, and return its exit code and the exit code of each command."""
    Path("nightly.sh").write_text(re.search(r"```bash\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1])
    pipes, codes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, {}
    with subprocess.Popen(["bash", "-c", RELAY, "-", *arguments], text=True, **pipes) as shell:
        for line in shell.stdout:
            words = line.rstrip("\t\n").split("\t")
            result = CliRunner().invoke(app, words)
            print(words, result.exit_code, result.output, sep=os.linesep)
            codes[words[1] if words[0] == "policy" else words[0]] = result.exit_code
            print(result.exit_code, file=shell.stdin, flush=True)
    return shell.returncode, codes


class Helpdesk:
    """Routes tickets. Wrong ones are re-routed within 36 hours, and nobody reports a right one."""

    def __init__(self, workspace, clock, ticket):
        self.workspace, self.clock, self.ticket = workspace, clock, ticket
        self.queues = {topic: topic for topic in ("billing", "cards", "fraud")}
        self.draw, self.rows = random.Random(2), []

    def run_week(self, *, head_acts=True, corrupted=False):
        decider = self.workspace.decider(shadow=not head_acts)
        for _ in range(7):
            self.clock.advance(days=1)
            cases = [self.ticket(tuple(self.queues)) for _ in range(TICKETS_PER_DAY)]
            ids = [f"T{len(self.rows) + i}" for i in range(len(cases))]
            requests = [{"id": i, "state": text} for i, (text, _) in zip(ids, cases, strict=True)]
            for request, (_, topic), reply in zip(
                requests, cases, decider.decide(requests), strict=True
            ):
                self._route(request, self.queues[topic], reply["answers"]["answer"], corrupted)
        due = [
            row | {"correction": fix if when <= self.clock.time else None}
            for row, fix, when in self.rows[-10 * TICKETS_PER_DAY :]
        ]
        Path("export.jsonl").write_text("".join(json.dumps(row) + "\n" for row in due))

    def _route(self, request, right, answer, corrupted):
        names = list(self.queues.values())
        old_router = right if self.draw.random() < 0.6 else self.draw.choice(names)
        action = answer["action"] or (old_router if answer["route"] == "shadow" else right)
        reported = names[names.index(right) - 1] if corrupted else right
        due = self.clock.time + timedelta(hours=self.draw.uniform(1, 36))
        row = request | {"action": action, "time": self.clock.ago(days=0)}
        self.rows.append((row, None if reported == action else reported, due))

    def measure(self, topics=None):
        """Return the live head's accuracy and its coverage, on new tickets."""
        cases = [self.ticket(topics or tuple(self.queues)) for _ in range(200)]
        replies = self.workspace.decider(logged=False).decide({"state": x} for x, _ in cases)
        answers = [reply["answers"]["answer"] for reply in replies]
        right = sum(a["choice"] == self.queues[t] for a, (_, t) in zip(answers, cases, strict=True))
        return right / 200, sum(a["route"] == "act" for a in answers) / 200


@pytest.mark.usefixtures("tiny_default_profile")
def test_the_script_promotes_only_sound_heads_over_five_weeks(
    workspace, clock, draw_ticket, cli, sql
):
    def get_live_name():
        return next((run.name for run in workspace.list_runs() if run.live), None)

    def count_rows():
        tables = ("interactions", "outcomes", "runs", "policies", "promotions")
        return [sql(f"SELECT count(*) FROM {table}") for table in tables]

    desk = Helpdesk(workspace, clock, draw_ticket)
    cli("log", "settle", "2d", "--infer-right")
    for name in desk.queues:
        cli("options", "add", name)
    untrained, _ = desk.measure()

    desk.run_week(head_acts=False)
    assert run_script("export.jsonl")[0] == 0
    assert (first := get_live_name()) is not None
    assert desk.measure()[0] > max(0.95, untrained + 0.1)
    before = count_rows()
    assert run_script("export.jsonl")[0] == 0
    assert count_rows() == before

    cli("options", "rename", "billing", "payments")
    desk.queues["billing"] = "payments"
    assert min(desk.measure(("billing",))) > 0.9
    cli("options", "add", "abroad")
    desk.queues["travel"] = "abroad"
    before_training = desk.measure(("travel",))
    desk.run_week()
    run_script("export.jsonl")
    assert get_live_name() != first
    learned = desk.measure(("travel",))
    assert min(learned) > 0.9 and learned[0] > before_training[0] + 0.1

    desk.run_week()
    assert run_script("export.jsonl")[0] == 0
    sound = get_live_name()

    desk.run_week(corrupted=True)
    code, codes = run_script("export.jsonl")
    assert (code, codes["check"]) == (3, 3)
    assert get_live_name() == sound
    promote = ("select", "--promote", "--policy", "1", "--require", "better")
    assert f"contradict {sound}" in cli(*promote, code=3).stderr
    # Gradient training is judged on the newest rows alone, which the corruption has taken over.
    cli("train", "--learner", "caps-brier", "--since", "30d")
    assert "corrupted" in cli(*promote, code=3).stderr

    desk.run_week()
    run_script("export.jsonl")
    assert desk.measure()[0] > 0.95
    assert workspace.verify_audit().passed


def test_reuse_finishes_an_interrupted_night_on_its_own_rows(
    workspace, tiny_default_profile, router_rows, clock
):
    def interrupt(event):
        if isinstance(event, Progress) and event.task == "Training" and event.done > 3:
            raise KeyboardInterrupt

    workspace.import_log(router_rows(300))
    night = {"since": "15d", "name": "night", "reuse": True}
    with pytest.raises(KeyboardInterrupt):
        Workspace(workspace.path, on_event=interrupt).train(**night)
    clock.advance(days=1)
    finished = workspace.train(**night)
    assert finished.n == 150 and workspace.train(**night) == finished


def test_the_script_stops_at_an_error(workspace):
    assert run_script("missing.csv") == (2, {"learn": 2})
