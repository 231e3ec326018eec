"""Logs that invite a wrong estimate, threshold or promotion, with the right answers."""

import random

import numpy as np
import pytest
from scipy.special import softmax

from tests.fixtures.data import TOPICS


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


def check_promises(workspace, population, logits, limit=0.05):
    """Assert that the interval holds the truth and any threshold its limit, and return both."""
    accuracy = workspace.evaluate("head").metrics["accuracy"]
    assert holds(accuracy, population.accuracy(logits))
    fit = workspace.fit_policy("head", max_risk=limit)
    assert fit.threshold is None or population.risk(logits, fit.threshold) <= limit
    return accuracy, fit


def test_a_router_that_never_picks_one_team(workspace, population, add_head):
    """The head copies the router's blind spot, and confidently picks another wrong team there."""
    logits = population.draw_logits(3.5)
    blind = population.gold == 3
    logits[blind] = np.array([0, 12, 0, -9]) + population.random.normal(size=(blind.sum(), 4))
    workspace.import_log(population.log(np.where(blind, 0, population.gold), 1500))
    add_head("head", logits)
    assert workspace.evaluate("head").noise is None
    accuracy, _ = check_promises(workspace, population, logits)
    assert accuracy.high - accuracy.low > 0.12
    population.review(workspace, 100)
    accuracy, _ = check_promises(workspace, population, logits)
    assert accuracy.high - accuracy.low < 0.05


def test_a_head_is_not_promoted_over_a_better_router(workspace, population, add_head, cli):
    workspace.import_log(population.log(population.draw_logits(2.5).argmax(axis=1), 1000))
    add_head("head", population.draw_logits(1.9))
    cli("select", "--promote", "--require", "better", code=3)
    cli("select", "--promote", code=3)
    workspace.assume(one_right=True)
    result = workspace.select(promote=True)
    assert (result.against, result.verdict, result.promoted) == ("logger", "worse", False)


def test_a_calibrated_head_is_not_better_than_a_more_accurate_one(workspace, population, add_head):
    rows = population.log(population.draw_logits(2).argmax(axis=1), 600)
    workspace.import_log(row | {"correction": population.label(row["state"])} for row in rows)
    add_head("overconfident", 10 * population.draw_logits(2.5))
    assert workspace.select(promote=True).promoted
    add_head("calibrated", population.draw_logits(2))
    result = workspace.select("calibrated", promote=True)
    assert result.gain.low > 0  # The likelihood prefers it.
    assert (result.verdict, result.promoted) == ("worse", False)
    assert workspace.select(["calibrated", "overconfident"]).head == "overconfident"


def test_failures_that_are_reported_less_often_than_successes(workspace, population, add_head):
    logits = population.draw_logits(1.6)
    rows = population.log(logits.argmax(axis=1), 2000)
    for row in rows:
        if population.random.random() > (0.6 if row["outcome"] else 0.2):
            row["outcome"] = None
    workspace.import_log(rows)
    add_head("head", logits)
    _, fit = check_promises(workspace, population, logits, limit=0.1)
    assert fit.threshold is None
    assert fit.labels_wanted
    population.review(workspace, 300)
    accuracy, fit = check_promises(workspace, population, logits, limit=0.1)
    assert accuracy.high - accuracy.low < 0.12
    assert fit.threshold is not None


def test_outcomes_stand_for_pending_rows_only_once_they_are_stated_to_be_random(
    workspace, population, add_head
):
    logits = population.draw_logits(2.5)
    rows = population.log(logits.argmax(axis=1), 2000)
    workspace.import_log(row | {"outcome": None} if i % 2 else row for i, row in enumerate(rows))
    add_head("head", logits)
    accuracy, fit = check_promises(workspace, population, logits)
    assert accuracy.low < 0.5
    assert fit.threshold is None
    workspace.assume(random_outcomes=True)
    accuracy, fit = check_promises(workspace, population, logits)
    assert accuracy.high - accuracy.low < 0.04
    assert fit.coverage > 0.7


def test_deferred_cases_that_nobody_answers(workspace, population, add_head):
    logits = population.draw_logits(2)
    workspace.import_log(population.log(population.gold, 1, start=19_999))
    add_head("head", logits)
    workspace.select(promote=True, force=True)
    cutoff = np.quantile(softmax(logits, axis=1).max(axis=1), 0.3)
    workspace.set_policy(changes={"threshold": float(cutoff)}, activate=True)
    replies = workspace.decider().decide({"id": i, "state": f"case {i}"} for i in range(1000))
    actions = [reply["answers"]["answer"]["action"] for reply in replies]
    workspace.log_outcomes(
        {"id": i, "outcome": action == population.label(f"case {i}")}
        for i, action in enumerate(actions)
        if action
    )
    accuracy, _ = check_promises(workspace, population, logits)
    assert accuracy.value == pytest.approx(population.accuracy(logits), abs=0.03)


