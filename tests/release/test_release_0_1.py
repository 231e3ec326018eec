"""What release 0.1 stored must open whole, and must give the answers that the release gave.

make_release_0_1.py wrote the archive with the released code. These tests use only the command
line, so that they hold however the code is arranged.
"""

import json
import shlex
import tarfile
from pathlib import Path

import pytest
from huggingface_hub import constants

ARCHIVE = Path(__file__).with_name("release_0_1.tar.xz")
with tarfile.open(ARCHIVE) as _archive:
    EXPECTED = json.load(_archive.extractfile("expected.json"))
TRAINED = [
    (log, run["name"])
    for log in ("tickets", "simulated")
    for run in EXPECTED["stored"][f"runs list --log {log}"]["runs"]
    if run["kind"] != "start"
]

# These keys hold sentences for people, whose wording may change.
PROSE = {"advice", "notes", "warnings", "toml"}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    """The test's folder holds the workspace, and the tiny models as an offline Hub cache."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def ask(cli):
    def run(command, requests=EXPECTED["requests"]):
        stdin = "".join(json.dumps(request) + "\n" for request in requests)
        replies = cli(*shlex.split(command), stdin=stdin).stdout
        return [json.loads(line) for line in replies.splitlines()]

    return run


def assert_same(found, expected, where="", tolerance=1e-5):
    """Output may gain keys, but it must keep every key and value that the release gave."""
    if isinstance(expected, dict):
        for key in expected.keys() - PROSE:
            assert key in found, f"{where}/{key} is missing"
            assert_same(found[key], expected[key], f"{where}/{key}", tolerance)
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for i, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}/{i}", tolerance)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, abs=tolerance), where
    else:
        assert found == expected, where


def answers_of(replies):
    return [reply["answers"] for reply in replies]


def test_logs_runs_reports_policies_and_decisions_read_as_before(cli_json, exported):
    for command, expected in EXPECTED["stored"].items():
        found = cli_json(*shlex.split(command))
        if command == "audit verify":  # The release's chain head covered the decisions alone.
            found["chain_head"] = found["decision_head"]
        assert_same(found, expected, command)
    assert_same(exported(), EXPECTED["rows"])


@pytest.mark.parametrize("command", EXPECTED["answers"])
def test_every_head_answers_as_before(ask, command):
    assert_same(ask(command), EXPECTED["answers"][command])


def test_every_head_evaluates_as_before(cli_json):
    """Point estimates only, since a later release may compute better intervals."""
    for command, expected in EXPECTED["evaluations"].items():
        names = ["ips", "snips"] if "--off-policy" in command else ["accuracy", "nll", "brier"]
        wanted = {key: expected[key] for key in ("head", "run_id", "n")}
        wanted["metrics"] = {name: {"value": expected["metrics"][name]["value"]} for name in names}
        assert_same(cli_json(*shlex.split(command)), wanted, command, tolerance=1e-4)


@pytest.mark.parametrize(("log", "name"), TRAINED)
def test_training_goes_on_from_every_run(cli, ask, log, name):
    """At so small a rate the weights stay where they were, and so the new head must agree."""
    if log == "tickets":  # Folds need rows that the starting head has not seen.
        rows = [row for row in EXPECTED["rows"][:30] if row["state"] and "options" in row]
        new = [row | {"id": f"new-{row['id']}", "state": f"{row['state']} now"} for row in rows]
        cli("log", "import", "-", stdin="\n".join(map(json.dumps, new)))
    flags = ["--steps", 2, "--learning-rate", 1e-9, "--log", log]
    cli("train", "--from", name, "--name", "later", *flags)
    requests = EXPECTED["requests"][:-1]
    before, after = (
        [a["answer"]["choice"] for a in answers_of(ask(command, requests))]
        for command in (
            f"decide --no-log --policy 1 --log {log} --head {h}" for h in (name, "later")
        )
    )
    assert after == before


def test_the_audit_chain_stays_intact_as_decisions_are_added(cli, cli_json, ask):
    before_inbox, with_inbox = EXPECTED["chain"], EXPECTED["stored"]["audit verify"]
    assert before_inbox["records"] < with_inbox["records"]
    ask("decide", EXPECTED["requests"][:3])
    for earlier in (before_inbox, with_inbox):
        verified = cli_json("audit", "verify", "--expect", earlier["chain_head"])
        assert verified["passed"]
        assert verified["records"] == with_inbox["records"] + 3
    cli("audit", "verify", "--expect", f"{before_inbox['records']}:{'a' * 64}", code=3)
    assert cli_json("policy", "replay")["changed"] == 0


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE outcomes SET outcome = NOT outcome",
        "UPDATE options SET name = upper(name)",
        "UPDATE runs SET name = name || '2'",
        "DELETE FROM promotions WHERE number = 1",
    ],
)
def test_the_upgrade_brings_what_the_release_stored_under_the_chain(
    cli, cli_json, sql, rebuild_audit_events, change
):
    head = cli_json("audit", "verify")["chain_head"]
    assert (
        json.loads(cli("audit", "export", "--events").stdout.splitlines()[0])["kind"] == "baseline"
    )
    sql(change)
    for noted in (head, EXPECTED["chain"]["chain_head"]):
        cli("audit", "verify", "--expect", noted, code=3)
    rebuild_audit_events()
    cli("audit", "verify")
    cli("audit", "verify", "--expect", head, code=3)


def test_a_retry_of_a_decision_in_the_inbox_is_recognised(ask):
    (reply,) = ask("decide", [EXPECTED["requests"][2] | {"id": "inbox-0"}])
    assert reply["repeated"]
    assert_same(reply["answers"], EXPECTED["answers"]["decide --no-log"][2]["answers"])


def test_importing_the_log_again_adds_nothing_and_restores_no_erased_row(cli, exported):
    cli("log", "import", "tickets.jsonl")
    assert_same(exported(), EXPECTED["rows"])


def test_the_exported_head_imports_elsewhere_and_answers_as_before(cli, cli_json, ask):
    imported = cli_json("runs", "import", "exported", "--workspace", "elsewhere")
    runs = EXPECTED["stored"]["runs list --log tickets"]["runs"]
    (original,) = (run for run in runs if run["name"] == "neighbours")
    assert imported["weights_sha256"] == original["weights_sha256"]
    expected = EXPECTED["answers"]["decide --no-log --head neighbours --policy 1"]
    replies = ask("decide --no-log --head neighbours --workspace elsewhere")
    assert_same(answers_of(replies), answers_of(expected))


def test_the_policy_file_loads_and_routes_as_before(cli, ask):
    cli("policy", "activate", "1")
    cli("policy", "set", "policy.toml", "--activate")
    expected = answers_of(EXPECTED["answers"]["decide --no-log"])
    assert {answer["route"] for each in expected for answer in each.values()} == {"act", "defer"}
    assert_same(answers_of(ask("decide --no-log")), expected)
