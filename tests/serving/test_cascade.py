"""Tests `decide` in front of a language model, over the real protocol."""

import json
from io import BytesIO
from pathlib import Path
from threading import Event

import pytest

from benchmarks.stand_in_llm import RawResponse, run_stand_in
from decisiontool import InputError
from decisiontool.serving.cascade import Cascade
from tests.fixtures.llm import answer_with

OPTIONS = ["billing", "cards", "fraud"]
KEY = "sk-never-stored-0123456789"

pytestmark = pytest.mark.usefixtures("fake_predictor")


@pytest.fixture
def ask(workspace, llm):
    """Decides texts in a new decider. The fake head is sure only of a text that names an option."""

    def run(*texts, **keywords):
        settings = {"options": OPTIONS, "llm_check_share": 0} | llm.keywords | keywords
        requests = (text if isinstance(text, dict) else {"state": text} for text in texts)
        return [
            reply["answers"]["answer"] for reply in workspace.decider(**settings).decide(requests)
        ]

    return run


@pytest.fixture
def set_rules(workspace):
    workspace.decide("cards", options=OPTIONS)
    return lambda **rules: workspace.set_policy(changes={"threshold": 0.9} | rules, activate=True)


def test_on_day_one_the_model_answers_everything_and_its_calls_are_audited(workspace, ask, llm):
    (answer,) = ask({"id": "a", "state": "cards"}, llm_price=(2, 10))
    (request,) = llm.requests
    read = sum(len(message["content"]) for message in request.body["messages"]) // 4
    call = {
        "model": "big",
        "check_share": 0,
        "chance": 1.0,
        "answer": "fraud",
        "input_tokens": read,
    }
    call |= {"output_tokens": 4, "cost": pytest.approx((2 * read + 40) / 1e6)}
    assert (answer["route"], answer["action"], answer["choice"]) == ("llm", "fraud", "fraud")
    assert (answer["propensity"], answer["llm"]) == (None, call)
    assert request.path == "/v1/chat/completions"
    schema = request.body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["answer"]["enum"] == OPTIONS
    (field,) = workspace.show_decision("a").fields
    assert (field.route, field.rule, field.answer, field.llm) == ("llm", "untrained", "cards", call)
    assert workspace.verify_audit().passed and not workspace.replay_policy().changed


def test_a_rule_that_is_no_threshold_earns_the_untrained_head_nothing(workspace, ask):
    ask("x")
    workspace.set_policy(changes={"always_defer": ["billing"]}, activate=True)
    assert [x["route"] for x in ask("cards", "billing")] == ["llm", "defer"]


def test_an_altered_call_breaks_the_chain(workspace, ask, sql):
    ask("x", {"state": "y", "suggestion": "cards"}, llm_model="gr\u00f6\u00dfer", llm_price=(1, 1))
    assert workspace.verify_audit().passed
    sql("UPDATE audit SET llm = replace(llm, '\"cost\":', '\"cost\":1') WHERE link = 2")
    assert workspace.verify_audit().link == 2


def test_the_head_keeps_its_own_cases_but_for_a_random_share(workspace, ask, set_rules, llm, sql):
    set_rules()
    answers = ask(*(f"cards {i}" for i in range(400)), "unclear", llm_check_share=0.1, seed=0)
    checks = [answer for answer in answers[:-1] if answer["route"] == "llm"]
    assert 22 <= len(checks) <= 58 and len(llm.requests) == len(checks) + 1
    assert {(x["action"], x["llm"]["chance"]) for x in checks} == {("fraud", 0.1)}
    assert answers[-1]["llm"]["chance"] == 1
    assert sql("SELECT count(*) FROM audit WHERE llm LIKE '%\"chance\":0.1%'") == [(400,)]
    bill = workspace.report().bill
    assert (bill.cases, bill.checks, bill.calls_avoided) == (401, len(checks), 400 - len(checks))


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (RawResponse(429), "rate_limited"),
        (RawResponse(500), "error"),
        (RawResponse(200, b"<html>"), "error"),
        (RawResponse(200, b'{"choices": []}'), "invalid_reply"),
        (answer_with("refunds"), "invalid_reply"),
        ("Not fraud, I think.", "invalid_reply"),
    ],
)
def test_a_failed_call_is_made_once_and_leaves_the_case_as_it_was(
    ask, set_rules, llm, warning_codes, response, reason
):
    set_rules()
    llm.respond = lambda request: response
    deferred, checked = ask("unclear", "cards", llm_check_share=1)
    assert (deferred["route"], deferred["action"], deferred["fallback"]) == (
        "defer",
        None,
        "review",
    )
    assert (checked["route"], checked["action"]) == ("act", "cards")
    assert deferred["llm"]["reason"] == checked["llm"]["reason"] == reason
    assert len(llm.requests) == 2 and warning_codes() == ["llm_failed"]


