import math

import numpy as np
import pytest
import torch

from decisiontool import registry
from decisiontool.learning import schedule
from decisiontool.learning.head import Answers
from decisiontool.learning.learner import Batch, log_probabilities_of
from decisiontool.learning.rows import Feedback
from decisiontool.profiles import Settings, TrainSettings

P = [0.5, 0.3, 0.2]


def loss_and_gradient(name, logits, action, outcome, correction=-1, gold=0, weight=1.0):
    """For one field, with a fourth option that it lacks and whose logit must not matter."""
    logits = torch.tensor([[*logits, 99.0]], requires_grad=True)
    answers = Answers(logits, torch.tensor([[True, True, True, False]]))
    columns = (action, float(outcome), correction, weight, gold)
    feedback = Feedback(*(torch.tensor([value]) for value in columns))
    learner = registry.load("learner", name)(Settings())
    loss = learner.loss(log_probabilities_of(answers), Batch(feedback, answers)).value
    loss.backward()
    return loss.item(), logits.grad[0].tolist()


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("caps-brier", {"outcome": 1}, 0.49),
        ("caps-brier", {"outcome": 0}, 0.09),
        ("caps-brier", {"outcome": 0, "weight": 4.0}, 0.36),
        ("caps-brier", {"outcome": 0, "correction": 2}, 0.25 + 0.09 + 0.64),
        ("caps-log", {"outcome": 1}, -math.log(0.3)),
        ("caps-log", {"outcome": 0}, -math.log(0.7)),
        ("caps-log", {"outcome": 0, "correction": 2}, -math.log(0.2)),
        ("positive-sft", {"outcome": 1}, -math.log(0.3)),
        ("full-sft", {"outcome": 0, "gold": 0}, -math.log(0.5)),
        ("temperature", {"outcome": 0}, -math.log(0.7)),
    ],
)
def test_losses_by_hand(name, given, expected):
    assert loss_and_gradient(name, np.log(P), 1, **given)[0] == pytest.approx(expected)


@pytest.mark.parametrize("outcome", [0, 1])
def test_brier_is_differentiated_through_q(outcome):
    expected = 2 * (0.3 - outcome) * 0.3 * (np.array([0, 1, 0]) - P)
    gradient = loss_and_gradient("caps-brier", np.log(P), 1, outcome)[1]
    assert gradient == pytest.approx([*expected, 0])


def test_the_log_score_still_learns_from_a_very_confident_failure():
    loss, gradient = loss_and_gradient("caps-log", [200.0, 0.0, 0.0], 0, 0)
    assert loss == pytest.approx(200 - math.log(2))
    assert gradient == pytest.approx([1, -0.5, -0.5, 0], abs=1e-4)


@pytest.mark.parametrize(("rows", "steps"), [(450, 200), (1800, 563), (4500, 1407)])
def test_the_published_step_budget(rows, steps):
    assert schedule.step_budget(rows, TrainSettings()) == steps


def test_checks_come_every_50_steps_and_at_the_last_but_are_capped():
    assert schedule.checkpoint_steps(163, TrainSettings()) == {50, 100, 150, 163}
    assert schedule.checkpoint_steps(7, TrainSettings()) == {7}
    assert len(schedule.checkpoint_steps(300_000, TrainSettings())) == 100


def test_the_rate_rises_then_falls_and_no_step_is_wasted():
    factors = [schedule.rate_factor(done, steps=6, warmup=2) for done in range(6)]
    assert factors == [0.5, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("lengths", [None, np.random.default_rng(0).integers(1, 99, 1000)])
def test_an_epoch_visits_each_record_once(lengths):
    stream = schedule.batches(1000, 32, 0, lengths)
    first, second = ([next(stream) for _ in range(32)] for _ in range(2))
    assert sorted(np.concatenate(first)) == list(range(1000))
    assert max(map(len, first)) <= 32
    assert not np.array_equal(np.concatenate(first), np.concatenate(second))
    if lengths is not None:
        assert sum(lengths[b].max() * len(b) for b in first) < 1.15 * lengths.sum()
