"""A state as the `candidate` head reads it: frozen features, token by token, cached on disk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from decisiontool.events import Progress
from decisiontool.learning.head import Resources
from decisiontool.learning.inference import batch_by_length
from decisiontool_plugins.heads import precision
from decisiontool_plugins.heads.embeddings.embedder import (
    TOKENS_PER_BATCH,
    Embedder,
    load_frozen_model,
)
from decisiontool_store.feature_cache import FeatureCache

_BYTES_PER_COMMIT = 16 << 20
_TEXTS_AT_ONCE = 2048


class TokenFeatures(NamedTuple):
    summary: Tensor
    """[D], for the whole text or file."""
    tokens: Tensor
    """[T, D], in float16, which halves the cache and the memory."""

    @classmethod
    def from_tensors(cls, summary: Tensor, tokens: Tensor) -> "TokenFeatures":
        return cls(summary.float().cpu().clone(), tokens.clamp(-6e4, 6e4).half().cpu().clone())

    @classmethod
    def from_bytes(cls, stored: bytes, size: int) -> "TokenFeatures":
        own = bytearray(stored)
        tokens = torch.frombuffer(own, dtype=torch.float16, offset=4 * size).view(-1, size)
        return cls(torch.frombuffer(own, dtype=torch.float32, count=size), tokens)

    def to_bytes(self) -> bytes:
        return self.summary.numpy().tobytes() + self.tokens.numpy().tobytes()


def load_or_compute(
    cache: FeatureCache,
    keys: Sequence[str],
    size: int,
    compute: Callable[[list[int]], Iterator[tuple[int, TokenFeatures]]],
) -> list[TokenFeatures]:
    """For distinct keys. `compute` gets the places of those that the cache lacks."""
    found = {place: TokenFeatures.from_bytes(stored, size) for place, stored in cache.get(keys)}
    new: dict[str, bytes] = {}
    waiting = 0
    try:
        if missing := [place for place in range(len(keys)) if place not in found]:
            for place, features in compute(missing):
                found[place], new[keys[place]] = features, features.to_bytes()
                if (waiting := waiting + len(new[keys[place]])) > _BYTES_PER_COMMIT:
                    cache.put(new)
                    new, waiting = {}, 0
    finally:  # One bad file, or Ctrl-C, shouldn't lose the work on the others.
        if new:
            cache.put(new)
    return [found[place] for place in range(len(keys))]


@dataclass(frozen=True)
class TextFeatureEncoder:
    embedder: Embedder
    depth: int
    """The layer whose tokens are kept. The summary always comes from the last."""
    max_tokens: int
    dtype: torch.dtype

    def encode(self, texts: Sequence[str], resources: Resources) -> list[TokenFeatures]:
        def compute(missing: list[int]) -> Iterator[tuple[int, TokenFeatures]]:
            for start in range(0, len(missing), _TEXTS_AT_ONCE):
                part = missing[start : start + _TEXTS_AT_ONCE]
                yield from zip(part, self._encoded([texts[i] for i in part]), strict=True)
                resources.on_event(Progress("Reading states", start + len(part), len(missing)))

        identity = (*self.embedder.cache_key, self.depth, self.max_tokens, self.dtype)
        return load_or_compute(
            resources.features(repr(identity)), texts, self.embedder.size, compute
        )

    @torch.no_grad()
    def _encoded(self, texts: Sequence[str]) -> Iterator[TokenFeatures]:
        model, most = load_frozen_model(self.embedder.backbone), self.max_tokens
        windows = [own[: -(-most // len(own[0]))] for own in self.embedder.split_into_chunks(texts)]
        chunks, done = [chunk for own in windows for chunk in own], dict[int, TokenFeatures]()
        for batch in batch_by_length(np.array(list(map(len, chunks))), TOKENS_PER_BATCH):
            own = [chunks[i] for i in batch]
            with precision.autocast(self.dtype, model.device):
                pooled, output = self.embedder.encode_chunks(model, own, output_hidden_states=True)
            for place, total, tokens in zip(
                batch.tolist(), pooled, output.hidden_states[self.depth], strict=True
            ):
                done[place] = TokenFeatures.from_tensors(total, tokens[: len(chunks[place])])
        places = iter(range(len(chunks)))
        for own in windows:
            totals, tokens = zip(*(done.pop(next(places)) for _ in own), strict=True)
            yield TokenFeatures(normalize(torch.stack(totals).sum(dim=0), dim=0), torch.cat(tokens))
