"""Ordinary files from which it is easy to draw a wrong conclusion."""

import json
import random
from pathlib import Path

import pytest

from decisiontool import InputError, Note
from tests.fixtures.data import TOPICS

trains = pytest.mark.usefixtures("tiny_default_profile")


def write_rows(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def draw_log(labelled, accuracy=0.8):
    draw, rows = random.Random(0), []
    for number, (text, topic) in enumerate(labelled):
        action = topic if draw.random() < accuracy else draw.choice(sorted(set(TOPICS) - {topic}))
        rows.append({"id": number, "state": text, "action": action, "outcome": action == topic})
    return rows


def test_ten_right_answers_leave_room_for_errors(workspace):
    rows = [{"probabilities": {"a": 0.9, "b": 0.1}, "label": "a"}] * 5
    rows += [{"probabilities": {"a": 0.2, "b": 0.8}, "label": "b"}] * 5
    metrics = workspace.evaluate_predictions(write_rows("ten.jsonl", rows)).metrics
    assert (metrics["accuracy"].value, metrics["accuracy"].high) == (1, 1)
    assert metrics["accuracy"].low == pytest.approx(0.025**0.1)  # The exact binomial bound.
    assert metrics["macro_f1"].low < 0.75
    assert all(estimate.high - estimate.low > 0.2 for estimate in metrics.values())


def test_a_probability_column_is_a_propensity_only_if_mapped(workspace, labelled_texts, events):
    rows = [row | {"Probability": 0.6} for row in draw_log(labelled_texts[:20])]
    assert workspace.import_log(rows).ignored_columns == ["Probability"]
    assert workspace.log_stats().with_propensity == 0
    notes = [event.text for event in events if isinstance(event, Note)]
    assert any("--map propensity=Probability" in note for note in notes)
    later = [row | {"id": f"new{row['id']}"} for row in rows]
    workspace.import_log(later, columns={"propensity": "Probability"})
    assert workspace.log_stats().with_propensity == 20


def test_labels_pasted_twice_get_the_interval_of_one_copy(trained_workspace, labelled_texts):
    rows = [{"text": f"{text} again", "label": topic} for text, topic in labelled_texts[:40]]
    shouted = [row | {"text": row["text"].upper()} for row in rows]
    results = []
    for name, content in (("once.jsonl", rows), ("twice.jsonl", rows + shouted)):
        for head in ("second", "first"):
            result = trained_workspace.evaluate(head, data=write_rows(name, content))
        gap = trained_workspace.compare("first", "second").metrics["accuracy"]
        results.append((result.n, result.metrics["accuracy"].low, gap.low, gap.high))
    assert results[1] == pytest.approx((80, *results[0][1:]))


@trains
def test_an_export_pasted_twice_keeps_copies_on_one_side(workspace, labelled_texts, sql):
    rows = draw_log(labelled_texts[:100])
    workspace.import_log(rows + [row | {"id": f"copy{row['id']}"} for row in rows])
    result = workspace.train(learner="caps-brier", settings={"train.steps": 1})
    sides = sql(
        "SELECT count(DISTINCT role) FROM run_rows JOIN interactions USING (seq) GROUP BY state_id"
    )
    assert result.held_out > 0
    assert set(sides) == {(1,)}


@trains
def test_no_figure_counts_silence_as_right_unless_stated(workspace, labelled_texts, warning_codes):
    rows = draw_log(labelled_texts[:100])
    failures = sum(not row["outcome"] for row in rows)
    workspace.import_log([row | {"outcome": None} if row["outcome"] else row for row in rows])
    workspace.assume(random_outcomes=True)
    workspace.train(folds=2)
    assert "pending_read_as_right" not in warning_codes()
    workspace.assume(random_outcomes=False)
    result = workspace.train(folds=2)
    assert "pending_read_as_right" in warning_codes()
    assert (result.held_out, result.baseline) == (failures, None)


def test_stated_facts_are_shown_and_cannot_contradict_each_other(workspace, labelled_texts, cli):
    workspace.import_log(draw_log(labelled_texts[:20]))
    assert cli("log", "assume").stdout.count("not stated") == 3
    cli("log", "assume", "--several-right", "--random-outcomes")
    with pytest.raises(InputError, match="--no-random-outcomes"):
        workspace.settle("3d", infer_right=True)
    cli("log", "assume", "--no-random-outcomes")
    workspace.settle("3d", infer_right=True)
    cli("log", "assume", "--one-right", "--random-outcomes", code=2)
    facts = workspace.assume()
    assert (facts.one_right, facts.random_outcomes, facts.infer_right) == (False, False, True)
    assert "several options can be right" in " ".join(cli("log", "stats").stdout.split())


@trains
def test_training_follows_the_log_on_several_right_options(workspace, labelled_texts):
    workspace.import_log([row | {"propensity": 0.5} for row in draw_log(labelled_texts[:60])])
    workspace.assume(one_right=False)
    quick = {"folds": 2, "settings": {"train.steps": 1}}
    assert workspace.train(**quick).several_right
    overruled = workspace.train(several_right=False, **quick)
    assert not overruled.several_right
    assert overruled.noise is not None
    assert workspace.log_suspects().noise is None
