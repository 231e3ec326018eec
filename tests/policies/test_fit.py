import csv
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom

from decisiontool import InputError, Workspace


def top(answer):
    return max(answer["probabilities"].values())


def tops(replies):
    return [top(reply["answers"]["answer"]) for reply in replies]


@pytest.mark.usefixtures("no_familiarity")
def test_labels_give_an_exact_guarantee_with_figures_that_eval_confirms(
    trained_workspace, cli_json
):
    result = cli_json("policy", "fit", "first", "--max-risk", 0.05, "--split", "unlogged")
    assert (result["policy"], result["guarantee"], result["live"]) == (2, "exact", False)
    trained_workspace.evaluate("first", split="unlogged", output="p.jsonl")
    rows = list(map(json.loads, Path("p.jsonl").read_text().splitlines()))
    kept = [row for row in rows if top(row) >= result["threshold"]]
    wrong = [row["probabilities"][row["label"]] < top(row) for row in kept]
    assert (result["n"], result["coverage"]) == (300, len(kept) / 300)
    assert result["risk"] == pytest.approx(np.mean(wrong))


def test_rows_that_trained_the_head_are_never_used(trained_workspace, tickets):
    # Of 500 rows, 180 trained it and 20 chose its checkpoint.
    trained_workspace.train(learner="caps-brier", name="single")
    result = trained_workspace.fit_policy("single", max_risk=0.2, data=tickets / "train.csv")
    assert (result.n, result.guarantee) == (300, "exact")
    result = trained_workspace.fit_policy("single", max_risk=0.5, split="logged")
    assert (result.n, result.guarantee) == (20, "estimated")
    assert "tune or calibrate" in result.reasons[0]
    assert trained_workspace.fit_policy("single", max_risk=0.5).n == 20


def test_a_stacks_own_rows_are_used_only_out_of_fold(trained_workspace, tickets):
    # Of 500 rows, 200 are in its folds.
    result = trained_workspace.fit_policy("first", max_risk=0.2, data=tickets / "train.csv")
    assert (result.n, result.guarantee) == (300, "exact")
    result = trained_workspace.fit_policy("first", max_risk=0.5)
    assert (result.n, result.guarantee) == (200, "estimated")
    assert "tune or calibrate" in result.reasons[0]


def test_a_head_trained_on_labels_fits_on_its_validation_split_and_says_so(
    workspace, tickets, tiny_profile
):
    workspace.train(labels=tickets, profile=tiny_profile)
    result = workspace.fit_policy(max_risk=0.3)
    assert (result.data, result.n, result.guarantee) == ("tickets:validation", 50, "estimated")
    assert workspace.fit_policy(max_risk=0.3, data=tickets, split="test").guarantee == "exact"


def test_too_few_rows_store_nothing_and_say_how_many_more(
    trained_workspace, cli, labelled_texts, tickets
):
    trained_workspace.evaluate("first", output="p.jsonl")
    answered = map(json.loads, Path("p.jsonl").read_text().splitlines())
    with (tickets / "test.csv").open() as file:
        pairs = zip(list(csv.reader(file))[1:], answered, strict=True)
    right = [row for row, p in pairs if p["probabilities"][p["label"]] == top(p)][:10]
    with Path("ten.csv").open("w") as file:
        csv.writer(file).writerows([("text", "label"), *right])
    command = ("policy", "fit", "first", "--max-risk", 0.05, "--data", "ten.csv", "--activate")
    result = json.loads(cli(*command, "--json", code=3).stdout)
    assert [result[k] for k in ("policy", "threshold", "coverage", "risk")] == [None, None, 0, None]
    assert result["rows_needed"] == 35
    assert "35 more rows" in cli(*command, code=3).stdout
    assert len(trained_workspace.list_policies().policies) == 1


@pytest.mark.usefixtures("no_familiarity")
def test_the_heads_own_complete_log_is_exact(trained_workspace, send_traffic):
    replies = send_traffic(100)
    # A decision with only one option is left out.
    trained_workspace.log_outcome(trained_workspace.decide("pin", options="cards")["id"], True)
    result = trained_workspace.fit_policy("first", max_risk=0.05)
    assert (result.guarantee, result.n, result.coverage) == ("exact", 100, 1)
    assert result.threshold == pytest.approx(min(tops(replies)), abs=1e-5)


