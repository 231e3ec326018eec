import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import fisher_exact

from decisiontool.policies.unfamiliar_share import check_unfamiliar_share
from decisiontool.routing.familiarity import with_familiarity_cutoff
from decisiontool_runtime.routing.cases import Cases, OptionSet
from decisiontool_runtime.routing.router import route
from decisiontool_runtime.routing.rules import Rules

GIBBERISH = "zzxq vvkj wwpf"


def build_cases(scores):
    size, options = len(scores), OptionSet("answer", "", ("a", "b"))
    chances = np.tile([0.6, 0.4], (size, 1))
    return Cases.from_padded(
        [options] * size, chances, chances[:, 0], np.full(size, np.nan), np.array(scores)
    )


def fit_cutoff(scores):
    rules = Rules(min_familiarity=0.99)
    return with_familiarity_cutoff(rules, build_cases(scores)).min_familiarity


def test_the_rule_comes_before_the_threshold_and_ignores_a_missing_score():
    rules, cases = Rules(min_familiarity=0.5, threshold=0.7), build_cases([0.49, 0.5, np.nan])
    assert route(rules, cases).rule.tolist() == ["unfamiliar", "threshold", "threshold"]
    assert route(Rules(min_familiarity=0.5, known_options=["b"]), cases).rule[0] == "new_option"


@pytest.mark.parametrize(("size", "share"), [(19, 0.05), (49, 0.02), (499, 0.02)])
def test_the_cutoff_gives_up_the_stated_share_of_ordinary_cases(size, share):
    # For uniform scores, the share below a cutoff is the cutoff.
    random = np.random.default_rng(0)
    cutoffs = [fit_cutoff(random.random(size)) for _ in range(300)]
    assert np.mean(cutoffs) == pytest.approx(share, rel=0.2)


@pytest.mark.parametrize("scores", [[np.nan] * 99, np.linspace(0, 1, 18), [0.2, 0.4, 0.6] * 30])
def test_too_few_scores_leave_no_cutoff(scores):
    assert fit_cutoff(scores) is None


def test_a_fitted_policy_defers_gibberish_and_replays_exactly(
    trained_workspace, send_traffic, cli, cli_json
):
    workspace = trained_workspace
    workspace.set_policy(changes={"min_familiarity": 0.001}, activate=True)
    workspace.fit_policy("first", max_risk=0.3, activate=True)
    ordinary = [reply["answers"]["answer"].get("rule") for reply in send_traffic(100)]
    assert ordinary.count("unfamiliar") <= 5
    assert workspace.decide(GIBBERISH, id="odd")["answers"]["answer"]["rule"] == "unfamiliar"
    shown = workspace.show_decision("odd")
    assert shown.auxiliary == {}
    assert shown.familiarity < shown.fields[0].limits["min_familiarity"]
    assert "unlike those that trained" in " ".join(cli("audit", "show", "odd").stdout.split())
    replay = workspace.replay_policy()
    assert (replay.changed, replay.after) == (0, replay.before)
    assert replay.after.rules["unfamiliar"] == ordinary.count("unfamiliar") + 1
    assert workspace.verify_audit().passed

    for flags in (["--min-familiarity", shown.familiarity], ["--unset", "min_familiarity"]):
        version = cli_json("policy", "set", *flags)["policy"]
        assert "unfamiliar" not in workspace.replay_policy(version, last=1).after.rules


def test_check_warns_when_unfamiliar_inputs_rise(
    trained_workspace, send_traffic, warning_codes, cli
):
    workspace = trained_workspace
    workspace.fit_policy("first", max_risk=0.3, activate=True)
    send_traffic(100)
    assert not workspace.check_policy().unfamiliar.risen
    assert "unfamiliar_inputs_rising" not in warning_codes()
    asked = {name: {"type": "choice", "criteria": {"cards": None, "fraud": None}} for name in "ab"}
    workspace.decider().decide([{"state": GIBBERISH, "questions": asked}] * 30)
    workspace.decide(GIBBERISH, head="second")
    result = workspace.check_policy()
    assert (result.passed, result.unfamiliar.risen) == (True, True)
    assert (result.unfamiliar.recent.count, result.unfamiliar.recent.of) == (30, 30)
    assert "unfamiliar_inputs_rising" in warning_codes()
    assert "of the last 30 decisions" in cli("policy", "check").stdout


def test_wrappers_keep_the_score_and_folds_lower_it(trained_workspace, load_head, make_record):
    from decisiontool.learning.torch_scorer import make_torch_predictor
    from decisiontool.learning.wrappers import calibration, ensemble, one_vs_rest
    from decisiontool_runtime.heads.wrapper_settings import (
        CalibrationSettings,
        EnsembleSettings,
        OneVsRestSettings,
    )
    from decisiontool_runtime.schema.questions import Choice

    head = load_head("first")
    asked = Choice(criteria={"cards": None, "fraud": None})
    records = [make_record(text, a=asked, b=asked) for text in (GIBBERISH, "my card pin please")]
    vectors, centres = head.features(records).numpy(), head.bundle.tensors["clusters.centres"]
    cosines = np.repeat(vectors @ centres.T, 2, axis=0)
    for wrapped in (
        head,
        calibration.CalibratedHead(CalibrationSettings(), head.resources, head),
        one_vs_rest.OneVsRestHead(OneVsRestSettings(centre=0), head.resources, head),
        ensemble.EnsembleHead(EnsembleSettings(members=2), head.resources, [head] * 2),
    ):
        scores = make_torch_predictor(wrapped).predict(records).familiarity
        assert scores == pytest.approx(cosines.max(axis=1), abs=1e-4)
    centre_folds = head.bundle.tensors["clusters.folds"]
    folds = centre_folds[cosines.argmax(axis=1)]
    without = np.where(centre_folds == folds[:, None], 0, cosines).max(axis=1)
    assert make_torch_predictor(head).predict(records, folds).familiarity == pytest.approx(
        without, abs=1e-4
    )
    assert np.isnan(make_torch_predictor(head.inner).predict(records).familiarity).all()


def check(scores, **evidence):
    policy = SimpleNamespace(rules='{"min_familiarity": 0.5}', evidence=json.dumps(evidence))
    return check_unfamiliar_share(policy, list(scores))


@pytest.mark.parametrize("count", [4, 5, 6, 7])
def test_a_sudden_rise_is_judged_by_fishers_test(count):
    result = check([0.9] * 3000 + [0.1] * count, n=999)
    chance = fisher_exact([[count, 30 - count], [20, 979]], alternative="greater").pvalue
    assert result.risen == (3 * chance <= 0.001) == (count >= 6)
    assert (result.recent.count, result.recent.of) == (count, 30 if result.risen else 3000)


def test_a_policy_set_by_hand_is_compared_with_its_first_decisions():
    steady = [0.1, *[0.9] * 4] * 200
    assert not check(steady).risen
    assert check(steady + [0.1] * 25).risen
    assert not check([0.1]).risen
    assert check([]) is None
