"""The ONNX encoders, checked against transformers."""

import shutil
from functools import cache

import numpy as np
import onnx
import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from decisiontool import ModelError
from decisiontool.learning.encoders.embedder import create_head_embedders
from decisiontool.learning.encoders.pair_model import create_pair_encoder
from decisiontool.learning.encoders.settings import EncoderSettings, PairSettings
from decisiontool.learning.resources import Resources
from decisiontool_runtime.engine.caching import FeatureLru
from tests.fixtures.data import FILLERS, TOPICS

TEXTS = ["", "pin", "My CARD's\tstolen\x00!", "Café 卡片丢了 🙂", "[SEP] [MASK]", "hotel visa " * 9]
LONG = " ".join([*TOPICS.values(), FILLERS] * 3)
PAIRS = [
    ("my pin", "stolen wallet"),
    ("", "is urgent"),
    ("my pin", ""),
    ("", ""),
    (LONG * 20, "is urgent"),
    ("pin", LONG * 20),
    ("x" * 5000, "pin"),
    ("hotel visa " * 10, "scam " * 25),
    *(("pin " * n, "urgent") for n in range(25, 31)),
]
WINDOW = 32


@pytest.fixture(scope="module")
def save_model(tmp_path_factory, tiny_model):
    """Saves a random two-layer inference model of a family. It also serves as a plain encoder."""

    @cache
    def save(family, **config):
        folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp(family) / "model")
        if family == "roberta":
            trained = ByteLevelBPETokenizer()
            trained.train_from_iterator([LONG], 400, 1, False, ["<s>", "<pad>", "</s>"])
            trained.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
            transformers.PreTrainedTokenizerFast(
                tokenizer_object=trained._tokenizer, pad_token="<pad>", model_max_length=WINDOW
            ).save_pretrained(folder)
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 32}
        sizes |= {"vocab_size": 400, "max_position_embeddings": WINDOW + 2}
        labels = {0: "contradiction", 1: "neutral", 2: "entailment"}
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_config(
            AutoConfig.for_model(family, id2label=labels, **sizes | config)
        )
        for weights in model.parameters():  # Biases start at 0 and norms at 1, which hides faults.
            weights.data += 0.2 * torch.randn_like(weights)
        model.save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture
def resources(tmp_path):
    """Keeps no features, so that every call runs the graph."""
    return Resources(tmp_path, recent=FeatureLru(0))


def build_encoder(resources, backbone, **settings):
    pinned, (embedder,) = create_head_embedders(
        EncoderSettings(backbone=backbone, engine="onnx", **settings), resources
    )
    assert (pinned.engine, pinned.precision) == ("onnx", settings["precision"])
    return embedder.build_encoder(resources)


def build_pair_encoder(resources, backbone, precision):
    settings = PairSettings(backbone=backbone, frozen=True, engine="onnx", precision=precision)
    return create_pair_encoder(settings, resources)[2]


def embed_with_transformers(folder, texts, pooling, window):
    """Each chunk is pooled alone, and is weighted by its number of tokens."""
    tokenizer, model = (auto.from_pretrained(folder) for auto in (AutoTokenizer, AutoModel))
    vectors = []
    for text in texts:
        first, *body, last = tokenizer(text, verbose=False).input_ids
        total = 0
        for start in range(0, len(body) or 1, window - 2):
            ids = torch.tensor([[first, *body[start : start + window - 2], last]])
            hidden = model(input_ids=ids).last_hidden_state[0].detach().numpy()
            total += len(hidden) * (hidden[0] if pooling == "cls" else hidden.mean(axis=0))
        vectors.append(total / np.linalg.norm(total))
    return np.array(vectors)


@pytest.mark.parametrize(
    ("family", "pooling", "config"),
    [
        ("bert", "mean", {}),
        ("bert", "cls", {"hidden_act": "relu"}),
        ("roberta", "mean", {}),
        ("mpnet", "mean", {}),
        ("distilbert", "cls", {}),
    ],
)
def test_float32_vectors_are_those_of_transformers(save_model, resources, family, pooling, config):
    folder, texts = save_model(family, **config), [*TEXTS, LONG]
    encoder = build_encoder(resources, folder, pooling=pooling, precision="float32")
    assert len(encoder.chunker.tokenize([LONG])[0]) > 3
    expected = embed_with_transformers(folder, texts, pooling, WINDOW)
    np.testing.assert_allclose(encoder.embed(texts), expected, atol=1e-5, rtol=0)


@pytest.mark.real_model
def test_the_default_encoder_matches_transformers_and_runs_in_int8(resources):
    settings = EncoderSettings(backbone="sentence-transformers/all-MiniLM-L6-v2", engine="onnx")
    try:
        pinned, (embedder,) = create_head_embedders(settings, resources)
    except ModelError:
        pytest.skip("all-MiniLM-L6-v2 can't be downloaded")
    texts = [*TEXTS, LONG * 3]
    expected = embed_with_transformers(embedder.backbone.folder, texts, "mean", 256)
    exact = build_encoder(resources, settings.backbone, precision="float32").embed(texts)
    np.testing.assert_allclose(exact, expected, atol=1e-5, rtol=0)
    assert pinned.precision == "int8"
    assert (embedder.build_encoder(resources).embed(texts) * expected).sum(axis=1).min() > 0.95


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_float32_pairs_are_those_of_transformers(save_model, resources, family):
    folder = save_model(family)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    encoder = build_pair_encoder(resources, folder, "float32")
    counts = encoder.tokenizer.count_tokens(PAIRS)
    assert {WINDOW, WINDOW + 1} < set(counts)
    for (evidence, claim), row, count in zip(PAIRS, encoder.read(PAIRS), counts, strict=True):
        whole = tokenizer([evidence], [claim], verbose=False).input_ids[0]
        assert count == min(len(whole), WINDOW + 1)
        inputs = tokenizer([evidence], [claim], truncation=True, return_tensors="pt")
        with torch.no_grad():
            output = model(**inputs, output_hidden_states=True)
        expected = [*output.logits[0, [2, 0, 1]], *output.hidden_states[1][0].mean(dim=0)]
        np.testing.assert_allclose(row, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("reads_pairs", [False, True])
def test_int8_outputs_are_the_same_alone_in_a_batch_and_on_any_threads(
    save_model, resources, set_threads, reads_pairs
):
    def build(precision):
        if reads_pairs:
            return build_pair_encoder(resources, save_model("bert"), precision).read
        return build_encoder(resources, save_model("bert"), precision=precision).embed

    run, inputs = build("int8"), PAIRS if reads_pairs else [*TEXTS, LONG]
    alone = np.concatenate([run([x]) for x in inputs])
    assert 1e-4 < abs(alone - build("float32")(inputs)).max() < 0.3
    for threads in (1, 2, 5):
        set_threads(threads)
        np.testing.assert_array_equal(run(inputs), alone)
        np.testing.assert_array_equal(run(inputs[::-1])[::-1], alone)


def test_int8_weights_are_too_small_to_saturate_a_processor_without_vnni(save_model, resources):
    """Such a processor adds two products of a uint8 and a weight in 16 signed bits."""
    folder = build_encoder(resources, save_model("bert"), precision="int8").engine.graph.folder
    graph = onnx.load(folder / "int8.onnx").graph
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    weights = [stored[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger"]
    assert [x.dtype for x in weights] == [np.int8] * 12  # Each of the two layers has six matrices.
    largest = max(abs(x.astype(int)).max() for x in weights)
    assert largest >= 63
    assert 2 * 255 * largest < 2**15
