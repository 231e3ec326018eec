import json
import random
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from decisiontool import InputError
from decisiontool.routing.threshold_search import strip_fitted_rules
from decisiontool.stats.inference.partial_labels import PartialValues, ReviewSample
from decisiontool.stats.inference.recall_control import find_sampled_cutoff, find_worst_case_cutoff
from decisiontool_runtime.routing.cases import Cases, OptionSet
from decisiontool_runtime.routing.router import route
from decisiontool_runtime.routing.rules import Rules
from tests.fixtures.data import TOPICS

LABELS = {"split": "unlogged"}


def build_known(values, unit=None):
    unit = np.arange(len(values)) if unit is None else unit
    return PartialValues.from_known(np.array(values, float), np.ones(len(values)), unit)


def hide(values, hidden, sample):
    shown, truth = ~hidden | sample.drawn, values.low
    return replace(
        values,
        low=np.where(hidden, 0, truth),
        high=np.where(hidden, 1, truth),
        label_low=np.where(shown, truth, 0),
        label_high=np.where(shown, truth, 1),
        guess=np.where(hidden, 0, truth),  # The head is sure that no hidden row is a positive.
        sample=sample,
    )


def test_the_rule_defers_other_answers_of_cases_that_offer_the_option():
    sets = [OptionSet("q", "", ("cards", "fraud"))] * 3 + [OptionSet("q", "", ("cards", "visa"))]
    sets += [OptionSet("tags", label, ("true", "false")) for label in ("fraud", "fraud", "cards")]
    first = np.array([0.9, 0.75, 0.1, 0.6, 0.3, 0.2, 0.3])
    chances = np.stack([first, 1 - first], axis=1)
    cases = Cases.from_padded(sets, chances, chances.max(axis=1), np.full(7, np.nan))
    rules = Rules(min_recall={"fraud": {"recall": 0.9, "cutoff": 0.25}})
    assert np.flatnonzero(route(rules, cases).rule == "min_recall").tolist() == [1, 4]
    # A goal whose cutoff was fitted for another head defers every other answer.
    assert np.flatnonzero(~route(strip_fitted_rules(rules), cases).acts).tolist() == [0, 1, 4, 5]


@pytest.mark.parametrize("size", [44, 45, 100, 400])
def test_labels_give_the_binomial_test_on_the_positives(size):
    score = np.arange(1, 2 * size + 1) / (5 * size)
    allowed = int((binom.cdf(np.arange(size), size, 0.05) <= 0.1).sum()) - 1
    expected = score[1::2][allowed] if allowed >= 0 else None
    assert find_worst_case_cutoff(build_known([0, 1] * size), score, 0.95, 0.1) == expected
    assert (expected is None) == (size < 45)