def test_a_call_that_hangs_times_out_while_the_others_are_answered(ask, llm):
    done = Event()
    llm.respond = lambda request: answer_with(
        "fraud" if request.case != "slow" or done.wait(60) else ""
    )
    slow, quick = ask("slow", "quick", llm_timeout=1)
    done.set()
    assert (slow["route"], slow["llm"]["reason"], quick["route"]) == ("defer", "timeout", "llm")


def test_an_interrupt_keeps_the_answers_that_were_paid_for(workspace, llm, monkeypatch):
    done, lines = Event(), [json.dumps({"id": x, "state": x}) for x in ("a", "slow", "b")]
    llm.respond = lambda x: answer_with("fraud" if x.case != "slow" or done.wait(60) else "")
    decider = workspace.decider(options=OPTIONS, **llm.keywords)
    stream = decider.stream(BytesIO("\n".join([*lines, ""]).encode()))
    assert [reply["id"] for reply in next(stream)] == ["a"]  # The slow call hasn't ended.

    def interrupt(self, escalation):
        if escalation.prepared.request.id != "slow":
            return finish(self, escalation)
        for (record_id, _), calls in self._by_request.items():
            assert record_id == "slow" or calls.futures[0].result(60)
        raise KeyboardInterrupt

    finish = Cascade.finish
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Cascade, "finish", interrupt)
        next(stream)
    done.set()
    workspace.decider(options=OPTIONS, **llm.keywords).decide(map(json.loads, lines))
    assert sorted(request.case for request in llm.requests) == ["a", "b", "slow", "slow"]


def test_a_function_that_timed_out_is_not_called_again_while_it_runs(workspace):
    done, states = Event(), []
    keywords = {"options": OPTIONS, "llm_concurrency": 1, "llm_timeout": 0.05}
    decider = workspace.decider(llm=lambda x, _: states.append(x) or done.wait(60), **keywords)
    replies = decider.decide({"state": x} for x in "abc")
    done.set()
    assert {x["answers"]["answer"]["llm"]["reason"] for x in replies} == {"timeout"}
    assert states == ["a"]


def test_a_function_that_raises_spends_nothing(workspace):
    keywords = {"llm_price": (10_000, 0), "llm_budget": 1, "llm_concurrency": 1}
    decider = workspace.decider(options=OPTIONS, llm=lambda state, options: 1 / 0, **keywords)
    replies = decider.decide({"state": x} for x in "abcd")
    assert {x["answers"]["answer"]["llm"]["reason"] for x in replies} == {"error"}


def test_an_endpoint_without_structured_output_is_asked_in_plain_text(ask, llm):
    llm.respond = lambda request: RawResponse(400) if "response_format" in request.body else "Cards"
    assert [x["action"] for x in ask("a", "b", "c", llm_concurrency=1)] == ["cards"] * 3
    assert ["response_format" in x.body for x in llm.requests] == [True, True, False, False, False]


def test_the_budget_holds_across_processes_and_counts_unlogged_calls(workspace, ask, llm):
    price = {"llm_price": (10_000, 0)}  # A cent a token, and about 60 tokens a call.
    (first,) = ask("a", logged=False, **price)
    answers = ask(*"bcdefghij", llm_budget=3, **price) + ask(*"klmnopq", llm_budget=3, **price)
    spent = len(llm.requests) * first["llm"]["cost"]
    assert 3 - 2 * first["llm"]["cost"] < spent <= 3
    reasons = [x["llm"]["reason"] for x in answers if x["route"] == "defer"]
    assert reasons == ["budget"] * (17 - len(llm.requests))
    assert workspace.report().bill.calls == len(llm.requests) - 1


def test_a_retry_is_paid_for_once(workspace, ask, llm):
    request = {"id": "a", "state": "x"}
    answers = ask(request, request, llm_price=(1, 1)) + ask(request)
    assert len(llm.requests) == 1 and answers[0] == answers[1] == answers[2]
    assert workspace.report().bill.spent == answers[0]["llm"]["cost"]


