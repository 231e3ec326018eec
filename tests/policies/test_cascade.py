"""Tests a cascade's promises against a population whose right answers are known."""

import numpy as np
import pytest
from scipy.special import softmax

from decisiontool import InputError
from decisiontool.policies.cascade.sampling import collect_picks
from decisiontool_store.serving.llm_calls import CascadeField
from tests.fixtures.populations import OPTIONS


class World:
    """A head, and a model that is right on about 86% of cases."""

    def __init__(self, workspace, population, add_head):
        self.workspace, self.population, self._add_head = workspace, population, add_head
        self.gold, self.picks = population.gold, population.draw_logits(2.2).argmax(axis=1)

    def start(self, skill, n, feedback=None):
        rows = self.population.log(self.picks, n)
        for row in rows:
            outcome = row.pop("outcome")
            values = {"outcome": outcome, "correction": self.population.label(row["state"])}
            row |= {feedback: values[feedback]} if feedback else {}
        self.workspace.import_log(rows)
        self.workspace.assume(one_right=True)
        self.logits = self.population.draw_logits(skill)
        self.p, self.top = softmax(self.logits, axis=1), self.logits.argmax(axis=1)
        self._add_head("head", self.logits)

    def fit_and_promote(self, **target):
        fit = self.workspace.fit_policy("head", **target)
        assert (
            fit.policy and self.workspace.select("head", promote=True, policy=fit.policy).promoted
        )
        return fit

    def decide(self, cases, **keywords):
        def ask(state, options):
            return options[self.picks[int(state.split()[1])]]

        decider = self.workspace.decider(llm=ask, seed=cases[0], **keywords)
        replies = decider.decide({"id": f"r{i}", "state": f"case {i}"} for i in cases)
        return [reply["answers"]["answer"] for reply in replies]

    def report(self, cases):
        self.workspace.log_outcomes(
            {"id": f"r{i}", "correction": OPTIONS[self.gold[i]]} for i in cases
        )

    def acts(self, fit):
        return self.p.max(axis=1) >= fit.threshold

    def gain(self, fit):
        cascade = np.where(self.acts(fit), self.top, self.picks)
        return (cascade == self.gold).mean() - (self.picks == self.gold).mean()


@pytest.fixture
def world(workspace, population, add_head):
    return World(workspace, population, add_head)


def test_each_period_stands_for_all_traffic_and_counts_as_its_effective_size():
    def field(seq, version, chance, answer, model="new"):
        share = {1: 0.05, 2: 0.25, 3: 0}[version]
        return CascadeField(seq, min(version, 2), "run", chance < 1, model, share, chance, answer)

    fields = [field(0, 1, 1, "a", "old"), field(1, 1, 1, "a"), field(2, 1, 1, None)]
    fields += [field(3, 2, 1, "b"), field(4, 2, 0.25, "c"), field(5, 2, 0.25, None)]
    fields += [field(6, 3, 1, "a"), field(7, 3, 0, None)]
    # The second period's mean of 1 / chance is 3. The third had no checks, so it isn't a sample.
    assert collect_picks([], fields) == {1: ("a", 1), 3: ("b", 1 / 3), 4: ("c", 4 / 3)}


def test_disagreement_is_limited_with_no_outcomes(world, workspace):
    world.start(2.2, 3000)
    fit = world.fit_and_promote(max_disagreement=0.22)
    truth = (world.top != world.picks)[world.acts(fit)].mean()
    assert 0.19 < truth <= 0.22 and fit.risk == pytest.approx(truth, abs=0.02)
    assert (fit.method, fit.max_risk, fit.guarantee) == ("disagreement", None, "exact")
    assert fit.cascade.accuracy is None and fit.cascade.called == pytest.approx(1 - fit.coverage)
    rules = workspace.show_policy().rules
    assert rules["max_disagreement"] == 0.22 and "max_risk" not in rules


def test_a_refit_weighs_checks_against_deferrals_and_sees_no_drift(world, workspace):
    world.start(2.2, 300)
    workspace.set_policy(changes={"threshold": 0.9}, head="head")
    workspace.select("head", promote=True, policy="latest", force=True)
    world.decide(range(300, 4300), llm_check_share=0.2)
    fit = workspace.fit_policy("head", max_disagreement=0.2, since="1d")
    # Unweighted, the model's rows are mostly hard ones, on which the two agree far less often.
    assert fit.curve[-1].agreement == pytest.approx((world.top == world.picks).mean(), abs=0.03)
    assert fit.drift is None and fit.coverage == pytest.approx(world.acts(fit).mean(), abs=0.05)


def test_the_checks_raise_an_alarm_that_only_later_rows_clear(world, workspace, cli):
    world.start(2.2, 2000)
    world.fit_and_promote(max_disagreement=0.2)
    assert workspace.check_policy().passed is None
    world.decide(range(2000, 2400), llm_check_share=1)
    assert workspace.check_policy().passed
    world.picks = np.where(world.p.max(axis=1) < 0.97, (world.top + 1) % 4, world.top)
    world.decide(range(2400, 3000), llm_check_share=1)
    assert "Alarm" in cli("policy", "check", code=3).stdout
    workspace.set_policy(changes={"max_disagreement": 0.5}, activate=True)
    assert workspace.check_policy().passed is False
    workspace.set_policy(changes={"max_disagreement": 0.2}, activate=True)
    cli(*workspace.check_policy().next_command.split()[1:])
    assert workspace.check_policy().passed is None


def test_a_head_that_is_worse_than_the_model_takes_only_its_surest_cases(world, workspace):
    world.start(1.6, 3000, "correction")
    weak = workspace.fit_policy("head", no_worse_than_llm=True)
    assert 0.05 < weak.coverage < 0.7 and world.gain(weak) > -0.005


