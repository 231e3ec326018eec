"""Tests the choice among priced options, whose chances of success are known."""

import numpy as np
import pytest
from scipy.special import softmax

from decisiontool import InputError

PRICES, N = {"a": 1.0, "b": 2.0, "c": 10.0}, 4000


@pytest.fixture
def chances(workspace, add_head):
    """A uniform logger's outcomes, and a head that knows each option's chance."""
    random = np.random.default_rng(0)
    logits = random.normal([0, 0.3, 1.2], 1, (N, 3))
    chances, actions = softmax(logits, axis=1), random.integers(3, size=N)
    workspace.import_log(
        {"state": f"case {i}", "options": list(PRICES), "action": "abc"[a], "propensity": 1 / 3}
        | {"outcome": bool(random.random() < chances[i, a])}
        for i, a in enumerate(actions)
    )
    add_head("head", logits)
    return chances


def test_the_policy_spends_its_budget_where_it_buys_the_most(workspace, chances, cli):
    fit = workspace.fit_policy("head", max_spend=4, prices="A=1, b=2,c=10")
    decider = workspace.decider("head", policy=fit.policy)
    answers = [
        x["answers"]["answer"] for x in decider.decide({"state": f"case {i}"} for i in range(N))
    ]
    picks, prices = np.array(["abc".index(x["action"]) for x in answers]), np.array([1, 2, 10])
    success = chances[np.arange(N), picks].mean()
    # The best random mix at this price takes c a quarter of the time, and otherwise b.
    assert 3.99 < prices[picks].mean() <= 4 and success > (chances @ [0, 0.75, 0.25]).mean() + 0.1
    assert all(x["choice"] == x["action"] and x["propensity"] == 1 for x in answers)
    assert fit.priced.chosen.spend == pytest.approx(prices[picks].mean())
    assert fit.priced.chosen.success.low < success < fit.priced.chosen.success.high
    assert fit.priced.logger.spend == pytest.approx(13 / 3, abs=0.2)
    for index, (name, always) in enumerate(fit.priced.always.items()):
        assert always.spend == PRICES[name]
        assert always.success.value == pytest.approx(chances[:, index].mean(), abs=0.035)
    assert "always c" in cli("eval", "head").stdout


def test_promotion_judges_the_priced_choices(workspace, chances):
    fit = workspace.fit_policy("head", max_spend=1, prices=PRICES)
    result = workspace.select("head", promote=True, policy=fit.policy)
    gain = chances[:, 0].mean() - 1 / 3
    assert result.refused and result.accuracy_gain.value == pytest.approx(gain, abs=0.03)


def test_exploring_centres_on_the_priced_choice(workspace, chances):
    fit = workspace.fit_policy("head", max_spend=1, prices=PRICES)
    decider = workspace.decider("head", policy=fit.policy, explore=0.3, seed=0)
    answers = [
        x["answers"]["answer"] for x in decider.decide({"state": f"case {i}"} for i in range(99))
    ]
    seen = {(x["action"], round(x["propensity"], 9)) for x in answers}
    assert seen == {("a", 0.8), ("b", 0.1), ("c", 0.1)}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_spend": 0.5, "prices": PRICES}, "cheapest options cost 1"),
        ({"max_spend": 3, "prices": "a=1,b=2"}, "lacks c"),
        ({"max_spend": 3, "prices": "a=1,b=2,z=3"}, "'z'"),
        ({"max_spend": 3}, "needs --prices"),
        ({"max_spend": 3, "prices": PRICES, "max_risk": 0.1}, "another target"),
    ],
)
def test_a_budget_that_cannot_be_fitted_says_why(workspace, chances, keywords, message):
    with pytest.raises(InputError, match=message):
        workspace.fit_policy("head", **keywords)
