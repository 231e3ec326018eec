"""Encoders with sentence-transformers files, checked against that library."""

import json
import shutil

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from decisiontool import InputError, ModelError
from decisiontool.events import ignore_event
from decisiontool.learning import backbones
from decisiontool.learning.encoders import sentence_modules
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import by_type, storage

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = ["", "pin", "My stolen WALLET abroad", "why is the hotel charge now urgent please help"]
PROMPTS = {"prompts": {"query": "please help ", "document": "about "}}


@pytest.fixture
def save_model(tiny_model, tmp_path):
    """Have the library save a model, with these modules after pooling."""

    def save(*after, mode="mean", include_prompt=True, base=tiny_model, **options):
        transformer = modules.Transformer(str(base))
        transformer.tokenizer.pad_token = transformer.tokenizer.pad_token or "<|endoftext|>"
        size = transformer.get_embedding_dimension()
        pooled = modules.Pooling(size, mode, include_prompt=include_prompt)
        model = library.SentenceTransformer(modules=[transformer, pooled, *after], **options)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return tmp_path / "model"

    torch.manual_seed(0)
    return save


@pytest.fixture
def make_head(tmp_path):
    def create(folder, kind="encoder", **settings):
        values = {"backbone": str(folder)} | settings
        if kind == "encoder":  # The library computes in float32.
            values["precision"] = "float32"
        return by_type.create_head(
            kind, values, "test", Resources(tmp_path / "cache" / values.get("engine", "auto"))
        )

    return create


@pytest.fixture
def assert_matches_library(make_head, make_record):
    """Check a head's features against the library's embeddings of the same folder."""

    def check(folder, texts=TEXTS, encode=None, **settings):
        model = library.SentenceTransformer(str(folder), device="cpu")
        theirs = model.encode(texts, normalize_embeddings=True, **encode or {})
        head = make_head(folder, **settings)
        ours = head.features([make_record(text) for text in texts])
        torch.testing.assert_close(ours, torch.from_numpy(theirs), atol=1e-5, rtol=0)
        return head

    return check


def update_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("mode", [*sentence_modules.POOLING_MODES, ("max", "mean")])
def test_every_pooling_mode_matches_the_library(
    save_model, assert_matches_library, mode, include_prompt
):
    dense = modules.Dense(48 if isinstance(mode, str) else 96, 12)  # It shows the pooled length.
    options = PROMPTS | {"default_prompt_name": "query"}
    folder = save_model(dense, mode=mode, include_prompt=include_prompt, **options)
    for engine in ("onnx", "torch"):
        assert assert_matches_library(folder, engine=engine).settings.engine == engine


@pytest.mark.parametrize("mode", ["lasttoken", "weightedmean"])
def test_a_causal_model_matches_the_library(save_model, assert_matches_library, tiny_qwen, mode):
    assert_matches_library(
        save_model(mode=mode, base=tiny_qwen, default_prompt_name="query", **PROMPTS), TEXTS[1:]
    )


def test_a_chain_of_modules_matches_the_library(save_model, assert_matches_library):
    first = modules.Dense(48, 20, bias=False, activation_function=None, use_residual=True)
    second = modules.Dense(20, 20, activation_function=torch.nn.GELU(), use_residual=True)
    after = (first, modules.Dropout(), modules.Normalize(), second, modules.Normalize())
    assert_matches_library(save_model(*after, truncate_dim=16))


def test_the_files_of_older_library_versions_are_followed(save_model, assert_matches_library):
    folder = save_model()
    update_json(folder / "tokenizer_config.json", do_lower_case=False)
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    older = {"1_Pooling/config.json": {"word_embedding_dimension": 48} | flags}
    older["sentence_bert_config.json"] = {"max_seq_length": 8, "do_lower_case": True}
    for name, keys in older.items():
        (folder / name).write_text(json.dumps(keys))
    assert_matches_library(folder, overlong="truncate")


@pytest.mark.parametrize(
    ("names", "default", "chosen"),
    [
        (["query", "Classification", "sts"], "sts", "sts"),
        (["query", "Classification"], None, "Classification"),
        (["document", "query"], None, "query"),
        (["document"], None, None),
    ],
)
def test_the_default_then_classification_then_query_prompt_is_chosen(
    save_model, assert_matches_library, names, default, chosen
):
    prompts = dict(zip(names, ["why ", "now ", "about "], strict=False))
    assert_matches_library(
        save_model(prompts=prompts, default_prompt_name=default), encode={"prompt_name": chosen}
    )


def test_profile_keys_override_the_files(save_model, make_head, make_record, tiny_model):
    folder = save_model(mode="cls", default_prompt_name="query", **PROMPTS)
    update_json(folder / "sentence_bert_config.json", max_seq_length=8)
    records = [make_record(text) for text in TEXTS]
    plain = make_head(tiny_model).features(records)
    assert not torch.allclose(make_head(folder).features(records), plain, atol=0.01)
    for keys in (
        {"pooling": "mean", "prefix": "", "max_tokens": 32},
        {"sentence_transformers": False},
    ):
        torch.testing.assert_close(make_head(folder, **keys).features(records), plain)


