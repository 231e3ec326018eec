"""The runtime's scorers, checked against the torch heads that they were saved from."""

import json
import random
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants

from decisiontool import Choice, Independent, Noul, Score, Workspace
from decisiontool.learning import scorers
from decisiontool.learning.encoders import graph_cache
from decisiontool.learning.resources import Resources
from decisiontool.learning.torch_scorer import TorchScorer, make_torch_predictor
from decisiontool.learning.wrappers import by_type, storage
from decisiontool.learning.wrappers.calibration import CalibratedHead
from decisiontool.learning.wrappers.ensemble import EnsembleHead
from decisiontool.learning.wrappers.one_vs_rest import OneVsRestHead
from decisiontool_runtime.engine.caching import FeatureLru
from decisiontool_runtime.heads import wrapper_settings
from decisiontool_runtime.heads.predictions import Predictions
from decisiontool_runtime.heads.predictor import NO_FOLD, ScorerPredictor
from decisiontool_runtime.schema.questions import build_choice
from decisiontool_runtime.schema.records import Field, Option, Record
from tests.fixtures.data import FILLERS, TOPICS

ARCHIVE = Path(__file__).parents[1] / "release" / "release_0_1.tar.xz"
QUESTIONS = {
    "answer": build_choice(list(TOPICS)),
    "queue": Choice(criteria={"billing": "invoice payment", "cards": None}),
    "urgent": Noul(instructions="is urgent"),
    "harm": Score(criteria=["no", "charge", "stolen"]),
    "tags": Independent(criteria={"travel": None, "fraud": "scam"}),
}
OUTPUTS = ("logits", "probabilities", "confidence", "defer", "familiarity")


@pytest.fixture
def resources(tmp_path):
    """Keeps no features, so that neither side can read the other's."""
    return Resources(tmp_path / "cache", recent=FeatureLru(0))


@pytest.fixture(scope="module")
def records(make_record):
    cards = Option(
        "cards", "cards", absorbed=(Option("fraud", "fraud"), Option("travel", "travel"))
    )
    merged = Field("answer", "choice", (Option("billing", "billing"), cards))
    with_fields = replace(make_record("my invoice", **QUESTIONS), structured={"tier": "visa"})
    return [
        make_record("stolen wallet", **QUESTIONS),
        make_record({"subject": "hotel abroad"}, tags=QUESTIONS["tags"]),
        make_record("please help my pin " * 20, **QUESTIONS),
        make_record("", answer=build_choice(["cards"])),
        make_record("flight", answer=build_choice(["visa", "cards", "never seen"])),
        make_record({"evidence": "scam", "claim": "fraud"}, q=build_choice(["yes", "tbd", "no"])),
        Record("merged", "thief abroad", (merged,)),
        with_fields,
        replace(with_fields, suggestions={("answer", ""): "fraud"}),
    ]


def move_weights(head, make_record, seed=0):
    """Give the head parameters for every question, and move each parameter that training would."""
    head.adopt([make_record(word, **QUESTIONS) for word in FILLERS.split()[:10]])
    torch.manual_seed(seed)
    for group in head.parameter_groups():
        for parameter in group.parameters if group.rate else ():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return head


@pytest.fixture
def make_head(tiny_model, tiny_nli_model, resources, make_record):
    pair = {"backbone": str(tiny_nli_model), "frozen": True, "overlong": "defer"}

    def make(kind, seed=0, trained=True, **settings):
        values = {"backbone": str(tiny_model), "label_cosine": 0.2} | settings
        if kind == "by-type":
            values |= dict.fromkeys(["noul", "score"], pair | {"type": "pair"})
        name, values = ("pair", pair) if kind == "pair" else ("encoder", values)
        head = by_type.create_head(name, values, "test", resources)
        return move_weights(head, make_record, seed) if trained else head

    return make


def calibrate(head, **settings):
    settings = wrapper_settings.CalibrationSettings(temperature=1.7, **settings)
    return CalibratedHead(settings, head.resources, head)


def combine(*members):
    settings = wrapper_settings.EnsembleSettings(members=len(members))
    return EnsembleHead(settings, members[0].resources, members)


