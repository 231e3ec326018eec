import subprocess
import sys

import numpy as np
import pytest

from decisiontool.learning.torch_scorer import make_torch_predictor
from decisiontool.runs import heads
from decisiontool_runtime.arrays import number_keys
from decisiontool_runtime.heads.predictions import Predictions, pad_rows
from decisiontool_runtime.heads.predictor import NO_FOLD, Predictor
from decisiontool_runtime.schema.questions import build_choice
from tests.fixtures.predictors import FakePredictor


@pytest.fixture(params=["runtime", "torch", "fake"])
def predictor(request, load_head, workspace):
    if request.param == "fake":
        return FakePredictor()
    profile = request.getfixturevalue("tiny_profile")
    if request.param == "torch":
        return make_torch_predictor(load_head(profile=profile))
    return heads.load_predictor(workspace, heads.resolve_head(workspace, None, None, profile))


@pytest.fixture
def records(make_record):
    pair = build_choice(["travel", "cards"])
    return [make_record("my billing invoice"), make_record("travel abroad", one=pair, two=pair)]


def test_a_predictor_has_every_member_of_the_protocol(predictor):
    members = {name for name in [*vars(Predictor), *Predictor.__annotations__] if name[0] != "_"}
    assert members - set(dir(predictor)) == set()


def test_a_predictor_gives_one_padded_distribution_for_each_field(predictor, records):
    predictor.check(records)
    predicted = predictor.predict(records)
    assert predicted.fields == [field for record in records for field in record.fields]
    assert predicted.sizes.tolist() == [3, 2, 2]
    assert np.isneginf(predicted.logits[1:, 2]).all()
    assert predicted.probabilities.sum(axis=1) == pytest.approx(1)
    assert predicted.confidence == pytest.approx(predicted.probabilities.max(axis=1))
    assert [fit.deferred for fit in predictor.fits(records)] == [False, False]
    assert predictor.predict_auxiliary(["my pin"]) == {}


def test_answers_do_not_depend_on_the_batch_or_on_folds_that_the_head_lacks(predictor, records):
    together = predictor.predict(records).probabilities
    apart = Predictions.concatenate([predictor.predict([record]) for record in records])
    by_fold = predictor.predict(records, np.array([NO_FOLD, 0, 1]))
    assert apart.probabilities == pytest.approx(together, abs=1e-5)
    assert by_fold.probabilities == pytest.approx(together, abs=1e-5)


def test_the_protocol_imports_without_torch():
    code = "import sys, decisiontool_runtime.heads.predictor; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_rows_are_padded_and_keys_numbered():
    assert pad_rows([[1], (), [2, 3]], width=3).tolist() == [[1, 0, 0], [0, 0, 0], [2, 3, 0]]
    assert number_keys("baba").tolist() == [0, 1, 0, 1]


def test_a_policy_is_fitted_and_used_with_any_predictor(fake_predictor, workspace, tickets):
    workspace.simulate(tickets, n=100)
    fitted = workspace.fit_policy(max_risk=0.1, split="unlogged", activate=True)
    clear, vague = (workspace.decide(state)["answers"]["answer"] for state in ("fraud", "help"))
    assert (fitted.guarantee, clear["route"], vague["route"]) == ("exact", "act", "defer")
