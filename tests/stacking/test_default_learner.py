"""Tests of plain `train`, through the workspace, on logs whose truth is known.

Most tests use two folds, which train twice as fast as the default five.
"""

import json
import random
import shutil
from datetime import datetime, timedelta

import numpy as np
import pytest
from safetensors.numpy import load_file

from decisiontool import InputError, Workspace

pytestmark = pytest.mark.usefixtures("tiny_default_profile")

TEAMS = {"billing": "4400170", "cards": "cdt-core", "fraud": "x9", "travel": "q-2"}


@pytest.fixture(scope="module")
def stacked_template(tmp_path_factory, tiny_profile, labelled_texts):
    workspace = Workspace(tmp_path_factory.mktemp("stacked"))
    (workspace.path / "profiles").mkdir()
    shutil.copy(tiny_profile, workspace.path / "profiles/default.toml")
    workspace.import_log(logged_by_a_person(labelled_texts[:200]))
    return workspace.path, workspace.train()


@pytest.fixture
def parent(workspace, stacked_template):
    """Copies a stack trained on 200 rows into the workspace, and returns its training result."""
    path, result = stacked_template
    shutil.copytree(path, workspace.path, dirs_exist_ok=True)
    return result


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
    replies = answers(workspace, [{"state": text} for text, _ in labelled])
    return np.mean([a["choice"] == TEAMS[t] for a, (_, t) in zip(replies, labelled, strict=True)])


def test_plain_train_calibrates_compares_and_scores_every_row_out_of_fold(
    workspace, labelled_texts
):
    rows = logged_by_a_person(labelled_texts[:400])
    workspace.import_log(rows)
    result = workspace.train()
    assert result.learner == "auto"
    assert result.folds == 5
    assert result.calibration_status == "temperature"
    assert result.baseline.logger.right == pytest.approx(np.mean([r["outcome"] for r in rows]))
    assert result.baseline.verdict != "worse"
    assert result.noise is None
    assert accuracy(workspace, labelled_texts[400:]) > 0.97
    assert workspace.evaluate().out_of_fold == 400


def test_the_command_reports_the_baseline(workspace, labelled_texts, cli):
    workspace.import_log(logged_by_a_person(labelled_texts[:60]))
    assert "baseline" in cli("train", "--folds", 2).stdout


def test_a_log_with_no_outcomes_trains_and_says_that_it_imitates(workspace, labelled_texts, cli):
    workspace.import_log(logged_by_a_person(labelled_texts[:400], answered=0))
    assert "only imitates its logger" in " ".join(cli("train", "--folds", 2).stdout.split())
    assert accuracy(workspace, labelled_texts[400:]) > 0.95


def test_a_log_where_only_failures_are_reported_still_learns_from_its_picks(
    workspace, labelled_texts
):
    rows = logged_by_a_person(labelled_texts[:400])
    workspace.import_log([row | {"outcome": None} if row["outcome"] else row for row in rows])
    workspace.train(folds=2)
    assert accuracy(workspace, labelled_texts[400:]) > 0.95


def test_pending_decisions_of_our_own_head_are_not_trained_on(workspace, labelled_texts):
    workspace.import_log(logged_by_a_person(labelled_texts[:200], answered=0.5))
    before = workspace.train(folds=2)
    list(workspace.decider("latest").decide({"state": text} for text, _ in labelled_texts[200:300]))
    after = workspace.train(folds=2)
    assert before.n == after.n == 200
    assert after.weights_sha256 == before.weights_sha256


def test_a_deterministic_router_with_a_blind_spot_shows_no_flips(workspace, labelled_texts):
    """It sends every travel ticket to billing. Its outcomes are clean."""
    picks = [(text, topic, topic.replace("travel", "billing")) for text, topic in labelled_texts]
    rows = [{"state": text, "action": a, "outcome": a == topic} for text, topic, a in picks]
    workspace.import_log(rows, options=list(TEAMS))
    for result in (workspace.train(folds=2), workspace.correct(), workspace.evaluate()):
        assert result.false_right == result.false_wrong == 0
        assert result.noise is None
    assert answers(workspace, [{"state": "travel flight help"}])[0]["choice"] == "travel"


