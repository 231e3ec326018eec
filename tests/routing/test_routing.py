import tomllib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from decisiontool.routing import ground_truth, rule_io, threshold_search
from decisiontool.routing.ground_truth import GradedCases
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool_runtime.routing.cases import Cases, OptionSet
from decisiontool_runtime.routing.router import list_explorable, route
from decisiontool_runtime.routing.rules import Costs, Rules

ABC = OptionSet("answer", "", ("a", "b", "c"))


def cases(rows, option_sets=None, tbd=None):
    rows = np.array(rows, float)
    tbd = np.full(len(rows), np.nan) if tbd is None else np.array(tbd)
    return Cases.from_padded(option_sets or [ABC] * len(rows), rows, rows.max(axis=1), tbd)


def fired(table, batch):
    return route(Rules.model_validate(table), batch).rule.tolist()


FOUR = [[0.9, 0.05, 0.05], [0.1, 0.8, 0.1], [0.5, 0.5, 0], [0.2, 0.2, 0.6]]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({}, "...."),
        ({"threshold": 0.8}, "..tt"),
        ({"threshold": 0.8, "thresholds": {"a": 0.95, "c": 0.6}}, "t.t."),
        ({"thresholds": {"b": 0.5}, "require_threshold": True}, "r.rr"),
        ({"min_margin": 0.3}, "..m."),
        # Entropies over ln 3: .359, .582, .631 and .865.
        ({"max_entropy": 0.6}, "..mm"),
        ({"always_defer": ["a"], "threshold": 0.7}, "a.at"),
        ({"conformal": 0.2}, "..cc"),
        ({"conformal": 0.85}, ".ccc"),
        ({"threshold": 0.99, "questions": {"answer": {"threshold": 0.6}}}, "..t."),
        ({"threshold": 0.7, "questions": {"answer": {"min_margin": 0.8}, "x": {}}}, ".mtt"),
    ],
)
def test_each_rule_by_hand(table, expected):
    assert "".join("." if x == "passed" else x[0] for x in fired(table, cases(FOUR))) == expected


def test_only_the_top_options_own_threshold_counts():
    assert fired({"thresholds": {"a": 0.9, "b": 0.1}}, cases([[0.6, 0.4, 0]])) == ["threshold"]


def test_tbd_defers_as_an_option_and_as_a_side_answer():
    three, two = OptionSet("q", "", ("yes", "no", "tbd")), OptionSet("q", "", ("false", "true"))
    mood = OptionSet("q", "", ("good", "bad", "neutral"))
    rows = [[0.1, 0.1, 0.8], [0.4, 0.6, 0], [0.4, 0.6, 0], [0.1, 0.1, 0.8]]
    batch = cases(rows, [three, two, two, mood], [np.nan, 0.51, 0.49, np.nan])
    assert fired({}, batch) == ["tbd", "tbd", "passed", "passed"]
    assert set(fired({"defer_tbd": False}, batch)) == {"passed"}
    assert list_explorable(Rules(always_defer=["no"]), three) == [True, False, False]


def test_a_label_is_named_whole_or_by_its_side():
    option_set = OptionSet("tags", "fraud", ("false", "true"))
    batch = cases([[0.8, 0.2], [0.2, 0.8]], [option_set] * 2)
    assert fired({"always_defer": ["fraud/true"]}, batch) == ["passed", "always_defer"]
    assert fired({"thresholds": {"fraud": 0.9, "fraud/false": 0.7}}, batch) == [
        "passed",
        "threshold",
    ]


def test_a_condition_defers_beyond_its_limit_and_when_the_value_is_missing():
    batch = cases(FOUR)
    values = {("emotion", "anger"): np.array([0.2, 0.5, 0.6, np.nan])}
    batch = replace(batch, auxiliary=values)
    for side, expected in (("above", [0, 0, 1, 1]), ("below", [1, 0, 0, 1])):
        table = {"auxiliary": [{"channel": "emotion", "label": "anger", side: 0.5}]}
        assert [x == "auxiliary" for x in fired(table, batch)] == expected


@given(st.integers(0, 10_000))
def test_a_case_has_the_same_figures_in_any_batch(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 200, size=5)
    option_sets = [OptionSet("q", "", tuple(map(str, range(size)))) for size in sizes]
    rows = softmax(
        np.where(np.arange(200) < sizes[:, None], random.normal(size=(5, 200)), -np.inf), 1
    )
    together = cases(rows, option_sets)
    for i, size in enumerate(sizes):
        alone = cases(rows[i : i + 1, :size], option_sets[i : i + 1])
        assert (alone.entropy[0], alone.margin[0]) == (together.entropy[i], together.margin[i])
        assert alone.top[0] == rows[i].argmax()


@given(st.text(min_size=1, max_size=20), st.floats(0, 1))
def test_toml_keeps_any_name_and_every_digit(name, threshold):
    table = {"thresholds": {name: threshold}, "questions": {name: {"defer_tbd": True}}}
    rules = Rules.model_validate(table | {"costs": {"matrix": {name: {"defer": 2}}}})
    read = tomllib.loads(
        rule_io.format_toml({"name": "p", "head": name}, rules, [f"{name}\nthreshold = 0"])
    )
    assert (read.pop("name"), read.pop("head")) == ("p", name)
    assert rule_io.parse_rules(read, "") == rules


