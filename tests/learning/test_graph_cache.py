"""The choice of an engine and a precision, and the cache of converted models."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants

from decisiontool import InputError, ModelError, Note
from decisiontool.learning import scorers
from decisiontool.learning.encoders import conversion, graph_cache
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import by_type, storage
from decisiontool_runtime.engine.caching import FeatureLru

HEAVY = {"torch", "transformers", "accelerate", "peft", "onnx"}


@pytest.fixture
def resources(tmp_path, events):
    return Resources(tmp_path / "cache", events.append, recent=FeatureLru(0))


@pytest.fixture
def graphs(tmp_path, monkeypatch):
    """An empty cache of graphs."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets" / "decisiontool"


@pytest.fixture
def make_head(tiny_model, tiny_nli_model, resources):
    def make(kind="encoder", **settings):
        values = {"backbone": str(tiny_model)}
        if kind == "pair":
            values = {"backbone": str(tiny_nli_model), "frozen": True}
        return by_type.create_head(kind, values | settings, "test", resources)

    return make


@pytest.fixture
def records(make_record):
    return [make_record("my pin"), make_record("stolen wallet abroad " * 15)]


@pytest.fixture
def count_conversions(events):
    return lambda: sum(isinstance(x, Note) and x.text.startswith("Converting") for x in events)


def get_engine(head):
    return head.settings.engine, head.settings.precision


def raise_error(error):
    def fail(*args, **keywords):
        raise error

    return fail


