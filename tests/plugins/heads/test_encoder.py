import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

from decisiontool import Choice, Independent, InputError, ModelError, Noul, Score
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import by_type, storage
from decisiontool.learning.wrappers.calibration import CalibratedHead
from decisiontool_runtime.heads.wrapper_settings import CalibrationSettings
from decisiontool_runtime.schema.questions import build_choice
from decisiontool_runtime.schema.records import Record, build_fields

QUEUES = ["billing", "cards", "fraud"]
MIXED = {
    "queue": Choice(criteria={"billing": "invoice payment", "cards": None}),
    "urgent": Noul(instructions="is urgent"),
    "harm": Score(criteria=["no", "charge", "stolen"]),
    "tags": Independent(criteria={"travel": None, "fraud": "scam"}),
}


def record(state, **questions):
    questions = questions or {"answer": build_choice(QUEUES)}
    fields = [
        field
        for name, q in questions.items()
        for field in build_fields(name, q.type, q.instructions, q.options())
    ]
    return Record("id", state, tuple(fields))


@pytest.fixture
def make_head(tiny_model, tmp_path):
    def create(**settings):
        values = {"backbone": str(tiny_model)} | settings
        return by_type.create_head("encoder", values, "test", Resources(tmp_path / "cache"))

    return create


@pytest.fixture(params=[None, {"rank": 2}], ids=["frozen", "lora"])
def head(make_head, request):
    """A head in which every weight has moved."""
    head = make_head(lora=request.param)
    head.adopt([record("a"), record("b"), record("c", **MIXED), record("d", **MIXED)])
    torch.manual_seed(1)
    for group in head.parameter_groups():
        for parameter in group.parameters:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return head


def assert_close(first, second):
    np.testing.assert_allclose(first, second, atol=2e-4)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_an_untrained_head_is_the_backbones_own_similarity(make_head, tiny_model, lora):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = (auto.from_pretrained(tiny_model) for auto in (AutoModel, AutoTokenizer))
    state, *options = (
        model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).detach()
        for text in ["my pin please", "billing", "stolen wallet"]
    )
    expected = [7 * torch.cosine_similarity(state, option, dim=0) for option in options]
    single = record("my pin please", answer=build_choice(["billing", "stolen_wallet"]))
    head = make_head(scale=7.0, lora=lora, precision="float32")
    assert_close(predict_logits(head, [single])[0], expected)


def test_probabilities_follow_their_options_in_any_order(head):
    forward = predict_logits(head, [record("my pin")])[0]
    assert_close(
        predict_logits(head, [record("my pin", answer=build_choice(QUEUES[::-1]))])[0],
        forward[::-1],
    )


def test_an_option_that_training_never_saw_is_answered_from_its_text(head):
    offered = build_choice([*QUEUES, "hotel_abroad", "visa"])
    logits = predict_logits(head, [record("hotel abroad", answer=offered)])[0]
    assert logits.argmax() == 3
    assert_close(logits[:3], predict_logits(head, [record("hotel abroad")])[0])


def test_an_answer_does_not_depend_on_the_rest_of_the_batch(head):
    long = record("please help my stolen wallet " * 20, answer=build_choice([*QUEUES, "travel"]))
    together = predict_logits(head, [long, record("help")])
    shutil.rmtree(head.resources.cache)
    assert_close(together[1, :3], predict_logits(head, [record("help")])[0])
    assert together[1, 3] == -np.inf


def test_all_four_question_types_are_answered_independently(head):
    state = {"subject": "stolen wallet", "tags": ["abroad"]}
    together = predict_logits(head, [record(state, **MIXED)])
    assert np.isfinite(together).sum(axis=1).tolist() == [2, 2, 3, 2, 2]
    assert_close(together[2], predict_logits(head, [record(state, other_name=MIXED["harm"])])[0])
    assert_close(together[3:, :2], predict_logits(head, [record(state, tags=MIXED["tags"])]))


