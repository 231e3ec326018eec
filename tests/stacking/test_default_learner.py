"""Plain `train`, through the workspace, on logs whose truth is known."""

import json
import random
from datetime import datetime, timedelta

import numpy as np
import pytest
from safetensors.numpy import load_file

from decisiontool import InputError
from decisiontool.logs.option_catalog import make_stored_choice
from decisiontool.logs.training_rows import get_external_pick
from decisiontool.schema.records import encode_json
from decisiontool.training.fold_assignment import assign_folds
from decisiontool_store.interactions import Interaction

pytestmark = pytest.mark.usefixtures("tiny_default_profile")

TEAMS = {"billing": "4400170", "cards": "cdt-core", "fraud": "x9", "travel": "q-2"}


def logged_by_a_person(labelled, accuracy=0.8, answered=1.0):
    """The options' names mean nothing, so whatever a head knows, it has from the log."""
    draw, rows = random.Random(0), []
    for number, (text, topic) in enumerate(labelled):
        others = [team for team in TEAMS.values() if team != TEAMS[topic]]
        action = TEAMS[topic] if draw.random() < accuracy else draw.choice(others)
        outcome = (action == TEAMS[topic]) if draw.random() < answered else None
        rows.append({"id": f"r{number}", "state": text, "action": action, "outcome": outcome})
    return rows


def answers(workspace, requests, head="latest"):
    replies = workspace.decider(head, logged=False).decide(requests)
    return [reply["answers"]["answer"] for reply in replies]


def accuracy(workspace, labelled):
    found = answers(workspace, [{"state": text} for text, _ in labelled])
    return np.mean([a["choice"] == TEAMS[t] for a, (_, t) in zip(found, labelled, strict=True)])


def test_plain_train_is_calibrated_and_compared_and_every_row_can_judge_it(
    workspace, labelled_texts, cli
):
    rows = logged_by_a_person(labelled_texts[:400])
    workspace.import_log(rows)
    result = workspace.train()
    assert (result.learner, result.folds, result.calibration_status) == ("auto", 5, "temperature")
    assert result.baseline.logger.right == pytest.approx(np.mean([r["outcome"] for r in rows]))
    assert result.baseline.verdict != "worse"
    assert result.noise is None
    assert accuracy(workspace, labelled_texts[400:]) > 0.97
    assert workspace.evaluate().out_of_fold == 400
    assert "baseline" in cli("train").stdout


def test_a_log_with_no_outcomes_trains_and_says_that_it_imitates(workspace, labelled_texts, cli):
    workspace.import_log(logged_by_a_person(labelled_texts[:400], answered=0))
    assert "only imitates its logger" in " ".join(cli("train").stdout.split())
    assert accuracy(workspace, labelled_texts[400:]) > 0.95


def test_a_log_where_only_failures_are_reported_still_learns_from_its_picks(
    workspace, labelled_texts
):
    rows = logged_by_a_person(labelled_texts[:400])
    workspace.import_log([row | {"outcome": None} if row["outcome"] else row for row in rows])
    workspace.train()
    assert accuracy(workspace, labelled_texts[400:]) > 0.95


def test_pending_decisions_of_our_own_head_are_not_trained_on(workspace, labelled_texts):
    workspace.import_log(logged_by_a_person(labelled_texts[:200], answered=0.5))
    before = workspace.train()
    list(workspace.decider("latest").decide({"state": text} for text, _ in labelled_texts[200:300]))
    after = workspace.train()
    assert before.n == after.n == 200
    assert after.weights_sha256 == before.weights_sha256


def row(seq=0, state="text", **given):
    usual = {"seq": seq, "id": f"r{seq}", "question": "answer", "label": "", "action": "a"}
    usual |= {"asked": make_stored_choice("ab"), "state": encode_json(state), "weight": 1.0}
    return Interaction(**dict.fromkeys(Interaction._fields) | usual | given)


