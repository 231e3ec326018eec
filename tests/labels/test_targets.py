import numpy as np
import pytest

from decisiontool import InputError
from decisiontool.data.datasets import loader
from decisiontool.events import ignore_event


def test_an_exported_split_reads_back_as_the_same_labels(workspace, mixed_dataset, by_type_profile):
    workspace.simulate(mixed_dataset, profile=by_type_profile, n=50)
    expected = workspace.evaluate("start")
    workspace.export_log("test.jsonl", split="test")
    assert workspace.evaluate("start", data="test.jsonl").metrics == expected.metrics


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
def test_targets_may_be_hard_or_soft(write_jsonl, mixed_questions, name, target, fields):
    write_jsonl(
        "rows.jsonl", [{"state": "hi", "question": mixed_questions[name], "target": target}]
    )
    examples = loader.load("rows.jsonl", ignore_event).splits["all"]
    assert [(example.item, example.label, example.soft) for example in examples] == fields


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
def test_a_bad_target_is_named_with_its_row(write_jsonl, mixed_questions, targets, words):
    write_jsonl("rows.jsonl", [{"state": "hi", "questions": mixed_questions, "targets": targets}])
    with pytest.raises(InputError, match=f"row 1: .*{words}"):
        loader.load("rows.jsonl", ignore_event)


@pytest.mark.parametrize("learner", ["full-sft", "full-brier"])
def test_soft_targets_are_learned_as_they_are(
    workspace, labelled_texts, write_jsonl, mixed_questions, candidate_profile, learner
):
    row = {
        "question": mixed_questions["team"],
        "target": {"billing": 0.6, "cards": 0.3, "fraud": 0.1},
    }
    write_jsonl("soft.jsonl", (row | {"state": text} for text, _ in labelled_texts[:200]))
    run = workspace.train(
        labels="soft.jsonl",
        learner=learner,
        profile=candidate_profile,
        settings={"train.steps": 60},
    )
    entropy = -sum(p * np.log(p) for p in (0.6, 0.3, 0.1))
    assert -entropy - 0.05 < run.criterion <= -entropy
    assert workspace.evaluate().metrics["soft_nll"].value == pytest.approx(-run.criterion, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "what"),
    [({"id": "a"}, "id"), ({"state": "PIN, now!"}, "state"), ({"group": "g"}, "group")],
)
def test_splits_that_share_anything_are_refused(
    workspace, write_jsonl, mixed_questions, change, what
):
    row = {"questions": mixed_questions, "targets": {"urgent": True}}
    write_jsonl("data/train.jsonl", [row | {"id": "a", "state": "pin now", "group": "g"}])
    other = {"id": "b", "state": "scam", "targets": {"urgent": False}}
    write_jsonl("data/test.jsonl", [row | other | change])
    with pytest.raises(InputError, match=f"has the same {what} as record"):
        workspace.train(labels="data")
    assert not workspace.path.exists()
