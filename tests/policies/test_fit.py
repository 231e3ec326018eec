import csv
import json
from pathlib import Path

import numpy as np
import pytest

from decisiontool import InputError, Workspace


def top(answer):
    return max(answer["probabilities"].values())


def tops(replies):
    return [top(reply["answers"]["answer"]) for reply in replies]


def test_labels_give_an_exact_guarantee_with_figures_that_eval_confirms(live, cli_json):
    found = cli_json("policy", "fit", "first", "--max-risk", 0.05, "--split", "unlogged")
    assert (found["policy"], found["guarantee"], found["live"]) == (2, "exact", False)
    live.evaluate("first", split="unlogged", output="p.jsonl")
    rows = list(map(json.loads, Path("p.jsonl").read_text().splitlines()))
    kept = [row for row in rows if top(row) >= found["threshold"]]
    wrong = [row["probabilities"][row["label"]] < top(row) for row in kept]
    assert (found["n"], found["coverage"]) == (300, len(kept) / 300)
    assert found["risk"] == pytest.approx(np.mean(wrong))


def test_rows_that_trained_the_head_are_never_used(live, tickets):
    # Of 500 rows, 180 trained it and 20 chose its checkpoint.
    live.train(learner="caps-brier", name="single")
    found = live.fit_policy("single", max_risk=0.2, data=tickets / "train.csv")
    assert (found.n, found.guarantee) == (300, "exact")
    found = live.fit_policy("single", max_risk=0.5, split="logged")
    assert (found.n, found.guarantee) == (20, "estimated")
    assert "tune or calibrate" in found.reasons[0]
    assert live.fit_policy("single", max_risk=0.5).n == 20


def test_a_stacks_own_rows_are_used_only_out_of_fold(live, tickets):
    # Of 500 rows, 200 are in its folds.
    found = live.fit_policy("first", max_risk=0.2, data=tickets / "train.csv")
    assert (found.n, found.guarantee) == (300, "exact")
    found = live.fit_policy("first", max_risk=0.5)
    assert (found.n, found.guarantee) == (200, "estimated")
    assert "tune or calibrate" in found.reasons[0]


def test_a_head_trained_on_labels_fits_on_its_validation_split_and_says_so(
    empty, tickets, tiny_profile
):
    empty.train(labels=tickets, profile=tiny_profile)
    found = empty.fit_policy(max_risk=0.3)
    assert (found.data, found.n, found.guarantee) == ("tickets:validation", 50, "estimated")
    assert empty.fit_policy(max_risk=0.3, data=tickets, split="test").guarantee == "exact"


def test_too_few_rows_store_nothing_and_say_how_many_more(live, cli, labelled, tickets):
    live.evaluate("first", output="p.jsonl")
    answered = map(json.loads, Path("p.jsonl").read_text().splitlines())
    with (tickets / "test.csv").open() as file:
        pairs = zip(list(csv.reader(file))[1:], answered, strict=True)
    right = [row for row, p in pairs if p["probabilities"][p["label"]] == top(p)][:10]
    with Path("ten.csv").open("w") as file:
        csv.writer(file).writerows([("text", "label"), *right])
    command = ("policy", "fit", "first", "--max-risk", 0.05, "--data", "ten.csv", "--activate")
    found = json.loads(cli(*command, "--json", code=3).stdout)
    assert [found[k] for k in ("policy", "threshold", "coverage", "risk")] == [None, None, 0, None]
    assert found["rows_needed"] == 35
    assert "35 more rows" in cli(*command, code=3).stdout
    assert len(live.list_policies().policies) == 1


def test_the_heads_own_complete_log_is_exact(live, traffic):
    replies = traffic(100)
    live.log_outcome(live.decide("pin", options="cards")["id"], True)  # Only one option.
    found = live.fit_policy("first", max_risk=0.05)
    assert (found.guarantee, found.n, found.coverage) == ("exact", 100, 1)
    assert found.threshold == pytest.approx(min(tops(replies)), abs=1e-5)


@pytest.mark.parametrize(
    ("given", "fit", "words"),
    [
        ({"wrong": lambda i, _: None if i == 5 else False}, {}, "1 outcome pending"),
        (
            {"explore": 0.5, "seed": 0, "wrong": lambda _, a: a["action"] != a["choice"]},
            {},
            "another option",
        ),
        ({}, {"flip_rate": 0.01}, "logged wrongly"),
    ],
)
def test_anything_less_is_estimated_and_says_why(live, traffic, given, fit, words):
    traffic(200, **given)
    found = live.fit_policy("first", max_risk=0.3, **fit)
    assert found.guarantee == "estimated"
    assert words in " ".join(found.reasons)
    with pytest.raises(InputError, match=words):
        live.fit_policy("first", max_risk=0.3, exact=True, **fit)


