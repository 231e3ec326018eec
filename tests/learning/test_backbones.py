"""Finding, pinning and loading backbones, with a folder that stands in for the Hub."""

import hashlib
import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants

from decisiontool import ModelError, Noul, profiles
from decisiontool.dotted_keys import flatten_keys
from decisiontool.events import ignore_event
from decisiontool.learning import backbones
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import by_type, storage

FIRST, SECOND = "1" * 40, "2" * 40


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


@pytest.fixture
def cls_model(tiny_model, tmp_path):
    """The tiny model, with sentence-transformers files that ask for CLS pooling and a prompt."""
    folder = shutil.copytree(tiny_model, tmp_path / "cls")
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"path": v, "type": f"sentence_transformers.models.{k}"} for k, v in paths.items()]
    write(folder / "modules.json", modules)
    write(folder / "1_Pooling/config.json", {"pooling_mode_cls_token": True})
    write(folder / "config_sentence_transformers.json", {"prompts": {"query": "why "}})
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_model, cls_model):
    """Any name has two commits, the second with CLS pooling. Downloads fill an empty cache."""
    state = SimpleNamespace(main=FIRST, online=True, cache=tmp_path / "hub")
    commits = {FIRST: tiny_model, SECOND: cls_model}

    def snapshot(name, revision=None, allow_patterns=("*",), ignore_patterns=None):
        if not state.online:
            raise ConnectionError("no network")
        repository = state.cache / f"models--{name.replace('/', '--')}"
        commit = revision if revision in commits else state.main
        (folder := repository / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        if revision not in commits:
            (repository / "refs").mkdir(exist_ok=True)
            (repository / "refs/main").write_text(commit)
        for path in commits[commit].rglob("*.*"):
            file = path.relative_to(commits[commit]).as_posix()
            ignored = any(fnmatch(file, pattern) for pattern in ignore_patterns or ())
            if not ignored and any(fnmatch(file, pattern) for pattern in allow_patterns):
                (folder / file).parent.mkdir(exist_ok=True)
                shutil.copy(path, folder / file)
        return folder

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(state.cache))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return state


@pytest.fixture
def resources(tmp_path, events):
    return Resources(tmp_path / "cache", events.append)


@pytest.fixture
def make_head(resources):
    return lambda backbone, **keys: by_type.create_head(
        "encoder", {"backbone": str(backbone)} | keys, "test", resources
    )


@pytest.fixture
def logits(make_record):
    return lambda head, **questions: predict_logits(
        head, [make_record("my stolen pin", **questions)]
    )


@pytest.mark.parametrize(
    "cached", [None, ["*.json", "*.safetensors"], ["config*", "token*", "*.safetensors"]]
)
def test_files_that_a_cached_copy_lacks_are_fetched_once(
    hub, make_head, logits, tiny_model, cached
):
    hub.main = SECOND
    if cached:
        huggingface_hub.snapshot_download("some/model", None, cached, ["*/*", "config_*"])
    expected = logits(make_head(tiny_model, pooling="cls", prefix="why "))
    for hub.online in (True, False):
        np.testing.assert_allclose(logits(make_head("some/model")), expected, atol=1e-4)


def test_offline_a_new_head_warns_and_keeps_ignoring_the_files_that_it_lacked(
    hub, make_head, logits, warning_codes, resources, tiny_model, tmp_path
):
    hub.main = SECOND
    backbones.find_backbone("some/model", None, ignore_event)
    hub.online = False
    storage.save_head(make_head("some/model"), tmp_path / "head")
    assert warning_codes() == ["encoder_files_unavailable"]
    with pytest.raises(ModelError, match="Can't download"):
        make_head("some/model", sentence_transformers=True)
    hub.online = True
    make_head("some/model")
    loaded = storage.load_head(tmp_path / "head", resources)
    np.testing.assert_allclose(logits(loaded), logits(make_head(tiny_model)), atol=1e-4)


def test_a_head_that_is_made_later_uses_the_revision_of_the_day_it_was_saved(
    hub, make_head, logits, resources, tiny_model, tmp_path
):
    other = {"type": "encoder", "backbone": "some/model", "companions": [{"backbone": "some/more"}]}
    storage.save_head(make_head(tiny_model, noul=other), tmp_path / "head")
    assert not list(hub.cache.rglob("*.safetensors"))
    hub.main = SECOND
    shutil.rmtree(hub.cache)
    questions = {"urgent": Noul(instructions="is urgent")}
    loaded = storage.load_head(tmp_path / "head", resources)
    np.testing.assert_allclose(
        logits(loaded, **questions), logits(make_head(tiny_model), **questions), atol=1e-4
    )


def test_a_head_that_cant_be_pinned_offline_is_saved_with_one_warning(
    hub, make_head, warning_codes, tiny_model, tmp_path
):
    hub.online = False
    head = make_head(tiny_model, noul={"type": "pair", "backbone": "some/model"})
    for name in ("first", "second"):
        storage.save_head(head, tmp_path / name)
    assert warning_codes() == ["unpinned_model"]


def test_the_bundled_models_are_pinned_without_the_network(hub, tmp_path):
    heads = [
        profiles.load(name, tmp_path).config.head for name in profiles.list_available(tmp_path)
    ]
    heads += [companion for head in heads for companion in head.get("companions", [])]
    names = {v for head in heads for k, v in dict(flatten_keys(head)).items() if "backbone" in k}
    hub.online = False
    for name in names - {"Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-1.7B-Base"}:
        assert backbones.pin_revision(name, None) == (name, backbones.TESTED_REVISIONS[name])


