import json
from pathlib import Path

import numpy as np
import pytest

from decisiontool import Choice, Independent, InputError, ModelError, Noul, Score
from decisiontool.dashboard.app import Dashboard
from decisiontool.data import sources
from decisiontool.events import ignore
from decisiontool.learning import backbones
from decisiontool.learning.inference import predict
from decisiontool.policy.rules import Rules
from decisiontool.stats.scores import chances
from decisiontool.workflows import tuning

PROFILES = ["routed_profile", "candidate_profile"]


def by_type(result, metric):
    return {part.name: part.metrics[metric] for part in result.breakdowns["type"]}


@pytest.mark.parametrize("profile", PROFILES)
def test_all_four_types_go_through_the_whole_loop(empty, mixed, questions, cli, request, profile):
    made = empty.simulate(mixed, profile=request.getfixturevalue(profile))
    assert made.interactions == 300 * 5
    start = empty.evaluate("start")
    empty.train()
    after = empty.evaluate(empty.correct().head)
    assert after.calibration_status == "temperature"
    assert len(before := by_type(start, "brier")) == 4
    assert all(by_type(after, "brier")[kind] < 0.8 * before[kind] for kind in before)
    assert empty.evaluate(off_policy=True).metrics["accuracy"].value > 0.75
    assert empty.select(promote=True).promoted
    assert empty.fit_policy(max_risk=0.3, activate=True).threshold is not None

    reply = empty.decide("stolen scam urgent hotel now", questions=questions, id="x")
    answers = reply["answers"]
    assert (answers["team"]["choice"], answers["urgent"]["noul"] > 0.5) == ("fraud", True)
    assert answers["tags"]["probabilities"]["hotel"] > answers["tags"]["probabilities"]["flight"]
    cli("log", "outcome", "x", "--question", "tags", "--label", "hotel", "--correction", "no")
    assert [f.correction for f in empty.show_decision("x").fields] == [*[None] * 4, "false"]
    assert empty.verify_audit().passed
    cli("report", "--head", "start", "--output", "report.html")
    assert "tags: hotel/true" in Path("report.html").read_text()


def test_the_dashboard_shows_every_type(empty, mixed, routed_profile):
    empty.simulate(mixed, profile=routed_profile, n=200)
    empty.evaluate(empty.train(settings={"train.steps": 5}).run)
    seen = {}

    async def visit(pilot):
        for key, words in {"3": "tags: hotel/", "6": "errors in", "7": "By option"}.items():
            await pilot.press(key)
            for _ in range(200):
                await pilot.pause(0.1)
                seen[key] = "\n".join(s.text for s in app.screen._compositor.render_strips())
                if words in seen[key]:
                    break
        await pilot.press("q")

    (app := Dashboard(empty)).run(headless=True, size=(200, 50), auto_pilot=visit)
    assert all(
        name in seen["3"] for name in ("tags: hotel/", "team: billing", "urgent: ", "when: ")
    )
    assert "errors in 400" in seen["6"]
    assert "tags" in seen["7"]


@pytest.mark.parametrize("profile", PROFILES)
def test_no_answer_depends_on_option_order_or_on_other_questions(
    empty, mixed, record, head_of, request, profile
):
    own = request.getfixturevalue(profile)
    empty.train(labels=mixed, profile=own, settings={"train.steps": 15})
    head, state, names = head_of(), "pin urgent now hotel", ["billing", "cards", "fraud", "travel"]
    asked = {
        "team": Choice(criteria=dict.fromkeys(names)),
        "urgent": Noul(instructions="is urgent"),
        "when": Score(criteria=["today", "again", "now"]),
        "tags": Independent(criteria={"flight": None}),
    }

    def answers(*beside, **questions):
        p = chances(predict(head, [record(state, **questions), *beside]))
        return {name: row[row > 0] for name, row in zip(questions, p, strict=False)}

    together = answers(**asked)
    backwards = answers(record("the invoice " * 9), **dict(reversed(asked.items())))
    for name, question in asked.items():
        assert answers(**{name: question})[name] == pytest.approx(together[name], abs=1e-5)
        assert backwards[name] == pytest.approx(together[name], abs=1e-5)
    order = [2, 0, 3, 1]
    shuffled = answers(team=Choice(criteria=dict.fromkeys(names[i] for i in order)))["team"]
    assert shuffled == pytest.approx(together["team"][order], abs=1e-5)
    assert np.ptp(shuffled) > 0.01