@pytest.mark.parametrize("kind", ["encoder", "pair"])
def test_a_head_records_its_engine_and_precision_and_keeps_them(
    make_head, resources, records, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(graph_cache, "has_gpu", lambda: False)
    answers = {}
    for precision, max_error in (("int8", 1), ("float32", 0)):
        monkeypatch.setattr(graph_cache, "MAX_INT8_ERROR", max_error)
        storage.save_head(head := make_head(kind), tmp_path / precision)
        saved = json.loads((tmp_path / precision / "head.json").read_text())["settings"]
        assert (saved["engine"], saved["precision"]) == ("onnx", precision)
        answers[precision] = predict_logits(head, records)
    assert abs(answers["int8"] - answers["float32"]).max() > 1e-4

    monkeypatch.setattr(graph_cache, "has_gpu", lambda: True)
    for precision, max_error in (("int8", 0), ("float32", 1)):
        monkeypatch.setattr(graph_cache, "MAX_INT8_ERROR", max_error)
        assert get_engine(storage.load_head(tmp_path / precision, resources)) == ("onnx", precision)
        logits = scorers.load_scorer(tmp_path / precision, resources).score(records).logits
        np.testing.assert_allclose(logits, answers[precision], atol=1e-5)


def test_with_a_gpu_a_new_head_runs_on_torch_unless_it_asks_for_onnx(
    make_head, graphs, records, monkeypatch
):
    monkeypatch.setattr(graph_cache, "has_gpu", lambda: True)
    assert get_engine(head := make_head()) == ("torch", "float32")
    assert get_engine(make_head("pair")) == ("torch", "auto")
    assert not graphs.exists()
    assert get_engine(make_head(precision="int8")) == ("onnx", "int8")
    converted = make_head(engine="onnx", precision="float32")
    assert predict_logits(head, records) == pytest.approx(
        predict_logits(converted, records), abs=1e-4
    )


@pytest.mark.parametrize(
    ("devices", "version", "expected"),
    [("0", "2.9.0", True), ("", "2.9.0", False), ("0", "2.9.0+cpu", False)],
)
def test_torch_is_asked_about_a_gpu_only_if_it_could_use_one(
    monkeypatch, devices, version, expected
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    monkeypatch.setattr(graph_cache.shutil, "which", lambda name: name)
    monkeypatch.setattr(graph_cache.metadata, "version", lambda name: version)
    monkeypatch.setattr("decisiontool.learning.inference.get_device", lambda: torch.device("cuda"))
    assert graph_cache.has_gpu.__wrapped__() == expected


@pytest.mark.parametrize("settings", [{"engine": "torch"}, {"lora": {}}])
def test_int8_is_refused_for_a_model_that_runs_on_torch(make_head, settings):
    with pytest.raises(InputError, match="int8 needs a frozen model"):
        make_head(precision="int8", **settings)


def test_a_model_whose_int8_vectors_stray_runs_in_float32(make_head, tiny_model, tmp_path):
    """One huge activation takes up the whole int8 range, so the others are rounded away."""
    from transformers import AutoModel

    folder = shutil.copytree(tiny_model, tmp_path / "outlier")
    model = AutoModel.from_pretrained(folder)
    layer = model.encoder.layer[0]
    layer.intermediate.dense.bias.data[0] = 1e4
    layer.output.dense.weight.data *= 500
    layer.output.dense.weight.data[:, 0] = 0
    model.save_pretrained(folder)
    assert get_engine(make_head(backbone=str(folder), engine="onnx")) == ("onnx", "float32")
    assert get_engine(make_head(engine="onnx")) == ("onnx", "int8")


@pytest.mark.parametrize(
    ("module", "name", "engine"),
    [(torch.onnx, "export", "torch"), (conversion, "_quantize", "onnx")],
)
def test_a_model_that_cant_be_converted_runs_in_float32_and_an_int8_head_says_why(
    make_head, resources, records, tmp_path, monkeypatch, events, module, name, engine
):
    storage.save_head(make_head(precision="int8"), tmp_path / "head")
    expected = predict_logits(make_head(engine="torch"), records)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(module, name, raise_error(RuntimeError("no such operator")))
    events.clear()
    head = make_head(engine="onnx")
    assert get_engine(head) == (engine, "float32")
    assert predict_logits(head, records) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ModelError, match="in int8, but the model can't be converted: no such op"):
        scorers.load_scorer(tmp_path / "head", resources)
    assert sum("Converting" in getattr(event, "text", "") for event in events) == 1


def test_a_graph_that_is_right_only_at_the_traced_length_is_not_used(
    make_head, graphs, monkeypatch
):
    from decisiontool.learning.encoders import torch_embedding

    def pool_by_length(mode, hidden, *args):
        return hidden[:, 0] if hidden.shape[1] > 5 else hidden[:, 1]

    monkeypatch.setattr(torch_embedding, "pool", pool_by_length)
    assert get_engine(make_head(engine="onnx")) == ("torch", "float32")


def test_a_classifier_that_the_files_lack_stays_with_its_head(make_head, tiny_nli_model, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(tiny_nli_model, tmp_path / "model")
    weights = load_file(tiny_nli_model / "model.safetensors")
    save_file(
        {k: v for k, v in weights.items() if "classifier" not in k}, folder / "model.safetensors"
    )
    assert make_head("pair", backbone=str(folder), engine="onnx").settings.engine == "torch"


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError("No space left"), "No space left. Free"),
        (ImportError("no onnx"), "no onnx. Install"),
    ],
)
def test_a_fault_of_the_machine_is_reported_and_not_cached(
    make_head, graphs, monkeypatch, error, words
):
    monkeypatch.setattr(torch.onnx, "export", raise_error(error))
    with pytest.raises(ModelError, match=words):
        make_head(engine="onnx")
    assert not any(path.is_dir() for path in graphs.iterdir())


@pytest.mark.parametrize("is_workspace_writable", [True, False])
def test_a_read_only_cache_is_not_needed(
    make_head, graphs, resources, records, count_conversions, is_workspace_writable
):
    # A file in a folder's place stops every user, including root.
    graphs.parent.touch()
    if not is_workspace_writable:
        resources.cache.touch()
    first, second = (make_head(precision="int8") for _ in range(2))
    assert first.embedder.graph.folder.is_relative_to(resources.cache) == is_workspace_writable
    assert np.isfinite(predict_logits(second, records)).all()
    assert count_conversions() == 1


