import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import softmax

from decisiontool import InputError, Progress, Workspace
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import by_type, storage
from decisiontool.learning.wrappers.ensemble import EnsembleHead
from decisiontool_runtime.heads.wrapper_settings import EnsembleSettings
from decisiontool_runtime.schema.questions import build_choice

SHORT = {"train.steps": 5}
"""Gives one checkpoint, so that there is nothing to select."""


def load_stored_head(workspace, run):
    folder = workspace.path / "runs" / run.run_id / f"step-{run.selected_step}"
    return storage.load_head(folder, Resources(workspace.path / "cache"))


def test_an_ensemble_answers_with_its_members_mean_logits_at_one_temperature(
    workspace, simulated_workspace, make_record
):
    run, state = workspace.train(learner="caps-brier", folds=3, settings=SHORT), "stolen wallet"
    members = load_stored_head(workspace, run).inner.members
    logits = [predict_logits(member, [make_record(state)]) for member in members]
    assert len(logits) == 3
    assert not np.allclose(logits[0], logits[1])
    reply = workspace.decide(state, head=run.run, options="billing,cards,fraud")
    probabilities = list(reply["answers"]["answer"]["probabilities"].values())
    expected = softmax(np.mean(logits, axis=0)[0] / run.temperature)
    assert probabilities == pytest.approx(expected, abs=1e-5)
    run_folder = workspace.path / "runs" / run.run_id
    assert [path.name for path in run_folder.iterdir()] == [f"step-{run.selected_step}"]


def test_an_ensemble_has_its_members_precision(load_head, tiny_profile, monkeypatch):
    members = [load_head(profile=tiny_profile) for _ in range(2)]
    monkeypatch.setattr(type(members[0]), "precision", torch.float16)
    ensemble = EnsembleHead(EnsembleSettings(members=2), members[0].resources, members)
    assert ensemble.precision == torch.float16


def test_each_row_is_judged_by_the_member_that_never_saw_it(simulated_workspace, sql, make_record):
    run = simulated_workspace.train(learner="caps-brier", folds=4, settings=SHORT)
    assert sql("SELECT role, fold, count(*) FROM run_rows GROUP BY ALL ORDER BY ALL") == [
        ("fold", k, 100) for k in range(4)
    ]
    result = simulated_workspace.evaluate(off_policy=True)
    assert (result.n, result.out_of_fold, result.also_tuned) == (400, 400, 400)
    rows = sql(
        "SELECT content, option_ids, fold, logits FROM results JOIN interactions i USING (id) "
        "JOIN run_rows USING (seq) JOIN states s ON s.state_id = i.state_id "
        "JOIN questions q ON q.question_id = i.question_id ORDER BY seq LIMIT 8"
    )
    members = load_stored_head(simulated_workspace, run).inner.members
    for state, options, fold, logits in rows:
        expected = predict_logits(
            members[fold], [make_record(json.loads(state), answer=build_choice(options))]
        )
        assert logits == pytest.approx(expected[0] / run.temperature, rel=1e-4, abs=1e-4)


def test_a_member_does_not_depend_on_its_own_folds_outcomes(simulated_workspace, sql):
    def train_members():
        run = simulated_workspace.train(learner="caps-brier", folds=2, n=100, settings=SHORT)
        return load_stored_head(simulated_workspace, run).inner.members

    before = train_members()
    sql(
        "UPDATE outcomes SET outcome = NOT outcome WHERE id IN "
        "(SELECT id FROM interactions JOIN run_rows USING (seq) WHERE fold = 0)"
    )
    after = train_members()
    assert [a.offsets.equal(b.offsets) for a, b in zip(before, after, strict=True)] == [True, False]


def test_a_correction_keeps_the_folds_and_a_child_counts_them_as_trained(
    workspace, tickets, tiny_profile
):
    workspace.simulate(tickets, n=200, profile=tiny_profile)
    workspace.train(learner="caps-brier", folds=2, n=100, name="parent", settings=SHORT)
    assert workspace.evaluate(workspace.correct().head, off_policy=True).out_of_fold == 100
    child = workspace.train(from_head="parent", settings=SHORT)
    assert (child.folds, child.held_out) == (2, 100)
    assert workspace.evaluate(child.run, off_policy=True).n == 100
    single = workspace.train(from_head="parent", folds=1, settings=SHORT)
    assert workspace.evaluate(single.run, off_policy=True).n == 20
    with pytest.raises(InputError, match="that the starting head wasn't trained on"):
        workspace.train(from_head="parent", n=100)


def test_an_interrupted_ensemble_of_revisers_resumes_to_the_same_weights(
    simulated_workspace, reviser_learner
):
    options = {"folds": 2, "learner": "caps-log", "flip_rate": 0.1, "n": 200}
    options["settings"] = {"train.steps": 10, "train.check_every": 3}
    uninterrupted = simulated_workspace.train(**options)

    def interrupt(step, event):
        if isinstance(event, Progress) and (event.task, event.done) == ("Training", step):
            raise KeyboardInterrupt

    # Stop in the first member and then in the second. Both resume in the middle of an epoch.
    for step, arguments in ((7, options), (14, {"resume": True})):
        workspace = Workspace(simulated_workspace.path, on_event=partial(interrupt, step))
        with pytest.raises(KeyboardInterrupt):
            workspace.train(**arguments)
    assert simulated_workspace.train(resume=True).weights_sha256 == uninterrupted.weights_sha256


@pytest.mark.parametrize("learner", ["auto", "caps-brier"])
def test_an_ensemble_of_two_encoders_moves_to_another_workspace(
    simulated_workspace, tiny_model, tmp_path, learner
):
    companion = {"backbone": str(tiny_model), "pooling": "cls"}
    run = simulated_workspace.train(
        learner=learner, folds=2, n=100, settings=SHORT | {"head.companions": [companion]}
    )
    simulated_workspace.export_head(run.run, "moved")
    other = Workspace(tmp_path / "other")
    other.import_head("moved")
    request = {"head": run.run, "options": "billing,cards", "logged": False}
    assert (
        other.decide("pin", **request)["answers"]
        == simulated_workspace.decide("pin", **request)["answers"]
    )
    card = Path("moved/README.md").read_text()
    assert "| Folds | 2 |" in card
    other.export_head(run.run, "moved-again")
    for text in (card, Path("moved-again/README.md").read_text()):
        assert ("calibrated out of fold" in text) == (learner == "auto")
        assert ("chosen on held-out rows" in text) == (learner != "auto")


def test_companions_average_their_cosines(make_record, tiny_model, tmp_path):
    def logits(**settings):
        settings = {"backbone": str(tiny_model)} | settings
        return predict_logits(
            by_type.create_head("encoder", settings, "", Resources(tmp_path)), [make_record("pin")]
        )

    both = logits(companions=[{"backbone": str(tiny_model), "prefix": "scam "}])
    np.testing.assert_allclose(both, (logits() + logits(prefix="scam ")) / 2, atol=1e-4)
    with pytest.raises(InputError, match="can't be combined with head"):
        logits(companions=[{"backbone": str(tiny_model)}], lora={})


def test_the_letter_head_trains_in_folds(simulated_workspace, letter_profile):
    run = simulated_workspace.train(profile=letter_profile, folds=2, n=30, flip_rate="auto")
    assert simulated_workspace.evaluate(run.run, off_policy=True).out_of_fold == 30