def test_cases_for_people_stay_with_people(ask, set_rules, llm):
    set_rules(always_defer=["fraud"])
    by_head, by_model = ask("fraud", "cards billing")
    assert (by_head["route"], "llm" in by_head) == ("defer", False)
    assert (by_model["route"], by_model["llm"]["reason"]) == ("defer", "not_allowed")
    assert [request.case for request in llm.requests] == ["cards billing"]


def test_the_model_cannot_overrule_an_answer_under_a_recall_goal(ask, set_rules, llm):
    set_rules(threshold=0.999, min_recall={"cards": {"recall": 0.9, "cutoff": 0.8}})
    protected, other = ask("cards", "billing")
    assert (protected["route"], other["route"]) == ("defer", "llm")


def test_a_pick_that_the_head_doubts_goes_to_a_person(ask, set_rules):
    set_rules(llm_threshold=0.1)
    assert [x["route"] for x in ask("billing", "cards billing", "fraud billing")] == [
        "act",
        "defer",
        "llm",
    ]


def test_the_key_reaches_only_the_named_endpoint(workspace, cli, llm, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with run_stand_in(lambda request: answer_with("fraud")) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        responses = [RawResponse(307, b"", f"{other.url}/chat/completions")]
        responses.append(RawResponse(401, json.dumps({"error": {"message": KEY}}).encode()))
        llm.respond = lambda request: responses.pop()
        runs = [
            cli("decide", "x", "--options", "a,b", *flags) for flags in (llm.flags, llm.flags, [])
        ]
    assert not other.requests and [x.authorization for x in llm.requests] == [f"Bearer {KEY}"] * 2
    workspace.log_stats()
    files = [path.read_bytes() for path in workspace.path.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in x for x in files) and not any(KEY in x.output for x in runs)
    assert "API key" in runs[0].stderr


def test_any_function_can_be_the_model(workspace):
    def pick(state, options, question):
        if state == "broken":
            raise RuntimeError(state)
        return {"answer": question["does_this_label_apply"] == state, "input_tokens": 5}

    labels = {"tags": {"type": "independent", "criteria": {"urgent": None, "rude": None}}}
    decider = workspace.decider(llm=pick, llm_price=(1, 1))
    replies = decider.decide({"state": x, "questions": labels} for x in ("rude", "broken"))
    answered, broken = (reply["answers"]["tags"] for reply in replies)
    assert (answered["route"], answered["action"]) == ("llm", {"urgent": False, "rude": True})
    assert (answered["llm"]["rude"]["model"], answered["llm"]["rude"]["cost"]) == ("pick", 5e-6)
    assert (broken["route"], broken["llm"]["rude"]["reason"]) == ("defer", "error")
    reply = workspace.decide("x", options=OPTIONS, llm=lambda state, options: options[-1])
    assert reply["answers"]["answer"]["action"] == "fraud"


def test_a_profile_names_the_model_but_no_run_stores_it(workspace, cli_json, llm, sql):
    table = f'url = "{llm.url}"\nmodel = "big"\nprompt = "Be brief."\nparameters = {{ seed = 7 }}'
    Path("mine.toml").write_text(f'extends = "default"\n[llm]\n{table}')
    reply = cli_json("decide", "x", "--options", "cards,fraud", "--profile", "mine.toml")
    assert reply["answers"]["answer"]["route"] == "llm" and llm.requests[0].body["seed"] == 7
    assert llm.requests[0].body["messages"][0]["content"].startswith("Be brief.")
    assert llm.url not in str(sql("FROM runs"))
    assert workspace.decide("x", options=OPTIONS)["answers"]["answer"]["route"] == "act"


def test_an_export_of_a_cascade_imports_again(workspace, ask):
    ask("a", "b")
    workspace.export_log("out.jsonl")
    assert workspace.import_log("out.jsonl").added == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"llm_model": None}, "needs both"),
        ({"llm_url": "localhost:8080"}, "needs a base URL"),
        ({"llm_url": "http://me:secret@127.0.0.1/v1"}, "can't hold a password"),
        ({"llm_budget": 5}, "needs --llm-price"),
        ({"llm_check_share": 5}, "check_share"),
        ({"llm_prompt": Path("missing.txt")}, "missing.txt"),
        ({"shadow": True}, "--shadow"),
        ({"llm": len}, "can't be combined"),
    ],
)
def test_bad_settings_are_refused_before_any_call(ask, llm, keywords, message):
    with pytest.raises(InputError, match=message) as error:
        ask("x", **keywords)
    assert not llm.requests and "secret" not in str(error.value)
