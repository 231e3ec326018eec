import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest, entropy

from decisiontool import InputError
from decisiontool.stats import diagnostics
from decisiontool.stats.proportions import share
from decisiontool.stats.scores import Results


def figure(name, confidence, correct, flip=0.0, entropies=None):
    n = len(correct)
    zeros, ints = np.zeros(n), np.zeros(n, dtype=int)
    given = map(np.array, (confidence, correct, zeros, zeros, entropies or zeros))
    results = Results(np.arange(n), ints, ints, *given)
    return diagnostics.metric_named(name, flip)(results, np.ones((1, n)))[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mean_confidence", 0.7),
        ("channel_line", 0.2 + 0.6 * 0.75),
        ("channel_ece", (abs(0.9 - 0.5) + abs(0.5 - 0.8)) / 2),
        ("backward_ece", (abs(1.0 - 0.5) + abs(0.5 - 1.0)) / 2),
        ("mapped_ece", (abs(0.74 - 0.5) + abs(0.5 - 0.8)) / 2),
        ("kept_at_0.9", 0.5),
        ("accuracy_at_0.9", 0.5),
        ("accuracy_at_0.5", 0.75),
        ("kept_at_0.95", 0),
    ],
)
def test_figures_by_hand(name, expected):
    assert figure(name, [0.9, 0.9, 0.5, 0.5], [1, 0, 1, 1], 0.2) == pytest.approx(expected)


def test_entropy_can_rank_answers_otherwise_than_confidence():
    given = ([0.6, 0.5], [0, 1], 0, [entropy(p, base=3) for p in ([3, 1, 1], [1, 1, 0])])
    assert (figure("aurc", *given), figure("aurc_entropy", *given)) == (0.75, 0.25)
    assert [figure(f"coverage_at_0.05{by}", *given) for by in ("", "_entropy")] == [0, 0.5]


@pytest.mark.parametrize(("count", "of"), [(0, 50), (2, 50), (50, 50), (66, 100), (1, 1)])
def test_the_wilson_interval_is_scipys(count, of):
    found, theirs = share(count, of), binomtest(count, of).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(tuple(theirs))


def test_the_best_criterion_is_minus_the_entropy_of_a_flip():
    assert diagnostics.best_criterion(0.2) == pytest.approx(-entropy([0.2, 0.8]))
    assert diagnostics.best_criterion(0) == 0


def test_a_head_that_always_picks_the_first_option_shows_it():
    found = diagnostics.by_position(np.array([0, 1, 1, 2]), np.zeros(4, dtype=int))
    assert [(p.accuracy.value, p.picked) for p in found] == [(1, 4), (0, 0), (0, 0)]


def test_a_noisy_run_is_diagnosed_from_its_stored_results(
    empty, tickets, tiny_profile, sql, cli, cli_json
):
    empty.simulate(tickets, n=300, flip=0.3, options=3, profile=tiny_profile)
    run = empty.train(
        learner="caps-brier", settings={"train.steps": 100, "train.learning_rate": 0.2}
    )
    found = cli_json("diagnose", "--threshold", 0.7, "--rewards")
    criteria = dict(sql("SELECT step, criterion FROM checkpoints"))
    assert found["training"]["criterion_growth"] == max(criteria.values()) - criteria[100] > 0
    assert found["training"]["selected_epochs"] == run.selected_step / 9

    mine = f"results JOIN evaluations USING (evaluation_id) WHERE step = {run.selected_step}"
    ((kept, right),) = sql(f"SELECT count(*), sum(correct) FROM {mine} AND confidence >= 0.7")
    assert (found["threshold"]["kept"]["count"], found["threshold"]["accuracy"]["count"]) == (
        kept,
        right,
    )
    places = sql(
        f"SELECT avg(correct) FROM (FROM {mine}) JOIN questions USING (question_id) "
        "GROUP BY list_position(option_ids, gold) ORDER BY list_position(option_ids, gold)"
    )
    assert [(p["accuracy"]["value"],) for p in found["positions"]] == places

    selected, last = (cli_json("eval", *flags)["metrics"] for flags in ((), ("--last",)))
    gap = last["nll"]["value"] - selected["nll"]["value"]
    assert found["last_step"]["metrics"]["nll"]["value"] == pytest.approx(gap)
    assert found["selective"]["aurc_entropy"] == selected["aurc_entropy"]
    assert {row.recipe for row in empty.report().recipes} == {"caps-brier", "caps-brier@last"}
    backward = empty.evaluate(empty.correct(method="backward", flip_rate=0.3).head)
    assert found["noise"]["backward_ece"]["value"] == pytest.approx(backward.metrics["ece"].value)

    page = cli("diagnose", run.run, "--rewards", "--threshold", 1)
    assert "Evaluating" not in page.stderr
    for words in ("flip rate of 0.3", "Position bias: accuracy", "last step", "reinforce-log"):
        assert words in page.stdout


def test_a_stack_is_described_without_steps_or_checkpoints(logged, cli, cli_json):
    run = logged.train()
    facts = cli_json("diagnose")["training"]
    assert (facts["criterion"], facts["epochs"]) == (run.criterion, None)
    page = cli("diagnose").stdout
    assert f"out-of-fold log-likelihood is {run.criterion:.3f}" in page
    assert "was selected" not in page
    page = cli("select").stdout
    assert "Against start it is better" in page
    assert "checkpoint" not in page.lower()


def test_forgetting_is_measured_on_the_log_that_the_starting_head_learned_from(
    logged, tickets, tiny_profile
):
    first = logged.train().run
    before = logged.evaluate().metrics["nll"].value
    assert logged.diagnose(logged.train(from_head=first).run).forgetting == []
    logged.simulate(tickets, n=200, flip=1.0, options=3, profile=tiny_profile)
    logged.train(from_head=first, learner="caps-log", settings={"train.learning_rate": 0.2})
    (change,) = logged.diagnose().forgetting
    assert (change.split, change.metrics["nll"].second.mean) == (
        "tickets:test",
        pytest.approx(before),
    )
    assert change.metrics["nll"].low > 0


def test_what_cant_be_measured_is_left_out_and_never_zero(logged, cli):
    found = logged.diagnose(threshold=1.0)
    assert (found.training, found.last_step, found.positions, found.noise) == (None, None, [], {})
    assert (found.threshold.kept.count, found.threshold.accuracy.value) == (0, None)
    assert "keeps none" in cli("diagnose", "--threshold", 1).stdout
    logged.train(learner="caps-brier", settings={"train.learning_rate": 5.0})
    logged.prune()
    assert logged.diagnose().last_step is None
    with pytest.raises(InputError, match="start has no last checkpoint"):
        logged.evaluate("start", last=True)


def test_another_model_is_compared_on_the_sample_that_it_answered(logged, cli, cli_json, exported):
    rows = exported("--split", "test", "--sample", 30)
    with Path("theirs.jsonl").open("w") as file:
        for row in rows[::-1]:
            sure = {option: float(option == "cards") for option in row["options"]}
            print(json.dumps(row | {"probabilities": sure}), file=file)
    cli("eval", "start")
    cli("eval", "--predictions", "theirs.jsonl", "--name", "theirs")
    paired = cli_json("report", "--compare", "start", "theirs")
    ours = cli_json("eval", "start", "--sample", 30)["metrics"]["accuracy"]["value"]
    theirs = np.mean([row["label"] == "cards" for row in rows])
    assert (paired["n"], paired["metrics"]["accuracy"]["value"]) == (
        30,
        pytest.approx(ours - theirs),
    )
