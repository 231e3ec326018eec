import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import entropy


def answers(replies):
    return [reply["answers"]["answer"] for reply in replies]


def test_replaying_under_their_own_policies_reproduces_every_route(
    trained_workspace, send_traffic, cli, sql, labelled_texts
):
    # Each limit is set at the median case, so that its rule both acts and defers.
    replies = trained_workspace.decider(logged=False).decide(
        {"state": text} for text, _ in labelled_texts[:180]
    )
    chances = np.sort([list(each["probabilities"].values()) for each in answers(replies)])
    routes = []
    for rules in (
        {"threshold": float(np.median(chances[:, -1]))},
        {"min_margin": float(np.median(chances[:, -1] - chances[:, -2]))},
        {"max_entropy": float(np.median(entropy(chances, base=4, axis=1)))},
        {"always_defer": ["cards"]},
    ):
        trained_workspace.set_policy(changes=rules, from_policy=1, activate=True)
        routes.append({each["route"] for each in answers(send_traffic(60, explore=0.2))})
    assert routes == [{"act", "defer"}] * 4
    result = trained_workspace.replay_policy()
    assert (result.n, result.changed, result.after) == (240, 0, result.before)
    sql("UPDATE audit SET confidence = 0 WHERE link <= 60")
    cli("policy", "replay", code=3)


def test_replay_and_diff_by_hand(trained_workspace, send_traffic, cli_json):
    seen = answers(send_traffic(80, lambda i, _: i % 4 == 0))
    trained_workspace.set_policy(changes={"always_defer": ["cards"]})
    kept = [i for i, each in enumerate(seen) if each["choice"] != "cards"]
    errors = sum(i % 4 == 0 for i in kept)
    result = cli_json("policy", "replay", 2, "--costs", "wrong=10,defer=1", "-o", "changed.jsonl")
    assert (result["before"]["coverage"], result["before"]["cost"]) == (1, 2.5)
    assert (result["after"]["coverage"], result["newly_deferred"]) == (
        len(kept) / 80,
        80 - len(kept),
    )
    assert result["after"]["risk"]["value"] == errors / len(kept)
    assert result["after"]["cost"] == pytest.approx((10 * errors + 80 - len(kept)) / 80)
    assert len(Path("changed.jsonl").read_text().splitlines()) == result["changed"]
    back = cli_json("policy", "diff", 2, 1, "--last", 80)
    assert back["newly_acted"] == result["changed"]
    assert back["differences"] == {"always_defer": [["cards"], None]}


def test_another_heads_decisions_are_left_out_of_a_replay(trained_workspace, send_traffic, cli):
    assert "no decision to replay" in cli("policy", "replay").stdout
    send_traffic(5)
    send_traffic(7, head="second")
    result = trained_workspace.replay_policy(
        trained_workspace.fit_policy("second", max_risk=0.3, split="unlogged").policy
    )
    assert (result.n, result.other_heads) == (7, 5)


def test_check_passes_a_kept_promise_and_fails_a_broken_one(
    trained_workspace, send_traffic, cli, sql
):
    assert "promises no error rate" in cli("policy", "check", code=2).stderr
    trained_workspace.set_policy(changes={"max_risk": 0.05}, activate=True)
    assert "untested" in cli("policy", "check").stdout.lower()
    send_traffic(600, lambda i, _: i % 25 == 24)
    assert trained_workspace.check_policy().passed
    send_traffic(100, lambda i, _: i % 3 == 0)
    result = json.loads(cli("policy", "check", "--json", code=3).stdout)
    assert result["parts"][0]["risk"]["count"] == 24 + 34
    assert result["parts"][0]["stretch"]["value"] > 0.3
    assert trained_workspace.check_policy(flip_rate=0.3).passed
    trained_workspace.select("second", promote=True, force=True)
    send_traffic(900)
    assert trained_workspace.check_policy().passed is False
    sql("UPDATE audit SET decided_at = decided_at - INTERVAL 8 DAY WHERE link <= 1500")
    assert trained_workspace.check_policy().passed is False


def test_failures_that_arrive_first_raise_no_alarm(trained_workspace, send_traffic):
    trained_workspace.set_policy(changes={"max_risk": 0.05}, activate=True)
    send_traffic(500, lambda i, _: True if i % 25 == 0 else None)
    assert trained_workspace.check_policy().passed is None
    assert trained_workspace.check_policy(sampled=True).passed is False


def test_a_burst_in_one_group_counts_once(trained_workspace, labelled_texts):
    trained_workspace.set_policy(changes={"max_risk": 0.05}, activate=True)
    replies = trained_workspace.decider().decide([{"state": "my pin", "group": "storm"}] * 20)
    trained_workspace.log_outcomes({"id": reply["id"], "outcome": False} for reply in replies)
    assert trained_workspace.check_policy().passed is None


def test_a_replays_interval_allows_for_pending_outcomes(deployed_workspace):
    decider = deployed_workspace.decider()
    decider.decide({"id": f"s{i}", "state": "my invoice charge please today"} for i in range(20))
    deployed_workspace.log_outcomes({"id": f"s{i}", "outcome": i > 1} for i in range(10))
    risk = deployed_workspace.replay_policy().after.risk
    # The ends are Wilson's, for 2 and 12 errors in 20, and then for 2 in a random 10.
    assert (risk.value, risk.low, risk.high) == pytest.approx((0.2, 0.028, 0.781), abs=0.001)
    deployed_workspace.assume(random_outcomes=True)
    risk = deployed_workspace.replay_policy().after.risk
    assert (risk.value, risk.low, risk.high) == pytest.approx((0.2, 0.057, 0.510), abs=0.001)