def test_flips_are_estimated_from_explored_rows_and_corrected_for(workspace, labelled_texts):
    draw, rows = random.Random(0), []
    for number, (text, topic) in enumerate(labelled_texts[:400] * 4):
        action = draw.choice(list(TEAMS))
        outcome = (action == topic) != (draw.random() < 0.2)
        rows.append({"id": number, "state": text, "action": TEAMS[action], "outcome": outcome})
    workspace.import_log([each | {"propensity": 0.25} for each in rows])
    result = workspace.train(folds=2)
    assert [result.false_right, result.false_wrong] == pytest.approx([0.2, 0.2], abs=0.05)
    assert accuracy(workspace, labelled_texts[400:]) > 0.95
    assert workspace.train(flip_rate=0, folds=2).false_right == 0


def test_an_option_that_was_never_seen_is_answered_from_its_name(workspace, labelled_texts):
    known = [(text, topic) for text, topic in labelled_texts if topic != "travel"]
    workspace.import_log(
        [{"state": text, "action": topic, "outcome": True} for text, topic in known]
    )
    workspace.train(folds=2)
    requests = [text for text, topic in labelled_texts if topic == "travel" and "travel" in text][
        :30
    ]
    replies = answers(workspace, [{"state": text, "options": list(TEAMS)} for text in requests])
    assert np.mean([each["choice"] == "travel" for each in replies]) > 0.7
    replies = answers(
        workspace, [{"state": text, "options": list(TEAMS)} for text, _ in known[:50]]
    )
    assert [each["choice"] for each in replies] == [topic for _, topic in known[:50]]


def refund(draw):
    fields = {"tier": draw.choice(["gold", "silver", "basic"]), "amount": draw.randrange(1000)}
    return fields, "review" if fields["tier"] == "gold" and fields["amount"] > 500 else "pay"


@pytest.mark.parametrize(
    "make_request",
    [
        lambda fields, text: {"state": text, "fields": fields},
        lambda fields, text: {"state": "", "fields": fields},
        lambda fields, text: {"state": {"text": text, **fields}},
    ],
    ids=["with text", "fields alone", "a JSON state"],
)
def test_a_rule_over_two_fields_is_learned_from_a_random_logger(
    workspace, labelled_texts, make_request
):
    draw = random.Random(0)
    cases = [(*refund(draw), draw.choice(labelled_texts)[0]) for _ in range(1200)]
    actions = [draw.choice(["pay", "review", "reject"]) for _ in cases]
    workspace.import_log(
        make_request(fields, text) | {"action": action, "outcome": action == right}
        for (fields, right, text), action in zip(cases[:1000], actions, strict=False)
    )
    workspace.train(folds=2)
    replies = answers(workspace, [make_request(fields, text) for fields, _, text in cases[1000:]])
    assert (
        np.mean([a["choice"] == c[1] for a, c in zip(replies, cases[1000:], strict=True)]) >= 0.98
    )


def test_a_suggestion_is_weighed_and_likely_misroutes_are_listed(
    workspace, labelled_texts, cli_json
):
    rows = logged_by_a_person(labelled_texts, accuracy=0.9, answered=0.5)
    workspace.import_log(rows)
    workspace.train(folds=2)
    vague, clear = "please help again", "stolen scam thief"
    replies = answers(workspace, [{"state": text, "suggestion": "q-2"} for text in (vague, clear)])
    assert [each["choice"] for each in replies] == ["q-2", "x9"]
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
    workspace.export_head(workspace.train(folds=2).run, tmp_path / "head")
    for path in filter(lambda each: each.is_file(), (tmp_path / "head").rglob("*")):
        assert not any(word in path.read_bytes() for word in (b"zanzibar", b"timbuktu", b"invoice"))
        if path.suffix == ".safetensors":
            assert not any(333 in each.shape for each in load_file(path).values())