@pytest.mark.parametrize(
    ("given", "pick"),
    [
        ({}, "a"),
        ({"propensity": 0.9}, "a"),
        ({"propensity": 0.05}, None),
        ({"recommendation": "a", "propensity": 0.9}, None),
        ({"route": "act", "recommendation": "a", "propensity": 1.0}, None),
        ({"route": "act", "recommendation": "b", "propensity": 0.6}, None),
        ({"route": "act", "recommendation": "b"}, "a"),
        ({"route": "act", "recommendation": "a", "suggestion": "b"}, "b"),
        ({"route": "shadow", "recommendation": "a"}, "a"),
        ({"route": "defer", "recommendation": "b"}, "a"),
    ],
)
def test_whose_pick_counts(given, pick):
    assert get_external_pick(row(**given)) == pick


def test_copies_and_groups_stay_in_one_fold():
    texts = [f"message number {i}" for i in range(30)]
    rows = [row(i, text, group_id=f"g{i // 2}") for i, text in enumerate(texts)]
    rows += [row(30 + i, f"{text.upper()}!") for i, text in enumerate(texts)]
    fold = assign_folds(rows, 5, (), 0).fold
    assert all(fold[i] == fold[i + 30] == fold[i ^ 1] for i in range(30))
    assert sorted(fold.values()) == sorted(list(range(5)) * 12)


