import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from decisiontool import InputError, Progress, Workspace
from decisiontool.learning.head import Resources
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.wrappers import by_type, storage
from decisiontool.schema.questions import build_choice


def stored_head(workspace, run):
    folder = workspace.path / "runs" / run.run_id / f"step-{run.selected_step}"
    return storage.load_head(folder, Resources(workspace.path / "cache"))


def test_an_ensemble_answers_with_its_members_mean_logits_at_one_temperature(
    simulated_workspace, make_record
):
    run = simulated_workspace.train(learner="caps-brier", folds=3)
    head, asked = stored_head(simulated_workspace, run), [make_record("stolen wallet today")]
    each = [predict_logits(member, asked) for member in head.inner.members]
    assert len(each) == 3
    assert not np.allclose(each[0], each[1])
    reply = simulated_workspace.decide(
        "stolen wallet today", head=run.run, options="billing,cards,fraud"
    )
    expected = softmax(np.mean(each, axis=0)[0] / run.temperature)
    found = list(reply["answers"]["answer"]["probabilities"].values())
    assert found == pytest.approx(expected, abs=1e-5)
    assert [p.name for p in (simulated_workspace.path / "runs" / run.run_id).iterdir()] == [
        f"step-{run.selected_step}"
    ]


def test_each_row_is_judged_by_the_member_that_never_saw_it(simulated_workspace, sql, make_record):
    run = simulated_workspace.train(learner="caps-brier", folds=4)
    assert sql("SELECT role, fold, count(*) FROM run_rows GROUP BY ALL ORDER BY ALL") == [
        ("fold", k, 100) for k in range(4)
    ]
    found = simulated_workspace.evaluate(off_policy=True)
    assert (found.n, found.out_of_fold, found.also_tuned) == (400, 400, 400)
    rows = sql(
        "SELECT content, option_ids, fold, logits FROM results JOIN interactions i USING (id) "
        "JOIN run_rows USING (seq) JOIN states s ON s.state_id = i.state_id "
        "JOIN questions q ON q.question_id = i.question_id ORDER BY seq LIMIT 8"
    )
    members = stored_head(simulated_workspace, run).inner.members
    for state, options, fold, logits in rows:
        own = predict_logits(
            members[fold], [make_record(json.loads(state), answer=build_choice(options))]
        )
        assert logits == pytest.approx(own[0] / run.temperature, rel=1e-4, abs=1e-4)


def test_a_member_is_blind_to_its_own_folds_outcomes(simulated_workspace, sql):
    settings = {"train.steps": 5}  # One checkpoint, so that there is nothing to choose.
    before = stored_head(
        simulated_workspace,
        simulated_workspace.train(learner="caps-brier", folds=2, settings=settings),
    ).inner.members
    sql(
        "UPDATE outcomes SET outcome = NOT outcome WHERE id IN "
        "(SELECT id FROM interactions JOIN run_rows USING (seq) WHERE fold = 0)"
    )
    after = stored_head(
        simulated_workspace,
        simulated_workspace.train(learner="caps-brier", folds=2, settings=settings),
    ).inner.members
    assert [a.offsets.equal(b.offsets) for a, b in zip(before, after, strict=True)] == [True, False]


def test_a_correction_keeps_the_folds_and_a_child_counts_them_as_trained(simulated_workspace):
    simulated_workspace.train(learner="caps-brier", folds=2, n=200, name="parent")
    assert (
        simulated_workspace.evaluate(
            simulated_workspace.correct().head, off_policy=True
        ).out_of_fold
        == 200
    )
    child = simulated_workspace.train(from_head="parent")
    assert (child.folds, child.held_out) == (2, 200)
    assert simulated_workspace.evaluate(child.run, off_policy=True).n == 200
    single = simulated_workspace.train(from_head="parent", folds=1)
    assert simulated_workspace.evaluate(single.run, off_policy=True).n == 40
    with pytest.raises(InputError, match="that the starting head wasn't trained on"):
        simulated_workspace.train(from_head="parent", n=200)


@pytest.mark.parametrize("stop", [25, 55])
def test_an_interrupted_ensemble_of_revisers_resumes_to_the_same_weights(
    simulated_workspace, reviser_learner, stop
):
    given = {"folds": 2, "learner": "caps-log", "flip_rate": 0.1}
    whole = simulated_workspace.train(**given)

    def interrupt(event):
        if isinstance(event, Progress) and (event.task, event.done) == ("Training", stop):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Workspace(simulated_workspace.path, on_event=interrupt).train(**given)
    assert simulated_workspace.train(resume=True).weights_sha256 == whole.weights_sha256


@pytest.mark.parametrize("learner", ["auto", "caps-brier"])
def test_an_ensemble_of_two_encoders_moves_to_another_workspace(
    simulated_workspace, tiny_model, tmp_path, learner
):
    companion = {"backbone": str(tiny_model), "pooling": "cls"}
    run = simulated_workspace.train(
        learner=learner, folds=2, settings={"head.companions": [companion]}
    )
    simulated_workspace.export_head(run.run, "moved")
    other = Workspace(tmp_path / "other")
    other.import_head("moved")
    asked = {"head": run.run, "options": "billing,cards", "logged": False}
    assert (
        other.decide("pin", **asked)["answers"]
        == simulated_workspace.decide("pin", **asked)["answers"]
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
    run = simulated_workspace.train(profile=letter_profile, folds=2, n=60, flip_rate="auto")
    assert simulated_workspace.evaluate(run.run, off_policy=True).out_of_fold == 60