@pytest.mark.parametrize("kind", ["urgent", "tags"])
def test_with_two_options_caps_log_is_full_sft(
    empty, mixed, write, head_of, record, routed_profile, questions, kind
):
    rows = map(json.loads, (mixed / "train.jsonl").read_text().splitlines())
    write("two.jsonl", (row | {"targets": {kind: row["targets"][kind]}} for row in rows))
    assert empty.simulate("two.jsonl", profile=routed_profile).wrong > 50
    runs = [
        empty.train(learner=name, settings={"train.steps": 30})
        for name in ("caps-log", "full-sft", "positive-sft")
    ]
    assert runs[0].criterion == pytest.approx(runs[1].criterion, abs=1e-5)
    assert runs[0].criterion != pytest.approx(runs[2].criterion, abs=1e-3)


def test_each_type_goes_to_its_own_head_which_is_made_only_when_asked(
    head_of, record, routed_profile, inference_model, profile_file
):
    noul, choice = Noul(instructions="is urgent"), Choice(criteria=dict.fromkeys(["pin", "scam"]))
    pair = profile_file("pair", 'extends = "deferral"\n[head]\nbackbone = {m}', m=inference_model)
    both = predict(head_of(profile=routed_profile), [record("pin now", a=noul, b=choice)])
    assert both[0] == pytest.approx(predict(head_of(profile=pair), [record("pin now", a=noul)])[0])
    plain = head_of(profile=routed_profile, noul=False, score=False)
    assert both[1] == pytest.approx(predict(plain, [record("pin now", b=choice)])[0])
    assert plain.name == "encoder"

    broken = head_of(profile=routed_profile, **{"noul.backbone": "./absent"})
    assert predict(broken, [record("pin now", b=choice)]).shape == (1, 2)
    with pytest.raises(ModelError, match="absent"):
        predict(broken, [record("pin now", a=noul)])
    with pytest.raises(InputError, match=r"Unknown key 'head\.noul\.frozn'"):
        head_of(profile=routed_profile, **{"noul.frozn": True})


def test_learning_one_yes_or_no_question_leaves_another_as_it_was(
    empty, mixed, head_of, record, routed_profile
):
    empty.train(labels=mixed, profile=routed_profile, settings={"train.steps": 20})
    asked = [record("pin urgent", a=Noul(instructions="is urgent"), b=Noul(instructions="why"))]
    before, after = predict(head_of(profile=routed_profile), asked), predict(head_of(), asked)
    assert after[1] == pytest.approx(before[1], abs=1e-6)
    assert after[0] != pytest.approx(before[0], abs=0.01)


def test_the_default_answers_a_mixed_request_with_no_training(empty):
    try:
        backbones.find("cross-encoder/nli-MiniLM2-L6-H768", None, ignore)
        backbones.find("sentence-transformers/all-MiniLM-L6-v2", None, ignore)
    except ModelError as error:
        pytest.skip(str(error))
    asked = {
        "team": Choice(criteria={"billing": "Charges and refunds", "shipping": "Deliveries"}),
        "happy": Noul(instructions="The customer is happy."),
        "mood": Score(criteria=["very negative", "neutral", "very positive"]),
        "tags": Independent(criteria=dict.fromkeys(["refund", "parcel"])),
    }
    texts = [
        "You charged me twice. This is awful, and I demand a refund.",
        "My parcel was delivered a day early, and I am delighted. Wonderful!",
    ]
    decider = empty.decider(logged=False)
    cross, glad = (decider.decide([{"state": t, "questions": asked}])[0]["answers"] for t in texts)
    assert (cross["team"]["choice"], glad["team"]["choice"]) == ("billing", "shipping")
    assert cross["happy"]["noul"] < 0.3 and glad["happy"]["noul"] > 0.5
    assert cross["mood"]["score"] < 0.6 and glad["mood"]["score"] > 1.4
    assert cross["tags"]["action"]["refund"] and glad["tags"]["action"]["parcel"]
    assert glad["tags"]["probabilities"]["refund"] < cross["tags"]["probabilities"]["refund"]