@pytest.mark.parametrize(
    ("traffic", "fit", "message"),
    [
        ({"wrong": lambda i, _: None if i % 10 == 5 else False}, {}, "tune or calibrate"),
        (
            {"explore": 0.5, "seed": 0, "wrong": lambda _, a: a["action"] != a["choice"]},
            {},
            "from propensities",
        ),
        ({}, {"flip_rate": 0.01}, "logged wrongly"),
    ],
)
def test_an_incomplete_or_noisy_log_gives_an_estimate_with_the_reason(
    trained_workspace, send_traffic, traffic, fit, message
):
    send_traffic(200, **traffic)
    result = trained_workspace.fit_policy("first", max_risk=0.3, **fit)
    assert result.guarantee == "estimated"
    assert message in " ".join(result.reasons)
    if fit:
        with pytest.raises(InputError, match=message):
            trained_workspace.fit_policy("first", max_risk=0.3, exact=True, **fit)
    else:  # The head's own later rows allow an exact test that counts the unknown ones as wrong.
        exact = trained_workspace.fit_policy("first", max_risk=0.3, exact=True)
        assert (exact.guarantee, exact.n) == ("exact", 200)


@pytest.mark.parametrize(
    ("group_size", "qualifies", "guarantee"),
    [(1, True, "exact"), (2, True, "estimated"), (10, False, "estimated")],
)
def test_rows_of_one_group_are_not_independent(
    trained_workspace, labelled_texts, group_size, qualifies, guarantee
):
    # With no errors, a risk of 5% takes 45 independent rows. Twenty groups are too few.
    texts = [text for text, _ in labelled_texts[:200]]
    requests = [{"state": text, "group": str(i // group_size)} for i, text in enumerate(texts)]
    replies = trained_workspace.decider().decide(requests)
    trained_workspace.log_outcomes({"id": reply["id"], "outcome": True} for reply in replies)
    result = trained_workspace.fit_policy("first", max_risk=0.05)
    assert result.n == 200
    assert (result.policy is not None) == qualifies
    assert result.guarantee == guarantee
    assert any("a group" in reason for reason in result.reasons) == (group_size > 1)


@pytest.mark.usefixtures("no_familiarity")
def test_deferred_cases_that_nobody_answered_count_as_wrong(
    trained_workspace, send_traffic, labelled_texts
):
    requests = [{"state": text} for text, _ in labelled_texts[:300]]
    limit = float(np.quantile(tops(trained_workspace.decider(logged=False).decide(requests)), 0.1))
    trained_workspace.set_policy(changes={"threshold": limit}, activate=True)
    replies = send_traffic(300)
    deferred = [r for r in replies if r["answers"]["answer"]["route"] == "defer"]
    # Among 270 right answers, 8 errors pass a test of 5% at the level 0.063, and 9 don't.
    result = trained_workspace.fit_policy("first", max_risk=0.05)
    assert binom.cdf(8, 278, 0.05) < 0.07 * 0.9 < binom.cdf(9, 279, 0.05)
    assert result.coverage == pytest.approx(278 / 300)
    assert trained_workspace.fit_policy("first", costs="wrong=2,defer=1").threshold > limit - 1e-5
    trained_workspace.log_outcomes(
        {"id": r["id"], "correction": r["answers"]["answer"]["choice"]} for r in deferred
    )
    result = trained_workspace.fit_policy("first", max_risk=0.05)
    assert (result.coverage, result.guarantee) == (1, "exact")


def test_cost_and_conformal_fits_are_estimated_and_a_refit_keeps_only_hand_made_rules(
    trained_workspace, cli_json
):
    trained_workspace.set_policy(
        changes={"always_defer": ["travel"], "threshold": 0.2}, activate=True
    )
    Path("costs.toml").write_text("wrong = 4\ndefer = 1\n[matrix.Fraud]\ncards = 40")
    fit = ("policy", "fit", "first", "--split", "unlogged", "--activate")
    cheap = cli_json(*fit, "--costs", "costs.toml")
    assert (cheap["method"], cheap["guarantee"]) == ("cost", "estimated")
    assert 1 - cheap["coverage"] <= cheap["cost"] < 1
    sets = cli_json(*fit, "--conformal", 0.1)
    assert sets["guarantee"] == "estimated"
    fitted = {"conformal", "threshold", "known_options", "min_familiarity"}
    assert trained_workspace.show_policy().rules.keys() == {"always_defer", "costs"} | fitted
    answer = trained_workspace.decide("pin wallet chip")["answers"]["answer"]
    assert answer["set"] == [
        k for k, p in answer["probabilities"].items() if p >= sets["threshold"]
    ]
    each = cli_json(*fit, "--max-risk", 0.3, "--per-option")
    assert [part["option"] for part in each["parts"]] == ["billing", "cards", "fraud"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs a target"),
        ("--max-risk 5", "between 0 and 1"),
        ("--max-risk 0.1 --confidence nan", "between 0 and 1"),
        ("--max-risk 0.1 --conformal 0.1", "can't be combined"),
        ("--costs wrong=a", "wrong=10,defer=1"),
        ("--costs worng=1", "Did you mean 'wrong'?"),
        ("--max-risk 0.1 --question x", "Unknown question"),
        ("second --max-risk 0.1 --activate", "isn't the live head"),
    ],
)
def test_bad_requests_are_refused(trained_workspace, cli, flags, message):
    assert message in cli("policy", "fit", *flags.split(), code=2).stderr


def test_a_fit_for_one_question_defers_the_others(trained_workspace, labelled_texts):
    questions = {"topic": {"type": "choice", "criteria": {"cards": None, "fraud": None}}}
    questions["urgent"] = {"type": "noul", "instructions": "is urgent"}
    requests = [{"state": text, "questions": questions} for text, _ in labelled_texts[:60]]
    replies = trained_workspace.decider().decide(requests)
    trained_workspace.log_outcomes(
        {"id": r["id"], "question": "topic", "outcome": True} for r in replies
    )
    result = trained_workspace.fit_policy(max_risk=0.1, question="topic", activate=True)
    assert result.guarantee == "exact"
    answers = [reply["answers"] for reply in trained_workspace.decider().decide(requests)]
    assert {each["urgent"]["route"] for each in answers} == {"defer"}
    assert "act" in {each["topic"]["route"] for each in answers}


def test_a_training_text_is_known_in_other_case_and_punctuation(trained_workspace, labelled_texts):
    with Path("loud.csv").open("w") as file:
        rows = [(text.upper() + "!", label) for text, label in labelled_texts]
        csv.writer(file).writerows([("text", "label"), *rows, *rows])
    assert trained_workspace.fit_policy("first", max_risk=0.2, data="loud.csv").n == 600
    # The 300 new texts count once each, so they can't show a limit that takes 383 rows.
    assert trained_workspace.fit_policy("first", max_risk=0.006, data="loud.csv").policy is None


def test_an_imported_head_is_exact_only_on_its_own_decisions(
    trained_workspace, send_traffic, labelled_texts
):
    send_traffic(100)
    trained_workspace.export_log("history.jsonl")
    trained_workspace.export_head("first", "head")
    other = Workspace("other")
    other.import_head("head")
    rows = map(json.loads, Path("history.jsonl").read_text().splitlines())
    other.import_log([row | {"correction": row["action"], "outcome": True} for row in rows])
    assert "made elsewhere" in other.fit_policy(max_risk=0.9).reasons[0]
    assert other.verify_audit().passed  # Though the imported rows have routes.
    replies = other.decider("first").decide({"state": text} for text, _ in labelled_texts[:120])
    other.log_outcomes({"id": reply["id"], "outcome": True} for reply in replies)
    result = other.fit_policy(max_risk=0.1)
    assert (result.guarantee, result.n) == ("exact", 120)


def test_an_imported_copy_leaves_out_the_labels_that_trained_its_ancestors(
    workspace, tickets, tiny_profile
):
    workspace.train(labels=tickets, profile=tiny_profile, name="parent")
    workspace.train(labels=tickets / "test.csv", from_head="parent", name="child")
    workspace.export_head("child", "head")
    workspace.import_head("head", name="copy")
    assert workspace.fit_policy("copy", max_risk=0.5, data=tickets / "train.csv").n == 50
