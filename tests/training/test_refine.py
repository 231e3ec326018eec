import json

import pytest

from decisiontool.data.datasets.error_tags import tag_difficulty
from decisiontool.labels.labelled_data import DatasetSpec, hash_state
from decisiontool.training import train


@pytest.mark.parametrize(
    ("evidence", "claim", "answer", "trait"),
    [
        ("The shop is open.", "The shop isn't open.", "no", "negation"),
        ("Two dogs run.", "Three dogs run.", "no", "number swap"),
        ("The dog chases the cat.", "The cat chases the dog.", "no", "role swap"),
        (
            "A tall man rides a red bike.",
            "A tall man sells a red bike.",
            "no",
            "high-overlap contradiction",
        ),
        ("A poodle sprints.", "An animal moves.", "yes", "low-overlap support"),
        ("It may rain today.", "It will rain today.", "tbd", "hedge"),
        ("Rain falls. " * 30, "Rain falls hard.", "tbd", "long text"),
        ("A man sits.", "A man waits.", "tbd", "other"),
    ],
)
def test_a_pair_is_tagged_with_what_makes_it_hard(evidence, claim, answer, trait):
    assert tag_difficulty({"premise": evidence, "hypothesis": claim}, None, answer) == trait
    assert tag_difficulty(evidence, claim, answer) == trait


def test_refining_on_a_log_mines_no_held_out_row(simulated_workspace, sql, cli):
    simulated_workspace.train(learner="caps-brier", name="weak", settings={"train.steps": 1})
    result = simulated_workspace.refine(errors=12)
    assert (result.mined_from, sum(c.used for c in result.categories), result.split) == (
        360,
        12,
        "test",
    )
    (run,) = sql("SELECT n, parent_id IS NOT NULL FROM runs WHERE run_id = ?", result.run_id)
    assert run == (12 + 40, True)
    assert sql("SELECT max(seq) FROM run_rows WHERE role = 'train'") == [(360,)]
    sql("DELETE FROM gold")
    assert "On held-out outcomes it is" in cli("refine", "weak").stdout


def test_refining_a_stack_trains_one_head_and_warns_that_no_row_is_new(
    simulated_workspace, sql, cli, warning_codes, warnings_text
):
    sql("UPDATE outcomes SET outcome = NOT outcome WHERE arrival % 20 = 0")  # These become errors.
    simulated_workspace.train(name="stack")
    result = simulated_workspace.refine(errors=5)
    assert (result.mined_from, sum(c.used for c in result.categories), result.split) == (
        360,
        5,
        "test",
    )
    assert "leaked_rows" in warning_codes()
    assert "40 of the 40" in warnings_text()
    ((settings,),) = sql("SELECT settings FROM runs WHERE run_id = ?", result.run_id)
    assert json.loads(settings)["train"]["folds"] == 1
    sql("DELETE FROM gold")
    output = cli("refine", "stack")
    assert "no outcome that is new to both heads" in output.stdout
    assert "of 5 heads" not in output.stderr


def test_refining_keeps_out_the_states_that_its_parent_left_out(
    simulated_workspace, tickets, labelled_texts, sql
):
    excluded = sorted(hash_state(text) for text, _ in labelled_texts[:50])
    config = train.TrainConfig(
        labels=DatasetSpec(tickets), excluded=excluded, settings={"train.steps": 1}
    )
    train.train(simulated_workspace, config)
    refined = simulated_workspace.refine(errors=5).run_id
    ((diagnostics,),) = sql("SELECT diagnostics FROM runs WHERE run_id = ?", refined)
    assert json.loads(diagnostics)["labels"]["excluded"] == excluded