def separate(head):
    wrapped = OneVsRestHead(wrapper_settings.OneVsRestSettings(centre=9.0), head.resources, head)
    wrapped.line.data = torch.tensor([-0.7, 0.3])
    return wrapped


def assert_same_answers(ours, theirs, records, tolerance=1e-5):
    count = sum(len(record.fields) for record in records)
    for folds in (None, np.resize([0, NO_FOLD, 1], count)):
        found, expected = ours.predict(records, folds), theirs.predict(records, folds)
        for name in OUTPUTS:
            # A logit near 25 has an error of 2e-6 from float32 alone.
            relative = 1e-6 if name == "logits" else 0
            np.testing.assert_allclose(
                getattr(found, name), getattr(expected, name), relative, tolerance, err_msg=name
            )
    assert ours.fits(records) == theirs.fits(records)
    assert ours.reads_all(records) == theirs.reads_all(records)
    assert (ours.supports, ours.calibration_status) == (theirs.supports, theirs.calibration_status)


def assert_independent_of_the_batch(predictor, records):
    together = predictor.predict(records)
    alone = Predictions.concatenate([predictor.predict([record]) for record in records])
    for name in ("logits", "defer", "familiarity"):
        np.testing.assert_array_equal(getattr(alone, name), getattr(together, name), name)


def load_without_torch(folder, resources, records):
    predictor = ScorerPredictor(scorers.load_scorer(folder, resources))
    assert not any(isinstance(part, TorchScorer) for part, _ in predictor.scorer.parts(records))
    return predictor


