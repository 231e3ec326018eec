"""The published results about gradients, checked by summing over every possible draw."""

from itertools import product

import numpy as np
import pytest
import torch

from decisiontool import registry
from decisiontool.learning.head import Answers
from decisiontool.learning.learner import Batch, log_probabilities_of
from decisiontool.learning.rows import Feedback
from decisiontool.learning.trainer.simulated_bandit import SimulatedBandit
from decisiontool.profiles import ArmSettings
from decisiontool.stats import reward_gradients

DETACHED = ["reinforce-brier", "reinforce-log"]
CASES = [([0.5, 0.3, 0.2], 0), ([0.1, 0.6, 0.3], 0), ([0.05, 0.15, 0.2, 0.6], 2)]


def learner(name, **settings):
    kind = registry.load("learner", name)
    return kind(kind.settings_type(**settings))


def make_answers(rows):
    logits = torch.tensor(np.log(rows), dtype=torch.float32, requires_grad=True)
    return Answers(logits, torch.ones_like(logits, dtype=torch.bool))


def make_feedback(action, gold, /, **more):
    action, gold = torch.tensor(action), torch.tensor(gold)
    ones, none = torch.ones(len(gold)), torch.full_like(gold, -1)
    return Feedback(action, (action == gold).float(), none, ones, **more)


def gradient(loss, answers):
    return torch.autograd.grad(loss.value, answers.logits)[0].numpy()


def expected_log_gradient(name, rows, gold, loggers, **settings):
    """The expected gradient of one micro-batch, over every log that could have been drawn."""
    total = 0
    for actions in product(*(range(len(row)) for row in rows)):
        mu = [logger[a] for logger, a in zip(loggers, actions, strict=True)]
        answers, feedback = (
            make_answers(rows),
            make_feedback(actions, gold, propensity=torch.tensor(mu)),
        )
        loss = learner(name, **settings).loss(
            log_probabilities_of(answers), Batch(feedback, answers)
        )
        total += np.prod(mu) * gradient(loss, answers)
    return total


def enumerate_groups(name, p, gold, size, epsilon, kl=0.0, start=None):
    """Every group of actions that an arm could draw, with its chance and its gradient."""
    mu = (1 - epsilon) * np.array(p) + epsilon / len(p)
    arm = SimulatedBandit(ArmSettings(group_size=size, epsilon=epsilon, kl=kl), learner(name))
    known = {"gold": torch.tensor([gold]), "reference": torch.tensor(np.log([start or p]))}
    for actions in product(range(len(p)), repeat=size):
        answers = make_answers([p])
        loss = arm.compute_sampled_loss(
            log_probabilities_of(answers),
            Batch(make_feedback([gold], [gold], **known), answers),
            torch.tensor(mu[None], dtype=torch.float32),
            torch.tensor([actions]),
        )
        yield actions, mu[list(actions)].prod(), gradient(loss, answers)[0]


def expected_arm_gradient(*arguments, **more):
    return sum(chance * slope for _, chance, slope in enumerate_groups(*arguments, **more))


def jacobian(p):
    """[a, k]: the slope of p[a] in logit k."""
    return np.diag(p) - np.outer(p, p)


def brier_slope(p, gold, weights=1.0):
    return (weights * 2 * (np.array(p) - np.eye(len(p))[gold])) @ jacobian(p)


def expected_rewards(name, p, gold):
    """Each option's reward: a function of its own probability, unless it is gold."""
    agreeing = np.where(np.arange(len(p)) == gold, p, 1 - np.array(p))
    return 1 - (1 - agreeing) ** 2 if name == "reinforce-brier" else np.log(agreeing)


@pytest.mark.parametrize(("p", "gold"), CASES)
def test_the_pathwise_gradient_is_that_of_the_expected_score(p, gold):
    logger = np.arange(1, len(p) + 1) / sum(range(len(p) + 1))
    expected = brier_slope(p, gold, logger)
    assert expected_log_gradient("caps-brier", [p], [gold], [logger])[0] == pytest.approx(
        expected, abs=1e-6
    )
    assert expected[gold] < 0  # So descent raises gold.
    slopes = np.where(np.arange(len(p)) == gold, -1 / np.array(p), 1 / (1 - np.array(p)))
    expected = (logger * slopes) @ jacobian(p)
    assert expected_log_gradient("caps-log", [p], [gold], [logger])[0] == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("name", DETACHED)
@pytest.mark.parametrize(("p", "gold"), CASES)
def test_every_wrong_action_earns_more_than_gold_and_the_least_likely_earns_most(name, p, gold):
    options = list(range(len(p)))
    log_p = log_probabilities_of(make_answers([p] * len(p)))
    earned = learner(name).reward(log_p, make_feedback(options, [gold] * len(p))).detach().numpy()
    assert earned == pytest.approx(expected_rewards(name, p, gold), abs=1e-6)
    wrong = sorted(set(options) - {gold}, key=p.__getitem__)
    assert np.argsort(-earned).tolist() == [*wrong, gold]


@pytest.mark.parametrize("name", DETACHED)
def test_with_two_options_every_group_has_no_gradient(name):
    slopes = [slope for _, _, slope in enumerate_groups(name, [0.8, 0.2], 0, 4, 0.1)]
    assert np.abs(slopes).max() < 1e-6
    assert np.abs(expected_arm_gradient("reinforce-outcome", [0.8, 0.2], 0, 4, 0.1)).max() > 0.1