def test_copies_count_once_as_evidence(workspace, population, add_head):
    logits = population.draw_logits(2.5)
    rows = population.log(logits.argmax(axis=1), 300)
    workspace.import_log(rows)
    add_head("head", logits)
    once = workspace.evaluate("head").metrics["accuracy"]
    workspace.import_log(row | {"id": f"{row['id']}-again"} for row in rows)
    twice = workspace.evaluate("head")
    assert twice.n == 600
    assert vars(twice.metrics["accuracy"]) == pytest.approx(vars(once))


@pytest.mark.usefixtures("tiny_default_profile")
@pytest.mark.parametrize("learner", ["auto", "caps-brier"])
def test_an_export_that_is_imported_again_under_new_ids(workspace, labelled_texts, learner):
    """The teams are random, so a head is right more than half the time only on rows that it saw."""
    draw = random.Random(0)
    rows = [
        {"state": text, "action": draw.choice("ab"), "outcome": True}
        for text, _ in labelled_texts[:120]
    ]
    workspace.import_log(rows * 2, append=True)
    workspace.train(learner=learner, settings={"train.learning_rate": 0.05})
    before = workspace.evaluate()
    workspace.import_log(rows, append=True)
    workspace.assume(one_right=True)
    after = workspace.evaluate()
    assert after.n == before.n * 3 // 2
    assert after.metrics["accuracy"].low < 0.5
    assert after.metrics["accuracy"].value == pytest.approx(before.metrics["accuracy"].value)


def test_two_models_that_are_both_often_right(workspace, population, add_head):
    """Each succeeds four times in five, whichever is asked, so any head's accuracy is .8."""
    random_ = population.random
    workspace.import_log(
        {"state": f"case {i}", "action": "ab"[random_.integers(2)]}
        | {"outcome": bool(random_.random() < 0.8)}
        for i in range(600)
    )
    add_head("head", random_.normal(size=(600, 2)))
    result = workspace.evaluate("head")
    assert holds(result.bounds, 0.8)
    assert holds(result.metrics["accuracy"], 0.8)
    assert not holds(result.if_one_right, 0.8)


def test_a_shift_part_way_through_moves_every_promise_to_the_newest_rows(
    workspace, population, add_head, clock, warning_codes
):
    logits = population.draw_logits(3)
    logits[1000:] = 2 * population.draw_logits(1.5)[1000:]
    rows = population.log(logits.argmax(axis=1), 1500)
    workspace.import_log(row | {"time": clock.ago(hours=1500 - i)} for i, row in enumerate(rows))
    add_head("head", logits)
    _, fit = check_promises(workspace, population, logits, limit=0.1)
    assert "drift" in warning_codes()
    assert fit.drift.rows == fit.n == pytest.approx(500, abs=25)


@pytest.mark.usefixtures("tiny_default_profile")
def test_training_on_flipped_outcomes_beats_the_untrained_head(workspace, tickets):
    workspace.simulate(tickets, n=500, flip=0.3)
    workspace.train(folds=2)
    trained, untrained = (workspace.evaluate(x).metrics["accuracy"] for x in ("latest", "start"))
    assert trained.low > untrained.high


@pytest.mark.usefixtures("tiny_default_profile")
def test_nothing_goes_live_without_its_policy(workspace, cli, write_jsonl, labelled_texts):
    """The head is better than the logger, but so few rows can't show a limit of 1%."""
    draw = random.Random(0)
    rows = [
        {"state": text, "action": draw.choice(sorted(TOPICS)), "correction": topic}
        for text, topic in labelled_texts[:100]
    ]
    cli("learn", write_jsonl("log.jsonl", rows), "--max-risk", 0.01, "--activate", code=3)
    result = workspace.learn(max_risk=0.01, activate=True)
    assert (result.verdict, result.activated, result.live_head) == ("better", False, None)
    assert workspace.list_policies().switches == []


def test_a_review_narrows_the_interval_beside_a_logger_that_is_never_wrong(
    workspace, population, add_head
):
    logits = population.draw_logits(2)
    workspace.import_log(population.log(population.gold, 1000))
    add_head("head", logits)
    before = workspace.evaluate("head")
    assert before.metrics["accuracy"].high == 1
    assert population.review(workspace, before.labels_wanted).labelled == 10
    accuracy, _ = check_promises(workspace, population, logits)
    assert accuracy.high - accuracy.low < 0.05


def test_a_two_option_log_is_told_that_a_few_labels_would_give_a_threshold(
    workspace, population, add_head
):
    gold, random_ = population.gold[:600] % 2, population.random
    actions = np.where(random_.random(600) < 0.8, gold, 1 - gold)
    workspace.import_log(
        {"state": f"case {i}", "action": "ab"[action], "outcome": bool(action == gold[i])}
        for i, action in enumerate(actions)
    )
    add_head("head", 4 * (4 * np.eye(2)[gold] + random_.normal(size=(600, 2))))
    fit = workspace.fit_policy("head", max_risk=0.05)
    assert (fit.threshold, fit.labels_wanted) == (None, 10)
    session = workspace.start_review("head")
    session.answer("ab"[gold[int(session.case.state.split()[1])]])
    session.finish()
    assert workspace.fit_policy("head", max_risk=0.05).coverage > 0.95
