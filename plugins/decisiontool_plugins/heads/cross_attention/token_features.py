"""Computes and caches the frozen per-token features that the `candidate` head attends to."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from decisiontool.events import Progress
from decisiontool.learning.encoders import precision
from decisiontool.learning.encoders.embedder import Embedder
from decisiontool.learning.encoders.torch_embedding import (
    TOKENS_PER_BATCH,
    encode_chunks,
    load_frozen_model,
)
from decisiontool.learning.inference import batch_by_length
from decisiontool.learning.resources import Resources
from decisiontool_runtime.engine.caching import load_or_compute

_TEXTS_PER_PART = 2048


class TokenFeatures(NamedTuple):
    summary: Tensor
    """[D]: one vector for the whole text or file."""
    tokens: Tensor
    """[T, D]: one vector per token, in float16 to halve the size of the cache and of memory."""

    @classmethod
    def from_tensors(cls, summary: Tensor, tokens: Tensor) -> "TokenFeatures":
        return cls(summary.float().cpu().clone(), tokens.clamp(-6e4, 6e4).half().cpu().clone())

    @classmethod
    def from_bytes(cls, stored: bytes, size: int) -> "TokenFeatures":
        buffer = bytearray(stored)
        tokens = torch.frombuffer(buffer, dtype=torch.float16, offset=4 * size).view(-1, size)
        return cls(torch.frombuffer(buffer, dtype=torch.float32, count=size), tokens)

    def to_bytes(self) -> bytes:
        return self.summary.numpy().tobytes() + self.tokens.numpy().tobytes()


StateFeatures: TypeAlias = list[tuple[str, TokenFeatures]]
"""The medium and the features of each part of a state: its text, if any, and then its files."""


@dataclass(frozen=True)
class TextFeatureEncoder:
    embedder: Embedder
    depth: int
    """The layer whose tokens are kept. The summary always comes from the last layer."""
    max_tokens: int
    dtype: torch.dtype

    def encode(self, texts: Sequence[str], resources: Resources) -> dict[str, TokenFeatures]:
        """Return the features of each of these distinct texts."""

        def compute(missing: list[int]) -> Iterator[tuple[int, bytes]]:
            for start in range(0, len(missing), _TEXTS_PER_PART):
                part = missing[start : start + _TEXTS_PER_PART]
                yield from zip(part, self._run_model([texts[i] for i in part]), strict=True)
                resources.on_event(Progress("Reading states", start + len(part), len(missing)))

        key = (*self.embedder.cache_key, self.depth, self.max_tokens, self.dtype)
        stored = load_or_compute(resources.features(repr(key)), texts, compute)
        return {texts[i]: TokenFeatures.from_bytes(data, self.embedder.size) for i, data in stored}

    @torch.no_grad()
    def _run_model(self, texts: Sequence[str]) -> Iterator[bytes]:
        """Yield each text's features. Chunks that start after `max_tokens` are not read."""
        model = load_frozen_model(self.embedder.backbone)
        tokenized = self.embedder.chunker.iter_chunks(texts)
        by_text = [text[: math.ceil(self.max_tokens / len(text[0]))] for text in tokenized]
        chunks = [chunk for text in by_text for chunk in text]
        by_chunk: dict[int, TokenFeatures] = {}
        for batch in batch_by_length(np.array(list(map(len, chunks))), TOKENS_PER_BATCH):
            part = [chunks[i] for i in batch]
            with precision.autocast(self.dtype, model.device):
                pooled, output = encode_chunks(
                    self.embedder, model, part, output_hidden_states=True
                )
            hidden = output.hidden_states[self.depth]
            for i, total, tokens in zip(batch.tolist(), pooled, hidden, strict=True):
                by_chunk[i] = TokenFeatures.from_tensors(total, tokens[: len(chunks[i])])
        indices = iter(range(len(chunks)))
        for text in by_text:
            totals, tokens = zip(*(by_chunk.pop(next(indices)) for _ in text), strict=True)
            summary = normalize(torch.stack(totals).sum(dim=0), dim=0)
            yield TokenFeatures(summary, torch.cat(tokens)).to_bytes()
