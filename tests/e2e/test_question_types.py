"""Choice, yes/no, score and independent questions, from simulation to decisions and reports."""

import json
from pathlib import Path

import numpy as np
import pytest

from decisiontool import Choice, Independent, InputError, ModelError, Noul, Score
from decisiontool.dashboard.app import Dashboard
from decisiontool.events import ignore_event
from decisiontool.learning import backbones
from decisiontool.learning.inference import predict_logits
from decisiontool.policies.manual_thresholds import (
    ThresholdKey,
    get_effective_threshold,
    with_threshold,
)
from decisiontool_runtime.arrays import to_probabilities
from decisiontool_runtime.routing.rules import Rules

PROFILES = ["by_type_profile", "candidate_profile"]


def by_type(result, metric):
    return {part.name: part.metrics[metric] for part in result.breakdowns["type"]}


@pytest.mark.parametrize("profile", PROFILES)
def test_all_four_types_go_through_the_whole_loop(
    workspace, mixed_dataset, mixed_questions, cli, request, profile
):
    simulated = workspace.simulate(mixed_dataset, profile=request.getfixturevalue(profile))
    assert simulated.interactions == 300 * 5
    start = workspace.evaluate("start")
    workspace.train()
    after = workspace.evaluate(workspace.correct().head)
    assert after.calibration_status == "temperature"
    assert len(before := by_type(start, "brier")) == 4
    assert all(by_type(after, "brier")[kind] < 0.8 * before[kind] for kind in before)
    assert workspace.evaluate(off_policy=True).metrics["accuracy"].value > 0.75
    assert workspace.select(promote=True).promoted
    assert workspace.fit_policy(max_risk=0.3, activate=True).threshold is not None

    reply = workspace.decide("stolen scam urgent hotel now", questions=mixed_questions, id="x")
    answers = reply["answers"]
    assert answers["team"]["choice"] == "fraud"
    assert answers["urgent"]["noul"] > 0.5
    assert answers["tags"]["probabilities"]["hotel"] > answers["tags"]["probabilities"]["flight"]
    cli("log", "outcome", "x", "--question", "tags", "--label", "hotel", "--correction", "no")
    assert [f.correction for f in workspace.show_decision("x").fields] == [*[None] * 4, "false"]
    assert workspace.verify_audit().passed
    cli("report", "--head", "start", "--output", "report.html")
    assert "tags: hotel/true" in Path("report.html").read_text()


def test_the_dashboard_shows_every_type(workspace, mixed_dataset, by_type_profile):
    workspace.simulate(mixed_dataset, profile=by_type_profile, n=60)
    workspace.evaluate(workspace.train(settings={"train.steps": 5}).run)
    screens = {}

    async def visit(pilot):
        for key, words in {"3": "tags: hotel/", "6": "errors in", "7": "By option"}.items():
            await pilot.press(key)
            for _ in range(200):
                await pilot.pause(0.1)
                screens[key] = "\n".join(s.text for s in app.screen._compositor.render_strips())
                if words in screens[key]:
                    break
        await pilot.press("q")

    (app := Dashboard(workspace)).run(headless=True, size=(200, 50), auto_pilot=visit)
    assert all(
        name in screens["3"] for name in ("tags: hotel/", "team: billing", "urgent: ", "when: ")
    )
    assert "errors in 400" in screens["6"]
    assert "tags" in screens["7"]


@pytest.mark.parametrize("profile", PROFILES)
def test_no_answer_depends_on_option_order_or_on_other_questions(
    workspace, mixed_dataset, make_record, load_head, request, profile
):
    path = request.getfixturevalue(profile)
    workspace.train(labels=mixed_dataset, profile=path, settings={"train.steps": 15})
    head, state = load_head(), "pin urgent now hotel"
    names = ["billing", "cards", "fraud", "travel"]
    inputs = {
        "team": Choice(criteria=dict.fromkeys(names)),
        "urgent": Noul(instructions="is urgent"),
        "when": Score(criteria=["today", "again", "now"]),
        "tags": Independent(criteria={"flight": None}),
    }

    def answers(*beside, **questions):
        p = to_probabilities(predict_logits(head, [make_record(state, **questions), *beside]))
        return {name: row[row > 0] for name, row in zip(questions, p, strict=False)}

    together = answers(**inputs)
    backwards = answers(make_record("the invoice " * 9), **dict(reversed(inputs.items())))
    for name, question in inputs.items():
        assert answers(**{name: question})[name] == pytest.approx(together[name], abs=1e-5)
        assert backwards[name] == pytest.approx(together[name], abs=1e-5)
    order = [2, 0, 3, 1]
    shuffled = answers(team=Choice(criteria=dict.fromkeys(names[i] for i in order)))["team"]
    assert shuffled == pytest.approx(together["team"][order], abs=1e-5)
    assert np.ptp(shuffled) > 0.01


