import shutil

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import log_loss

from decisiontool import InputError, Workspace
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
LARGE_BATCHES = {"train.batch_size": 128, "train.steps": 150, "train.check_every": 30}


@pytest.fixture(scope="module")
def click_template(tmp_path_factory, labelled_texts, tiny_profile):
    """The folder of a workspace with a log of clicks, and its run with a softmax head."""
    workspace, random = Workspace(tmp_path_factory.mktemp("clicks")), np.random.default_rng(0)
    (workspace.path / "profiles").mkdir()
    shutil.copy(tiny_profile, workspace.path / "profiles/default.toml")
    actions = random.integers(3, size=3000)
    workspace.import_log(
        {"id": f"r{i}", "state": text, "options": OFFERS, "action": OFFERS[k], "propensity": 1 / 3}
        | {"outcome": bool(random.random() < CLICKS[topic][k])}
        for i, ((text, topic), k) in enumerate(zip(labelled_texts * 6, actions, strict=True))
    )
    return workspace.path, workspace.train(learner="caps-log", settings=LARGE_BATCHES)


@pytest.fixture
def clicked(workspace, click_template):
    """A workspace with 3,000 offers clicked at the rates in CLICKS, and one softmax run."""
    shutil.copytree(click_template[0], workspace.path)
    return workspace


def test_the_likelihood_is_a_logistic_regressions():
    logits = torch.tensor([[2.0, -1.0], [0.5, 30.0], [-3.0, 0.0], [1.0, 1.0]], requires_grad=True)
    action, outcome = torch.tensor([0, 1, 0, 1]), torch.tensor([1.0, 0.0, 0.0, 1.0])
    separate = torch.tensor([True, True, True, False])
    feedback = Feedback(action, outcome, action, torch.ones(4), separate=separate)
    expected = -log_loss(outcome, [*expit([2.0, 30.0, -3.0]), 0.5])
    log_p = log_probabilities_of(Answers(logits, torch.ones(4, 2, dtype=torch.bool)), separate)
    (mean := outcome_log_likelihood(log_p, feedback).mean()).backward()
    assert mean.item() == pytest.approx(expected, rel=1e-3)
    assert log_likelihood(logits.detach().numpy(), feedback.observed()) == pytest.approx(
        expected, 1e-3
    )
    assert logits.grad[1].tolist() == pytest.approx([0, -1 / 4])


@pytest.mark.parametrize("folds", [1, 2])
def test_each_options_own_chance_is_recovered(clicked, click_template, labelled_texts, folds):
    _, softmax = click_template
    run = clicked.train(learner="caps-log", several_right=True, folds=folds, settings=LARGE_BATCHES)
    head = clicked.correct().head
    requests = [{"state": text, "options": OFFERS} for text, _ in labelled_texts]
    answers = [r["answers"]["answer"] for r in clicked.decider(head).decide(requests)]
    predicted = np.array([list(answer["success"].values()) for answer in answers])
    true = np.array([CLICKS[topic] for _, topic in labelled_texts])
    assert abs(predicted - true).mean() < 0.12
    # No softmax could come near: these chances sum to anything from 0.45 to 2.2.
    assert np.corrcoef(predicted.sum(axis=1), true.sum(axis=1))[0, 1] > 0.8
    assert run.criterion > softmax.criterion + 0.05
    assert [sum(a["probabilities"].values()) for a in answers] == pytest.approx([1] * 500)

    fewer = clicked.decide(labelled_texts[0][0], options=OFFERS[:2], head=head)["answers"]["answer"]
    assert list(fewer["success"].values()) == pytest.approx(predicted[0, :2], abs=1e-5)
    estimate = clicked.evaluate(head)
    value, truth = (
        estimate.metrics["accuracy"],
        true[np.arange(500), predicted.argmax(axis=1)].mean(),
    )
    # One fold holds out only about 90 outcomes of the head's answers.
    assert value.value == pytest.approx(truth, abs=0.06 if folds > 1 else 0.11)
    assert value.low < truth < value.high
    assert truth > np.mean(true) + 0.15
    assert estimate.bounds.low is None
    assert estimate.false_right == 0
    ranked = {each.head: each for each in clicked.select([softmax.run, head]).candidates}
    assert ranked[head].criterion > ranked[softmax.run].criterion


def test_a_threshold_is_on_the_chance_of_success_and_replays(clicked):
    clicked.select(clicked.train(several_right=True, n=1000, folds=2).run, promote=True)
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


def test_a_child_inherits_several_right_unless_it_is_turned_off(clicked, load_head):
    settings = {"train.steps": 2}
    clicked.train(several_right=True, name="first", n=200, folds=2, settings=settings)
    assert clicked.train(from_head="first", n=400, settings=settings).several_right
    assert load_head().separate
    clicked.train(from_head="first", several_right=False, n=400, settings=settings)
    assert not load_head().separate


@pytest.mark.parametrize(
    ("options", "words"),
    [({"learner": "kto"}, "takes one option to be right"), ({"flip_rate": "auto"}, "from luck")],
)
def test_settings_that_assume_one_right_option_are_refused(clicked, options, words):
    with pytest.raises(InputError, match=words):
        clicked.train(several_right=True, **options)
