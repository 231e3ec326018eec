"""Runs a frozen BERT on a CPU faster than transformers does, with the same results.

This module avoids importing transformers, which takes longer than embedding a thousand texts. The
dense layers skip padding, and run on oneDNN, which on AMD processors is twice as fast as torch's
default.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention

from decisiontool.learning.backbones import Backbone
from decisiontool.learning.inference import get_device

_Step = Callable[[Tensor], Tensor]
_REQUIRED_CONFIG = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
}


class _BertLayer(NamedTuple):
    query_key_value: _Step
    attended: _Step
    first_norm: _Step
    up: _Step
    down: _Step
    second_norm: _Step


class PackedBert:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        def load_pair(name: str) -> tuple[Tensor, Tensor]:
            return weights[f"{name}.weight"].float(), weights[f"{name}.bias"].float()

        def norm(name: str) -> _Step:
            scale, shift = load_pair(f"{name}.LayerNorm")
            eps = config.get("layer_norm_eps", 1e-12)
            return lambda x: layer_norm(x, scale.shape, scale, shift, eps)

        def layer(name: str) -> _BertLayer:
            qkv = (load_pair(f"{name}.attention.self.{part}") for part in ("query", "key", "value"))
            matrices, biases = zip(*qkv, strict=True)
            return _BertLayer(
                _dense(torch.cat(matrices), torch.cat(biases)),
                _dense(*load_pair(f"{name}.attention.output.dense")),
                norm(f"{name}.attention.output"),
                _dense(*load_pair(f"{name}.intermediate.dense"), activated=True),
                _dense(*load_pair(f"{name}.output.dense")),
                norm(f"{name}.output"),
            )

        self._words, positions, types = (
            weights[f"embeddings.{name}_embeddings.weight"].float()
            for name in ("word", "position", "token_type")
        )
        self._positions, self._norm = positions + types[0], norm("embeddings")
        self._layers = [layer(f"encoder.layer.{i}") for i in range(config["num_hidden_layers"])]
        self._heads: int = config["num_attention_heads"]

    def pool(self, chunks: Sequence[Sequence[int]], first_token: bool) -> Tensor:
        """Return [chunks, size]: each chunk's mean (or first) token state, times its length."""
        lengths = np.array([len(chunk) for chunk in chunks])
        real = np.arange(lengths.max()) < lengths[:, None]
        owner, position = real.nonzero()
        total, spare = len(owner), (0, _round_up(len(owner)) - len(owner))
        ids, positions, packed = (
            torch.from_numpy(np.pad(array, spare))
            for array in (np.fromiter(chain(*chunks), np.int64), position, np.flatnonzero(real))
        )
        padded = torch.from_numpy(real.cumsum() - 1)
        mask = None if real.all() else torch.from_numpy(real)[:, None, None]
        x = self._norm(self._words[ids] + self._positions[positions])
        for layer in self._layers:
            spread = layer.query_key_value(x).index_select(0, padded)
            query, key, value = spread.view(*real.shape, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
            context = scaled_dot_product_attention(query, key, value, mask)
            context = context.transpose(1, 2).reshape(real.size, -1).index_select(0, packed)
            x = layer.first_norm(layer.attended(context).add_(x))
            x = layer.second_norm(layer.down(layer.up(x)).add_(x))
        if first_token:
            return x[lengths.cumsum() - lengths] * torch.from_numpy(lengths)[:, None]
        sums = x.new_zeros(len(chunks), x.shape[1])
        return sums.index_add_(0, torch.from_numpy(owner), x[:total])


def _round_up(tokens: int) -> int:
    """Round a token count up, because oneDNN compiles and keeps a kernel for every shape."""
    step = 4 if tokens <= 32 else 16 if tokens <= 256 else 64
    return -(-tokens // step) * step


def _dense(weight: Tensor, bias: Tensor, *, activated: bool = False) -> _Step:
    # torch's compiler calls these two operators. They aren't public, so test them before use.
    with suppress(AttributeError, RuntimeError, TypeError):
        run = torch.ops.mkldnn._linear_pointwise.default
        reordered = torch.ops.mkldnn._reorder_linear_weight(weight)
        post_op: tuple[Any, ...] = ("gelu", [], "none") if activated else ("none", [], "")
        run(weight[:4], reordered, bias, *post_op)
        return lambda x: run(x, reordered, bias, *post_op)
    return lambda x: gelu(linear(x, weight, bias)) if activated else linear(x, weight, bias)


@lru_cache(maxsize=4)
def load(backbone: Backbone) -> PackedBert | None:
    """Load a standard BERT for the CPU. Return None for anything else, which transformers runs."""
    config, path = backbone.config, backbone.folder / "model.safetensors"
    plain = all(config.get(key, value) == value for key, value in _REQUIRED_CONFIG.items())
    is_bert = config.get("model_type") == "bert"
    if is_bert and plain and get_device().type == "cpu" and path.exists():
        with backbone.report_load_errors(), suppress(KeyError):
            weights = {name.removeprefix("bert."): value for name, value in load_file(path).items()}
            return PackedBert(config, weights)
    return None