@pytest.mark.parametrize("kind", ["urgent", "tags"])
def test_with_two_options_caps_log_is_full_sft(
    workspace, mixed_dataset, write_jsonl, by_type_profile, kind
):
    rows = map(json.loads, (mixed_dataset / "train.jsonl").read_text().splitlines())
    write_jsonl("two.jsonl", (row | {"targets": {kind: row["targets"][kind]}} for row in rows))
    assert workspace.simulate("two.jsonl", profile=by_type_profile).wrong > 50
    runs = [
        workspace.train(learner=name, settings={"train.steps": 30})
        for name in ("caps-log", "full-sft", "positive-sft")
    ]
    assert runs[0].criterion == pytest.approx(runs[1].criterion, abs=1e-5)
    assert runs[0].criterion != pytest.approx(runs[2].criterion, abs=1e-3)


def test_each_type_goes_to_its_own_head_which_is_made_only_when_asked(
    load_head, make_record, by_type_profile, tiny_nli_model, write_profile
):
    noul, choice = Noul(instructions="is urgent"), Choice(criteria=dict.fromkeys(["pin", "scam"]))
    pair = write_profile("pair", 'extends = "deferral"\n[head]\nbackbone = {m}', m=tiny_nli_model)
    both = predict_logits(
        load_head(profile=by_type_profile), [make_record("pin now", a=noul, b=choice)]
    )
    assert both[0] == pytest.approx(
        predict_logits(load_head(profile=pair), [make_record("pin now", a=noul)])[0]
    )
    plain = load_head(profile=by_type_profile, noul=False, score=False)
    assert both[1] == pytest.approx(predict_logits(plain, [make_record("pin now", b=choice)])[0])
    assert plain.name == "encoder"

    broken = load_head(profile=by_type_profile, **{"noul.backbone": "./absent"})
    assert predict_logits(broken, [make_record("pin now", b=choice)]).shape == (1, 2)
    with pytest.raises(ModelError, match="absent"):
        predict_logits(broken, [make_record("pin now", a=noul)])
    with pytest.raises(InputError, match=r"Unknown key 'head\.noul\.frozn'"):
        load_head(profile=by_type_profile, **{"noul.frozn": True})


def test_learning_one_yes_or_no_question_leaves_another_as_it_was(
    workspace, mixed_dataset, load_head, make_record, by_type_profile
):
    workspace.train(labels=mixed_dataset, profile=by_type_profile, settings={"train.steps": 20})
    inputs = [
        make_record("pin urgent", a=Noul(instructions="is urgent"), b=Noul(instructions="why"))
    ]
    before, after = (
        predict_logits(load_head(profile=by_type_profile), inputs),
        predict_logits(load_head(), inputs),
    )
    assert after[1] == pytest.approx(before[1], abs=1e-6)
    assert after[0] != pytest.approx(before[0], abs=0.01)


@pytest.mark.slow
@pytest.mark.real_model
def test_the_default_answers_a_mixed_request_with_no_training(workspace):
    try:
        backbones.find_backbone("cross-encoder/nli-MiniLM2-L6-H768", None, ignore_event)
        backbones.find_backbone("sentence-transformers/all-MiniLM-L6-v2", None, ignore_event)
    except ModelError as error:
        pytest.skip(str(error))
    inputs = {
        "team": Choice(criteria={"billing": "Charges and refunds", "shipping": "Deliveries"}),
        "happy": Noul(instructions="The customer is happy."),
        "mood": Score(criteria=["very negative", "neutral", "very positive"]),
        "tags": Independent(criteria=dict.fromkeys(["refund", "parcel"])),
    }
    texts = [
        "You charged me twice. This is awful, and I demand a refund.",
        "My parcel was delivered a day early, and I am delighted. Wonderful!",
    ]
    decider = workspace.decider(logged=False)
    cross, glad = (decider.decide([{"state": t, "questions": inputs}])[0]["answers"] for t in texts)
    assert (cross["team"]["choice"], glad["team"]["choice"]) == ("billing", "shipping")
    assert cross["happy"]["noul"] < 0.3 and glad["happy"]["noul"] > 0.5
    assert cross["mood"]["score"] < 0.6 and glad["mood"]["score"] > 1.4
    assert cross["tags"]["action"]["refund"] and glad["tags"]["action"]["parcel"]
    assert glad["tags"]["probabilities"]["refund"] < cross["tags"]["probabilities"]["refund"]


def test_moving_one_questions_threshold_leaves_the_others_as_they_were():
    rules = Rules(max_risk=0.1, questions={"a": {"threshold": 0.8}, "b": {"threshold": 0.6}})
    moved = with_threshold(rules, ThresholdKey("a", "true"), 0.9)
    parts = [("a", "true"), ("a", "false"), ("b", "true"), ("c", "true")]
    assert [get_effective_threshold(moved, ThresholdKey(*p)) for p in parts] == [
        0.9,
        0.8,
        0.6,
        None,
    ]
    undone = with_threshold(moved, ThresholdKey("a", "true"), None)
    assert undone == rules.model_copy(update={"max_risk": None})