def test_a_damaged_graph_is_converted_again_or_reported(
    make_head, graphs, records, count_conversions
):
    head = make_head(precision="int8")
    expected, folder = predict_logits(head, records), head.embedder.graph.folder
    for name in ("int8.onnx.data", "graph.json"):
        graph_cache._open_graph.cache_clear()
        (folder / "short").write_bytes((folder / name).read_bytes()[:50])
        (folder / "short").replace(folder / name)
        np.testing.assert_array_equal(
            predict_logits(make_head(precision="int8"), records), expected
        )
    assert count_conversions() == 3

    graph_cache._open_graph.cache_clear()
    (folder / "int8.onnx").write_bytes(b"x" * (folder / "int8.onnx").stat().st_size)
    with pytest.raises(ModelError, match=r"is damaged: .*Delete that folder"):
        predict_logits(make_head(precision="int8"), records)


def test_a_conversion_leaves_the_random_state_alone(make_head, graphs):
    before = torch.random.get_rng_state()
    make_head(engine="onnx")
    assert torch.random.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("code", "words"),
    [(-9, "killed, perhaps for lack"), (1, "to ONNX stopped: last"), (3, "^last$")],
)
def test_the_failure_of_a_converting_process_is_explained(monkeypatch, tmp_path, code, words):
    result = subprocess.CompletedProcess([], code, b"", b"a warning\nlast\n")
    monkeypatch.setattr(subprocess, "run", lambda *args, **keywords: result)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=words):
        patch.delitem(sys.modules, "torch")
        graph_cache._convert(graph_cache.GraphSource("model", (), dict), tmp_path)


_PROGRAM = """
import json, os, shlex, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
from typer.testing import CliRunner
from decisiontool.cli.main import app

class Watcher:
    def find_spec(self, name, *args):
        if name == "onnxruntime":
            # Raising here keeps the library from ever loading with its telemetry on.
            assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1"
            report["telemetry_off"] = True

report = {"errors": ""}
sys.meta_path.insert(0, Watcher())
for command in sys.argv[1:]:
    result = CliRunner().invoke(app, shlex.split(command))
    assert result.exit_code == 0, (command, result.stderr, result.exception)
    report["errors"] += result.stderr
    report.setdefault("first", result.stdout)
print(json.dumps(report | {"modules": list(sys.modules)}))
"""


def test_the_default_path_never_imports_torch_and_two_processes_convert_once(
    graphs, tickets, labelled_texts, by_type_profile, write_jsonl
):
    topics = ["billing", "cards", "fraud", "travel"]
    rows = [
        {"state": text, "action": topics[i % 4], "outcome": topics[i % 4] == label}
        | {"options": topics, "propensity": 0.25}
        for i, (text, label) in enumerate(labelled_texts)
    ]
    write_jsonl("log.jsonl", rows)
    decide = f"decide pin --options cards,fraud --profile {by_type_profile} --no-log --json"
    commands = [
        f"learn log.jsonl --profile {by_type_profile}",
        f"train --profile {by_type_profile} --name second",
        f"eval second --data {tickets}",
        "policy fit second --max-risk 0.3",
        "decide 'stolen wallet' --head second",
    ]
    environment = {"HF_ASSETS_CACHE": str(graphs.parent), "CUDA_VISIBLE_DEVICES": ""}
    environment = os.environ | environment
    Path("other").mkdir()
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, decide, *rest],
            stdout=subprocess.PIPE,
            cwd=folder,
            env=environment,
        )
        for folder, rest in ((".", commands), ("other", []))
    ]
    outputs = [process.communicate(timeout=280)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    reports = list(map(json.loads, outputs))
    for report in reports:
        assert HEAVY.isdisjoint(report["modules"])
        assert report["telemetry_off"]
    first, second = (json.loads(report["first"])["answers"] for report in reports)
    assert first == second
    assert sum(report["errors"].count("Converting") for report in reports) == 1
    assert sum(path.is_dir() for path in graphs.iterdir()) == 1