def labelled(rows, gold, option_sets=None):
    return GradedCases.from_labels(cases(rows, option_sets), np.array(gold), np.arange(len(gold)))


def test_costs_come_from_the_matrix_and_else_from_the_three_defaults():
    costs = Costs(wrong=5, defer=1, matrix={"c": {"a": 50, "defer": 0}})
    acting, deferring = labelled([FOUR[0]] * 3, [0, 1, 2]).expected_costs(costs)
    assert acting.tolist() == pytest.approx([0, 5, 50])
    assert deferring.tolist() == pytest.approx([1, 1, 0])


def test_the_cheapest_threshold_for_a_calibrated_head_is_where_the_costs_meet():
    random = np.random.default_rng(0)
    c = random.uniform(0.5, 1, 40_000)
    graded = labelled(np.c_[c, 1 - c, 0 * c], (random.random(len(c)) > c).astype(int))
    fit = threshold_search.fit_for_cost(Rules(), graded, Costs(wrong=5, defer=1), False)
    assert fit.parts[0].threshold == pytest.approx(0.8, abs=0.02)
    assert (
        threshold_search.fit_for_cost(Rules(), graded, Costs(wrong=5, defer=0), False).rules is None
    )


def test_conformal_sets_hold_gold_as_often_as_asked(draw_bandit_log):
    fitted, fresh = draw_bandit_log(0, n=4000), draw_bandit_log(1, n=20_000)
    option_set = OptionSet("q", "", tuple("abcdef"))
    graded = labelled(softmax(fitted.logger, 1), fitted.gold, [option_set] * 4000)
    cutoff = threshold_search.fit_conformal(Rules(), graded, 0.1).parts[0].threshold
    held = softmax(fresh.logger, 1)[np.arange(20_000), fresh.gold] >= cutoff
    assert held.mean() == pytest.approx(0.9, abs=0.015)


def test_per_option_thresholds_share_the_chance_of_failure():
    def fit(each):
        rows, gold = [FOUR[0]] * each + [FOUR[1]] * each + [FOUR[3]] * 5, [0] * each + [1] * each
        result = threshold_search.fit_for_risk(
            Rules(), labelled(rows, gold + [2] * 5), 0.05, 0.1, True
        )
        return threshold_search.flatten_single_question(result.rules, "answer")

    # 45 rows show it at 90%, and 59 at 95%.
    assert len(fit(58).thresholds) == 1
    assert fit(59).thresholds == {"a": 0.9, "b": 0.8}
    assert route(fit(59), cases(FOUR)).acts.tolist() == [True, True, False, False]


def test_each_question_gets_its_own_threshold_and_a_new_one_defers():
    option_sets = [ABC._replace(question=name) for name in "xyz"]
    graded = labelled(
        [FOUR[0]] * 60 + [FOUR[1]] * 60,
        [0] * 60 + [1] * 60,
        [option_sets[0]] * 60 + [option_sets[1]] * 60,
    )
    rules = threshold_search.fit_for_risk(Rules(), graded, 0.05, 0.1, False).rules
    again = rule_io.parse_rules(rules.as_table(), "")
    assert route(again, cases([FOUR[1]] * 3, option_sets)).acts.tolist() == [False, True, False]
    assert threshold_search.strip_fitted_rules(again) == Rules()


def test_a_fit_works_within_the_rules_that_it_keeps():
    graded = labelled([FOUR[0]] * 50 + [FOUR[1]] * 50, [2] * 50 + [1] * 50)
    assert threshold_search.fit_for_risk(Rules(), graded, 0.05, 0.1, False).rules is None
    assert (
        threshold_search.fit_for_risk(Rules(always_defer=["a"]), graded, 0.05, 0.1, False)
        .parts[0]
        .threshold
        == 0.8
    )


def test_agreement_is_random_only_if_the_logger_ignored_the_case(draw_bandit_log):
    def fair(drawn, logits, action=None, propensity=None):
        batch = drawn.logged
        if action is not None:
            batch = replace(
                batch, observed=replace(batch.observed, action=action), propensity=propensity
            )
        return ground_truth.is_agreement_random(
            OffPolicyRows.from_logits(logits, batch), np.full(2000, 6)
        )

    sampled, greedy = draw_bandit_log(0), draw_bandit_log(0, rule="none")
    assert not fair(sampled, sampled.logger)
    assert fair(greedy, greedy.logger)
    assert not fair(greedy, greedy.head)
    random, top = np.random.default_rng(9), sampled.logger.argmax(axis=1)
    anything = random.integers(6, size=2000)
    assert fair(sampled, sampled.head, anything, np.full(2000, 1 / 6))
    action = np.where(random.random(2000) < 0.3, anything, top)
    propensity = np.where(action == top, 0.75, 0.05)
    assert fair(sampled, sampled.logger, action, propensity)
    assert not fair(sampled, sampled.head, action, propensity)
