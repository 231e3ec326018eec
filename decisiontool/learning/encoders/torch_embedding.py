"""Embeds texts with torch: on a GPU, in training, and to trace a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from decisiontool.learning.backbones import Backbone
from decisiontool.learning.encoders.batching import masked_mean, pad_right, padding_mask
from decisiontool.learning.encoders.conversion import TraceableModel
from decisiontool.learning.encoders.sentence_modules import Dense, Layer, Normalize
from decisiontool.learning.inference import batch_by_length, get_device, measure_device, use_torch
from decisiontool_runtime.arrays import Ints, Matrix, to_unit_length
from decisiontool_runtime.engine.chunking import Chunks
from decisiontool_runtime.engine.text_encoder import DeviceUsage

if TYPE_CHECKING:
    from decisiontool.learning.encoders.embedder import Embedder

# Measured on two cores: smaller batches stay in the processor's cache, and pad less.
TOKENS_PER_BATCH = 768


@dataclass(frozen=True)
class TorchTextEngine:
    embedder: "Embedder"

    def encode(self, texts: Sequence[Chunks]) -> Matrix:
        vectors = np.empty((len(texts), self.embedder.size), np.float32)
        for batch in batch_by_length(count_tokens(texts), TOKENS_PER_BATCH):
            with use_torch(), torch.no_grad():
                model = load_frozen_model(self.embedder.backbone)
                vectors[batch] = encode(self.embedder, model, [texts[i] for i in batch]).cpu()
        return vectors

    def measure_device(self) -> DeviceUsage:
        return measure_device()


def encode(embedder: "Embedder", model: Any, texts: Sequence[Chunks]) -> Tensor:
    """Return [texts, size] unit vectors. A text's chunks are weighted by their token counts."""
    chunks = [chunk for text in texts for chunk in text]
    owners = torch.tensor([i for i, text in enumerate(texts) for _ in text])
    sums = torch.zeros(len(texts), embedder.size, device=model.device)
    for batch in batch_by_length(np.array(list(map(len, chunks))), TOKENS_PER_BATCH):
        pooled, _ = encode_chunks(embedder, model, [chunks[i] for i in batch])
        sums = sums.index_add(0, owners[batch].to(sums.device), pooled)
    return normalize(sums, dim=1)


def encode_chunks(
    embedder: "Embedder", model: Any, chunks: Chunks, **options: bool
) -> tuple[Tensor, Any]:
    """Return each chunk's embedding times its length, and the transformers model's output."""
    ids = pad_right(chunks, embedder.tokenizer.pad_token_id or 0, model.device)
    mask = padding_mask([len(chunk) for chunk in chunks], model.device)
    output = model(input_ids=ids, attention_mask=mask.long(), **options)
    return _summarise(embedder, output.last_hidden_state, mask.sum(dim=1)), output


def make_traceable(embedder: "Embedder", model: Any) -> TraceableModel:
    def run(inputs: dict[str, Tensor]) -> Tensor:
        lengths = torch.ones_like(inputs["input_ids"]).sum(dim=1)
        return _summarise(embedder, model(**inputs).last_hidden_state, lengths)

    return TraceableModel(model, embedder.tokenizer, run, lambda x: [to_unit_length(x)])


def _summarise(embedder: "Embedder", hidden: Tensor, lengths: Tensor) -> Tensor:
    skipped = _count_unpooled_tokens(embedder)
    parts = [pool(mode, hidden.float(), lengths, skipped) for mode in embedder.pooling.split("+")]
    pooled = torch.cat(parts, dim=1)
    for layer in embedder.modules.layers:
        pooled = _apply_layer(layer, pooled)
    return pooled.float() * lengths[:, None]


def _count_unpooled_tokens(embedder: "Embedder") -> int:
    if not embedder.unpooled_prefix:
        return 0
    ids = embedder.chunker.tokenizer.encode(embedder.unpooled_prefix).ids
    return len(ids) - (ids[-1] in embedder.tokenizer.all_special_ids)


def pool(mode: str, hidden: Tensor, lengths: Tensor, skipped: int) -> Tensor:
    """Pool [chunks, tokens, size], padded on the right, without the first `skipped` tokens."""
    positions = torch.arange(hidden.shape[1], device=hidden.device)
    rows, last = torch.arange(hidden.shape[0], device=hidden.device), lengths - 1
    first = last.clamp(max=skipped)
    if mode in ("cls", "lasttoken"):
        return hidden[rows, first if mode == "cls" else last]
    mask = (positions >= first[:, None]) & (positions <= last[:, None])
    if mode == "max":
        return hidden.masked_fill(~mask[:, :, None], -torch.inf).amax(dim=1)
    if mode == "mean_sqrt_len_tokens":
        return (hidden * mask[:, :, None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).sqrt()
    return masked_mean(hidden, mask * (positions + 1) if mode == "weightedmean" else mask)


def _apply_layer(layer: Layer, x: Tensor) -> Tensor:
    if not isinstance(layer, Dense):
        return normalize(x, dim=-1) if isinstance(layer, Normalize) else x[:, : layer.size]
    weights = _load_dense_weights(layer.path, layer.path.stat().st_mtime_ns, x.device)
    bias = weights["linear.bias"] if layer.has_bias else None
    out: Tensor = getattr(nn, layer.activation)()(linear(x, weights["linear.weight"], bias))
    if not layer.has_residual:
        return out
    return out + (x if layer.inputs == layer.outputs else linear(x, weights["residual.weight"]))


@lru_cache(maxsize=8)
def _load_dense_weights(path: Path, modified: int, device: torch.device) -> dict[str, Tensor]:
    return {name: value.float().to(device) for name, value in load_file(path).items()}


def count_tokens(texts: Sequence[Chunks]) -> Ints:
    return np.array([sum(map(len, chunks)) for chunks in texts], dtype=np.int64)


@lru_cache(maxsize=4)
def load_frozen_model(backbone: Backbone) -> Any:
    return backbone.load_model().eval().to(get_device())
