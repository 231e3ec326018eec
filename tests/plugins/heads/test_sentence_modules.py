"""Encoders with sentence-transformers files, against that library."""

import json
import shutil

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from decisiontool import InputError, ModelError
from decisiontool.events import ignore_event
from decisiontool.learning import backbones
from decisiontool.learning.head import Resources
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.wrappers import storage
from decisiontool_plugins.heads.embeddings import embedder, sentence_modules

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = ["", "pin", "My stolen WALLET abroad", "why is the hotel charge now urgent please help"]
PROMPTS = {"prompts": {"query": "please help ", "document": "about "}}


@pytest.fixture
def saved(tiny_model, tmp_path):
    """Have the library save a model, with these modules after pooling."""

    def save(*after, mode="mean", include_prompt=True, base=tiny_model, **given):
        transformer = modules.Transformer(str(base))
        transformer.tokenizer.pad_token = transformer.tokenizer.pad_token or "<|endoftext|>"
        size = transformer.get_embedding_dimension()
        pooled = modules.Pooling(size, mode, include_prompt=include_prompt)
        model = library.SentenceTransformer(modules=[transformer, pooled, *after], **given)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return tmp_path / "model"

    torch.manual_seed(0)
    return save


@pytest.fixture
def make(tmp_path):
    def create(folder, kind="encoder", **settings):
        values = {"backbone": str(folder)} | settings
        return storage.create_head(kind, values, "test", Resources(tmp_path / "cache"))

    return create


@pytest.fixture
def agree(make, make_record):
    """Check a head's features against the library's embeddings of the same folder."""

    def check(folder, texts=TEXTS, encode=None, **settings):
        model = library.SentenceTransformer(str(folder), device="cpu")
        theirs = model.encode(texts, normalize_embeddings=True, **encode or {})
        ours = make(folder, **settings).features([make_record(text) for text in texts])
        torch.testing.assert_close(ours, torch.from_numpy(theirs), atol=1e-5, rtol=0)

    return check


