import json
from pathlib import Path

import pytest

ONE = {
    "id": "t",
    "state": "hi",
    "options": ["cards", "Fraud Team"],
    "action": "cards",
    "propensity": 0.5,
}
TAGS = {"type": "independent", "criteria": {"spam": None, "vip": None}}


@pytest.fixture
def told(exported):
    return lambda: [(row["action"], row["outcome"], row["correction"]) for row in exported()]


def test_an_outcome_can_be_late_repeated_and_revised(workspace, cli, told):
    workspace.import_log([ONE])
    for word, expected in [("right", True), ("right", True), ("wrong", False), ("right", True)]:
        cli("log", "outcome", "t", word)
        assert told() == [("cards", expected, None)]
    cli("log", "outcome", "t", "wrong", "--time", "2020-01-01")
    stats = workspace.log_stats()
    assert (stats.right, stats.wrong, stats.pending) == (1, 0, 0)


@pytest.mark.parametrize("question", [None, "queue"])
def test_an_outcome_before_its_interaction_gives_the_same_log(workspace, cli, told, question):
    assert (
        "no interaction 't' yet"
        in cli("log", "outcome", "t", "wrong", "--correction", "fraud team").stderr
    )
    assert workspace.log_stats().orphan_outcomes == 1
    workspace.import_log([ONE | {"question_name": question}])
    assert (told(), workspace.log_stats().orphan_outcomes) == ([("cards", False, "Fraud Team")], 0)


def test_a_correction_and_an_override(workspace, cli, told, exported):
    workspace.import_log([ONE])
    cli("log", "outcome", "t", "--correction", "fraud team")
    assert told() == [("cards", False, "Fraud Team")]
    cli("log", "outcome", "t", "right", "--action", "Fraud Team")
    assert (told(), exported()[0]["propensity"]) == ([("Fraud Team", True, "Fraud Team")], None)
    assert (
        workspace.import_log(exported()).duplicates == workspace.import_log([ONE]).duplicates == 1
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("t wrong --correction billing", "isn't one of the options (cards, Fraud Team)"),
        ("t wrong --correction cards", "is its own correction"),
        ("t right --question other", "no question 'other'"),
        ("many right", "several questions, so name one: answer, tags"),
        ("many right --question tags", "each label has its own outcome"),
        ("deferred right", "no action was logged"),
    ],
)
def test_an_outcome_that_does_not_fit_its_interaction_is_refused(
    workspace, cli, sql, arguments, words
):
    tags = {"id": "many", "state": "hi", "question": TAGS, "question_name": "tags", "label": "vip"}
    deferred = {"id": "deferred", "action": None, "propensity": None, "route": "defer"}
    workspace.import_log([ONE, ONE | {"id": "many"}, tags | {"action": True}, ONE | deferred])
    assert words in cli("log", "outcome", *arguments.split(), code=2).stderr
    assert sql("SELECT count(*) FROM outcomes") == [(0,)]


def test_each_label_has_its_own_outcome(workspace, cli, told):
    row = {"id": "t", "state": "hi", "question": TAGS, "action": "yes"}
    workspace.import_log([row | {"label": "spam"}, row | {"label": "vip"}])
    cli("log", "outcome", "t", "--label", "VIP", "--correction", "no")
    assert told() == [("true", None, None), ("true", False, "false")]


def test_outcomes_in_bulk(workspace, cli, told):
    workspace.import_log([ONE | {"id": name} for name in ("007", "b", "c")])
    text = "ID;Result;Time\n007;wrong;2026-03-02\n007;right;2026-03-01\nb;yes;\nc;;\nlater;no;\n"
    counts = []
    for _ in range(2):
        result = json.loads(cli("log", "outcome", "--from", "-", "--json", stdin=text).stdout)
        counts.append([result[key] for key in ("added", "repeats", "pending", "orphans")])
    assert counts == [[4, 0, 1, 1], [0, 4, 1, 1]]
    assert [outcome for _, outcome, _ in told()] == [False, True, None]


def test_the_last_line_of_a_file_wins(workspace, told):
    workspace.import_log([ONE])
    workspace.log_outcomes({"id": "t", "outcome": outcome} for outcome in (True, False, True))
    assert told() == [("cards", True, None)]


def test_bulk_outcomes_are_all_or_nothing(workspace, cli, told):
    workspace.import_log([ONE, ONE | {"id": "u"}])
    Path("o.csv").write_text("id,outcome,correction\nt,right,\nu,wrong,billing\n")
    assert "row 3, column 'correction'" in cli("log", "outcome", "--from", "o.csv", code=2).stderr
    assert [outcome for _, outcome, _ in told()] == [None, None]
    cli("log", "outcome", "--from", "o.csv", "--skip-invalid")
    assert [outcome for _, outcome, _ in told()] == [True, None]
    assert "u,wrong,billing" in Path("o.invalid.csv").read_text()


def test_an_outcome_stays_with_the_action_that_it_judged(workspace, told):
    workspace.import_log([ONE | {"outcome": False}, ONE | {"id": "u"}])
    workspace.log_outcome("u", False, correction="Fraud Team")
    for name in "tu":
        workspace.log_outcome(name, action="Fraud Team")
    assert told() == [("Fraud Team", None, None), ("Fraud Team", True, "Fraud Team")]


NOUL = {"id": "t", "state": "hi", "question": {"type": "noul", "instructions": "?"}, "action": True}


@pytest.mark.parametrize(
    ("row", "event"),
    [
        (NOUL, {"correction": "1"}),
        (NOUL | {"question": TAGS, "label": "vip"}, {"correction": "No", "label": "VIP"}),
        (ONE, {"outcome": True, "action": "fraud-team"}),
        (ONE, {"outcome": False, "correction": "typo"}),
        (ONE, {"outcome": False, "correction": "cards"}),
    ],
)
def test_early_and_late_outcomes_end_the_same_even_when_they_do_not_fit(
    workspace, told, row, event
):
    workspace.log = "late"
    workspace.import_log([row])
    refused = workspace.log_outcomes([event | {"id": "t"}], skip_invalid=True).invalid
    workspace.use_log("late")
    late = told()
    workspace.log = "early"
    workspace.log_outcome("t", **event)
    workspace.import_log([row])
    workspace.use_log("early")
    assert (told(), workspace.log_stats().orphan_outcomes) == (late, refused)
    assert (late[0][1] is None) == bool(refused)