BACKWARD = {"backward": True, "false_right": 0.1, "false_wrong": 0.05}
HEADS = {
    "encoder": lambda make: make("encoder"),
    "untrained": lambda make: make("encoder", trained=False),
    "negated labels": lambda make: make("encoder", label_cosine=None, projection_rate=0.0),
    "truncating": lambda make: make("encoder", overlong="truncate", precision="float32"),
    "pair": lambda make: make("pair"),
    "by-type": lambda make: make("by-type"),
    "by-type unmade": lambda make: make("by-type", trained=False),
    "calibrated": lambda make: calibrate(make("pair")),
    "backward": lambda make: calibrate(calibrate(make("encoder")), **BACKWARD),
    "one-vs-rest": lambda make: calibrate(separate(make("by-type"))),
    "ensemble": lambda make: calibrate(combine(make("by-type"), make("by-type", 1))),
    "separate members": lambda make: combine(*(separate(make("encoder", i)) for i in range(3))),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_saved_head_answers_as_its_torch_form(make_head, resources, records, tmp_path, name):
    storage.save_head(head := HEADS[name](make_head), tmp_path / "head")
    ours = load_without_torch(tmp_path / "head", resources, records)
    assert_same_answers(ours, make_torch_predictor(head), records)
    assert_independent_of_the_batch(ours, records)


def test_companions_answer_as_their_torch_form(make_head, tiny_model, resources, records, tmp_path):
    companion = {"backbone": str(tiny_model), "prefix": "scam ", "precision": "float32"}
    storage.save_head(head := make_head("encoder", companions=[companion]), tmp_path / "head")
    ours = load_without_torch(tmp_path / "head", resources, records)
    assert_same_answers(ours, make_torch_predictor(head), records)


def test_a_torch_head_answers_among_the_runtimes_wrappers(make_head, resources, records, tmp_path):
    head = calibrate(combine(make_head("by-type", lora={"rank": 2}), make_head("by-type", 1)))
    storage.save_head(head, tmp_path / "head")
    ours = ScorerPredictor(scorers.load_scorer(tmp_path / "head", resources))
    assert_same_answers(ours, make_torch_predictor(head), records)


def test_a_merged_option_has_the_probability_of_all_its_parts(
    make_head, resources, records, make_record, tmp_path
):
    storage.save_head(make_head("encoder", scale=3.0), tmp_path / "head")
    predictor = load_without_torch(tmp_path / "head", resources, records)
    apart = make_record("thief abroad", answer=QUESTIONS["answer"])
    billing, *rest = predictor.predict([apart]).probabilities[0]
    (merged,) = predictor.predict([x for x in records if x.id == "merged"]).probabilities
    assert merged == pytest.approx([billing, sum(rest)], abs=1e-6)


@pytest.fixture(scope="module")
def stacked_folder(tmp_path_factory, labelled_texts, by_type_profile):
    """A stack that has learned from structured fields and suggestions."""
    workspace, draw = Workspace(tmp_path_factory.mktemp("stacked") / "workspace"), random.Random(0)
    rows = [
        {"state": text, "action": (action := draw.choice(list(TOPICS))), "outcome": action == label}
        | {
            "fields": {"tier": TOPICS[label].split()[-1]},
            "suggestion": draw.choice([label, action]),
        }
        for text, label in labelled_texts[:300]
    ]
    workspace.import_log(rows)
    run = workspace.train(profile=by_type_profile, folds=2)
    return workspace.path / "runs" / run.run_id / "step-1"


@pytest.mark.parametrize("adapted", [False, True])
def test_a_stack_answers_as_its_torch_form(
    stacked_folder, resources, records, make_record, tmp_path, adapted
):
    head = storage.load_head(stacked_folder, resources)
    before = make_torch_predictor(head).predict(records).logits
    if adapted:
        head = calibrate(move_weights(head, make_record))
    storage.save_head(head, tmp_path / "head")
    ours = load_without_torch(tmp_path / "head", resources, records)
    assert np.allclose(ours.predict(records).logits, before, atol=1e-3) != adapted
    assert_same_answers(ours, make_torch_predictor(head), records)
    assert_independent_of_the_batch(ours, records)


def list_engines(folder):
    """Return the engine and precision of every frozen head and unmade table in a head's folder."""
    tables = []
    for path in folder.rglob("head.json"):
        manifest = json.loads(path.read_text())
        if manifest["type"] in ("encoder", "pair"):
            tables.append(manifest["settings"])
        tables += manifest["settings"].get("others", {}).values()
    return {(table.get("engine"), table.get("precision")) for table in tables}


@pytest.fixture
def release(tmp_path, workspace, monkeypatch):
    """The workspace of release 0.1, whose heads name no engine."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(graph_cache, "MAX_INT8_ERROR", np.inf)  # A new head would choose int8.
    monkeypatch.setattr(graph_cache, "has_gpu", lambda: False)
    return Workspace(workspace.path, log="tickets")


def assert_answers_in_float32(folder, resources, records, monkeypatch):
    ours = load_without_torch(folder, resources, records)
    with monkeypatch.context() as patch:
        patch.setattr(graph_cache, "choose_graph", lambda *args: None)
        theirs = make_torch_predictor(storage.load_head(folder, resources))
        theirs.check(records)  # This makes the unmade heads.
    assert_same_answers(ours, theirs, records, 1e-4)


def find_folder(workspace, name):
    (run,) = (x for x in workspace.list_runs() if x.name == name)
    return workspace.path / "runs" / run.run_id / f"step-{run.selected_step}"


@pytest.mark.parametrize("name", ["start", "plain", "folds", "several", "sentence", "corrected"])
def test_a_released_head_answers_as_on_torch_and_its_files_stay(
    release, resources, records, monkeypatch, name
):
    folder = find_folder(release, name)
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    assert {engine for engine, _ in list_engines(folder)} == {None}
    assert_answers_in_float32(folder, resources, records, monkeypatch)
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


@pytest.mark.parametrize("learner", ["auto", "caps-brier"])
def test_training_from_a_released_head_stays_in_float32(
    release, resources, records, monkeypatch, learner
):
    rows = [
        {"state": f"{topic} {word} again", "action": topic, "outcome": i % 3 > 0}
        | {"options": list(TOPICS), "propensity": 0.25}
        for topic in TOPICS
        for i, word in enumerate(FILLERS.split())
    ]
    release.import_log(rows)
    settings = {"train.steps": 2, "train.folds": 2}
    release.train(from_head="plain", learner=learner, name="later", settings=settings)
    folder = find_folder(release, "later")
    assert "int8" not in {precision for _, precision in list_engines(folder)}
    assert_answers_in_float32(folder, resources, records, monkeypatch)