def test_an_unknown_row_counts_as_a_miss_and_copies_count_once():
    score, values = np.array([0.01, 0.02, *[np.inf] * 45]), build_known([0, 0, *[1] * 45])
    assert find_worst_case_cutoff(values, score, 0.95, 0.1) == 1
    unknown = hide(values, np.arange(47) == 1, ReviewSample.empty(47))
    assert find_worst_case_cutoff(unknown, score, 0.95, 0.1) == 0.02
    copies = build_known(values.low, np.arange(47) // 2)
    assert find_worst_case_cutoff(copies, score, 0.95, 0.1) is None


@pytest.mark.parametrize(
    ("hidden_share", "chance", "min_misses"), [(0, 0, 0.06), (0.5, 0, 0), (0.5, 0.3, 0.04)]
)
def test_the_promise_is_broken_in_at_most_a_tenth_of_draws(hidden_share, chance, min_misses):
    # A positive's score is uniform, so a cutoff's true miss rate is the cutoff itself. The log
    # hides most of the positives that the head would miss.
    rng, size, cutoffs = np.random.default_rng(0), 1000, []
    for _ in range(300):
        positive = rng.random(size) < 0.2
        score = rng.random(size) ** np.where(positive, 1, 4)
        hidden = rng.random(size) < hidden_share * np.where(score < 0.15, 1.8, 0.4)
        sample = ReviewSample(hidden * float(chance), hidden & (rng.random(size) < chance), 1)
        values = hide(build_known(positive), hidden, sample)
        finders = (find_worst_case_cutoff, find_sampled_cutoff)
        cutoffs.append(max(find(values, score, 0.9, 0.1) or 0 for find in finders))
    assert np.mean(np.array(cutoffs) > 0.1) <= 0.1
    assert np.mean(cutoffs) > min_misses


def test_a_fitted_rule_is_served_explained_and_replayed(
    trained_workspace, send_traffic, cli, cli_json
):
    workspace = trained_workspace
    flags = ("policy", "fit", "first", "--split", "unlogged", "--min-recall", "FRAUD=0.9")
    result = cli_json(*flags)
    (part,) = result["recall"]
    assert (result["method"], result["guarantee"], part["option"]) == ("recall", "exact", "fraud")
    assert binom.cdf(part["missed"], part["confirmed"], 0.1) <= 0.1
    assert "at least 90% of the cases of fraud" in " ".join(cli(*flags).stdout.split())
    assert "[min_recall.fraud]" in cli("policy", "show", "latest").stdout

    changes = {"min_recall": {"fraud": {"cutoff": 0.001}}, "min_familiarity": None}
    workspace.set_policy(changes=changes, from_policy="latest", activate=True)
    replies = [*send_traffic(60, explore=0.9), workspace.decide("my help")]
    answers = {reply["id"]: reply["answers"]["answer"] for reply in replies}
    for id, answer in answers.items():
        if answer["probabilities"]["fraud"] > 0.0015:
            assert workspace.show_decision(id).fields[0].action in (None, "fraud")
    deferred = [id for id, answer in answers.items() if answer.get("rule") == "min_recall"]
    workspace.rename_option("fraud", "scam")
    assert "scam has a probability" in " ".join(cli("audit", "show", deferred[0]).stdout.split())
    replay = workspace.replay_policy()
    assert (replay.changed, replay.after.rules["min_recall"]) == (0, len(deferred))
    assert list(workspace.show_policy().rules["min_recall"]) == ["scam"]


def test_later_fits_keep_the_goal_until_it_is_unset(trained_workspace):
    workspace = trained_workspace

    def get_rules(version):
        return workspace.show_policy(version).rules.get("min_recall", {})

    workspace.fit_policy("first", min_recall={"fraud": 0.8}, activate=True, **LABELS)
    changes = {"min_recall": {"fraud": {"cutoff": 0.123}}}
    workspace.set_policy(changes=changes, activate=True)
    for target in ({"max_risk": 0.2}, {"costs": "wrong=2,defer=1"}):
        fit = workspace.fit_policy("second", **target, **LABELS)
        assert fit.recall[0].inherited
        assert get_rules(fit.policy) == {"fraud": {"recall": 0.8, "cutoff": fit.recall[0].cutoff}}
        assert fit.recall[0].cutoff != 0.123
    with pytest.raises(InputError, match="Protect cards first"):
        workspace.merge_option("fraud", "cards")
    goals = {"fraud": 0.7, "cards": 0.6}
    fit = workspace.fit_policy("first", min_recall=goals, activate=True, **LABELS)
    assert {name: x["recall"] for name, x in get_rules(fit.policy).items()} == goals
    workspace.merge_option("fraud", "cards")
    fit = workspace.fit_policy("first", max_risk=0.4, **LABELS)
    assert fit.policy is not None
    assert {name: x["recall"] for name, x in get_rules(fit.policy).items()} == {"cards": 0.7}
    assert get_rules(workspace.set_policy(changes={"min_recall": None}).policy) == {}


def test_nouls_and_independent_labels_get_cutoffs_in_their_own_questions(
    workspace, mixed_dataset, tiny_profile
):
    workspace.train(labels=mixed_dataset, profile=tiny_profile)
    goals = {"urgent": 0.8, "hotel": 0.7, "flight/false": 0.6}
    fit = workspace.fit_policy(min_recall=goals, data=mixed_dataset, split="test")
    lines = (mixed_dataset / "test.jsonl").read_text().splitlines()
    targets = [json.loads(line)["targets"] for line in lines]
    assert {(x.question, x.option): x.confirmed for x in fit.recall} == {
        ("urgent", "true"): sum(x["urgent"] for x in targets),
        ("tags", "hotel"): sum(x["tags"]["hotel"] for x in targets),
        ("tags", "flight/false"): sum(not x["tags"]["flight"] for x in targets),
    }
    tables = workspace.show_policy(fit.policy).rules["questions"]
    assert set(tables["tags"]["min_recall"]) == {"hotel", "flight/false"}
    assert "min_recall" not in tables["team"]
    unset = workspace.set_policy(changes={"min_recall": None}, from_policy=fit.policy)
    assert "min_recall" not in unset.toml


def test_too_few_cases_store_nothing_and_say_how_many_more(trained_workspace, cli):
    flags = ("policy", "fit", "first", "--split", "unlogged", "--min-recall", "fraud=0.99")
    result = json.loads(cli(*flags, "--json", code=3).stdout)
    (part,) = result["recall"]
    assert (result["policy"], part["confirmed"] + part["cases_needed"]) == (None, 230)
    assert f"about {part['cases_needed']} more" in " ".join(cli(*flags, code=3).stdout.split())
    assert len(trained_workspace.list_policies().policies) == 1


def test_a_review_settles_the_cases_that_a_logger_never_confirmed(
    workspace, add_log, tiny_profile, cli
):
    # The logger never picks fraud, so no outcome confirms it.
    rng, truth, rows = random.Random(0), {}, []
    for i, topic in enumerate(list(TOPICS) * 60):
        text = " ".join([topic, *rng.choices(TOPICS[topic].split(), k=6), str(i)])
        action, truth[f"r{i}"] = "cards" if topic == "fraud" else topic, topic
        rows.append((text, action, action == topic))
    add_log("blind", rows)
    workspace.train(name="head", profile=tiny_profile)
    goal = {"min_recall": {"fraud": 0.8}}
    (part,) = workspace.fit_policy("head", **goal).recall
    assert (part.cutoff, part.confirmed, part.cases_needed) == (None, 0, 11)
    text = cli("policy", "fit", "head", "--min-recall", "fraud=0.8", code=3).stdout
    assert "--for recall" in " ".join(text.split())
    session = workspace.start_review("head", n=100, purpose="recall")
    assert len(session) == 60
    while session.case is not None:
        session.answer("fraud")
    session.finish()
    fit = workspace.fit_policy("head", **goal)
    assert (fit.recall[0].confirmed, fit.recall[0].unknown, fit.policy) == (60, 0, 2)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("fruad=0.9", "fraud"),
        ("fraud", "OPTION=R"),
        ("=0.9", "OPTION=R"),
        ("fraud=95", "between 0 and 1"),
        ("fraud=nan", "between 0 and 1"),
    ],
)
def test_bad_goals_are_refused(trained_workspace, cli, value, message):
    assert message in cli("policy", "fit", "first", "--min-recall", value, code=2).stderr
