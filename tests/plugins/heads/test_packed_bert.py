"""The fast BERT forward pass, checked against transformers."""

import shutil

import pytest
import torch
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel

from decisiontool import ModelError
from decisiontool.events import ignore_event
from decisiontool.learning import backbones
from decisiontool.learning.resources import Resources
from decisiontool_plugins.heads.embeddings import chunking, packed_bert
from decisiontool_plugins.heads.embeddings.embedder import Embedder

TEXTS = ["", "pin", "My CARD's\tstolen\x00!", "Café 卡片丢了 🙂", "[SEP] [MASK]", "hotel visa " * 9]


@pytest.fixture(params=["tiny", pytest.param("real", marks=pytest.mark.real_model)])
def backbone(request, tiny_model, tmp_path):
    if request.param == "real":
        try:
            return backbones.find_backbone(
                "sentence-transformers/all-MiniLM-L6-v2", None, ignore_event
            )
        except ModelError:
            pytest.skip("all-MiniLM-L6-v2 can't be downloaded")
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    torch.manual_seed(0)
    model = BertModel(BertConfig.from_pretrained(folder, num_hidden_layers=2))
    for parameter in model.parameters():  # Biases start at 0 and norms at 1, which hides mistakes.
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return backbones.find_backbone(str(folder), None, ignore_event)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.parametrize("one_dnn", [True, False])
def test_embeddings_are_those_of_transformers(backbone, pooling, one_dnn, tmp_path, monkeypatch):
    packed_bert.load.cache_clear()
    if not one_dnn:
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None)
    monkeypatch.setattr(packed_bert, "get_device", lambda: torch.device("cpu"))
    assert packed_bert.load(backbone) is not None
    assert chunking._load_plain_bert(backbone) is not None
    ours = Embedder(backbone, pooling, 32, "", True).embed_frozen(
        TEXTS, Resources(tmp_path, ignore_event)
    )
    packed_bert.load.cache_clear()

    tokenizer, model = (x.from_pretrained(backbone.folder) for x in (AutoTokenizer, AutoModel))
    for text, vector in zip(TEXTS, ours, strict=True):
        hidden = model.eval()(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        theirs = hidden[0] if pooling == "cls" else hidden.mean(dim=0)
        torch.testing.assert_close(vector, theirs / theirs.norm(), atol=1e-5, rtol=0)


def test_another_kind_of_bert_is_left_to_transformers(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    BertConfig.from_pretrained(folder, hidden_act="relu").save_pretrained(folder)
    assert packed_bert.load(backbones.find_backbone(str(folder), None, ignore_event)) is None
