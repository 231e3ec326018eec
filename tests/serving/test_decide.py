import hashlib
import json
from collections import Counter
from dataclasses import replace

import pytest
from filelock import FileLock

from decisiontool import DecisionToolError, Score
from decisiontool_runtime.schema import api
from decisiontool_runtime.schema.questions import build_choice
from decisiontool_store import inbox
from decisiontool_store.serving import audit_chain
from tests.serving.fake_program import start_program

ASK = {"state": "my pin wallet", "options": ["billing", "cards", "fraud"]}
MIXED = {
    "model": "anything",
    "state": {"note": "stolen wallet"},
    "questions": {
        "wake": {"type": "noul", "instructions": "is urgent"},
        "crew": {"type": "choice", "criteria": {"cards": "pin", "fraud": None}},
        "harm": {"type": "score", "criteria": ["no", "charge", "stolen"]},
        "tags": {"type": "independent", "criteria": {"travel": None, "fraud": None}},
    },
}


@pytest.fixture
def tickets_log(simulated_workspace, fake_predictor):
    """The simulated workspace, in which a `FakePredictor` answers for every head."""
    return simulated_workspace


@pytest.fixture
def decide(cli):
    """Pipes requests through the `decide` command, and returns its replies."""

    def run(requests, *flags, code=0):
        lines = [r if isinstance(r, bytes) else json.dumps(r).encode() for r in requests]
        result = cli("decide", *flags, stdin=b"\n".join(lines), code=code)
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run


def test_the_top_option_is_taken_and_logged_as_pending(simulated_workspace, decide, exported):
    (reply,) = decide([ASK | {"id": "007", "subject": "ann", "meta": {"k": 1}}])
    answer = reply["answers"]["answer"]
    assert (reply["id"], reply["model"], reply["policy"]) == ("007", "start", 1)
    assert reply["usage"] == {"input_tokens": 5, "output_tokens": 0}
    assert list(answer["probabilities"]) == ASK["options"]
    assert sum(answer["probabilities"].values()) == pytest.approx(1, abs=1e-12)
    top = max(answer["probabilities"], key=answer["probabilities"].get)
    assert answer["choice"] == answer["action"] == top
    assert (answer["route"], answer["propensity"]) == ("act", 1)
    expected = {"id": "007", "action": top, "outcome": None, "subject": "ann", "meta": {"k": 1}}
    assert expected.items() <= exported()[-1].items()


def test_deciding_gives_the_probabilities_that_eval_measured(
    trained_workspace, decide, exported, tmp_path
):
    trained_workspace.correct()
    trained_workspace.evaluate(output="answers.jsonl")
    trained_workspace.select(promote=True, force=True)
    asked = [{"state": r["state"], "options": r["options"]} for r in exported("--split", "test")]
    for reply, line in zip(decide(asked), (tmp_path / "answers.jsonl").open(), strict=True):
        assert reply["model"].endswith("+temperature")
        assert reply["answers"]["answer"]["probabilities"] == pytest.approx(
            json.loads(line)["probabilities"], abs=1e-5
        )


def test_all_four_question_types_are_answered_and_take_outcomes(decide, tickets_log, exported):
    (reply,) = decide([MIXED])
    wake, crew, harm, tags = reply["answers"].values()
    assert wake["action"] == (wake["noul"] > 0.5)
    assert "confidence" not in wake
    assert harm["score"] == pytest.approx(sum(int(k) * p for k, p in harm["probabilities"].items()))
    assert harm["legend"] == {"0": "no", "1": "charge", "2": "stolen"}
    assert tags["action"] == {label: p > 0.5 for label, p in tags["probabilities"].items()}
    tickets_log.log_outcome(reply["id"], True, question="crew")
    rows = exported()[400:]
    assert [(r["question_name"], r.get("label"), r["outcome"]) for r in rows] == [
        ("wake", None, None),
        ("crew", None, True),
        ("harm", None, None),
        ("tags", "travel", None),
        ("tags", "fraud", None),
    ]
    assert rows[1]["action"] == crew["action"]


def test_confidences_follow_the_system_one_formulas():
    def confidence(question, p):
        taken = api.FieldDecision(
            p, p.index(max(p)), max(p), 0, 1.0, "passed", None, None, "", None
        )
        return api.build_answer(question, [taken])["confidence"]

    assert confidence(build_choice("abc"), [0.7, 0.2, 0.1]) == pytest.approx(0.55)
    assert confidence(Score(criteria=list("abcd")), [0.05, 0.7, 0.2, 0.05]) == pytest.approx(0.65)
    assert confidence(build_choice("a"), [1.0]) == confidence(Score(criteria=["a"]), [1.0]) == 1