def test_every_chunk_of_a_long_text_gets_the_prompt(save_model, make_head, make_record):
    folder = save_model(modules.Dense(48, 12), mode="cls", default_prompt_name="query", **PROMPTS)
    chunks = ["my pin chip is", "stolen today why not", "visa"]
    theirs = library.SentenceTransformer(str(folder)).encode(chunks, convert_to_tensor=True).cpu()
    expected = torch.tensor([8.0, 8.0, 5.0]) @ theirs
    (ours,) = make_head(folder, max_tokens=8).features([make_record(" ".join(chunks))])
    torch.testing.assert_close(ours, expected / expected.norm(), atol=1e-5, rtol=0)
    with pytest.raises(InputError, match="fills the window"):
        make_head(folder, max_tokens=8, prefix="why " * 6).features([make_record("pin")])


def test_lora_and_companions_use_the_modules_too(
    save_model, make_head, make_record, tiny_model, tmp_path
):
    folder = save_model(modules.Dense(48, 12), mode="max", default_prompt_name="query", **PROMPTS)
    records = [make_record(text) for text in TEXTS]
    frozen, plain = (
        predict_logits(make_head(folder), records),
        predict_logits(make_head(tiny_model), records),
    )
    assert predict_logits(make_head(folder, lora={"rank": 2}), records) == pytest.approx(
        frozen, abs=1e-4
    )
    storage.save_head(
        make_head(tiny_model, companions=[{"backbone": str(folder)}]), tmp_path / "head"
    )
    both = storage.load_head(tmp_path / "head", Resources(tmp_path / "cold"))
    assert predict_logits(both, records) == pytest.approx((frozen + plain) / 2, abs=1e-4)


def test_the_candidate_head_applies_dense_modules_that_keep_the_width(
    save_model, assert_matches_library, make_head, make_record
):
    options = {"mode": "cls", "default_prompt_name": "query"} | PROMPTS
    assert_matches_library(
        save_model(modules.Dense(48, 48), **options), TEXTS[1:], kind="candidate"
    )
    narrowing = predict_logits(
        make_head(save_model(modules.Dense(48, 12), **options), "candidate"), [make_record("pin")]
    )
    without = predict_logits(make_head(save_model(**options), "candidate"), [make_record("pin")])
    assert narrowing == pytest.approx(without, abs=1e-4)


def test_a_wider_window_does_not_reuse_the_vectors_of_a_narrower_one(
    save_model, assert_matches_library, make_head, make_record, tiny_model, tmp_path
):
    base = tmp_path / "wide"
    config = AutoModel.from_pretrained(tiny_model).config
    config.max_position_embeddings = 400
    AutoModel.from_config(config).save_pretrained(base)
    AutoTokenizer.from_pretrained(tiny_model, model_max_length=400).save_pretrained(base)
    folder, texts = save_model(base=base), ["my pin " * 130 + "stolen visa " * 30, "help"]
    make_head(folder, max_tokens=256).features([make_record(text) for text in texts])
    assert_matches_library(folder, texts)


@pytest.mark.parametrize(
    ("file", "keys", "words"),
    [
        ("2_Dense/config.json", {"activation_function": "their.Code"}, "activation their.Code"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "other than"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "mode median"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "max"]}, "don't fit the 96 values"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "key 'x' is missing"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "task fill-mask"),
    ],
)
def test_what_cant_be_reproduced_is_refused(save_model, make_head, file, keys, words):
    folder = save_model(modules.Dense(48, 12))
    update_json(folder / file, **keys)
    with pytest.raises(ModelError, match=words):
        make_head(folder)
    make_head(folder, sentence_transformers=False)


def test_pickles_unknown_modules_and_missing_files_are_refused(save_model, make_head, tiny_model):
    folder = save_model(modules.Dense(48, 12))
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(ModelError, match="pickled weights are never loaded"):
        make_head(folder)
    with pytest.raises(ModelError, match="LayerNorm isn't supported"):
        make_head(save_model(modules.LayerNorm(48)))
    shutil.rmtree(save_model() / "1_Pooling")
    with pytest.raises(ModelError, match="1_Pooling"):
        make_head(folder)
    with pytest.raises(ModelError, match=r"no modules\.json"):
        make_head(tiny_model, sentence_transformers=True)


def test_a_module_that_changed_under_a_head_is_refused(save_model, make_head, tmp_path):
    storage.save_head(head := make_head(folder := save_model()), tmp_path / "head")
    update_json(folder / "1_Pooling/config.json", pooling_mode="cls")
    with pytest.raises(ModelError, match="has changed"):
        storage.load_head(tmp_path / "head", head.resources)


@pytest.mark.real_model
@pytest.mark.parametrize(
    "name", [n for n in backbones.TESTED_REVISIONS if n.startswith("sentence")]
)
def test_the_listed_commits_hold_mean_pooling_and_nothing_else(name):
    commit = backbones.TESTED_REVISIONS[name]
    try:
        folder = backbones._download(name, commit, ["modules.json", "*config*.json"])
    except ModelError:
        pytest.skip(f"{name} can't be downloaded")
    backbone = backbones.Backbone(name, commit, folder)
    assert sentence_modules._parse_files(backbone, ignore_event) == sentence_modules.read_modules(
        backbone, ignore_event
    )
