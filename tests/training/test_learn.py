import math
import random
from pathlib import Path

import pytest

from decisiontool import InputError
from tests.fixtures.data import TOPICS

pytestmark = pytest.mark.usefixtures("tiny_default_profile")


@pytest.fixture
def export(labelled_texts):
    """Writes the first rows of a log whose router is right about four times in five."""

    def write(count):
        draw, lines = random.Random(0), ["Ticket;Text;Action;Outcome"]
        for i, (text, topic) in enumerate(labelled_texts[:count]):
            action = topic if draw.random() < 0.75 else draw.choice(sorted(TOPICS))
            lines.append(f"{i};{text};{action};{'right' if action == topic else 'wrong'}")
        Path("tickets.csv").write_text("\n".join(lines))
        return "tickets.csv", "--map", "id=Ticket"

    return write


def test_from_a_file_to_a_live_pair_and_on_to_the_next_week(
    workspace, cli, cli_json, export, labelled_texts
):
    first = cli("learn", *export(250), "--max-risk", 0.05, "--activate", code=3)
    assert "decisiontool review --n" in first.stderr
    assert workspace.list_policies().switches == []

    session, topics = workspace.start_review(n=100), dict(labelled_texts)
    while session.case:
        session.answer(topics[session.case.state])
    session.finish()
    result = cli_json("learn", "--max-risk", 0.05, "--activate")
    assert result["activated"]
    assert (result["verdict"], result["against"]) == ("better", "logger")
    assert result["metrics"]["accuracy"]["low"] > 0.9
    assert result["policy"]["coverage"] > 0.9
    assert result["baseline"]["n"] == 250
    assert result["labels_wanted"] == 0
    reply = workspace.decide("my invoice charge today please", logged=False)
    assert reply["policy"] == result["policy"]["policy"]

    # The same file changes nothing, and trains nothing.
    runs = len(workspace.list_runs())
    again = cli_json("learn", *export(250), "--max-risk", 0.05, "--activate")
    assert (again["run"], again["activated"]) == (result["run"], True)
    assert again["live_policy"] == result["live_policy"]
    assert len(workspace.list_runs()) == runs

    # The new rows are unreviewed, so the new pair can't show that it takes more.
    later = workspace.learn(export(300)[0], columns={"id": "Ticket"}, max_risk=0.05, activate=True)
    assert later.imported.added == 50
    assert not later.activated
    assert (later.live_head, later.live_policy) == (result["run"], result["live_policy"])
    assert workspace.verify_audit().passed


def test_a_log_with_no_outcomes_claims_no_accuracy(workspace, labelled_texts):
    result = workspace.learn(
        {"state": text, "action": topic} for text, topic in labelled_texts[:60]
    )
    accuracy = result.metrics["accuracy"]
    assert math.isnan(accuracy.value)
    assert (accuracy.low, accuracy.high) == (0, 1)
    assert (result.verdict, result.policy) == ("unresolved", None)
    assert result.labels_wanted > 0


@pytest.mark.parametrize(
    "keywords", [{"max_risk": 5}, {"activate": True}, {"since": "never"}, {"profile": "nope"}]
)
def test_a_bad_flag_is_refused_before_anything_is_imported(workspace, export, keywords):
    with pytest.raises(InputError):
        workspace.learn(export(20)[0], **keywords)
    assert workspace.list_logs() == []


def test_a_small_log_of_successes_warns_once_and_invents_no_interval(cli, labelled_texts):
    lines = [f"{text},{topic},right" for text, topic in labelled_texts[:12]]
    Path("few.csv").write_text("\n".join(["text,action,outcome", *lines]))
    result = cli("learn", "few.csv")
    assert result.stderr.count("outcomes are right") == 1
    assert "(+0.0 to +0.0)" not in " ".join(result.stdout.split())


def test_the_next_command_keeps_the_rows(cli, export):
    result = cli("learn", *export(40), "--since", "30d")
    assert "decisiontool learn --max-risk 0.05 --since 30d" in result.stderr
