import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import entropy

from decisiontool_store import audit


def answers(replies):
    return [reply["answers"]["answer"] for reply in replies]


def test_replaying_under_their_own_policies_reproduces_every_route(
    live, traffic, cli, sql, labelled
):
    # Each limit is set at the median case, so that its rule both acts and defers.
    replies = live.decider(logged=False).decide({"state": text} for text, _ in labelled[:180])
    chances = np.sort([list(each["probabilities"].values()) for each in answers(replies)])
    routes = []
    for rules in (
        {"threshold": float(np.median(chances[:, -1]))},
        {"min_margin": float(np.median(chances[:, -1] - chances[:, -2]))},
        {"max_entropy": float(np.median(entropy(chances, base=4, axis=1)))},
        {"always_defer": ["cards"]},
    ):
        live.set_policy(changes=rules, from_policy=1, activate=True)
        routes.append({each["route"] for each in answers(traffic(60, explore=0.2))})
    assert routes == [{"act", "defer"}] * 4
    found = live.replay_policy()
    assert (found.n, found.changed, found.after) == (240, 0, found.before)
    sql("UPDATE audit SET confidence = 0 WHERE link <= 60")
    cli("policy", "replay", code=3)


def test_replay_and_diff_by_hand(live, traffic, cli_json):
    seen = answers(traffic(80, lambda i, _: i % 4 == 0))
    live.set_policy(changes={"always_defer": ["cards"]})
    kept = [i for i, each in enumerate(seen) if each["choice"] != "cards"]
    errors = sum(i % 4 == 0 for i in kept)
    found = cli_json("policy", "replay", 2, "--costs", "wrong=10,defer=1", "-o", "changed.jsonl")
    assert (found["before"]["coverage"], found["before"]["cost"]) == (1, 2.5)
    assert (found["after"]["coverage"], found["newly_deferred"]) == (len(kept) / 80, 80 - len(kept))
    assert found["after"]["risk"]["value"] == errors / len(kept)
    assert found["after"]["cost"] == pytest.approx((10 * errors + 80 - len(kept)) / 80)
    assert len(Path("changed.jsonl").read_text().splitlines()) == found["changed"]
    back = cli_json("policy", "diff", 2, 1, "--last", 80)
    assert back["newly_acted"] == found["changed"]
    assert back["differences"] == {"always_defer": [["cards"], None]}


def test_another_heads_decisions_are_left_out_of_a_replay(live, traffic, cli):
    assert "no decision to replay" in cli("policy", "replay").stdout
    traffic(5)
    traffic(7, head="second")
    found = live.replay_policy(live.fit_policy("second", max_risk=0.3, split="unlogged").policy)
    assert (found.n, found.other_heads) == (7, 5)


def test_check_passes_a_kept_promise_and_fails_a_broken_one(live, traffic, cli, sql):
    assert "promises no error rate" in cli("policy", "check", code=2).stderr
    live.set_policy(changes={"max_risk": 0.05}, activate=True)
    assert "nothing was tested" in cli("policy", "check").stderr
    traffic(600, lambda i, _: i % 25 == 24)
    assert live.check_policy().passed
    traffic(100, lambda i, _: i % 3 == 0)
    found = json.loads(cli("policy", "check", "--json", code=3).stdout)
    assert found["parts"][0]["risk"]["count"] == 24 + 34
    assert found["parts"][0]["stretch"]["value"] > 0.3
    assert live.check_policy(flip_rate=0.3).passed
    traffic(900)
    assert not live.check_policy().passed
    sql("UPDATE audit SET decided_at = decided_at - INTERVAL 8 DAY WHERE link <= 1500")
    assert live.check_policy().passed


def test_failures_that_arrive_first_raise_no_alarm(live, traffic):
    live.set_policy(changes={"max_risk": 0.05}, activate=True)
    traffic(500, lambda i, _: True if i % 25 == 0 else None)
    assert live.check_policy().passed
    assert not live.check_policy(sampled=True).passed


def test_show_explains_a_decision_and_keeps_text_as_text(live, cli, cli_json):
    live.set_policy(changes={"thresholds": {"cards": 1.0}, "fallback": "[red]desk"}, activate=True)
    reply = live.decide("pin wallet chip \x1b[2J[bold]", id="t-1")
    live.log_outcome("t-1", correction="cards")
    found = cli_json("audit", "show", "t-1")
    (field,) = found["fields"]
    assert field["probabilities"] == reply["answers"]["answer"]["probabilities"]
    assert [field[k] for k in ("threshold", "rule", "route", "correction")] == [
        1,
        "threshold",
        "defer",
        "cards",
    ]
    assert found["weights_sha256"] == live.list_runs()[0].weights_sha256
    text = cli("audit", "show", "t-1").stdout
    assert "Deferred to [red]desk: its probability of" in text
    assert "\\x1b[2J[bold]" in text
    assert len(text.splitlines()) < 12
    assert "no decision 'nope'" in cli("audit", "show", "nope", code=2).stderr


