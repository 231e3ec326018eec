import pytest
import torch

from decisiontool import Forecast, InputError, registry
from decisiontool.events import ignore
from decisiontool.learning import pace
from decisiontool.learning.rows import Feedback, Rows

# These learners train on the same rows and hold out the same tenth, which `auto` doesn't.
LEARNERS = [
    *("banditnet", "caps-brier", "caps-log", "doubly-robust", "full-brier"),
    *("full-sft", "ips-caps-log", "ips-positive-sft", "kto", "poem", "positive-sft"),
    *("reinforce-brier", "reinforce-log", "reinforce-outcome", "reinforce-r-minus-p"),
    *("soft-target", "temperature"),
]


def test_the_bundled_learners_and_heads_are_all_listed_here():
    assert registry.names("learner") == ["auto", *LEARNERS]
    assert registry.names("head") == [
        *("by-type", "calibrated", "candidate", "encoder", "ensemble", "letter", "pair"),
        *("separate", "stacked"),
    ]


@pytest.mark.parametrize("head", ["frozen", "lora", "letter", "pair", "candidate"])
def test_every_learner_trains_every_head(logged, letter_profile, tiny_model, head):
    profile = {"letter": letter_profile, "pair": "deferral", "candidate": head}.get(head)
    settings = {"train.steps": 2} | ({"head.lora.rank": 2} if head == "lora" else {})
    if head in ("pair", "candidate"):
        settings |= {"head.backbone": str(tiny_model), "train.learning_rate": 0.01}
    runs = [
        logged.train(learner=name, profile=profile, settings=settings, n=60) for name in LEARNERS
    ]
    assert len({run.start_criterion for run in runs}) == 1
    assert all(run.criterion != run.start_criterion for run in runs)
    hashes = {run.learner: run.weights_sha256 for run in runs}
    assert hashes.pop("soft-target") == hashes["caps-brier"]  # This log has no flips.
    assert len(set(hashes.values())) == len(hashes)
    stack = logged.train(learner="auto", profile=profile, settings=settings, n=60, folds=2)
    assert logged.evaluate(stack.run, off_policy=True).out_of_fold == 60


def prepared(name, record, **settings):
    feedback = Feedback(
        action=torch.tensor([0, 0, 1, 1]),
        outcome=torch.tensor([1.0, 1.0, 0.0, 0.0]),
        correction=torch.full([4], -1),
        weight=torch.ones(4),
        gold=torch.tensor([0, 1, 0, 2]),
        propensity=torch.tensor([1.0, 0.1, 0.25, 0.01]),
    )
    kind = registry.load("learner", name)
    learner = kind(kind.settings_type(**settings))
    return learner.prepare(Rows([record("hi")] * 4, feedback), ignore).feedback, learner.counts


def test_inverse_weights_are_clipped_and_share_one_mean(record):
    feedback, counts = prepared("ips-caps-log", record)
    assert feedback.weight.tolist() == pytest.approx([w / 3.75 for w in (1, 5, 4, 5)])
    assert counts == {"clipped": 2, "weights": 4}
    feedback, counts = prepared("ips-positive-sft", record)
    assert feedback.weight.tolist() == pytest.approx([1 / 3.75, 5 / 3.75])
    assert counts == {"clipped": 1, "weights": 2}


def test_soft_targets_come_from_the_clean_outcome(record):
    given = prepared("soft-target", record, flip_rate=0.2)[0].outcome
    assert given.tolist() == pytest.approx([0.8, 0.2, 0.2, 0.2])
    measured = prepared("soft-target", record)[0].outcome
    assert measured.tolist() == pytest.approx([0.75, 0.25, 0.25, 0.25])


def test_clipped_weights_are_counted_over_the_prefix_or_over_every_step(logged, sql, cli):
    ((rare,),) = sql(
        "SELECT count(*) FROM (FROM interactions ORDER BY seq LIMIT 360) WHERE propensity < 0.2"
    )
    assert rare > 0
    assert f"{rare} of 360 weights were clipped" in cli("train", "--learner", "ips-caps-log").stdout
    settings = {"train.steps": 24, "train.micro_batch_size": 8, "learner.clip": 1.0}
    counts = logged.train(learner="reinforce-outcome", settings=settings).counts
    assert 0 < counts["clipped"] < counts["weights"] == 2 * 360


@pytest.mark.parametrize("name", ["ips-caps-log", "poem", "doubly-robust", "reinforce-r-minus-p"])
def test_a_weighted_learner_says_why_it_cant_use_a_log_without_propensities(logged, sql, name):
    sql("UPDATE interactions SET propensity = NULL")
    with pytest.raises(InputError, match="360 of these interactions have none"):
        logged.train(learner=name)


@pytest.mark.parametrize("name", ["reinforce-brier", "reinforce-log", "reinforce-outcome"])
def test_a_collapsing_reward_says_why(logged, cli, name):
    said = cli("train", "--learner", name, "--steps", 1).stderr
    assert ("every wrong action earns at least" in said) == (name != "reinforce-outcome")


def test_a_long_run_gives_its_time_before_its_first_step_and_trains_the_same(
    logged, events, monkeypatch
):
    quick = logged.train(learner="caps-brier")
    assert not any(isinstance(event, Forecast) for event in events)
    events.clear()
    monkeypatch.setattr(pace, "LONG_SECONDS", 0)
    assert logged.train(learner="caps-brier").weights_sha256 == quick.weights_sha256
    first = next(
        e for e in events if isinstance(e, Forecast) or getattr(e, "task", "") == "Training"
    )
    assert "for 45 steps" in first.text


def test_the_forecast_counts_steps_left_and_checks():
    class Timed:
        records_per_step = 32

        def rehearse(self):
            return 0.5

    said = []
    pace.announce(Timed(), 100, {100, 200, 300}, 1000, said.append)
    assert said[0].seconds == pytest.approx(0.5 * (200 * 32 + 0.45 * 3 * 1000))
    assert "about 65 minutes for 200 steps" in said[0].text
