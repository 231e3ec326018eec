import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import log_loss

from decisiontool import InputError
from decisiontool.learning.head import Answers
from decisiontool.learning.learner import log_probabilities_of, outcome_log_likelihood
from decisiontool.learning.rows import Feedback
from decisiontool.stats.outcome_likelihood import log_likelihood

OFFERS = ["flight", "hotel", "visa"]
CLICKS = {
    "billing": [0.9, 0.7, 0.6],
    "cards": [0.05, 0.3, 0.1],
    "fraud": [0.1, 0.1, 0.8],
    "travel": [0.8, 0.1, 0.6],
}


@pytest.fixture
def clicked(workspace, labelled_texts, tiny_default_profile):
    random = np.random.default_rng(0)
    workspace.import_log(
        {"id": f"r{i}", "state": text, "options": OFFERS, "action": OFFERS[k], "propensity": 1 / 3}
        | {"outcome": bool(random.random() < CLICKS[topic][k])}
        for i, ((text, topic), k) in enumerate(
            zip(labelled_texts * 6, random.integers(3, size=3000), strict=True)
        )
    )
    return workspace


def test_the_likelihood_is_a_logistic_regressions():
    logits = torch.tensor([[2.0, -1.0], [0.5, 30.0], [-3.0, 0.0], [1.0, 1.0]], requires_grad=True)
    action, outcome = torch.tensor([0, 1, 0, 1]), torch.tensor([1.0, 0.0, 0.0, 1.0])
    separate = torch.tensor([True, True, True, False])
    known = Feedback(action, outcome, action, torch.ones(4), separate=separate)
    expected = -log_loss(outcome, [*expit([2.0, 30.0, -3.0]), 0.5])
    log_p = log_probabilities_of(Answers(logits, torch.ones(4, 2, dtype=torch.bool)), separate)
    (mean := outcome_log_likelihood(log_p, known).mean()).backward()
    assert mean.item() == pytest.approx(expected, rel=1e-3)
    assert log_likelihood(logits.detach().numpy(), known.observed()) == pytest.approx(
        expected, 1e-3
    )
    assert logits.grad[1].tolist() == pytest.approx([0, -1 / 4])


@pytest.mark.parametrize("folds", [1, 2])
def test_each_options_own_chance_is_recovered(clicked, labelled_texts, folds):
    softmax = clicked.train(learner="caps-log")
    run = clicked.train(learner="caps-log", several_right=True, folds=folds)
    head = clicked.correct().head
    requests = [{"state": text, "options": OFFERS} for text, _ in labelled_texts]
    answers = [r["answers"]["answer"] for r in clicked.decider(head).decide(requests)]
    said = np.array([list(answer["success"].values()) for answer in answers])
    true = np.array([CLICKS[topic] for _, topic in labelled_texts])
    assert abs(said - true).mean() < 0.12
    # No softmax could come near: these chances sum to anything from 0.45 to 2.2.
    assert np.corrcoef(said.sum(axis=1), true.sum(axis=1))[0, 1] > 0.8
    assert run.criterion > softmax.criterion + 0.05
    assert [sum(a["probabilities"].values()) for a in answers] == pytest.approx([1] * 500)

    fewer = clicked.decide(labelled_texts[0][0], options=OFFERS[:2], head=head)["answers"]["answer"]
    assert list(fewer["success"].values()) == pytest.approx(said[0, :2], abs=1e-5)
    estimate = clicked.evaluate(head)
    value, truth = estimate.metrics["accuracy"], true[np.arange(500), said.argmax(axis=1)].mean()
    assert value.value == pytest.approx(truth, abs=0.06) and truth > np.mean(true) + 0.15
    assert (estimate.bounds.low, estimate.false_right) == (None, 0)
    assert clicked.select([softmax.run, head]).head == head


def test_a_threshold_is_on_the_chance_of_success_and_replays(clicked):
    clicked.select(clicked.train(several_right=True).run, promote=True)
    clicked.set_policy(changes={"threshold": 0.55, "max_entropy": 0.9999}, activate=True)
    requests = [{"state": "billing invoice"}, {"state": "pin chip"}]
    billing, cards = (r["answers"]["answer"] for r in clicked.decider(explore=0.3).decide(requests))
    # By its share of the probability, the first would be deferred.
    assert max(billing["probabilities"].values()) < 0.55
    assert (billing["route"], cards["route"]) == ("act", "defer")
    share = billing["probabilities"][billing["action"]]
    assert billing["propensity"] == pytest.approx(0.7 * share + 0.1)
    assert clicked.replay_policy().changed == 0
    assert clicked.fit_policy(max_risk=0.45).threshold is not None


def test_it_is_inherited_and_can_be_left_again(clicked, load_head):
    settings = {"train.steps": 2}
    clicked.train(several_right=True, name="first", n=1000, settings=settings)
    assert clicked.train(from_head="first", settings=settings).several_right
    assert load_head().separate
    clicked.train(from_head="first", several_right=False, settings=settings)
    assert not load_head().separate


@pytest.mark.parametrize(
    ("given", "words"),
    [({"learner": "kto"}, "takes one option to be right"), ({"flip_rate": "auto"}, "from luck")],
)
def test_what_assumes_one_right_option_is_refused(clicked, given, words):
    with pytest.raises(InputError, match=words):
        clicked.train(several_right=True, **given)
