"""`policy check` neither forgets a broken limit nor passes a log that could hide one."""

import json
import shlex

import pytest

from decisiontool.context import find_log
from decisiontool.policies import policy_versions, risk_monitor
from decisiontool_runtime.routing.rules import Rules
from decisiontool_store import logs


@pytest.fixture
def send(workspace, fake_predictor, clock):
    """Starts under a 5% limit. Each call decides `n` cases; `wrong(i)` is None for no outcome."""
    workspace.set_policy(changes={"max_risk": 0.05}, activate=True)

    def run(n, wrong):
        clock.advance(hours=1)
        cases = ({"state": f"cards {clock.time} {i}"} for i in range(n))
        replies = workspace.decider(options=["cards", "fraud"]).decide(cases)
        verdicts = {reply["id"]: wrong(i) for i, reply in enumerate(replies)}
        if rows := [{"id": key, "outcome": not v} for key, v in verdicts.items() if v is not None]:
            workspace.log_outcomes(rows)
        clock.advance(hours=1)
        return list(verdicts)

    return run


@pytest.fixture
def activate_fit(workspace):
    """Makes a policy live with the evidence that a risk fit on `data` would store."""

    def run(data, rows_since, question="answer"):
        evidence = {"data": data, "data_sha256": data, "guarantee": "exact", "reasons": []}
        evidence |= {"max_risk": 0.05, "rows_since": rows_since}
        evidence |= {"parts": [{"question": question, "option": None}]}
        rules = Rules(max_risk=0.05)
        return policy_versions.save_policy(workspace, "fit", None, rules, evidence, "", True).policy

    return run


def test_an_alarm_outlasts_looser_versions_and_time(workspace, send, cli, clock):
    send(100, lambda i: i % 4 == 0)
    assert "Alarm: answer broke its limit of 5%" in cli("policy", "check", code=3).stdout
    for limit in (0.5, None):
        workspace.set_policy(changes={"max_risk": limit}, activate=True)
        cli("policy", "check", code=3)
        clock.advance(days=30)
        send(100, lambda i: False)
        cli("policy", "check", code=3)
    with workspace.begin_read() as db:
        assert risk_monitor.read_status(db, find_log(db, workspace)).passed is False


def test_each_answer_is_held_to_its_own_versions_limit(workspace, send):
    send(100, lambda i: i % 50 == 49)
    workspace.set_policy(changes={"max_risk": 0.3}, activate=True)
    send(200, lambda i: i % 5 == 0)
    workspace.set_policy(changes={"max_risk": 0.05}, activate=True)
    assert workspace.check_policy().passed is True
    assert workspace.check_policy(max_risk=0.05).passed is False
    workspace.set_policy(changes={"max_risk": None}, activate=True)
    send(100, lambda i: i % 2 == 0)
    assert [alarm.max_risk for alarm in workspace.check_policy().alarms] == [0.05]


def test_only_a_fit_on_later_rows_clears_an_alarm(workspace, send, activate_fit, clock, cli):
    long_ago, broken = clock.ago(days=9), activate_fit("old labels", None)
    send(100, lambda i: False)
    send(100, lambda i: i % 3 == 0)
    command = shlex.split(cli("policy", "check", code=3).stderr.partition("Next: ")[2])
    since = clock.ago(hours=1)
    assert command[1:8] == ["policy", "fit", "--max-risk", "0.05", "--since", since, "--activate"]
    for fit in (("old labels", None), ("all rows", long_ago), ("another", since, "urgency")):
        activate_fit(*fit)
        assert workspace.check_policy().passed is False
    for fit in (("later rows", since), ("new labels", None)):
        version = activate_fit(*fit)
        result = workspace.check_policy()
        assert result.passed is None and broken < result.alarms[0].cleared_by <= version
    send(70, lambda i: False)
    assert "cleared an alarm" in cli("policy", "check").stdout
    assert workspace.check_policy().passed is True
    workspace.set_policy(changes={"fallback": "desk"}, from_policy=broken, activate=True)
    assert workspace.check_policy().passed is False


def test_a_tenth_of_outcomes_with_a_fifth_wrong_never_passes(workspace, send, cli):
    send(1000, lambda i: None if i % 10 else i % 50 == 0)
    assert json.loads(cli("policy", "check", "--json").stdout)["passed"] is None
    shown = cli("policy", "check")
    assert "900 of 1,000" in shown.stdout and "review live --since" in shown.stderr
    cli("policy", "check", "--sampled", code=3)
    with workspace.begin_write() as db:
        logs.update_settings(db, find_log(db, workspace), {"random_outcomes": True})
    cli("policy", "check", code=3)


def test_young_rows_and_stated_silence_leave_a_healthy_log_passing(workspace, send, clock, cli):
    send(100, lambda i: i == 50)
    clock.advance(days=4)
    send(100, lambda i: True if i == 50 else None)
    assert workspace.check_policy().passed is None
    cli("log", "settle", "3d")
    assert workspace.check_policy().passed is True
    clock.advance(days=4)
    assert workspace.check_policy().passed is None
    cli("log", "settle", "3d", "--infer-right")
    assert workspace.check_policy().passed is True


@pytest.mark.parametrize(
    ("errors", "skipped", "passed"), [(2, 0, True), (2, 9, None), (25, 0, False)]
)
def test_a_review_settles_an_untested_log(workspace, send, errors, skipped, passed):
    send(400, lambda i: None)
    session = workspace.start_review(n=100)
    session.autosave = False
    for answer in ["fraud"] * errors + ["cards"] * (100 - errors - skipped) + [None] * skipped:
        session.answer(answer)
    session.finish()
    assert workspace.check_policy().passed is passed