def test_no_worse_uses_labels_where_outcomes_cannot_show_that_the_head_is_right(world, workspace):
    world.start(2.6, 1500, "outcome")
    before = workspace.fit_policy("head", no_worse_than_llm=True)
    assert before.coverage < 0.8 and 0 < before.labels_wanted <= 200 and before.risk is None
    reviewed = world.population.review(workspace, 500)
    # Only a failure of the model on which the head differs needs a label.
    assert (
        reviewed.labelled == ((world.picks != world.gold) & (world.top != world.picks))[:1500].sum()
    )
    assert reviewed.method == "no_worse"
    after = workspace.fit_policy("head", no_worse_than_llm=True)
    assert after.coverage == 1 and -after.risk == pytest.approx(world.gain(after), abs=0.03)
    assert after.cascade.low < (world.top == world.gold).mean() < after.cascade.high


def test_no_worse_needs_more_than_the_heads_own_word(world, workspace):
    world.start(3, 1500)
    fit = workspace.fit_policy("head", no_worse_than_llm=True, margin=0.05)
    assert fit.policy is None and fit.labels_wanted


def test_a_change_of_model_or_a_fall_in_coverage_is_announced(world, workspace, warning_codes):
    world.start(2.2, 2000, "correction")
    world.decide(range(2000, 2010))
    first = world.fit_and_promote(max_disagreement=0.3)
    world.fit_and_promote(max_risk=0.03, cascade=False)
    assert warning_codes()[-1] == "fewer_cases_automated"
    workspace.activate_policy(first.policy)
    workspace.decide("case 2010")  # One decision with no model doesn't end the cascade.
    assert workspace.fit_policy("head", max_risk=0.2).method == "cascade_risk"
    world.decide(range(2011, 2020), llm_model="other", llm_check_share=1)
    assert warning_codes()[-1] == "llm_outside_guarantee"
    assert workspace.fit_policy("head", max_disagreement=0.3).n == 9
    assert warning_codes()[-1] == "llm_changed"


def test_no_worse_is_monitored_on_checks_with_outcomes(world, workspace):
    world.start(2.6, 1500, "correction")
    world.fit_and_promote(no_worse_than_llm=True)
    world.decide(range(1500, 1900), llm_check_share=1)
    assert workspace.check_policy().passed is None
    world.report(range(1500, 1900))
    assert workspace.check_policy().passed
    world.gold = world.picks  # The model is now always right.
    world.decide(range(1900, 2500), llm_check_share=1)
    world.report(range(1900, 2500))
    assert workspace.check_policy().passed is False


def test_a_limit_on_risk_covers_all_three_tiers(world, workspace, warning_codes):
    world.start(1.8, 4000, "correction")
    head_only = workspace.fit_policy("head", max_risk=0.08)
    fit = world.fit_and_promote(max_risk=0.08, cascade=True)
    assert 1 - fit.cascade.people > head_only.coverage + 0.2
    cases = range(4000, 6000)
    answers = world.decide(cases)
    shares = [np.mean([x["route"] == route for x in answers]) for route in ("act", "llm", "defer")]
    assert min(shares) > 0.05 and shares[2] == pytest.approx(fit.cascade.people, abs=0.03)
    pairs = zip(answers, cases, strict=True)
    wrong = [x["action"] != OPTIONS[world.gold[i]] for x, i in pairs if x["action"]]
    assert 0.055 < np.mean(wrong) <= 0.085 and "llm_outside_guarantee" not in warning_codes()
    world.report(cases)
    assert workspace.check_policy().parts[0].risk.of == len(wrong)
    assert workspace.fit_policy("head", max_risk=0.08).method == "cascade_risk"
    assert workspace.fit_policy("head", max_risk=0.08, cascade=False).method == "risk"


def test_the_bill_counts_what_was_saved_and_marks_the_policy(world, workspace, cli, tmp_path):
    world.start(2.2, 2000, "correction")
    fit = world.fit_and_promote(max_disagreement=0.22)
    decider = workspace.decider(
        llm=lambda state, options: {"answer": "a", "input_tokens": 1000, "output_tokens": 100},
        llm_price=(1, 10),
    )
    replies = decider.decide({"state": f"case {i}"} for i in range(2000, 2100))
    avoided = sum(reply["answers"]["answer"]["route"] == "act" for reply in replies)
    bill = workspace.report().bill
    assert (bill.calls, bill.calls_avoided, bill.chosen) == (100 - avoided, avoided, fit.cascade)
    assert (bill.spent, bill.saved) == pytest.approx((0.002 * (100 - avoided), 0.002 * avoided))
    assert bill.curve[0].accuracy == pytest.approx(
        (world.picks == world.gold)[:2000].mean(), abs=2e-3
    )
    shown = cli("report").stdout
    assert f"saved about ${0.002 * avoided:.2f}" in shown and "Accuracy against cost" in shown
    cli("report", "--figures", "figures")
    assert (tmp_path / "figures/cost.svg").exists()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_risk": 0.1, "max_disagreement": 0.1}, "different promises"),
        ({"max_disagreement": 10}, "between 0 and 1"),
        ({"max_risk": 0.1, "margin": 0.1}, "--no-worse-than-llm"),
        ({"no_worse_than_llm": True, "per_option": True}, "--per-option"),
        ({"max_disagreement": 0.1, "split": "test"}, "no labelled data"),
        ({"max_disagreement": 0.1}, "no answer from a language model"),
    ],
)
def test_a_promise_that_cannot_be_fitted_says_why(workspace, fake_predictor, keywords, message):
    workspace.decide("a", options=["a", "b"])
    with pytest.raises(InputError, match=message):
        workspace.fit_policy("start", **keywords)