def test_a_tested_commit_is_fetched_unless_the_profile_names_a_revision(hub, monkeypatch):
    monkeypatch.setitem(backbones.TESTED_REVISIONS, "some/model", FIRST)
    hub.main = SECOND
    revisions = [
        backbones.find_backbone("some/model", revision, ignore_event).revision
        for revision in (None, "main", None)
    ]
    assert revisions == [FIRST, SECOND, FIRST]


@pytest.mark.parametrize("hidden", [False, True])
def test_a_folder_that_release_0_1_pinned_still_loads_as_it_did(
    make_head, logits, resources, cls_model, tiny_model, tmp_path, hidden
):
    if hidden:
        (cls_model / ".gitattributes").write_text("text")
    files = sorted(path for path in cls_model.iterdir() if path.is_file())
    lines = "".join(f"{hashlib.sha256(f.read_bytes()).hexdigest()}  {f.name}\n" for f in files)
    settings = {"backbone": str(cls_model), "revision": hashlib.sha256(lines.encode()).hexdigest()}
    settings |= {"pooling": "mean", "prefix": "", "max_tokens": 256}
    write(
        tmp_path / "head/head.json",
        {
            "format": 1,
            "type": "by-type",
            "settings": {"others": {"noul": {"type": "encoder", "backbone": str(cls_model)}}},
        },
    )
    storage.save_head(plain := make_head(tiny_model, precision="float32"), tmp_path / "head/inner")
    write(tmp_path / "head/inner/head.json", {"format": 1, "type": "encoder", "settings": settings})
    loaded = storage.load_head(tmp_path / "head", resources)
    for questions in ({}, {"urgent": Noul(instructions="is urgent")}):
        np.testing.assert_allclose(
            logits(loaded, **questions), logits(plain, **questions), atol=1e-4
        )


def test_a_new_hidden_file_doesnt_change_a_folder(cls_model):
    revision = backbones.find_backbone(str(cls_model), None, ignore_event).revision
    for folder in (cls_model, cls_model / "1_Pooling"):
        (folder / ".DS_Store").write_text("view")
    assert backbones.find_backbone(str(cls_model), revision, ignore_event).revision == revision


@pytest.mark.parametrize("removed", ["tokenizer.json", "tokenizer*"])
def test_missing_tokenizer_files_are_an_error_and_nothing_is_cached(
    make_head, logits, resources, cls_model, removed, tmp_path, monkeypatch
):
    for path in cls_model.glob(removed):
        path.unlink()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "graphs"))
    with pytest.raises(ModelError, match="has no vocabulary"):
        make_head(cls_model, engine="onnx")
    assert not list((tmp_path / "graphs").rglob("*.json"))
    with pytest.raises(ModelError, match="has no vocabulary"):
        logits(head := make_head(cls_model, engine="torch"))
    assert not list(head.embedder.get_cache(resources).get(["why my stolen pin", "my stolen pin"]))


@pytest.mark.parametrize(
    "family",
    [
        "roberta",
        "xlm-roberta",
        "mpnet",
        "t5",
        "gpt2",
        "qwen3",
        "llama",
        "modernbert",
        "deberta-v2",
        "gemma",
    ],
)
def test_no_family_gets_a_tokenizer_without_its_files(tmp_path, family):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "model")
    with pytest.raises(ModelError, match="tokenizer"):
        backbones.find_backbone(str(tmp_path / "model"), None, ignore_event).load_tokenizer()


def test_a_cached_copy_without_its_vocabulary_is_downloaded_again(hub):
    vocabulary = backbones.find_backbone("some/model", None, ignore_event).folder / "tokenizer.json"
    vocabulary.unlink()
    backbones.find_backbone("some/model", None, ignore_event)
    assert vocabulary.exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_no_kernel_is_taken_from_the_hub(cls_model, monkeypatch, key):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    config = json.loads((cls_model / "config.json").read_text())
    write(cls_model / "config.json", config | {key: "kernels-community/flash-attn2"})
    model = backbones.find_backbone(str(cls_model), None, ignore_event).load_model()
    assert not model.use_kernels
    assert model.config._attn_implementation == "sdpa"

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    write(cls_model / "config.json", {"model_type": "rwkv"})
    with pytest.raises(ModelError, match="run code from the Hub"):
        backbones.find_backbone(str(cls_model), None, ignore_event).load_model()


def test_a_models_own_code_is_never_run_or_offered(cls_model, monkeypatch, tmp_path):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    (cls_model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    write(cls_model / "config.json", {"model_type": "own", "auto_map": classes})
    with pytest.raises(ModelError, match="custom code"):
        backbones.find_backbone(str(cls_model), None, ignore_event).load_model()
    backbones.find_backbone(str(cls_model), None, ignore_event).load_tokenizer()
    assert not (tmp_path / "ran").exists()


def test_a_stored_start_whose_model_changed_is_made_anew_with_a_warning(
    workspace, tickets, cls_model, write_profile, warning_codes
):
    profile = write_profile("cls", '[head]\ntype = "encoder"\nbackbone = {path}\n', path=cls_model)
    workspace.simulate(tickets, n=10, profile=profile)
    workspace.evaluate("start", sample=10)
    write(cls_model / "1_Pooling/config.json", {"pooling_mode": "mean"})
    workspace.evaluate("start", sample=10)
    assert warning_codes().count("start_head_rebuilt") == 1
