import hashlib
import json
import shutil

import pytest

from decisiontool_store.serving import audit_chain

pytestmark = pytest.mark.usefixtures("fake_predictor")


def test_show_explains_a_decision_and_escapes_markup(trained_workspace, cli, cli_json):
    trained_workspace.set_policy(
        changes={"thresholds": {"cards": 1.0}, "fallback": "[red]desk"}, activate=True
    )
    reply = trained_workspace.decide("cards chip \x1b[2J[bold]", id="t-1")
    trained_workspace.log_outcome("t-1", correction="cards")
    result = cli_json("audit", "show", "t-1")
    (field,) = result["fields"]
    assert field["probabilities"] == reply["answers"]["answer"]["probabilities"]
    expected = {"threshold": 1, "rule": "threshold", "route": "defer", "correction": "cards"}
    assert expected.items() <= field.items()
    assert result["weights_sha256"] == trained_workspace.list_runs()[0].weights_sha256
    text = cli("audit", "show", "t-1").stdout
    assert "Deferred to [red]desk: its probability of" in text
    assert "\\x1b[2J[bold]" in text
    assert len(text.splitlines()) < 12
    assert "no decision 'nope'" in cli("audit", "show", "nope", code=2).stderr


def test_an_export_can_be_checked_with_the_standard_library_alone(
    trained_workspace, send_traffic, cli
):
    trained_workspace.set_policy(
        changes={"threshold": 1, "thresholds": {"cards": 0}}, activate=True
    )
    send_traffic(20)
    previous = "0" * 64
    for row in map(json.loads, cli("audit", "export").stdout.splitlines()):
        assert len(row.pop("options")) == 4
        stated, text = row.pop("hash"), json.dumps(list(row.values()), separators=(",", ":"))
        assert row["previous_hash"] == previous
        assert stated == hashlib.sha256(text.encode()).hexdigest()
        previous = stated
    assert trained_workspace.verify_audit().decision_head == f"20:{previous}"
    assert trained_workspace.export_audit("records.jsonl").chain_head == f"20:{previous}"
    cli("audit", "verify", "--expect", f"20:{previous}")
    last_record, previous, covered = previous, "0" * 64, []
    for row in map(json.loads, cli("audit", "export", "--events").stdout.splitlines()):
        stated, text = row.pop("hash"), json.dumps(list(row.values()), separators=(",", ":"))
        assert row["previous_hash"] == previous
        assert stated == hashlib.sha256(text.encode()).hexdigest()
        previous = stated
        covered.append(json.loads(row["details"]).get("link_hash"))
    assert last_record in covered
    assert f"Chain head: 20:{previous}" in cli("audit", "verify").stdout


@pytest.fixture(scope="module")
def decided_template(tmp_path_factory):
    return tmp_path_factory.mktemp("decided") / "workspace"


@pytest.fixture
def decided_workspace(request, workspace, decided_template):
    """The trained workspace with ten intact decisions, whose ids are their link numbers."""
    if decided_template.exists():
        shutil.copytree(decided_template, workspace.path)
    else:
        decider = request.getfixturevalue("trained_workspace").decider()
        decider.decide({"id": str(link), "state": f"pin {link}"} for link in range(1, 11))
        assert workspace.verify_audit().records == 10
        shutil.copytree(workspace.path, decided_template)
    return workspace


@pytest.mark.parametrize(
    ("change", "link", "words"),
    [
        ("UPDATE audit SET probabilities = [1, 0, 0, 0] WHERE link IN (4, 8)", 4, "altered"),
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
        ("UPDATE interactions SET propensity = 0.5 WHERE seq = 206", 6, "log"),
    ],
)
def test_verify_names_the_first_record_that_is_altered_or_missing(
    decided_workspace, sql, cli, monkeypatch, change, link, words
):
    monkeypatch.setattr("decisiontool.serving.audit_verification._LINKS_PER_PAGE", 4)
    sql(change)
    result = json.loads(cli("audit", "verify", "--json", code=3).stdout)
    assert (result["link"], result["id"]) == (link, str(link))
    assert words in result["problem"]


def test_an_expected_chain_head_reveals_a_self_consistent_rewrite(
    trained_workspace, send_traffic, sql, rebuild_audit_events
):
    send_traffic(5)
    anchor = trained_workspace.verify_audit().chain_head
    send_traffic(2)
    assert trained_workspace.verify_audit(expect=anchor).passed
    assert trained_workspace.verify_audit(expect=anchor.partition(":")[2]).passed
    sql("DELETE FROM interactions WHERE id IN (SELECT id FROM audit WHERE link > 4)")
    sql("DELETE FROM audit WHERE link > 4")
    assert trained_workspace.verify_audit().link == 5
    rebuild_audit_events()
    assert trained_workspace.verify_audit().passed
    assert trained_workspace.verify_audit(expect=anchor).link == 5
    send_traffic(3)
    assert trained_workspace.verify_audit().passed
    assert "rewritten" in trained_workspace.verify_audit(expect=anchor).problem
    assert not trained_workspace.verify_audit(expect=anchor.partition(":")[2]).passed


def test_the_hash_of_an_empty_chain_vouches_for_no_later_link(decided_workspace, cli):
    cli("audit", "verify", "--expect", f"0:{'0' * 64}")
    cli("audit", "verify", "--expect", f"10:{'0' * 64}", code=3)


def test_links_in_the_previous_format_still_verify_and_replay(
    trained_workspace, send_traffic, sql, rebuild_audit_events
):
    send_traffic(1)
    sql("UPDATE audit SET policy_sha256 = NULL, tbd = NULL, rule = 'always'")
    ((*values, decided_at, previous),) = sql(
        f"SELECT {', '.join(audit_chain.HASHED_COLUMNS[:20])} FROM audit"
    )
    text = json.dumps(
        [*values, decided_at.isoformat(timespec="microseconds"), previous], separators=(",", ":")
    )
    sql("UPDATE audit SET hash = ?", hashlib.sha256(text.encode()).hexdigest())
    rebuild_audit_events()
    send_traffic(1)
    assert trained_workspace.verify_audit().records == 2
    assert trained_workspace.replay_policy().changed == 0
    sql("UPDATE audit SET tbd = 0.9 WHERE link = 1")
    assert trained_workspace.verify_audit().problem == "was altered"


def test_decisions_can_be_audited_after_their_head_is_removed(trained_workspace, send_traffic):
    (reply,) = send_traffic(1, head="second")
    trained_workspace.remove_runs("second")
    assert trained_workspace.verify_audit().passed
    assert trained_workspace.show_decision(reply["id"]).fields[0].route == "act"


def test_a_damaged_record_points_to_verify(trained_workspace, send_traffic, sql, cli):
    (reply,) = send_traffic(1)
    sql("UPDATE audit SET probabilities = [1]")
    for command in (("audit", "show", reply["id"]), ("policy", "replay")):
        assert "Run `audit verify`" in cli(*command, code=1).stderr
