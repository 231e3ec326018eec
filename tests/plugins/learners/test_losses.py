import math

import numpy as np
import pytest
import torch

from decisiontool import registry
from decisiontool.learning.head import Answers
from decisiontool.learning.learner import Batch, log_probabilities_of
from decisiontool.learning.rows import Feedback
from decisiontool.profiles import Settings

P = [0.5, 0.3, 0.2]


def loss_and_gradient(name, logits, action, outcome, correction=-1, gold=0, weight=1.0):
    """Score one field, with a fourth option that is masked and whose logit must not matter."""
    logits = torch.tensor([[*logits, 99.0]], requires_grad=True)
    answers = Answers(logits, torch.tensor([[True, True, True, False]]))
    columns = (action, float(outcome), correction, weight, gold)
    feedback = Feedback(*(torch.tensor([value]) for value in columns))
    learner = registry.load("learner", name)(Settings())
    loss = learner.loss(log_probabilities_of(answers), Batch(feedback, answers)).value
    loss.backward()
    return loss.item(), logits.grad[0].tolist()


@pytest.mark.parametrize(
    ("name", "feedback", "expected"),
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
def test_each_loss_matches_its_formula(name, feedback, expected):
    assert loss_and_gradient(name, np.log(P), 1, **feedback)[0] == pytest.approx(expected)


@pytest.mark.parametrize("outcome", [0, 1])
def test_brier_is_differentiated_through_q(outcome):
    expected = 2 * (0.3 - outcome) * 0.3 * (np.array([0, 1, 0]) - P)
    gradient = loss_and_gradient("caps-brier", np.log(P), 1, outcome)[1]
    assert gradient == pytest.approx([*expected, 0])


def test_the_log_score_still_learns_from_a_very_confident_failure():
    loss, gradient = loss_and_gradient("caps-log", [200.0, 0.0, 0.0], 0, 0)
    assert loss == pytest.approx(200 - math.log(2))
    assert gradient == pytest.approx([1, -0.5, -0.5, 0], abs=1e-4)