def test_exploring_takes_each_action_as_often_as_its_logged_propensity(
    tickets_log, decide, exported
):
    answers = [r["answers"]["answer"] for r in decide([ASK] * 3000, "--explore", 0.3, "--seed", 0)]
    expected = {name: 0.7 * p + 0.1 for name, p in answers[0]["probabilities"].items()}
    assert {a["action"]: a["propensity"] for a in answers} == pytest.approx(expected, abs=1e-6)
    shares = {name: n / 3000 for name, n in Counter(a["action"] for a in answers).items()}
    assert shares == pytest.approx(expected, abs=0.03)
    logged = [(row["action"], row["propensity"]) for row in exported()[400:]]
    assert logged == [(a["action"], a["propensity"]) for a in answers]


def test_a_bad_line_gets_an_error_line_and_the_rest_go_on(decide, simulated_workspace, exported):
    bad = {
        "usable JSON": b'{"state": ',
        "isn't UTF-8": b'"\xff"',
        "nested more than 64": b"[" * 100_000,
        "must be a JSON object": [1],
        "state: it is empty": {"id": "x", "options": ["a"]},
        "state: it must be text": ASK | {"state": 5},
        "Did you mean 'options'": {"state": "a", "option": ["a"]},
        "listed twice": ASK | {"options": ["a", "a"]},
        "must be a list": ASK | {"options": "a,b"},
        "not both": ASK | {"questions": MIXED["questions"]},
        "needs instructions": {"state": "a", "questions": {"q": {"type": "noul"}}},
        "can't read images": ASK | {"state": {"images": ["a.png"]}},
        "already has an interaction": ASK | {"id": exported()[0]["id"]},
    }
    first, *errors, last = decide([ASK, *bad.values(), b"  ", ASK], code=2)
    for line, (words, reply) in enumerate(zip(bad, errors, strict=True), 2):
        assert words in reply["error"]
        assert reply["line"] == line
        assert "answers" not in reply
    assert errors[4]["id"] == "x"
    assert first["answers"] == last["answers"]
    assert simulated_workspace.log_stats().interactions == 402


def test_a_retry_gets_the_logged_reply_and_is_not_logged_again(
    decide, trained_workspace, fake_predictor
):
    requests = [ASK | {"id": str(i)} for i in range(20)]
    first = decide(requests, "--explore", 1)
    assert trained_workspace.log_stats().interactions == 220
    trained_workspace.select("second", promote=True)
    again = decide([*requests, ASK | {"id": "0", "state": "other"}], "--explore", 1, code=2)
    assert "another request" in again.pop()["error"]
    assert again == [reply | {"repeated": True} for reply in first]
    assert trained_workspace.log_stats().interactions == 220


def test_a_running_decider_keeps_up_with_the_store(tickets_log):
    tickets_log.log = "tickets"
    decider = tickets_log.decider()
    asked = [ASK | {"id": "1", "options": ["New", "b"]}, ASK | {"options": ["new", "b"]}]
    assert all("answers" in reply for reply in decider.decide(asked))
    assert [o.offered for o in tickets_log.log_stats().options if o.option.lower() == "new"] == [2]
    tickets_log.import_log([{"id": "2", "state": "help", "action": "cards"}])
    assert "already has" in decider.decide([ASK | {"id": "2"}])[0]["error"]
    tickets_log.remove_log("tickets")
    with pytest.raises(DecisionToolError, match="has been removed"):
        decider.decide([ASK])