def update(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("mode", [*sentence_modules.POOLING_MODES, ("max", "mean")])
def test_every_pooling_mode(saved, agree, mode, include_prompt):
    dense = modules.Dense(48 if isinstance(mode, str) else 96, 12)  # It shows the pooled length.
    given = PROMPTS | {"default_prompt_name": "query"}
    agree(saved(dense, mode=mode, include_prompt=include_prompt, **given))


@pytest.mark.parametrize("mode", ["lasttoken", "weightedmean"])
def test_a_causal_model(saved, agree, tiny_qwen, mode):
    agree(saved(mode=mode, base=tiny_qwen, default_prompt_name="query", **PROMPTS), TEXTS[1:])


def test_a_chain_of_modules(saved, agree):
    first = modules.Dense(48, 20, bias=False, activation_function=None, use_residual=True)
    second = modules.Dense(20, 20, activation_function=torch.nn.GELU(), use_residual=True)
    after = (first, modules.Dropout(), modules.Normalize(), second, modules.Normalize())
    agree(saved(*after, truncate_dim=16))


def test_the_files_of_older_library_versions(saved, agree):
    folder = saved()
    update(folder / "tokenizer_config.json", do_lower_case=False)
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    older = {"1_Pooling/config.json": {"word_embedding_dimension": 48} | flags}
    older["sentence_bert_config.json"] = {"max_seq_length": 8, "do_lower_case": True}
    for name, keys in older.items():
        (folder / name).write_text(json.dumps(keys))
    agree(folder, overlong="truncate")


@pytest.mark.parametrize(
    ("names", "default", "chosen"),
    [
        (["query", "Classification", "sts"], "sts", "sts"),
        (["query", "Classification"], None, "Classification"),
        (["document", "query"], None, "query"),
        (["document"], None, None),
    ],
)
def test_the_choice_of_prompt(saved, agree, names, default, chosen):
    prompts = dict(zip(names, ["why ", "now ", "about "], strict=False))
    agree(saved(prompts=prompts, default_prompt_name=default), encode={"prompt_name": chosen})


def test_profile_keys_override_the_files(saved, make, make_record, tiny_model):
    folder = saved(mode="cls", default_prompt_name="query", **PROMPTS)
    update(folder / "sentence_bert_config.json", max_seq_length=8)
    records = [make_record(text) for text in TEXTS]
    plain = make(tiny_model).features(records)
    assert not torch.allclose(make(folder).features(records), plain, atol=0.01)
    for keys in (
        {"pooling": "mean", "prefix": "", "max_tokens": 32},
        {"sentence_transformers": False},
    ):
        torch.testing.assert_close(make(folder, **keys).features(records), plain)


def test_every_chunk_of_a_long_text_gets_the_prompt(saved, make, make_record):
    folder = saved(modules.Dense(48, 12), mode="cls", default_prompt_name="query", **PROMPTS)
    chunks = ["my pin chip is", "stolen today why not", "visa"]
    theirs = library.SentenceTransformer(str(folder)).encode(chunks, convert_to_tensor=True).cpu()
    expected = torch.tensor([8.0, 8.0, 5.0]) @ theirs
    (ours,) = make(folder, max_tokens=8).features([make_record(" ".join(chunks))])
    torch.testing.assert_close(ours, expected / expected.norm(), atol=1e-5, rtol=0)
    with pytest.raises(InputError, match="fills the window"):
        make(folder, max_tokens=8, prefix="why " * 6).features([make_record("pin")])


def test_lora_and_companions_use_the_modules_too(saved, make, make_record, tiny_model, tmp_path):
    folder = saved(modules.Dense(48, 12), mode="max", default_prompt_name="query", **PROMPTS)
    records = [make_record(text) for text in TEXTS]
    frozen, plain = predict_logits(make(folder), records), predict_logits(make(tiny_model), records)
    assert predict_logits(make(folder, lora={"rank": 2}), records) == pytest.approx(
        frozen, abs=1e-4
    )
    storage.save_head(make(tiny_model, companions=[{"backbone": str(folder)}]), tmp_path / "head")
    both = storage.load_head(tmp_path / "head", Resources(tmp_path / "cold"))
    assert predict_logits(both, records) == pytest.approx((frozen + plain) / 2, abs=1e-4)


def test_the_candidate_head_applies_dense_modules_that_keep_the_width(
    saved, agree, make, make_record
):
    given = {"mode": "cls", "default_prompt_name": "query"} | PROMPTS
    agree(saved(modules.Dense(48, 48), **given), TEXTS[1:], kind="candidate")
    narrowing = predict_logits(
        make(saved(modules.Dense(48, 12), **given), "candidate"), [make_record("pin")]
    )
    without = predict_logits(make(saved(**given), "candidate"), [make_record("pin")])
    assert narrowing == pytest.approx(without, abs=1e-4)


def test_wider_windows_share_the_cache_only_for_texts_that_fit(
    saved, agree, make, make_record, tiny_model, tmp_path, monkeypatch
):
    base = tmp_path / "wide"
    config = AutoModel.from_pretrained(tiny_model).config
    config.max_position_embeddings = 400
    AutoModel.from_config(config).save_pretrained(base)
    AutoTokenizer.from_pretrained(tiny_model, model_max_length=400).save_pretrained(base)
    folder, texts = saved(base=base), ["my pin " * 130 + "stolen visa " * 30, "help"]
    make(folder, max_tokens=256).features([make_record(text) for text in texts])
    embedded, encode = [], embedder.Embedder.encode

    def counting(self, model, tokens):
        embedded.extend(tokens)
        return encode(self, model, tokens)

    monkeypatch.setattr(embedder.Embedder, "encode", counting)
    agree(folder, texts)
    assert len(embedded) == 1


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
def test_what_cant_be_reproduced_is_refused(saved, make, file, keys, words):
    folder = saved(modules.Dense(48, 12))
    update(folder / file, **keys)
    with pytest.raises(ModelError, match=words):
        make(folder)
    make(folder, sentence_transformers=False)


def test_pickles_unknown_modules_and_missing_files_are_refused(saved, make, tiny_model):
    folder = saved(modules.Dense(48, 12))
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(ModelError, match="pickled weights are never loaded"):
        make(folder)
    with pytest.raises(ModelError, match="LayerNorm isn't supported"):
        make(saved(modules.LayerNorm(48)))
    shutil.rmtree(saved() / "1_Pooling")
    with pytest.raises(ModelError, match="1_Pooling"):
        make(folder)
    with pytest.raises(ModelError, match=r"no modules\.json"):
        make(tiny_model, sentence_transformers=True)


def test_a_module_that_changed_under_a_head_is_refused(saved, make, tmp_path):
    storage.save_head(head := make(folder := saved()), tmp_path / "head")
    update(folder / "1_Pooling/config.json", pooling_mode="cls")
    with pytest.raises(ModelError, match="has changed"):
        storage.load_head(tmp_path / "head", head.resources)


@pytest.mark.real_model
@pytest.mark.parametrize(
    "name", [n for n in backbones.revisions.TESTED if n.startswith("sentence")]
)
def test_the_listed_commits_hold_mean_pooling_and_nothing_else(name):
    commit = backbones.revisions.TESTED[name]
    try:
        folder = backbones._download(name, commit, ["modules.json", "*config*.json"])
    except ModelError:
        pytest.skip(f"{name} can't be downloaded")
    backbone = backbones.Backbone(name, commit, folder)
    assert sentence_modules._read(backbone, ignore_event) == sentence_modules.read_modules(
        backbone, ignore_event
    )