def test_rows_with_times_are_folded_by_period():
    rows = [row(i, f"text {i}", time=datetime(2026, 1, 1) + timedelta(i)) for i in range(20)]
    assert list(assign_folds(rows, 5, (), 0).fold.values()) == [i // 4 for i in range(20)]


def test_a_deterministic_router_with_a_blind_spot_shows_no_flips(workspace, labelled_texts):
    """It sends every travel ticket to billing. Its outcomes are clean."""
    picks = [(text, topic, topic.replace("travel", "billing")) for text, topic in labelled_texts]
    rows = [{"state": text, "action": a, "outcome": a == topic} for text, topic, a in picks]
    workspace.import_log(rows, options=list(TEAMS))
    for result in (workspace.train(), workspace.correct(), workspace.evaluate()):
        assert (result.false_right, result.false_wrong, result.noise) == (0, 0, None)
    assert answers(workspace, [{"state": "travel flight help"}])[0]["choice"] == "travel"


def test_flips_are_found_on_explored_rows_and_trained_through(workspace, labelled_texts):
    draw, rows = random.Random(0), []
    for number, (text, topic) in enumerate(labelled_texts[:400] * 4):
        action = draw.choice(list(TEAMS))
        outcome = (action == topic) != (draw.random() < 0.2)
        rows.append({"id": number, "state": text, "action": TEAMS[action], "outcome": outcome})
    workspace.import_log([each | {"propensity": 0.25} for each in rows])
    result = workspace.train()
    assert [result.false_right, result.false_wrong] == pytest.approx([0.2, 0.2], abs=0.05)
    assert accuracy(workspace, labelled_texts[400:]) > 0.95
    assert workspace.train(flip_rate=0).false_right == 0


def test_an_option_that_was_never_seen_is_answered_from_its_name(workspace, labelled_texts):
    known = [(text, topic) for text, topic in labelled_texts if topic != "travel"]
    workspace.import_log(
        [{"state": text, "action": topic, "outcome": True} for text, topic in known]
    )
    workspace.train()
    asked = [text for text, topic in labelled_texts if topic == "travel" and "travel" in text][:30]
    found = answers(workspace, [{"state": text, "options": list(TEAMS)} for text in asked])
    assert np.mean([each["choice"] == "travel" for each in found]) > 0.7
    found = answers(workspace, [{"state": text, "options": list(TEAMS)} for text, _ in known[:50]])
    assert [each["choice"] for each in found] == [topic for _, topic in known[:50]]


def refund(draw):
    fields = {"tier": draw.choice(["gold", "silver", "basic"]), "amount": draw.randrange(1000)}
    return fields, "review" if fields["tier"] == "gold" and fields["amount"] > 500 else "pay"


@pytest.mark.parametrize(
    "request_of",
    [
        lambda fields, text: {"state": text, "fields": fields},
        lambda fields, text: {"state": "", "fields": fields},
        lambda fields, text: {"state": {"text": text, **fields}},
    ],
    ids=["with text", "fields alone", "a JSON state"],
)
def test_a_rule_over_two_fields_is_learned_from_a_random_logger(
    workspace, labelled_texts, request_of
):
    draw = random.Random(0)
    cases = [(*refund(draw), draw.choice(labelled_texts)[0]) for _ in range(1900)]
    actions = [draw.choice(["pay", "review", "reject"]) for _ in cases]
    workspace.import_log(
        request_of(fields, text) | {"action": action, "outcome": action == right}
        for (fields, right, text), action in zip(cases[:1500], actions, strict=False)
    )
    workspace.train()
    found = answers(workspace, [request_of(fields, text) for fields, _, text in cases[1500:]])
    assert np.mean([a["choice"] == c[1] for a, c in zip(found, cases[1500:], strict=True)]) >= 0.98


def test_a_suggestion_is_weighed_and_likely_misroutes_are_listed(
    workspace, labelled_texts, cli_json
):
    rows = logged_by_a_person(labelled_texts, accuracy=0.9, answered=0.5)
    workspace.import_log(rows)
    workspace.train()
    vague, clear = "please help again", "stolen scam thief"
    found = answers(workspace, [{"state": text, "suggestion": "q-2"} for text in (vague, clear)])
    assert [each["choice"] for each in found] == ["q-2", "x9"]
    pairs = zip(rows, labelled_texts, strict=True)
    wrong = {r["id"] for r, (_, t) in pairs if r["outcome"] is None and r["action"] != TEAMS[t]}
    listed = cli_json("log", "suspects", "--picks", "--top", len(wrong))["suspects"]
    assert {each["id"] for each in listed} == wrong


def test_picks_need_a_head_that_learned_about_the_logger(workspace, labelled_texts):
    workspace.import_log(logged_by_a_person(labelled_texts[:50]))
    with pytest.raises(InputError, match="decisiontool train"):
        workspace.log_suspects(picks=True)


def test_an_exported_head_holds_no_word_category_or_per_row_vector(
    workspace, labelled_texts, tmp_path
):
    rows = logged_by_a_person([(f"{text} zanzibar", topic) for text, topic in labelled_texts[:333]])
    workspace.import_log([each | {"fields": {"city": "timbuktu"}} for each in rows])
    workspace.export_head(workspace.train().run, tmp_path / "head")
    for path in filter(lambda each: each.is_file(), (tmp_path / "head").rglob("*")):
        assert not any(word in path.read_bytes() for word in (b"zanzibar", b"timbuktu", b"invoice"))
        if path.suffix == ".safetensors":
            assert not any(333 in each.shape for each in load_file(path).values())


def test_gradient_training_goes_on_from_a_stack(workspace, labelled_texts):
    """Two teams swap their work, and labels teach the head the change."""
    workspace.import_log(logged_by_a_person(labelled_texts[:100]))
    parent = workspace.train().run
    requests = [{"state": text} for text, _ in labelled_texts[400:]]
    still = workspace.train(
        from_head=parent,
        settings={"labels.learning_rate": 1e-12},
        **swapped(labelled_texts, workspace),
    )
    for before, after in zip(
        *(answers(workspace, requests, h) for h in (parent, still.run)), strict=True
    ):
        assert after["probabilities"] == pytest.approx(before["probabilities"], abs=1e-4)
    workspace.train(
        from_head=parent, settings={"train.epochs": 20}, **swapped(labelled_texts, workspace)
    )
    assert (
        accuracy(
            workspace, [(text, SWAP.get(topic, topic)) for text, topic in labelled_texts[400:]]
        )
        > 0.9
    )


SWAP = {"cards": "fraud", "fraud": "cards"}


def swapped(labelled_texts, workspace):
    rows = ({"text": text, "label": TEAMS[SWAP.get(t, t)]} for text, t in labelled_texts[100:400])
    (path := workspace.path.with_name("swapped.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    return {"labels": path}


def test_going_on_from_a_stack_of_the_same_log_starts_afresh(workspace, labelled_texts):
    workspace.import_log(logged_by_a_person(labelled_texts[:100]))
    first = workspace.train()
    assert workspace.train(from_head=first.run).weights_sha256 == first.weights_sha256


def test_another_learner_can_go_on_from_a_stack_on_the_same_rows(
    workspace, labelled_texts, warnings_text
):
    workspace.import_log(logged_by_a_person(labelled_texts[:200]))
    assert workspace.train(from_head=workspace.train().run, learner="caps-brier").held_out == 20
    assert "20 of the 20 held-out rows" in warnings_text()
    assert accuracy(workspace, labelled_texts[400:]) > 0.95


def test_a_few_texts_that_always_recur_are_remembered(workspace):
    routes = {f"please help {code}": team for code, team in enumerate([*TEAMS.values()] * 3, 100)}
    rows = [{"state": text, "action": team, "outcome": True} for text, team in routes.items()] * 30
    workspace.import_log([each | {"id": number} for number, each in enumerate(rows)])
    workspace.train()
    found = answers(workspace, [{"state": text} for text in routes])
    assert [each["choice"] for each in found] == list(routes.values())


def test_options_that_never_recur_are_trained_by_gradient_with_folds(workspace, labelled_texts):
    rows = []
    for number, (text, topic) in enumerate(labelled_texts[:120]):
        options = [f"{each} {number}" for each in TEAMS]
        rows.append({"state": text, "options": options, "action": f"{topic} {number}"})
    workspace.import_log([each | {"outcome": True} for each in rows])
    result = workspace.train()
    assert result.criterion > result.start_criterion
    assert result.baseline is None
    assert workspace.evaluate().out_of_fold == 120


def test_tuning_is_kept_only_where_it_pays(workspace, labelled_texts, write_profile, tiny_model):
    """The answer is whether two topics' words occur together, which no linear model can learn."""
    tuning = (
        'extends = "tuned"\n[head]\nbackbone = {own}\n'
        "[train]\nlearning_rate = 0.02\nsteps = 150\nfolds = 2\n"
    )
    settings = {"train.tuning_profile": write_profile("tuning", tuning, own=tiny_model)}
    draw, rows = random.Random(0), []
    for text, _ in labelled_texts:
        first, second = draw.choice(["yes", "no"]), draw.choice(["today", "again"])
        action = "x9" if (first == "yes") == (second == "today") else "q-2"
        rows.append({"state": f"{first} {text.split()[0]} {second} {len(rows)}", "action": action})
    workspace.import_log([each | {"outcome": True} for each in rows])
    result = workspace.train(folds=2, settings=settings)
    assert result.tuned
    assert result.baseline.head.right > 0.9
    asked = [
        {"state": f"{first} cards {second}"}
        for first in ("yes", "no")
        for second in ("today", "again")
    ]
    assert [each["choice"] for each in answers(workspace, asked)] == ["x9", "q-2", "q-2", "x9"]
    assert workspace.evaluate().metrics["accuracy"].value > 0.9

    still = {
        "train.tuning_profile": write_profile(
            "still", tuning.replace("0.02", "1e-9"), own=tiny_model
        )
    }
    assert not workspace.train(folds=2, settings=still).tuned


def test_a_question_that_was_added_lately_is_learned(workspace, labelled_texts):
    rows = logged_by_a_person(labelled_texts[:400], accuracy=1)
    for day, each in enumerate(rows):
        each["time"] = (datetime(2025, 1, 1) + timedelta(hours=day)).isoformat()
    question = {"type": "choice", "instructions": "Who pays?", "criteria": {"k1": None, "k2": None}}
    for each in rows[340:]:
        each["question"] = question
        each["action"] = "k1" if each["action"] in ("x9", "q-2") else "k2"
    workspace.import_log(rows)
    workspace.train()
    found = answers(
        workspace,
        [{"state": t, "questions": {"answer": question}} for t, _ in labelled_texts[400:]],
    )
    expected = ["k1" if topic in ("fraud", "travel") else "k2" for _, topic in labelled_texts[400:]]
    assert np.mean([a["choice"] == e for a, e in zip(found, expected, strict=True)]) > 0.9


def test_a_question_with_no_stack_gets_the_fields_as_text(workspace, labelled_texts):
    workspace.import_log(logged_by_a_person(labelled_texts[:100]))
    workspace.train()
    other = {"type": "choice", "criteria": {"travel": None, "fraud": None}}
    questions = {
        "answer": {"type": "choice", "criteria": dict.fromkeys(TEAMS.values())},
        "new": other,
    }
    requests = [
        {"state": "help", "fields": {"about": t}, "questions": questions} for t in other["criteria"]
    ]
    first, second = (
        r["answers"] for r in workspace.decider("latest", logged=False).decide(requests)
    )
    assert [first["new"]["choice"], second["new"]["choice"]] == ["travel", "fraud"]
    assert first["answer"]["probabilities"] == pytest.approx(second["answer"]["probabilities"])


def choice(instructions, *options):
    return {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(options)}


def test_a_reworded_question_keeps_its_earlier_rows(workspace, labelled_texts):
    rows = logged_by_a_person(labelled_texts[:208], accuracy=1)
    wordings = [choice(text, *TEAMS.values()) for text in ("Team?", "Which team?", "Whose is it?")]
    workspace.import_log([r | {"question": wordings[n >= 200]} for n, r in enumerate(rows)])
    workspace.train()
    for wording in wordings:
        asked = [
            {"state": text, "questions": {"answer": wording}} for text, _ in labelled_texts[400:]
        ]
        found = [each["choice"] for each in answers(workspace, asked)]
        assert (
            np.mean(np.array(found) == [TEAMS[topic] for _, topic in labelled_texts[400:]]) > 0.95
        )


def test_another_question_with_the_same_options_gets_the_untrained_answer(
    workspace, labelled_texts
):
    fraud = choice("Is this fraud?", "yes", "no")
    rows = [
        {"state": s, "action": "yes" if t == "fraud" else "no"} for s, t in labelled_texts[:100]
    ]
    workspace.import_log([each | {"question": fraud, "outcome": True} for each in rows])
    workspace.train()
    asked = [{"state": "stolen scam", "questions": {"trip": choice("Travel?", "yes", "no")}}]
    (start,), (trained,) = (
        workspace.decider(h, logged=False).decide(asked) for h in ("start", "latest")
    )
    expected = start["answers"]["trip"]["probabilities"]
    assert trained["answers"]["trip"]["probabilities"] == pytest.approx(expected)


def test_a_stock_phrase_does_not_chain_every_group_into_one_fold():
    rows = [row(i, f"text {i % 95}", group_id=f"g{i}") for i in range(100)]
    rows += [row(100 + i, "thanks", group_id=f"g{i}") for i in range(100)]
    folds = assign_folds(rows, 5, (), 0)
    assert folds.copies_split
    assert all(folds.fold[i] == folds.fold[i + 100] == folds.fold[i % 95] for i in range(100))
    assert np.bincount(list(folds.fold.values())) == pytest.approx([40] * 5, abs=4)


def test_reports_of_mistakes_alone_do_not_discredit_the_logger(
    workspace, labelled_texts, warnings_text
):
    """The texts say nothing, so a head can do no better than to follow the suggestion."""
    vague = [(f"please help {number}", topic) for number, (_, topic) in enumerate(labelled_texts)]
    rows = logged_by_a_person(vague, accuracy=0.9)
    for each, (_, topic) in zip(rows, vague, strict=True):
        each["correction"] = None if each.pop("outcome") else TEAMS[topic]
    workspace.import_log(rows)
    workspace.train()
    assert "log settle" in warnings_text()
    found = answers(workspace, [{"state": "please help", "suggestion": t} for t in TEAMS.values()])
    assert [
        a["probabilities"][t] for a, t in zip(found, TEAMS.values(), strict=True)
    ] == pytest.approx([0.9] * 4, abs=0.07)


def test_a_child_keeps_what_its_parent_learned_from_fields(workspace):
    draw = random.Random(0)
    cases = [refund(draw) for _ in range(610)]
    rows = [{"state": "", "fields": f, "action": right, "outcome": True} for f, right in cases]
    workspace.import_log(rows[:400])
    parent = workspace.train().run
    workspace.import_log(rows[400:410], append=True)
    workspace.train(from_head=parent, n=10)
    found = answers(workspace, [{"state": "", "fields": fields} for fields, _ in cases[410:]])
    assert np.mean([a["choice"] == c[1] for a, c in zip(found, cases[410:], strict=True)]) > 0.95


def test_a_log_with_nothing_to_learn_from_is_refused(workspace):
    menus = ([f"a{number}", f"b{number}"] for number in range(30))
    workspace.import_log([{"state": menu[0], "options": menu, "action": menu[0]} for menu in menus])
    with pytest.raises(InputError, match="No question"):
        workspace.train()