def test_an_id_whose_receipt_has_expired_is_refused(tickets_log, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_RECEIPTS", 1)
    tickets_log.decider().decide([ASK | {"id": "old"}, ASK | {"id": "new"}])
    assert tickets_log.log_stats().interactions == 402
    old, new = tickets_log.decider().decide([ASK | {"id": "old"}, ASK | {"id": "new"}])
    assert "already has" in old["error"]
    assert new["repeated"]


def test_a_generated_id_is_taken_while_it_is_still_in_the_inbox(tickets_log):
    decider = tickets_log.decider()
    (first,) = decider.decide([ASK])
    (second,) = decider.decide([ASK | {"id": first["id"], "state": "another text"}])
    assert "already used" in second["error"]
    assert tickets_log.log_stats().interactions == 401


def test_two_decisions_under_one_id_in_the_inbox_are_both_kept(tickets_log):
    tickets_log.decider().decide([ASK])
    ((_, log_id, first),) = inbox.read_oldest(tickets_log.path, 1)
    inbox.append_decisions(
        tickets_log.path, log_id, [(replace(first, token="t", state='"another"'), None)]
    )
    assert tickets_log.show_decision(f"{first.id}~t").state == "another"
    assert tickets_log.verify_audit().passed


def test_large_entries_are_compacted_and_flushed_a_few_at_a_time(tickets_log, monkeypatch):
    labels = {f"label {i}": "visa " * 40 for i in range(100)}
    asked = {"tags": {"type": "independent", "criteria": labels}}
    replies = tickets_log.decider().decide([{"state": "pin", "questions": asked}] * 3)
    # Storing the question once for each label would take 6 MB.
    assert (tickets_log.path / inbox.INBOX_FILE).stat().st_size < 500_000
    monkeypatch.setattr(inbox, "_CHARACTERS_AT_ONCE", 1000)
    assert len(inbox.read_oldest(tickets_log.path, 10)) == 1
    for reply in replies:
        assert len(tickets_log.show_decision(reply["id"]).fields) == 100


def test_the_logs_options_under_another_question_get_the_same_answer_and_a_warning(
    trained_workspace, warning_codes, warnings_text
):
    names, decider = ["billing", "cards", "fraud", "travel"], trained_workspace.decider()

    def probabilities(question, names):
        questions = {question: {"type": "choice", "criteria": dict.fromkeys(names)}}
        (reply,) = decider.decide([{"state": "stolen", "questions": questions}])
        return list(reply["answers"][question]["probabilities"].values())

    expected = probabilities("answer", names)
    assert "similar_question" not in warning_codes()
    assert probabilities("team", map(str.upper, names)) == expected
    assert "similar_question" in warning_codes()
    assert "'answer'" in warnings_text()


def test_a_misspelt_log_gets_a_warning(tickets_log, warning_codes, warnings_text):
    tickets_log.log = "tikets"
    tickets_log.decider()
    assert warning_codes() == ["unknown_log"]
    assert "tickets" in warnings_text()


def test_an_import_adds_the_outcome_of_a_decided_ticket(tickets_log):
    tickets_log.log = "tickets"
    action = tickets_log.decide("my pin", id="T-1")["answers"]["answer"]["action"]
    row = {"id": "T-1", "state": "Subject\n\nmy pin", "action": action, "outcome": True}
    result = tickets_log.import_log([row])
    assert (result.duplicates, result.outcomes_added) == (1, 1)
    assert tickets_log.log_stats().pending == 0


def test_no_log_logs_nothing(decide, tickets_log, sql):
    assert "answers" in decide([ASK], "--no-log")[0]
    assert tickets_log.log_stats().interactions == 400
    assert sql("SELECT count(*) FROM audit") == [(0,)]


def test_a_person_can_decide_one_text_among_the_logs_options(cli, cli_json, tickets_log):
    assert cli("decide", "travel abroad", "--options", "cards,travel").stdout.startswith("travel\n")
    cli("decide", "help", "--options", "yes,no")
    reply = cli_json("decide", "fraud scam")
    options = list(reply["answers"]["answer"]["probabilities"])
    assert options == ["billing", "cards", "fraud", "travel"]
    assert tickets_log.log_outcome(reply["id"], "right").orphans == 0


def test_a_new_log_is_created_and_uses_another_logs_head_only_if_named(
    decide, trained_workspace, tiny_profile
):
    assert decide([ASK], "--log", "new", "--profile", tiny_profile)[0]["model"] == "start-tiny"
    assert decide([ASK], "--log", "new", "--head", "first")[0]["model"] == "first"
    logs = [(log.name, log.interactions, log.current) for log in trained_workspace.list_logs()]
    assert logs == [("tickets", 200, True), ("new", 2, False)]


def test_promotions_and_rollbacks_stack(decide, trained_workspace, cli, cli_json):
    def live():
        return decide([ASK], "--no-log")[0]["model"]

    assert live() == "first"
    assert cli_json("select", "--promote", "--force")["promoted"]
    assert live() == "second"
    trained_workspace.train(name="third")
    assert live() == "second"
    assert cli_json("select", "--promote", "--force")["promoted"]
    assert live() == "third"
    undone = cli_json("select", "--rollback")
    assert (undone["head"], undone["selected_step"], undone["promoted"]) == ("second", 1, True)
    assert live() == "second"
    cli("select", "third", "--promote", "--force")
    trained_workspace.remove_runs("second")
    assert [cli_json("select", "--rollback")["head"] for _ in range(2)] == ["first", "start"]
    assert live() == "start"
    cli("select", "--rollback", code=2)


def test_every_decision_has_a_link_in_the_hash_chain(decide, sql, tickets_log):
    (reply,) = decide([ASK], "--explore", 0.5)
    tickets_log.log_stats()
    decide([MIXED, ASK])
    rows = sql(f"SELECT {', '.join(audit_chain.HASHED_COLUMNS)}, hash FROM audit ORDER BY link")
    records = [dict(zip((*audit_chain.HASHED_COLUMNS, "hash"), row, strict=True)) for row in rows]
    previous = "0" * 64
    for link, record in enumerate(records, 1):
        assert (record["link"], record["previous_hash"]) == (link, previous)
        record["decided_at"] = record["decided_at"].isoformat(timespec="microseconds")
        text = json.dumps(
            [record[name] for name in audit_chain.HASHED_COLUMNS], separators=(",", ":")
        )
        assert record["hash"] == (previous := hashlib.sha256(text.encode()).hexdigest())
    first, answer = records[0], reply["answers"]["answer"]
    assert len(records) == 7
    assert first["probabilities"] == list(answer["probabilities"].values())
    assert (first["action"], first["propensity"]) == (answer["action"], answer["propensity"])
    assert [(first["weights_sha256"],)] == sql("SELECT weights_sha256 FROM runs")
    salted = "SELECT sha256(salt::TEXT || content) FROM states WHERE content = '\"my pin wallet\"'"
    assert [(first["state_digest"],)] == sql(salted)


def test_an_interrupted_flush_adds_nothing_twice(decide, tickets_log, monkeypatch, sql):
    decide([ASK] * 3)
    with monkeypatch.context() as patch:
        patch.setattr(inbox, "discard", lambda *_: None)
        assert tickets_log.log_stats().interactions == 403
    assert inbox.read_last_number(tickets_log.path) == 3
    assert tickets_log.log_stats().interactions == 403
    assert sql("SELECT count(*) FROM audit") == [(3,)]
    assert inbox.read_last_number(tickets_log.path) == 0


def test_decide_works_as_a_co_process_even_while_the_store_is_held(tickets_log):
    with start_program(tickets_log, "decide") as child:

        def ask(name):
            print(json.dumps(ASK | {"id": name}), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())["id"]

        assert ask("a") == "a"
        assert tickets_log.log_outcome("a", True).orphans == 0
        with FileLock(tickets_log.path / "store.lock"):
            assert [ask(name) for name in "bc"] == ["b", "c"]
        child.stdin.close()
        assert child.wait(60) == 0
    assert tickets_log.log_stats().interactions == 403


LONG = "cards pin " * 15 + "fraud scam stolen " * 40


@pytest.mark.parametrize(
    ("learner", "setting", "overlong", "action"),
    [
        ("auto", "chunk", "chunked", "fraud"),
        # Only the encoder has a window. A stack's word features still read the rest of the text.
        ("auto", "truncate", "truncated", "fraud"),
        ("auto", "defer", "deferred", None),
        ("caps-brier", "chunk", "chunked", "fraud"),
        ("caps-brier", "truncate", "truncated", "cards"),
    ],
)
def test_a_long_text_is_handled_as_the_profile_says_and_reported_in_the_reply(
    simulated_workspace, decide, exported, events, learner, setting, overlong, action
):
    simulated_workspace.log = "tickets"
    simulated_workspace.import_log(
        [{"state": LONG, "action": "fraud", "outcome": True, "time": "2020-01-01"}]
    )
    simulated_workspace.train(learner=learner, settings={"head.overlong": setting})
    noted = [event.text for event in events if "too long" in getattr(event, "text", "")]
    assert len(noted) == (setting != "chunk")
    short, long = decide(
        [ASK, ASK | {"state": LONG}], "--head", "latest", "--explore", 0.5 * (action is None)
    )
    answer = long["answers"]["answer"]
    assert "overlong" not in short
    assert (long["overlong"], answer["action"]) == (overlong, action)
    assert (answer["route"], answer["propensity"]) == (("act", 1) if action else ("defer", None))
    assert exported()[-1]["route"] == answer["route"]
