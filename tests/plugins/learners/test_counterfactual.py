"""The counterfactual learners, KTO and flipped outcomes, checked against the formulas."""

import math

import pytest
import torch

from decisiontool import registry
from decisiontool.events import ignore_event
from decisiontool.learning.head import Answers
from decisiontool.learning.learner import Batch
from decisiontool.learning.rows import Feedback, Rows
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates

P = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]])


def make_learner(name, channel=NO_FLIPS, **settings):
    kind = registry.load("learner", name)
    learner = kind(kind.settings_type(**settings))
    learner.channel = channel
    return learner


def feedback(action, outcome, **more):
    ones = torch.ones(len(action))
    more = {"correction": -ones.long(), "weight": ones} | more
    return Feedback(torch.tensor(action), torch.tensor(outcome), **more)


@pytest.fixture
def loss(make_record):
    """A success at q = .3 and propensity .5, and a failure at q = .8 and propensity .1."""

    def compute(name, channel=NO_FLIPS, **settings):
        columns = feedback(
            [1, 2],
            [1.0, 0.0],
            propensity=torch.tensor([0.5, 0.1]),
            rewards=torch.tensor([[0.6, 0.2, 0.2], [0.2, 0.3, 0.5]]),
            reference=torch.zeros(2, 3),
        )
        learner = make_learner(name, channel, **settings)
        rows = learner.prepare(Rows([make_record("hi")] * 2, columns), ignore_event)
        return learner.loss(P.log(), Batch(rows.feedback, Answers(P.log(), P > 0))).value.item()

    return compute


def test_the_doubly_robust_loss_matches_its_formula(loss):
    first, second = 0.4 + 0.3 * 2 * (1 - 0.2), 0.45 + 0.8 * 4 * (0 - 0.5)
    assert loss("doubly-robust", clip=4.0) == pytest.approx(-(first + second) / 2)


def test_the_poem_loss_matches_its_formula(loss):
    assert loss("poem", penalty=0.5) == pytest.approx(-0.3 + 0.5 * math.sqrt(0.09 / 2))


def test_the_banditnet_loss_matches_its_formula(loss):
    assert loss("banditnet", baseline=0.9) == pytest.approx(-(0.1 * 0.6 - 0.9 * 8) / 2)
    assert loss("banditnet") == pytest.approx(-(0.5 * 0.6 - 0.5 * 8) / 2)


def test_the_kto_loss_matches_its_formula(loss):
    kl = sum(p * math.log(3 * p) for p in P.flatten().tolist()) / 2
    liked, disliked = math.log(0.9) - kl, kl - math.log(2.4)
    expected = sum(1 - 1 / (1 + math.exp(-2 * gain)) for gain in (liked, disliked)) / 2
    assert loss("kto", beta=2.0) == pytest.approx(expected)


def test_caps_allows_for_flipped_outcomes(loss):
    channel, first, second = FlipRates(0.3, 0.1), 0.3 + 0.6 * 0.3, 0.3 + 0.6 * 0.8
    assert loss("caps-brier", channel) == pytest.approx(((1 - first) ** 2 + second**2) / 2)
    assert loss("caps-log", channel) == pytest.approx(-math.log(first * (1 - second)) / 2)
    assert loss("caps-log", FlipRates(0.0, 0.5)) == pytest.approx(-math.log(0.15 * 0.6) / 2)


@pytest.mark.parametrize("name", ["doubly-robust", "banditnet"])
@pytest.mark.parametrize("channel", [NO_FLIPS, FlipRates(0.3, 0.1)])
def test_the_expected_loss_is_minus_the_chance_of_being_right(make_record, name, channel):
    logger, gold, expected = [0.2, 0.5, 0.3], 1, 0.0
    learner = make_learner(name, channel, **({"baseline": 0.0} if name == "banditnet" else {}))
    for action, propensity in enumerate(logger):
        as_right = channel.apply(float(action == gold))
        for outcome, chance in ((1.0, as_right), (0.0, 1 - as_right)):
            columns = {"propensity": torch.tensor([propensity]), "rewards": P[1:]}
            rows = learner.prepare(
                Rows([make_record("hi")], feedback([action], [outcome], **columns)), ignore_event
            )
            value = learner.loss(P[:1].log(), Batch(rows.feedback, Answers(P[:1].log(), P[:1] > 0)))
            expected += propensity * chance * value.value.item()
    assert expected == pytest.approx(-0.3, abs=1e-6)
