from dataclasses import replace

import pytest
import torch

from decisiontool import InputError, profiles, registry
from decisiontool.events import ignore_event
from decisiontool.learning.rows import Feedback, Rows
from decisiontool.learning.trainer import loop

# These learners train on the same rows and hold out the same tenth, which `auto` doesn't.
LEARNERS = [
    *("banditnet", "caps-brier", "caps-log", "doubly-robust", "full-brier"),
    *("full-sft", "ips-caps-log", "ips-positive-sft", "kto", "poem", "positive-sft"),
    *("reinforce-brier", "reinforce-log", "reinforce-outcome", "reinforce-r-minus-p"),
    *("soft-target", "temperature"),
]


def test_the_bundled_learners_and_heads_are_all_listed_here():
    assert registry.list_names("learner") == ["auto", *LEARNERS]
    assert registry.list_names("head") == [
        *("by-type", "calibrated", "candidate", "encoder", "ensemble", "letter", "pair"),
        *("separate", "stacked"),
    ]


@pytest.mark.parametrize("head", ["frozen", "lora", "letter", "pair", "candidate"])
def test_every_learner_trains_every_head(
    simulated_workspace, tiny_profile, letter_profile, tiny_model, head, monkeypatch, tmp_path
):
    profile = {"letter": letter_profile, "pair": "deferral", "candidate": head}.get(
        head, tiny_profile
    )
    settings = {"train.steps": 2} | ({"head.lora.rank": 2} if head == "lora" else {})
    if head in ("pair", "candidate"):
        settings |= {"head.backbone": str(tiny_model), "train.learning_rate": 0.01}

    # Storing a run costs more than these two steps, so one run supplies the rows for all learners.
    calls, fit = [], loop.fit
    monkeypatch.setattr(loop, "fit", lambda *args, **kw: calls.append(args) or fit(*args, **kw))
    simulated_workspace.train(learner="full-sft", profile=profile, settings=settings, n=60)
    ((rows, fit_settings, *_),) = calls
    results, weights = [], {}
    for name in LEARNERS:
        loaded = profiles.load(
            profile, simulated_workspace.path, settings | {"train.learner": name}
        )
        (folder := tmp_path / name).mkdir()
        result = fit(rows, replace(fit_settings, profile=loaded), folder, ignore_event, steps=2)
        results.append(result)
        files = sorted((folder / f"step-{result.selected_step}").rglob("*.safetensors"))
        weights[name] = b"".join(path.read_bytes() for path in files)
    assert len({result.start_criterion for result in results}) == 1
    assert all(result.criterion != result.start_criterion for result in results)
    assert weights.pop("soft-target") == weights["caps-brier"]  # This log has no flips.
    assert len(set(weights.values())) == len(weights)
    stack = simulated_workspace.train(
        learner="auto", profile=profile, settings=settings, n=60, folds=2
    )
    assert simulated_workspace.evaluate(stack.run, off_policy=True).out_of_fold == 60


def test_every_learner_completes_a_training_on_a_log(simulated_workspace):
    settings = {"train.steps": 2}
    runs = [simulated_workspace.train(learner=name, settings=settings, n=60) for name in LEARNERS]
    assert len({run.start_criterion for run in runs}) == 1
    assert all(run.criterion != run.start_criterion for run in runs)
    hashes = {run.learner: run.weights_sha256 for run in runs}
    assert hashes.pop("soft-target") == hashes["caps-brier"]  # This log has no flips.
    assert len(set(hashes.values())) == len(hashes)


def prepare_rows(name, make_record, **settings):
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
    rows = learner.prepare(Rows([make_record("hi")] * 4, feedback), ignore_event)
    return rows.feedback, learner.counts


def test_inverse_weights_are_clipped_and_share_one_mean(make_record):
    feedback, counts = prepare_rows("ips-caps-log", make_record)
    assert feedback.weight.tolist() == pytest.approx([w / 3.75 for w in (1, 5, 4, 5)])
    assert counts == {"clipped": 2, "weights": 4}
    feedback, counts = prepare_rows("ips-positive-sft", make_record)
    assert feedback.weight.tolist() == pytest.approx([1 / 3.75, 5 / 3.75])
    assert counts == {"clipped": 1, "weights": 2}


def test_soft_targets_come_from_the_clean_outcome(make_record):
    stated = prepare_rows("soft-target", make_record, flip_rate=0.2)[0].outcome
    assert stated.tolist() == pytest.approx([0.8, 0.2, 0.2, 0.2])
    measured = prepare_rows("soft-target", make_record)[0].outcome
    assert measured.tolist() == pytest.approx([0.75, 0.25, 0.25, 0.25])


def test_clipped_weights_are_counted_over_the_prefix_or_over_every_step(
    simulated_workspace, sql, cli
):
    ((rare,),) = sql(
        "SELECT count(*) FROM (FROM interactions ORDER BY seq LIMIT 360) WHERE propensity < 0.2"
    )
    assert rare > 0
    assert f"{rare} of 360 weights were clipped" in cli("train", "--learner", "ips-caps-log").stdout
    settings = {"train.steps": 24, "train.micro_batch_size": 8, "learner.clip": 1.0}
    counts = simulated_workspace.train(learner="reinforce-outcome", settings=settings).counts
    assert 0 < counts["clipped"] < counts["weights"] == 2 * 360


@pytest.mark.parametrize("name", ["ips-caps-log", "poem", "doubly-robust", "reinforce-r-minus-p"])
def test_a_weighted_learner_says_why_it_cant_use_a_log_without_propensities(
    simulated_workspace, sql, name
):
    sql("UPDATE interactions SET propensity = NULL")
    with pytest.raises(InputError, match="360 of these interactions have none"):
        simulated_workspace.train(learner=name)


@pytest.mark.parametrize("name", ["reinforce-brier", "reinforce-log", "reinforce-outcome"])
def test_only_a_collapsing_reward_warns(simulated_workspace, warning_codes, name):
    simulated_workspace.train(learner=name, settings={"train.steps": 1}, n=60)
    assert ("learner_caveat" in warning_codes()) == (name != "reinforce-outcome")