def test_rows_of_one_group_are_not_independent(live, labelled):
    asked = [{"state": text, "group": str(i // 2)} for i, (text, _) in enumerate(labelled[:200])]
    live.log_outcomes({"id": r["id"], "outcome": True} for r in live.decider().decide(asked))
    assert "share a record or a group" in live.fit_policy("first", max_risk=0.05).reasons[0]


def test_it_never_vouches_for_confidences_that_were_always_deferred(
    live, traffic, labelled, cautions
):
    asked = [{"state": text} for text, _ in labelled[:300]]
    limit = float(np.quantile(tops(live.decider(logged=False).decide(asked)), 0.1))
    live.set_policy(changes={"threshold": limit}, activate=True)
    replies = traffic(300)
    deferred = [r for r in replies if r["answers"]["answer"]["route"] == "defer"]
    # Even were all 30 wrong, the risk would be within 0.3.
    found = live.fit_policy("first", max_risk=0.3)
    assert found.threshold > limit - 1e-5
    assert found.coverage == pytest.approx(0.9)
    assert "30 deferred cases got no answer" in cautions()
    live.log_outcomes(
        {"id": r["id"], "correction": r["answers"]["answer"]["choice"]} for r in deferred
    )
    found = live.fit_policy("first", max_risk=0.3)
    assert (found.coverage, found.guarantee) == (1, "exact")


def test_cost_and_conformal_fits_are_estimated_and_a_refit_keeps_only_hand_made_rules(
    live, cli_json
):
    live.set_policy(changes={"always_defer": ["travel"], "threshold": 0.2}, activate=True)
    Path("costs.toml").write_text("wrong = 4\ndefer = 1\n[matrix.Fraud]\ncards = 40")
    fit = ("policy", "fit", "first", "--split", "unlogged", "--activate")
    cheap = cli_json(*fit, "--costs", "costs.toml")
    assert (cheap["method"], cheap["guarantee"]) == ("cost", "estimated")
    assert 1 - cheap["coverage"] <= cheap["cost"] < 1
    sets = cli_json(*fit, "--conformal", 0.1)
    assert sets["guarantee"] == "estimated"
    fitted = {"conformal", "threshold", "known_options"}
    assert live.show_policy().rules.keys() == {"always_defer", "costs"} | fitted
    answer = live.decide("pin wallet chip")["answers"]["answer"]
    assert answer["set"] == [
        k for k, p in answer["probabilities"].items() if p >= sets["threshold"]
    ]
    each = cli_json(*fit, "--max-risk", 0.3, "--per-option")
    assert [part["option"] for part in each["parts"]] == ["billing", "cards", "fraud"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Say what to aim at"),
        ("--max-risk 5", "between 0 and 1"),
        ("--max-risk 0.1 --confidence nan", "between 0 and 1"),
        ("--max-risk 0.1 --conformal 0.1", "can't be combined"),
        ("--costs wrong=a", "wrong=10,defer=1"),
        ("--costs worng=1", "Did you mean 'wrong'?"),
        ("--max-risk 0.1 --question x", "Unknown question"),
        ("second --max-risk 0.1 --activate", "isn't the live head"),
    ],
)
def test_bad_requests_are_refused(live, cli, flags, words):
    assert words in cli("policy", "fit", *flags.split(), code=2).stderr


def test_one_questions_threshold_never_vouches_for_another(live, labelled):
    questions = {"topic": {"type": "choice", "criteria": {"cards": None, "fraud": None}}}
    questions["urgent"] = {"type": "noul", "instructions": "is urgent"}
    asked = [{"state": text, "questions": questions} for text, _ in labelled[:60]]
    replies = live.decider().decide(asked)
    live.log_outcomes({"id": r["id"], "question": "topic", "outcome": True} for r in replies)
    assert live.fit_policy(max_risk=0.1, question="topic", activate=True).guarantee == "exact"
    answers = [reply["answers"] for reply in live.decider().decide(asked)]
    assert {each["urgent"]["route"] for each in answers} == {"defer"}
    assert "act" in {each["topic"]["route"] for each in answers}


def test_a_training_text_is_known_in_other_case_and_punctuation(live, labelled, cautions):
    with Path("loud.csv").open("w") as file:
        rows = [(text.upper() + "!", label) for text, label in labelled]
        csv.writer(file).writerows([("text", "label"), *rows, *rows])
    assert live.fit_policy("first", max_risk=0.2, data="loud.csv").n == 600
    assert "300 of the 600 rows repeat another" in cautions()


def test_an_imported_head_is_exact_only_on_its_own_decisions(live, traffic, labelled):
    traffic(100)
    live.export_log("history.jsonl")
    live.export_head("first", "head")
    other = Workspace("other")
    other.import_head("head")
    rows = map(json.loads, Path("history.jsonl").read_text().splitlines())
    other.import_log([row | {"correction": row["action"], "outcome": True} for row in rows])
    assert "made elsewhere" in other.fit_policy(max_risk=0.9).reasons[0]
    assert other.verify_audit().passed  # Though the imported rows have routes.
    replies = other.decider("first").decide({"state": text} for text, _ in labelled[:120])
    other.log_outcomes({"id": reply["id"], "outcome": True} for reply in replies)
    found = other.fit_policy(max_risk=0.1)
    assert (found.guarantee, found.n) == ("exact", 120)


def test_a_copy_of_a_head_knows_its_forebears_labels(empty, tickets, tiny_profile):
    empty.train(labels=tickets, profile=tiny_profile, name="parent")
    empty.train(labels=tickets / "test.csv", from_head="parent", name="child")
    empty.export_head("child", "head")
    empty.import_head("head", name="copy")
    assert empty.fit_policy("copy", max_risk=0.5, data=tickets / "train.csv").n == 50
