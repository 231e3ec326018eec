"""Embeds each text as one unit vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from decisiontool_runtime.arrays import Matrix, to_unit_length
from decisiontool_runtime.engine.caching import VectorCache
from decisiontool_runtime.engine.chunking import Chunker, Chunks
from decisiontool_runtime.engine.graph import Graph
from decisiontool_runtime.engine.parallel import count_threads


class DeviceUsage(NamedTuple):
    device: str
    threads: int
    peak_gpu_memory_mb: float | None


def measure_cpu() -> DeviceUsage:
    return DeviceUsage("cpu", count_threads(), None)


class TextEngine(Protocol):
    def encode(self, texts: Sequence[Chunks]) -> Matrix:
        """Return [texts, size] unit vectors. A text's chunks are weighted by their token counts."""

    def measure_device(self) -> DeviceUsage: ...


@dataclass(frozen=True)
class OnnxTextEngine:
    graph: Graph
    """Gives a chunk's pooled vector, times the chunk's length."""

    def encode(self, texts: Sequence[Chunks]) -> Matrix:
        pooled = self.graph.run([{"input_ids": chunk} for chunks in texts for chunk in chunks])
        if len(pooled) > len(texts):
            pooled = np.add.reduceat(pooled, np.cumsum([0, *map(len, texts[:-1])]))
        return to_unit_length(pooled)

    def measure_device(self) -> DeviceUsage:
        return measure_cpu()


@dataclass(frozen=True)
class TextEncoder:
    chunker: Chunker
    engine: TextEngine
    vectors: VectorCache

    def embed(self, texts: Sequence[str]) -> Matrix:
        """Return [texts, size] for distinct texts. The model is loaded only on a cache miss."""

        def compute(missing: list[int]) -> Matrix:
            return self.engine.encode(self.chunker.tokenize([texts[i] for i in missing]))

        return self.vectors.load(texts, compute)


def embed_jointly(encoders: Sequence[TextEncoder], texts: Sequence[str]) -> Matrix:
    """Concatenate the encoders' unit vectors, so that a cosine is the mean of theirs."""
    parts = [encoder.embed(texts) for encoder in encoders]
    return parts[0] if len(parts) == 1 else np.hstack(parts) / math.sqrt(len(parts))