@pytest.mark.parametrize("name", DETACHED)
@pytest.mark.parametrize(("size", "epsilon"), [(2, 0.0), (3, 0.1), (4, 0.1)])
@pytest.mark.parametrize(("p", "gold"), CASES)
def test_the_expected_update_lowers_the_gold_logit(name, size, epsilon, p, gold):
    earned = expected_rewards(name, p, gold)
    gaps = sum(p[a] * (earned[gold] - earned[a]) for a in range(len(p)) if a != gold)
    formula = (1 - 1 / size) * p[gold] * gaps
    assert formula < 0
    assert -expected_arm_gradient(name, p, gold, size, epsilon)[gold] == pytest.approx(
        formula, abs=1e-6
    )


@pytest.mark.parametrize("batch", [2, 3])
def test_r_minus_p_follows_the_weighted_brier_score(batch):
    rows, gold = [[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.2, 0.2, 0.6]][:batch], [0, 0, 2][:batch]
    loggers = [[0.2, 0.2, 0.6], [0.05, 0.9, 0.05], [0.4, 0.5, 0.1]][:batch]
    multiclass = np.array([brier_slope(p, y) for p, y in zip(rows, gold, strict=True)]) / batch

    weighted = np.zeros((batch, 3))
    for i, action in product(range(batch), range(3)):
        answers, mu = make_answers([rows[i]]), loggers[i][action]
        feedback = make_feedback([action], [gold[i]])
        feedback.weight[0] = 1 / mu
        loss = learner("caps-brier").loss(log_probabilities_of(answers), Batch(feedback, answers))
        weighted[i] += mu * gradient(loss, answers)[0] / batch
    assert weighted == pytest.approx(multiclass, abs=1e-6)

    unclipped = expected_log_gradient("reinforce-r-minus-p", rows, gold, loggers, clip=1e9)
    assert unclipped == pytest.approx((1 - 1 / batch) / 2 * multiclass, abs=1e-6)
    assert expected_log_gradient("reinforce-r-minus-p", rows, gold, loggers) != pytest.approx(
        unclipped, abs=1e-3
    )


@pytest.mark.parametrize(("p", "gold"), CASES[:2])
def test_each_arm_follows_its_published_objective(p, gold):
    mu, shrink = 0.9 * np.array(p) + 0.1 / len(p), 1 - 1 / 4
    expected = {
        "reinforce-outcome": -shrink * jacobian(p)[gold],
        "reinforce-r-minus-p": shrink / 2 * brier_slope(p, gold),
        "caps-brier": brier_slope(p, gold, mu),
    }
    for name, slope in expected.items():
        assert expected_arm_gradient(name, p, gold, 4, 0.1) == pytest.approx(slope, abs=1e-6)


def test_the_kl_term_pulls_towards_the_starting_head():
    p, start = np.array([0.5, 0.3, 0.2]), [0.2, 0.2, 0.6]
    with_kl = expected_arm_gradient("caps-log", p, 0, 2, 0.1, kl=0.02, start=start)
    slope = np.log(p / start) @ jacobian(p)
    assert with_kl - expected_arm_gradient("caps-log", p, 0, 2, 0.1) == pytest.approx(
        0.02 * slope, abs=1e-6
    )


def test_an_arm_draws_from_the_mixture_and_hides_gold():
    seen = []

    class Spy(type(learner("reinforce-outcome"))):
        def loss(self, log_probabilities, batch):
            seen.append(batch.feedback)
            return super().loss(log_probabilities, batch)

    logits = torch.tensor([[0.9, 0.1, 1e-9, 0.5]] * 5000).log()
    answers = Answers(logits, torch.tensor([[True, True, True, False]] * 5000))
    feedback = make_feedback([1] * 5000, [1] * 5000, gold=torch.ones(5000, dtype=torch.long))
    torch.manual_seed(0)
    arm = SimulatedBandit(ArmSettings(epsilon=0.3, kl=0.0), Spy(Spy.settings_type()))
    arm.loss(log_probabilities_of(answers), Batch(feedback, answers))
    (shown,), mu = seen, torch.tensor([0.73, 0.17, 0.1, 0])
    assert (shown.action.bincount(minlength=4) / 20_000).tolist() == pytest.approx(mu, abs=0.01)
    assert torch.allclose(shown.propensity, mu[shown.action])
    assert shown.gold is None
    assert shown.outcome.tolist() == (shown.action == 1).float().tolist()


@pytest.mark.parametrize("name", reward_gradients.REWARDS)
def test_the_reward_simulation_agrees_with_the_learners_own_gradients(name):
    p, gold, n = [0.2, 0.5, 0.3], 0, 20_000
    every = list(enumerate_groups(name, p, gold, 4, 0.1))
    shifts = reward_gradients.simulate_logit_shifts(
        np.array([p] * n), np.full(n, 3), np.full(n, gold), ["x"] * n, 4, 0.1
    )
    (moved,) = (shift for shift in shifts if shift.reward == name)
    lowered = sum(chance for _, chance, slope in every if slope[gold] > 1e-6)
    raised = sum(chance for _, chance, slope in every if slope[gold] < -1e-6)
    identical = sum(chance for actions, chance, _ in every if len(set(actions)) == 1)
    exact = (lowered, raised, 1 - lowered - raised, identical)
    simulated = (moved.lowered, moved.raised, moved.unchanged, moved.identical)
    assert simulated == pytest.approx(exact, abs=0.012)
    assert moved.expected == pytest.approx(-sum(c * s[gold] for _, c, s in every), abs=1e-6)
