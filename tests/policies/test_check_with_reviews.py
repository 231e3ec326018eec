"""The review that `policy check` asks for can be drawn, and settles the check."""

import csv
import shlex
from pathlib import Path

import pytest


@pytest.fixture
def send(workspace, fake_predictor, clock):
    """Decides `n` cases under a 5% limit, and reports the first `reported` of them as right."""
    workspace.set_policy(changes={"max_risk": 0.05}, activate=True)

    def run(n, reported=0):
        clock.advance(hours=1)
        cases = ({"state": f"cards {clock.time} {i}"} for i in range(n))
        replies = workspace.decider(options=["cards", "fraud"]).decide(cases)
        if reported:
            workspace.log_outcomes({"id": r["id"], "outcome": True} for r in replies[:reported])

    return run


@pytest.fixture
def review_as_advised(workspace, cli):
    """Labels 100 rows from the check's own command, and returns the check's new verdict."""

    def run(errors):
        before = workspace.check_policy()
        assert before.passed is None
        cli("review", "export", *shlex.split(before.next_command)[2:], "-o", "sheet.csv")
        rows = list(csv.DictReader(Path("sheet.csv").read_text().splitlines()))
        assert len(rows) == 100
        lines = (f"{r['id']},{'fraud' if i < errors else 'cards'}" for i, r in enumerate(rows))
        Path("sheet.csv").write_text("\n".join(["id,label", *lines]))
        workspace.import_review("sheet.csv")
        return workspace.check_policy().passed

    return run


@pytest.mark.parametrize(("errors", "passed"), [(1, True), (30, False)])
def test_a_review_reaches_answers_after_the_last_outcome(send, review_as_advised, errors, passed):
    send(100, reported=100)
    send(300)
    assert review_as_advised(errors) is passed


def test_too_few_random_outcomes_dont_call_for_a_review_that_has_no_rows(workspace, send):
    send(300, reported=10)
    workspace.assume(random_outcomes=True)
    assert len(workspace.start_review(since="7d")) == 0
    result = workspace.check_policy()
    assert (result.passed, result.next_command) == (None, None)
    assert "49 more recent outcomes" in result.untested[0]


def test_a_review_is_for_the_live_head_though_a_newer_one_trained_among_its_answers(
    workspace, send, add_head, review_as_advised
):
    send(300, reported=1)
    send(1, reported=1)
    add_head("newer", [])
    with workspace.begin_write() as db:
        db.execute(
            "INSERT INTO run_rows BY NAME SELECT runs.run_id, seq, 'train' AS role FROM runs, "
            "interactions SEMI JOIN outcomes USING (id) WHERE runs.name = 'newer'"
        )
    assert review_as_advised(errors=1) is True


def test_a_review_reaches_the_answers_of_a_quiet_log(send, review_as_advised, clock):
    send(150)
    clock.advance(days=6, hours=20)
    send(150)
    clock.advance(days=10, hours=12)
    assert review_as_advised(errors=1) is True


def test_answers_that_are_saved_but_not_recorded_dont_count(workspace, send):
    send(300)
    session = workspace.start_review(n=100)
    session.autosave = False
    for _ in range(80):
        session.answer("cards")
    session.finish()
    assert workspace.check_policy().passed is True
    for _ in range(20):
        session.answer("cards")
    session.save()
    assert workspace.check_policy().passed is True