def test_the_end_of_a_long_text_still_counts(make_head):
    filler = "please help today " * 12
    texts = [filler + f"{queue} " * 25 for queue in QUEUES]
    logits = predict_logits(make_head(), [record(text) for text in texts])
    assert logits.argmax(axis=1).tolist() == [0, 1, 2]


def test_one_option_has_probability_one(head):
    assert softmax(
        predict_logits(head, [record("help", answer=build_choice(["cards"]))])
    ).tolist() == [[1]]


def test_a_reworded_question_keeps_what_its_options_learned(make_head):
    head = make_head()
    head.adopt([record("a"), record("b")])
    head.offsets.data = torch.randn_like(head.offsets)
    reworded = Choice(instructions="Which queue?", criteria=dict.fromkeys(QUEUES))
    before = predict_logits(head, [record("my pin")])
    assert_close(predict_logits(head, [record("my pin", answer=reworded)]), before)
    head.adopt([record("a", answer=reworded), record("b", answer=reworded)])
    assert_close(predict_logits(head, [record("my pin", answer=reworded)]), before)


def test_media_is_refused_rather_than_ignored(make_head):
    with pytest.raises(InputError, match="can't read images"):
        predict_logits(make_head(), [record({"text": "see this", "images": ["a.png"]})])


def test_a_saved_head_loads_to_the_same_answers_and_temperature(head, tmp_path):
    records = [record("my pin"), record("stolen visa", **MIXED)]
    storage.save_head(
        CalibratedHead(CalibrationSettings(temperature=2.0), head.resources, head), tmp_path / "h"
    )
    torch.manual_seed(99)
    loaded = storage.load_head(tmp_path / "h", replace(head.resources, cache=tmp_path / "cold"))
    assert_close(predict_logits(loaded, records), predict_logits(head, records) / 2)
    assert {path.suffix for path in (tmp_path / "h").rglob("*.*")} == {".json", ".safetensors"}


def test_missing_weights_are_an_error(head, tmp_path):
    storage.save_head(head, tmp_path / "h")
    files = sorted((tmp_path / "h").rglob("*.safetensors"))
    assert len(files) == (1 if head.adapted is None else 2)
    files[0].unlink()
    with pytest.raises(ModelError, match="missing or damaged"):
        storage.load_head(tmp_path / "h", head.resources)


def test_peft_itself_can_load_the_adapter(make_head, tiny_model, tmp_path):
    from peft import PeftModel
    from transformers import AutoModel

    head = make_head(lora={"rank": 2})
    for parameter in head.parameter_groups()[-1].parameters:
        parameter.data += 0.1
    storage.save_head(head, tmp_path / "h")
    reloaded = PeftModel.from_pretrained(
        AutoModel.from_pretrained(tiny_model), tmp_path / "h/adapter"
    )
    ids = torch.tensor([[2, 7, 9, 3]])
    with torch.no_grad():
        assert_close(reloaded(input_ids=ids)[0], head.adapted.eval()(input_ids=ids)[0])


def test_a_head_from_a_newer_release_is_refused(make_head, tmp_path):
    storage.save_head(head := make_head(), tmp_path / "h")
    manifest = tmp_path / "h" / "head.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(ModelError, match="format 2"):
        storage.load_head(tmp_path / "h", head.resources)


def test_a_backbone_that_changed_under_a_head_is_refused(make_head, tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "model")
    storage.save_head(head := make_head(backbone=str(copy)), tmp_path / "h")
    (copy / "config.json").write_text((copy / "config.json").read_text() + " ")
    with pytest.raises(ModelError, match="has changed"):
        storage.load_head(tmp_path / "h", head.resources)


def test_cached_features_of_another_pooling_are_not_reused(make_head):
    records = [record("my pin please")]
    assert not np.allclose(
        predict_logits(make_head(), records),
        predict_logits(make_head(pooling="cls"), records),
        atol=0.01,
    )