def test_an_export_can_be_checked_with_the_standard_library_alone(live, traffic, cli):
    live.set_policy(changes={"threshold": 1, "thresholds": {"cards": 0}}, activate=True)
    traffic(20)
    previous = "0" * 64
    for row in map(json.loads, cli("audit", "export").stdout.splitlines()):
        assert len(row.pop("options")) == 4
        stated, text = row.pop("hash"), json.dumps(list(row.values()), separators=(",", ":"))
        assert (row["previous_hash"], stated) == (
            previous,
            hashlib.sha256(text.encode()).hexdigest(),
        )
        previous = stated
    assert f"Chain head: 20:{previous}" in cli("audit", "verify").stdout


@pytest.mark.parametrize(
    ("change", "link", "words"),
    [
        (
            "UPDATE audit SET probabilities = [1, 0, 0, 0] WHERE link IN (4, 8)",
            4,
            "altered",
        ),
        ("UPDATE audit SET tbd = 0.9 WHERE link = 4", 4, "altered"),
        ("UPDATE audit SET policy_sha256 = NULL WHERE link = 4", 4, "altered"),
        ("DELETE FROM audit WHERE link = 3", 3, "missing"),
        ("DELETE FROM audit WHERE link >= 9", 9, "missing"),
        ("DELETE FROM audit", 1, "missing"),
        ("UPDATE policies SET rules = '{\"threshold\": 0.1}'", 1, "policy 1, which was altered"),
        ('UPDATE policies SET evidence = \'{"guarantee": "exact"}\'', 1, "policy 1"),
        ("UPDATE interactions SET state_id = 'gone' WHERE seq = 202", 2, "state"),
        ("UPDATE questions SET option_ids = list_reverse(option_ids)", 1, "question"),
        ("UPDATE states SET content = '\"x\"'", 1, "state"),
        (
            "UPDATE interactions SET propensity = 0.5 WHERE seq = 206",
            6,
            "log",
        ),
    ],
)
def test_verify_names_the_first_record_that_is_altered_or_missing(
    live, traffic, sql, cli, monkeypatch, change, link, words
):
    monkeypatch.setattr("decisiontool.workflows.audit._LINKS_PER_PAGE", 4)
    replies = traffic(10)
    assert live.verify_audit().records == 10
    sql(change)
    found = json.loads(cli("audit", "verify", "--json", code=3).stdout)
    assert (found["link"], found["id"]) == (link, replies[link - 1]["id"])
    assert words in found["problem"]


def test_a_kept_chain_head_shows_a_rewrite_that_is_consistent_in_itself(live, traffic, sql):
    traffic(5)
    kept = live.verify_audit().chain_head
    traffic(2)
    assert live.verify_audit(expect=kept).passed
    assert live.verify_audit(expect=kept.partition(":")[2]).passed
    sql("DELETE FROM interactions WHERE id IN (SELECT id FROM audit WHERE link > 4)")
    sql("DELETE FROM audit WHERE link > 4")
    assert (live.verify_audit().passed, live.verify_audit(expect=kept).link) == (True, 5)
    traffic(3)
    assert live.verify_audit().passed
    assert "rewritten" in live.verify_audit(expect=kept).problem
    assert not live.verify_audit(expect=kept.partition(":")[2]).passed


def test_the_hash_of_an_empty_chain_vouches_for_no_later_link(live, traffic, cli):
    traffic(11)
    cli("audit", "verify", "--expect", f"0:{'0' * 64}")
    cli("audit", "verify", "--expect", f"11:{'0' * 64}", code=3)


def test_links_of_the_format_before_still_verify_and_replay(live, traffic, sql):
    traffic(1)
    sql("UPDATE audit SET policy_sha256 = NULL, rule = 'always'")
    ((*values, decided_at, previous),) = sql(f"SELECT {', '.join(audit.CHAINED[:20])} FROM audit")
    text = json.dumps(
        [*values, decided_at.isoformat(timespec="microseconds"), previous], separators=(",", ":")
    )
    sql("UPDATE audit SET hash = ?", hashlib.sha256(text.encode()).hexdigest())
    traffic(1)
    assert (live.verify_audit().records, live.replay_policy().changed) == (2, 0)


def test_the_trail_outlives_its_head(live, traffic):
    (reply,) = traffic(1, head="second")
    live.remove_runs("second")
    assert live.verify_audit().passed
    assert live.show_decision(reply["id"]).fields[0].route == "act"


def test_a_burst_in_one_group_counts_once(live, labelled):
    live.set_policy(changes={"max_risk": 0.05}, activate=True)
    replies = live.decider().decide([{"state": "my pin", "group": "storm"}] * 20)
    live.log_outcomes({"id": reply["id"], "outcome": False} for reply in replies)
    assert live.check_policy().passed


def test_a_record_that_makes_no_sense_points_to_verify(live, traffic, sql, cli):
    (reply,) = traffic(1)
    sql("UPDATE audit SET probabilities = [1]")
    for command in (("audit", "show", reply["id"]), ("policy", "replay")):
        assert "Run `audit verify`" in cli(*command, code=1).stderr
