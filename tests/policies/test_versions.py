import json
import tomllib
from pathlib import Path

import pytest

from decisiontool import InputError

REQUEST = {"state": "my pin invoice"}


def answer(decider):
    (reply,) = decider.decide([REQUEST])
    return reply["model"], reply["policy"], reply["answers"]["answer"]["route"]


def test_a_version_is_a_draft_until_activated_and_goes_through_toml_unchanged(
    trained_workspace, cli, cli_json
):
    flags = ["--threshold", 0.7, "--threshold", "Fraud=0.95", "--always-defer", "TRAVEL"]
    made = cli_json("policy", "set", *flags, "--fallback", "desk", "--reason", "Fraud is costly")
    assert (made["policy"], made["live"], made["reason"]) == (2, False, "Fraud is costly")
    assert made["author"] and made["created_at"].endswith("Z")
    text = cli("policy", "show", 2).stdout
    assert tomllib.loads(text) == {
        "name": "normal",
        "threshold": 0.7,
        "thresholds": {"fraud": 0.95},
        "always_defer": ["travel"],
        "fallback": "desk",
    }
    Path("p.toml").write_text(text)
    assert cli_json("policy", "set", "p.toml", "--activate")["policy"] == 2
    Path("p.toml").write_text(text.replace("0.7", "0.8"))
    assert cli_json("policy", "set", "p.toml")["policy"] == 3
    unset = cli_json("policy", "set", "--unset", "thresholds")
    assert unset["rules"].keys() == {"threshold", "always_defer", "fallback"}
    assert cli_json("policy", "show") == made | {"live": True}


INVALID_POLICIES = [
    ("threshold = 1.5", "threshold is 1.5"),
    ("threshold = nan", "threshold is nan"),
    ("threshold = '0.5'", "threshold is '0.5'"),
    ("[thresholds]\ncards = -0.1", "thresholds.cards is -0.1"),
    ("[thresholds]\ncrads = 0.5", "Unknown option 'crads'. Did you mean 'cards'?"),
    ("always_defer = ['legal']", "Unknown option 'legal'"),
    ("[costs.matrix.cards]\nlegal = 2", "Unknown option 'legal'"),
    ("[questions.urgent]\nthreshold = 0.5", "Unknown question 'urgent'"),
    ("treshold = 0.5", "Did you mean 'threshold'?"),
    ("[[auxiliary]]\nchannel = 'emotion'\nlabel = 'anger'\nabove = 0.5", "isn't validated"),
    ("[[auxiliary]]\nchannel = 'emotion'\nlabel = 'anger'", "either `above` or `below`"),
    ("head = 'second'\nthreshold = 0.5", "belongs to second"),
    ("head = 'third'", "Unknown run 'third'"),
    ("name = 'live'", "already has a meaning"),
    ("name = 3", "should be text"),
    ("threshold = ", "TOML"),
]


def test_an_invalid_policy_is_refused_and_the_live_one_stays(trained_workspace, cli):
    trained_workspace.set_policy(changes={"threshold": 0.6}, activate=True)
    before = trained_workspace.list_policies()
    for text, message in INVALID_POLICIES:
        Path("p.toml").write_text(text)
        assert message in cli("policy", "set", "p.toml", "--activate", code=2).stderr
    assert trained_workspace.list_policies() == before


@pytest.mark.parametrize("logged", [True, False])
def test_a_running_decider_follows_named_policies_without_loading_weights(
    trained_workspace, monkeypatch, logged
):
    from decisiontool.learning import scorers

    decider = trained_workspace.decider(logged=logged)
    monkeypatch.setattr(scorers, "load_scorer", None)
    trained_workspace.set_policy(changes={"require_threshold": True}, name="audit-period")
    assert answer(decider) == ("first", 1, "act")
    trained_workspace.activate_policy("audit-period", reason="Auditors are in")
    assert answer(decider) == ("first", 2, "defer")
    trained_workspace.activate_policy("normal")
    assert answer(decider) == ("first", 1, "act")
    assert [(s.policy, s.reason) for s in trained_workspace.list_policies().switches[1:]] == [
        (2, "Auditors are in"),
        (1, ""),
    ]


def test_head_and_policy_switch_together_and_roll_back_together(trained_workspace, cli, cli_json):
    fit = {"max_risk": 0.3, "split": "unlogged"}
    old = trained_workspace.fit_policy("first", **fit, activate=True).policy
    new = trained_workspace.fit_policy("second", **fit).policy
    decider, pinned = trained_workspace.decider(), trained_workspace.decider("first")
    refused = cli("select", "second", "--promote", "--force", "--json", code=3)
    assert "belongs to first" in json.loads(refused.stdout)["refused"]
    cli("select", "second", "--promote", "--force", "--policy", old, code=2)
    assert "switches both" in cli("policy", "activate", new, code=2).stderr
    assert answer(decider)[:2] == ("first", old)

    switches = len(trained_workspace.list_policies().switches)
    assert (
        cli_json("select", "second", "--promote", "--force", "--policy", "normal")["policy"] == new
    )
    assert len(trained_workspace.list_policies().switches) == switches + 1
    assert answer(decider)[:2] == ("second", new)
    (reply,) = pinned.decide([REQUEST])
    assert reply["answers"]["answer"]["rule"] == "other_head"
    assert answer(trained_workspace.decider("first", policy=old))[:2] == ("first", old)

    trained_workspace.set_policy(changes={"fallback": "desk"}, activate=True)
    undone = cli_json("select", "--rollback")
    assert (undone["head"], undone["policy"]) == ("first", old) == answer(decider)[:2]
    assert trained_workspace.rollback().policy == 1
    assert answer(decider) == ("start", 1, "act")
    assert trained_workspace.replay_policy().changed == 0