def test_an_exported_split_reads_back_as_the_same_labels(empty, mixed, routed_profile):
    empty.simulate(mixed, profile=routed_profile, n=50)
    own = empty.evaluate("start")
    empty.export_log("test.jsonl", split="test")
    assert empty.evaluate("start", data="test.jsonl").metrics == own.metrics


@pytest.mark.parametrize(
    ("name", "target", "fields"),
    [
        ("team", "Cards", [("", "cards", None)]),
        ("team", {"cards": 0.25, "fraud": 0.75}, [("", "fraud", (0, 0.25, 0.75))]),
        ("team", [0, 1, 0], [("", "cards", None)]),
        ("urgent", "no", [("", "false", None)]),
        ("urgent", 0.75, [("", "true", (0.25, 0.75))]),
        ("when", 2, [("", "2", None)]),
        ("when", "again", [("", "1", None)]),
        ("tags", ["hotel"], [("flight", "false", None), ("hotel", "true", None)]),
        ("tags", {"flight": True, "hotel": None}, [("flight", "true", None)]),
    ],
)
def test_targets_may_be_hard_or_soft(write, questions, name, target, fields):
    write("rows.jsonl", [{"state": "hi", "question": questions[name], "target": target}])
    found = sources.load("rows.jsonl", ignore).splits["all"]
    assert [(each.item, each.label, each.soft) for each in found] == fields


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        ({"team": "sales"}, "question 'team': 'sales' isn't one of the options"),
        ({"team": {"cards": 0.5}}, "sum to 1"),
        ({"urgent": 1.5}, "from 0 to 1"),
        ({"when": 3}, "'3' isn't one of"),
        ({"when": [0.5, 0.5]}, "2 probabilities for 3 options"),
        ({"tags": ["boat"]}, "'boat' isn't one of"),
        ({"other": True}, "no question for 'other'"),
        ({}, "no target"),
    ],
)
def test_a_bad_target_is_named_with_its_row(write, questions, targets, words):
    write("rows.jsonl", [{"state": "hi", "questions": questions, "targets": targets}])
    with pytest.raises(InputError, match=f"row 1: .*{words}"):
        sources.load("rows.jsonl", ignore)


@pytest.mark.parametrize("learner", ["full-sft", "full-brier"])
def test_soft_targets_are_learned_as_they_are(
    empty, labelled, write, questions, candidate_profile, learner
):
    row = {"question": questions["team"], "target": {"billing": 0.6, "cards": 0.3, "fraud": 0.1}}
    write("soft.jsonl", (row | {"state": text} for text, _ in labelled[:200]))
    run = empty.train(labels="soft.jsonl", learner=learner, profile=candidate_profile)
    entropy = -sum(p * np.log(p) for p in (0.6, 0.3, 0.1))
    assert -entropy - 0.05 < run.criterion <= -entropy
    assert empty.evaluate().metrics["soft_nll"].value == pytest.approx(-run.criterion, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "what"),
    [({"id": "a"}, "id"), ({"state": "PIN, now!"}, "state"), ({"group": "g"}, "group")],
)
def test_splits_that_share_anything_are_refused(empty, write, questions, change, what):
    row = {"questions": questions, "targets": {"urgent": True}}
    write("data/train.jsonl", [row | {"id": "a", "state": "pin now", "group": "g"}])
    other = {"id": "b", "state": "scam", "targets": {"urgent": False}}
    write("data/test.jsonl", [row | other | change])
    with pytest.raises(InputError, match=f"has the same {what} as record"):
        empty.train(labels="data")
    assert not empty.path.exists()


def test_moving_one_questions_threshold_leaves_the_others_as_they_were():
    rules = Rules(max_risk=0.1, questions={"a": {"threshold": 0.8}, "b": {"threshold": 0.6}})
    moved = tuning.with_threshold(rules, tuning.Part("a", "true"), 0.9)
    parts = [("a", "true"), ("a", "false"), ("b", "true"), ("c", "true")]
    assert [tuning.threshold_for(moved, tuning.Part(*p)) for p in parts] == [0.9, 0.8, 0.6, None]
    undone = tuning.with_threshold(moved, tuning.Part("a", "true"), None)
    assert undone == rules.model_copy(update={"max_risk": None})