def test_gradient_training_continues_from_a_stack(workspace, labelled_texts, parent, tmp_path):
    """Two teams swap their work, and labels teach the head the change."""
    swap = {"cards": "fraud", "fraud": "cards"}
    swapped = [(text, swap.get(topic, topic)) for text, topic in labelled_texts]
    rows = ({"text": text, "label": TEAMS[topic]} for text, topic in swapped[200:400])
    (labels := tmp_path / "swapped.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"labels.learning_rate": 1e-12, "train.steps": 2}
    unchanged = workspace.train(from_head=parent.run, labels=labels, settings=settings)
    requests = [{"state": text} for text, _ in labelled_texts[400:]]
    before, after = (answers(workspace, requests, result.run) for result in (parent, unchanged))
    for first, second in zip(before, after, strict=True):
        assert second["probabilities"] == pytest.approx(first["probabilities"], abs=1e-4)
    workspace.train(from_head=parent.run, labels=labels, settings={"train.epochs": 20})
    assert accuracy(workspace, swapped[400:]) > 0.9


def test_continuing_from_a_stack_of_the_same_log_starts_afresh(workspace, parent):
    assert workspace.train(from_head=parent.run).weights_sha256 == parent.weights_sha256


def test_another_learner_can_continue_from_a_stack_on_the_same_rows(
    workspace, labelled_texts, parent, warning_codes, warnings_text
):
    assert workspace.train(from_head=parent.run, learner="caps-brier").held_out == 20
    assert "leaked_rows" in warning_codes()
    assert "20 of the 20" in warnings_text()
    assert accuracy(workspace, labelled_texts[400:]) > 0.95


def test_a_few_texts_that_always_recur_are_remembered(workspace):
    routes = {f"please help {code}": team for code, team in enumerate([*TEAMS.values()] * 3, 100)}
    rows = [{"state": text, "action": team, "outcome": True} for text, team in routes.items()] * 30
    workspace.import_log([each | {"id": number} for number, each in enumerate(rows)])
    workspace.train(folds=2)
    replies = answers(workspace, [{"state": text} for text in routes])
    assert [each["choice"] for each in replies] == list(routes.values())


def test_options_that_never_recur_are_trained_by_gradient_with_folds(workspace, labelled_texts):
    rows = []
    for number, (text, topic) in enumerate(labelled_texts[:120]):
        options = [f"{each} {number}" for each in TEAMS]
        rows.append({"state": text, "options": options, "action": f"{topic} {number}"})
    workspace.import_log([each | {"outcome": True} for each in rows])
    result = workspace.train(folds=2, settings={"train.min_steps": 20})
    assert result.criterion > result.start_criterion
    assert result.baseline is None
    assert workspace.evaluate().out_of_fold == 120


def test_fine_tuning_is_kept_only_where_it_helps(
    workspace, labelled_texts, write_profile, tiny_model
):
    """The answer is whether two topics' words occur together, which no linear model can learn."""
    tuning = (
        'extends = "tuned"\n[head]\nbackbone = {own}\n'
        "[train]\nlearning_rate = 0.02\nsteps = 100\nfolds = 2\n"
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
    requests = [
        {"state": f"{first} cards {second}"}
        for first in ("yes", "no")
        for second in ("today", "again")
    ]
    assert [each["choice"] for each in answers(workspace, requests)] == ["x9", "q-2", "q-2", "x9"]
    assert workspace.evaluate().metrics["accuracy"].value > 0.9

    frozen = tuning.replace("0.02", "1e-9").replace("100", "2")
    settings = {"train.tuning_profile": write_profile("frozen", frozen, own=tiny_model)}
    assert not workspace.train(folds=2, settings=settings).tuned


def test_a_question_that_was_added_lately_is_learned(workspace, labelled_texts):
    rows = logged_by_a_person(labelled_texts[:400], accuracy=1)
    for day, each in enumerate(rows):
        each["time"] = (datetime(2025, 1, 1) + timedelta(hours=day)).isoformat()
    question = {"type": "choice", "instructions": "Who pays?", "criteria": {"k1": None, "k2": None}}
    for each in rows[340:]:
        each["question"] = question
        each["action"] = "k1" if each["action"] in ("x9", "q-2") else "k2"
    workspace.import_log(rows)
    workspace.train(folds=2)
    replies = answers(
        workspace,
        [{"state": t, "questions": {"answer": question}} for t, _ in labelled_texts[400:]],
    )
    expected = ["k1" if topic in ("fraud", "travel") else "k2" for _, topic in labelled_texts[400:]]
    assert np.mean([a["choice"] == e for a, e in zip(replies, expected, strict=True)]) > 0.9


def test_a_question_with_no_stack_gets_the_fields_as_text(workspace, parent):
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
    workspace.train(folds=2)
    for wording in wordings:
        requests = [
            {"state": text, "questions": {"answer": wording}} for text, _ in labelled_texts[400:]
        ]
        choices = np.array([each["choice"] for each in answers(workspace, requests)])
        assert np.mean(choices == [TEAMS[topic] for _, topic in labelled_texts[400:]]) > 0.95


def test_another_question_with_the_same_options_gets_the_untrained_answer(
    workspace, labelled_texts
):
    fraud = choice("Is this fraud?", "yes", "no")
    rows = [
        {"state": s, "action": "yes" if t == "fraud" else "no"} for s, t in labelled_texts[:100]
    ]
    workspace.import_log([each | {"question": fraud, "outcome": True} for each in rows])
    workspace.train(folds=2)
    requests = [{"state": "stolen scam", "questions": {"trip": choice("Travel?", "yes", "no")}}]
    (start,), (trained,) = (
        workspace.decider(h, logged=False).decide(requests) for h in ("start", "latest")
    )
    expected = start["answers"]["trip"]["probabilities"]
    assert trained["answers"]["trip"]["probabilities"] == pytest.approx(expected)


def test_reports_of_mistakes_alone_do_not_discredit_the_logger(
    workspace, labelled_texts, warning_codes
):
    """The texts say nothing, so a head can do no better than to follow the suggestion."""
    vague = [(f"please help {number}", topic) for number, (_, topic) in enumerate(labelled_texts)]
    rows = logged_by_a_person(vague, accuracy=0.9)
    for each, (_, topic) in zip(rows, vague, strict=True):
        each["correction"] = None if each.pop("outcome") else TEAMS[topic]
    workspace.import_log(rows)
    workspace.train(folds=2)
    assert "pending_read_as_right" in warning_codes()
    replies = answers(
        workspace, [{"state": "please help", "suggestion": t} for t in TEAMS.values()]
    )
    trust = [a["probabilities"][t] for a, t in zip(replies, TEAMS.values(), strict=True)]
    assert trust == pytest.approx([0.9] * 4, abs=0.07)


def test_a_child_keeps_what_its_parent_learned_from_fields(workspace):
    draw = random.Random(0)
    cases = [refund(draw) for _ in range(610)]
    rows = [{"state": "", "fields": f, "action": right, "outcome": True} for f, right in cases]
    workspace.import_log(rows[:400])
    parent = workspace.train(folds=2).run
    workspace.import_log(rows[400:410], append=True)
    workspace.train(from_head=parent, n=10, folds=2)
    replies = answers(workspace, [{"state": "", "fields": fields} for fields, _ in cases[410:]])
    assert np.mean([a["choice"] == c[1] for a, c in zip(replies, cases[410:], strict=True)]) > 0.95


def test_a_log_with_nothing_to_learn_from_is_refused(workspace):
    option_sets = ([f"a{number}", f"b{number}"] for number in range(30))
    workspace.import_log(
        [{"state": options[0], "options": options, "action": options[0]} for options in option_sets]
    )
    with pytest.raises(InputError, match="No question"):
        workspace.train(folds=2)