def test_a_policy_that_belongs_to_no_head_outlasts_a_promotion(trained_workspace):
    trained_workspace.set_policy(changes={"always_defer": ["fraud"]}, activate=True)
    assert trained_workspace.select("second", promote=True, force=True).policy == 2


def test_editing_a_fitted_policy_keeps_its_head_and_drops_its_guarantee(
    trained_workspace, warning_codes
):
    trained_workspace.fit_policy("first", max_risk=0.3, split="unlogged", activate=True)
    assert trained_workspace.set_policy(changes={"fallback": "desk"}).guarantee == "exact"
    edited = trained_workspace.set_policy(changes={"threshold": 0.1})
    assert edited.head == "first"
    assert edited.guarantee is None
    assert "guarantee_lost" in warning_codes()


def test_the_untrained_head_can_have_a_policy_too(simulated_workspace):
    fitted = simulated_workspace.fit_policy(max_risk=0.9, split="unlogged", activate=True)
    assert (fitted.head, fitted.live) == ("start", True)
    for keep in (True, False):
        answer = simulated_workspace.decide("pin wallet", logged=keep)["answers"]["answer"]
        reached = max(answer["probabilities"].values()) >= fitted.threshold
        assert answer.get("rule") == (None if reached else "threshold")


def test_every_question_type_is_routed_by_its_own_table(trained_workspace, exported):
    questions = {
        "wake": {"type": "noul", "instructions": "is urgent"},
        "harm": {"type": "score", "criteria": ["no", "charge"]},
        "tags": {"type": "independent", "criteria": {"travel": None, "fraud": None}},
    }
    trained_workspace.decide("stolen wallet", questions=questions)
    rules = {"wake": {"always_defer": ["yes", "no"], "fallback": "pager"}}
    rules["tags"] = {"always_defer": ["fraud"]}
    trained_workspace.set_policy(changes={"questions": rules}, activate=True)
    answers = trained_workspace.decide("stolen wallet", questions=questions)["answers"]
    assert [answers["wake"][k] for k in ("route", "action", "fallback")] == ["defer", None, "pager"]
    assert answers["harm"]["route"] == "act"
    assert answers["tags"]["rule"] == {"fraud": "always_defer"}
    assert answers["tags"]["propensity"] == {"travel": 1, "fraud": None}
    assert [row["action"] is None for row in exported()[-4:]] == [True, False, False, True]


def test_exploring_never_takes_what_the_policy_always_defers(trained_workspace):
    trained_workspace.set_policy(changes={"always_defer": ["fraud"]}, activate=True)
    replies = trained_workspace.decider(explore=1, seed=0).decide(
        [{"state": "pin wallet chip"}] * 90
    )
    answers = [reply["answers"]["answer"] for reply in replies]
    assert {each["action"] for each in answers} == {"billing", "cards", "travel"}
    assert [each["propensity"] for each in answers] == pytest.approx([1 / 3] * 90)


def test_a_misspelt_policy_name_gets_a_suggestion(trained_workspace):
    with pytest.raises(InputError, match="Did you mean 'normal'"):
        trained_workspace.activate_policy("norml")


def test_a_name_never_falls_back_past_a_fitted_version_to_one_with_no_rules(trained_workspace, cli):
    fitted = trained_workspace.fit_policy("first", max_risk=0.3, split="unlogged", activate=True)
    for name in ("latest", "normal"):
        assert trained_workspace.show_policy(name).policy == fitted.policy
        cli("select", "second", "--promote", "--force", "--policy", name, code=2)
    copy = trained_workspace.set_policy(name="audit", from_policy="normal")
    assert copy.threshold == fitted.threshold


def test_a_file_fits_only_the_weights_that_it_was_made_for(trained_workspace, cli):
    trained_workspace.fit_policy("second", max_risk=0.3, split="unlogged")
    Path("p.toml").write_text(trained_workspace.show_policy("latest").toml)
    assert trained_workspace.set_policy("p.toml").policy == 2
    trained_workspace.remove_runs("second")
    assert "was removed" in cli("policy", "activate", 2, code=2).stderr
    trained_workspace.train(name="second", seed=2)
    assert "other weights" in cli("policy", "set", "p.toml", code=2).stderr
